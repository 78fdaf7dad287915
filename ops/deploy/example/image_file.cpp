// Picks a decoder by the file's first bytes.
#include "image_file.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace {

std::string read_file(const char* path) {
  std::FILE* const file = std::fopen(path, "rb");
  if (!file) throw std::runtime_error(std::strerror(errno));
  std::string bytes;
  char block[1 << 16];
  while (const std::size_t count = std::fread(block, 1, sizeof block, file)) bytes.append(block, count);
  const int error = std::ferror(file) ? errno : 0;
  std::fclose(file);
  if (error) throw std::runtime_error(std::strerror(error));
  return bytes;
}

}  // namespace

Image read_image(const char* path, [[maybe_unused]] int least_jpeg_side) {
  const std::string file = read_file(path), start = file.substr(0, 2);
  if (start == "P5" || start == "P6") return decode_pnm(file);
  if (start == "\xff\xd8") {
#if defined(HAVE_JPEG)
    return decode_jpeg(file, least_jpeg_side);
#else
    throw std::runtime_error("this build has no libjpeg; install it and run CMake again, or give a PPM file");
#endif
  }
  if (start == "\x89P") {
#if defined(HAVE_PNG)
    return decode_png(file);
#else
    throw std::runtime_error("this build has no libpng; install it and run CMake again, or give a PPM file");
#endif
  }
  throw std::runtime_error("it is not a JPEG, PNG, or binary PPM or PGM file");
}
