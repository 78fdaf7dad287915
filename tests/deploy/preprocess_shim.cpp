// Lets ctypes call the exported library's preprocessing alone.
#include <algorithm>

#include "cpu/isa.h"
#include "preprocess.h"

using namespace lit_shift::deploy;

extern "C" void prepare(const std::uint8_t* rgb, int width, int height, int row_bytes, int image_size, int crop_size,
                        const char* interpolation, const char* crop_mode, const float* mean, const float* deviation,
                        int channels, float* out) {
  lit_shift::cpu::select_isa(lit_shift::cpu::kBaseline);
  const std::size_t count = channels;
  const Record record{image_size, crop_size, interpolation, crop_mode, {mean, count}, {deviation, count}};
  const std::vector<float> input = preprocess(record, {rgb, width, height, row_bytes}, {});
  std::copy(input.begin(), input.end(), out);
}
