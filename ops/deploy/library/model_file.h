// The container of model.bin, which lit_shift/inference/export_cpp.py writes. All is little-endian.
//
// The header is "LITSHIFT" and three 64-bit numbers: the format, the file's size, and the CRC-32 of all
// that follows the header. Sections follow, in the order in which classifier.cpp reads them. Each is its
// 64-bit length in bytes, and then its bytes from the next multiple of 64 on.
#pragma once

#include <string_view>

#include "buffer.h"
#include "cpu/span.h"
#include "require.h"

namespace lit_shift::deploy {

// Holds a copy, since a mapped file that someone truncates would end the process.
class ModelFile {
 public:
  // Throws unless the file is whole and of this format or an earlier one.
  explicit ModelFile(const char* path);

  // Each of these reads the next section. What they return lives as long as the file.
  template <class T>
  cpu::Span<const T> array(const char* name) {
    const std::string_view bytes = text(name);
    require(bytes.size() % sizeof(T) == 0, "its section '", name, "' has a wrong length");
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  Index number(const char* name, Index lowest, Index highest);
  std::string_view text(const char* name);

  Index format() const { return format_; }
  bool at_end() const { return position_ == bytes_.size(); }

 private:
  Index format_;
  Buffer bytes_;
  std::size_t position_;
};

}  // namespace lit_shift::deploy
