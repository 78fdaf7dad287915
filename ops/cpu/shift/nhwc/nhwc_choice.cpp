// Which blocks run channels-last.
#include "matrices.h"
#include "nhwc.h"

namespace lit_shift::cpu::nhwc {
namespace {

// Input channels in a group, from which even a lone block repays the transposes at its two ends.
constexpr Index kWide = 48;

bool fills_vectors(Index channels) { return 8 * channels >= 7 * round_up(channels, kernels().lanes); }

bool is_suitable(const BlockShape& shape) {
  if (shape.padded) return false;
  const Index depth = shape.mid / shape.groups;
  for (Index c = 0; c < shape.mid; ++c)
    if (shape.shift.offsets[c] != shape.shift.offsets[c - c % depth]) return false;
  return fills_vectors(shape.in / shape.groups) && fills_vectors(depth) && fills_vectors(shape.branch / shape.groups);
}

}  // namespace

std::size_t suitable_blocks(const std::vector<Block>& chain) {
  const BlockShape& last = chain.back().shape;
  std::size_t count = 0;
  while (count < chain.size() && is_suitable(chain[chain.size() - 1 - count].shape)) ++count;
  const bool pays = last.in / last.groups >= (count > 1 ? kWide / 2 : kWide);
  return pays && last.batch > 0 ? count : 0;
}

}  // namespace lit_shift::cpu::nhwc
