// Image files as a viewer shows them: upright 8-bit RGB, with white behind what is clear.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct Image {
  int width = 0, height = 0;
  std::vector<std::uint8_t> rgb;
  std::string profile;   // ICC, if the file has one
  bool is_grey = false;  // in the file

  std::size_t row_bytes() const { return 3 * std::size_t(width); }
  std::uint8_t* row(int y) { return rgb.data() + y * row_bytes(); }

  void allocate(std::uint64_t new_width, std::uint64_t new_height) {
    constexpr std::uint64_t kMostPixels = 500'000'000;
    if (!new_width || !new_height) throw std::runtime_error("it has no pixels");
    if (new_width > kMostPixels / new_height)
      throw std::runtime_error("it has more than " + std::to_string(kMostPixels) + " pixels");
    width = new_width, height = new_height;
    rgb.resize(height * row_bytes());
  }
};

// Binary PPM or PGM; and JPEG and PNG, if the build found libjpeg and libpng. Throws if it cannot.
// The second argument is that of lit_shift_least_jpeg_side.
Image read_image(const char* path, int least_jpeg_side);

Image decode_pnm(std::string_view file);
Image decode_jpeg(std::string_view file, int least_side);
Image decode_png(std::string_view file);

// Turns the image as the orientation in these EXIF data says, or else as that in the XMP packet does.
void turn_upright(Image& image, std::string_view exif, std::string_view xmp);

// What converts the image's pixels by its profile; null if it has none that applies. Throws if the build
// did not find liblcms2.
std::shared_ptr<void> srgb_transform(const Image& image);

// A lit_shift_converter, whose context is such a transform.
void convert_to_srgb(void* transform, std::uint8_t* rgb, std::size_t count);
