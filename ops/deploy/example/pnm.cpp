// Netpbm's binary PPM (P6) and PGM (P5): the width, the height and the largest value as text, then bytes.
#include <algorithm>
#include <charconv>

#include "image_file.h"

namespace {

// Takes the next number off `rest`, with the spaces and comments before it, and one space after it.
std::uint32_t take_number(std::string_view& rest) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const auto skip_to = [&](std::size_t at) { rest.remove_prefix(std::min(at, rest.size())); };
  for (skip_to(rest.find_first_not_of(kSpaces)); rest.substr(0, 1) == "#"; skip_to(rest.find_first_not_of(kSpaces)))
    skip_to(rest.find_first_of("\r\n"));
  std::uint32_t value = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  skip_to(end - rest.data());
  if (error != std::errc() || rest.find_first_of(kSpaces) != 0) throw std::runtime_error("its header is malformed");
  skip_to(1);
  return value;
}

}  // namespace

Image decode_pnm(std::string_view file) {
  const std::size_t channels = file[1] == '6' ? 3 : 1;
  file.remove_prefix(2);
  const std::uint64_t width = take_number(file), height = take_number(file), largest = take_number(file);
  if (largest != 255) throw std::runtime_error("its largest value must be 255, got " + std::to_string(largest));
  if (file.size() / channels < width * height) throw std::runtime_error("it is truncated");
  Image image;
  image.allocate(width, height);
  if (channels == 3) std::copy_n(file.begin(), image.rgb.size(), image.rgb.begin());
  else for (std::size_t i = 0; i < image.rgb.size(); ++i) image.rgb[i] = file[i / 3];
  return image;
}
