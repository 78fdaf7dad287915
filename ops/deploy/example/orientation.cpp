// A camera stores its pixels as the sensor lay, and notes in an EXIF or XMP tag how to turn them.
#include <algorithm>
#include <optional>

#include "image_file.h"

namespace {

// EXIF data are a TIFF header and a directory of 12-byte entries. What lies outside them reads as 0.
std::optional<std::uint64_t> exif_orientation(std::string_view exif) {
  while (exif.substr(0, 6) == std::string_view("Exif\0\0", 6)) exif.remove_prefix(6);
  if (exif.empty()) return {};
  if (exif.substr(0, 2) != "MM" && exif.substr(0, 2) != "II") return 1;
  const bool big_endian = exif.substr(0, 2) == "MM";
  const auto number = [&](std::uint64_t at, int bytes) {
    std::uint64_t value = 0;
    for (int i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | std::uint8_t(exif[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  constexpr std::uint64_t kOrientationTag = 0x112, kLongType = 4;
  const std::uint64_t directory = number(4, 4);
  for (std::uint64_t left = number(directory, 2), entry = directory + 2; left; --left, entry += 12)
    if (number(entry, 2) == kOrientationTag) return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
  return {};
}

// It is an attribute, tiff:Orientation="6", or an element, <tiff:Orientation>6.
std::uint64_t xmp_orientation(std::string_view xmp) {
  for (const std::string_view start : {"tiff:Orientation=\"", "tiff:Orientation>"})
    if (const std::size_t at = xmp.find(start); at != xmp.npos && at + start.size() < xmp.size())
      return xmp[at + start.size()] - '0';
  return 1;
}

}  // namespace

void turn_upright(Image& image, std::string_view exif, std::string_view xmp) {
  const std::uint64_t turn = exif_orientation(exif).value_or(xmp_orientation(xmp));
  if (turn < 2 || turn > 8) return;
  // The stored image is mirrored from left to right, from top to bottom, and then transposed.
  const bool mirrors = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool flips = turn == 3 || turn == 4 || turn == 6 || turn == 7, transposes = turn > 4;
  Image turned;
  turned.allocate(transposes ? image.height : image.width, transposes ? image.width : image.height);
  for (int y = 0; y < image.height; ++y) {
    const std::uint8_t* row = image.row(flips ? image.height - 1 - y : y);
    for (int x = 0; x < image.width; ++x)
      std::copy_n(row + 3 * (mirrors ? image.width - 1 - x : x), 3,
                  transposes ? turned.row(x) + 3 * y : turned.row(y) + 3 * x);
  }
  image.width = turned.width, image.height = turned.height, image.rgb = std::move(turned.rgb);
}
