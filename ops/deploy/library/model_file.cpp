#include "model_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>

#include <sys/stat.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "model.bin is little-endian");

namespace lit_shift::deploy {
namespace {

constexpr std::uint64_t kFormat = 2;  // FORMAT in lit_shift/inference/export_cpp.py

struct Header {
  char magic[8];
  std::uint64_t format, size, crc;
};

// zlib's CRC-32, sixteen bytes at a time: tables[k][b] is the remainder of b followed by k zeros.
std::uint32_t crc32(const unsigned char* bytes, std::size_t size) {
  constexpr int kStep = 16;
  std::uint32_t tables[kStep][256];
  for (std::uint32_t b = 0; b < 256; ++b) {
    std::uint32_t rest = b;
    for (int k = 0; k < kStep; tables[k++][b] = rest)
      for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1 ? 0xedb88320 : 0);
  }
  std::uint32_t crc = ~0u;
  for (; size >= kStep; size -= kStep, bytes += kStep) {
    std::uint32_t next = 0;
    // The first four bytes wait for the last step's result, so they come last.
    for (int i = kStep - 1; i >= 4; --i) next ^= tables[kStep - 1 - i][bytes[i]];
    for (int i = 0; i < 4; ++i) next ^= tables[kStep - 1 - i][bytes[i] ^ (crc >> 8 * i & 255)];
    crc = next;
  }
  for (; size; --size) crc = crc >> 8 ^ tables[0][(crc ^ *bytes++) & 255];
  return ~crc;
}

void check_system(bool succeeded) {
  if (!succeeded) fail(std::generic_category().message(errno));
}

Buffer read_checked(const char* path, Index& format) {
  struct stat status;
  check_system(stat(path, &status) == 0);
  require(S_ISREG(status.st_mode), "it is not a file; give the model.bin of an exported folder");
  const auto close = [](std::FILE* open) { std::fclose(open); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path, "rb"), close);
  check_system(file != nullptr);

  Header header{};
  const std::uint64_t size = status.st_size, read = std::fread(&header, 1, sizeof header, file.get());
  require(!std::memcmp(header.magic, "LITSHIFT", std::min<std::size_t>(read, sizeof header.magic)),
          "it is not a model.bin of `lit-shift export --format cpp`");
  require(read == sizeof header, "it is truncated: it has ", read, " bytes");
  require(1 <= header.format && header.format <= kFormat, "it has format ", header.format,
          ", and this library reads formats 1 to ", kFormat, "; build the library from the folder that the file came with");
  require(size >= header.size && size >= read, "it is truncated: it has ", size, " bytes of ", header.size);
  require(size == header.size, "it is damaged: it has ", size, " bytes in place of ", header.size);

  format = header.format;
  Buffer bytes(size);
  unsigned char* const rest = bytes.as<unsigned char>() + read;
  require(std::fread(rest, 1, size - read, file.get()) == size - read, "it could not be read to its end");
  require(crc32(rest, size - read) == header.crc, "it is damaged: its checksum is wrong");
  return bytes;
}

}  // namespace

ModelFile::ModelFile(const char* path) : bytes_(read_checked(path, format_)), position_(sizeof(Header)) {}

std::string_view ModelFile::text(const char* name) {
  std::uint64_t length;
  const std::size_t start = (position_ + sizeof length + Buffer::kLine - 1) / Buffer::kLine * Buffer::kLine;
  require(start <= bytes_.size(), "it lacks the section '", name, "'");
  std::memcpy(&length, bytes_.as<char>() + position_, sizeof length);
  require(length <= bytes_.size() - start, "its section '", name, "' runs past its end");
  position_ = start + length;
  return {bytes_.as<char>() + start, std::size_t(length)};
}

Index ModelFile::number(const char* name, Index lowest, Index highest) {
  const auto values = array<Index>(name);
  require(values.size() == 1 && lowest <= values[0] && values[0] <= highest, "its '", name,
          "' is not a number from ", lowest, " to ", highest);
  return values[0];
}

}  // namespace lit_shift::deploy
