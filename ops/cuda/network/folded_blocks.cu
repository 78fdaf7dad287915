// A folded network's blocks: a launch for each convolution, and one for a shift that has to copy.
// conv.cuh has the formula and the tiling, and program.h the layout. This file picks each layer's tile sizes.
#include "conv.cuh"
#include "kernels.h"

namespace lit_shift::cuda::network {
namespace {

// out[y, x, c] = in[y + dy, x + dx, column], or zero outside the plane. A thread takes a quad.
template <class T>
LIT_SHIFT_KERNEL folded_copy_kernel(const NhwcMap<T> source, const NhwcMap<T> target, const ShiftedRead* reads) {
  start_next_kernel();
  const int quads = target.pitch / kQuad, row = thread_index() / quads;
  const int column = (thread_index() - Index(row) * quads) * kQuad;
  const Pixel pixel = target.pixel(row);
  const int width = target.width, y = target.by_width.divide(pixel.index), x = pixel.index - y * width;
  wait_for_previous_kernel();
  if (row >= target.rows) return;
  Quad quad{};
  LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) {
    const ShiftedRead read = reads[column + i];
    if (unsigned(y + read.dy) < unsigned(target.height) && unsigned(x + read.dx) < unsigned(width))
      quad.values[i] = to_float(source.at({pixel.sample, pixel.index + read.dy * width + read.dx})[read.column]);
  }
  target.store(pixel, column, quad, 0, target.pitch);
}

struct Tiling {
  int log_split, units;

  Index group_tiles(const Step& step) const { return ceil_div(step.units, units); }
  Index blocks(const Step& step, Index rows) const {
    return ceil_div(rows, kWarps * kWarpRows >> log_split) * step.groups * group_tiles(step);
  }
  Index turns() const { return ceil_div(2 * units, 1 << log_split); }  // of a warp, at storing
  Index sums_start(const Step& step) const {
    return std::min<Index>(step.depth_steps, kRoundSteps << log_split) * units * kStepChunks;
  }
  Index shortcut_start(const Step& step) const { return sums_start(step) + 2 * units * kThreads; }
  Index shared_bytes(const Step& step) const {
    return (shortcut_start(step) + adds(step) * turns() * kThreads) * kChunkBytes;
  }

  // A rough count of cycles: a multiprocessor's loads and instructions, and each round's latency.
  Index cost(const Step& step, Index rows, bool tensor_cores, const DeviceLimits& gpu) const {
    const Index own_steps = ceil_div(step.depth_steps, 1 << log_split), rounds = ceil_div(own_steps, kRoundSteps);
    const Index bytes = step.depth_steps * (units + (kWarps >> log_split)) * kStepChunks * kChunkBytes;
    const Index instructions = 200 + own_steps * (30 + units * (tensor_cores ? 16 : 150)) + turns() * 60;
    const Index waves = ceil_div(blocks(step, rows), gpu.multiprocessors);
    return waves * (bytes / 64 + 2 * instructions) + ceil_div(waves, 2) * rounds * 600;
  }
};

Tiling choose_tiling(const Step& step, Index rows, bool tensor_cores, const DeviceLimits& gpu) {
  Tiling best{0, 1};
  for (int log_split = 0; 1 << log_split <= kWarps; ++log_split)
    for (int units = 1; units <= std::min<Index>(kMaxUnits, step.units); ++units) {
      const Tiling tiling{log_split, units};
      if (tiling.shared_bytes(step) <= gpu.shared_bytes &&
          tiling.cost(step, rows, tensor_cores, gpu) < best.cost(step, rows, tensor_cores, gpu))
        best = tiling;
    }
  return best;
}

template <class T, bool kTensorCores>
void conv(const Layout& layout, const Step& step, T* workspace, const DeviceLimits& gpu) {
  const auto maps = layout.program.maps;
  ConvArgs<T> args{};
  args.source = {layout, step.source, workspace}, args.target = {layout, step.target, workspace};
  if (step.shortcut >= 0) {
    args.shortcut = {layout, step.shortcut, workspace};
    args.shortcut.data += step.shortcut_column;
  }
  args.bounds = layout.program.constants.data() + step.offset;
  args.groups = args.bounds + bounds_size(step), args.group_size = group_size(step);
  args.depth_steps = step.depth_steps, args.units = step.units;
  args.concat_columns = step.concat_columns, args.adds = adds(step), args.has_relu = step.relu;
  args.stride = 1 << (maps[step.target].level - maps[step.source].level);

  const Index rows = args.target.rows, quads = ceil_div(step.concat_columns, kQuad);
  if (rows * quads > INT32_MAX - kThreads || Index(args.source.halo + 1) * args.source.pitch > INT32_MAX)
    fail_argument("the images are too large for a GPU's 32-bit offsets");
  const Tiling tiling = choose_tiling(step, rows, kTensorCores, gpu);
  args.log_split = tiling.log_split, args.tile_units = tiling.units;
  args.sums_start = tiling.sums_start(step), args.shortcut_start = tiling.shortcut_start(step);
  args.group_tiles = FastDivisor(tiling.group_tiles(step));
  args.all_tiles = FastDivisor(step.groups * tiling.group_tiles(step));
  args.conv_blocks = tiling.blocks(step, rows), args.concat_quads = FastDivisor(std::max<Index>(quads, 1));
  launch<kEarly>(folded_conv_kernel<T, kTensorCores>, tiling.blocks(step, rows) + ceil_div(rows * quads, kThreads),
                 tiling.shared_bytes(step), args);
}

}  // namespace

template <class T>
void blocks(const Layout& layout, bool tf32, T* workspace) {
  const DeviceLimits gpu = device_limits();
  cudaFuncAttributes built;  // a new GPU may be running an older one's code
  check(cudaFuncGetAttributes(&built, folded_copy_kernel<T>));
  if (std::is_same_v<T, __nv_bfloat16> && built.ptxVersion < 80)
    fail_argument("a bfloat16 network needs kernels built for compute capability 8.0 or later");
  for (const Step& step : layout.program.steps.subspan(1)) {
    if (step.kind == kCopy) {
      const NhwcMap<T> source(layout, step.source, workspace), target(layout, step.target, workspace);
      launch<kEarly>(folded_copy_kernel<T>, ceil_div(Index(target.rows) * target.pitch / kQuad, kThreads), 0,
                     source, target, reinterpret_cast<const ShiftedRead*>(&layout.program.constants[step.offset]));
    } else if (tf32 && built.ptxVersion >= 80) {
      conv<T, true>(layout, step, workspace, gpu);
    } else {
      conv<T, sizeof(T) == 2>(layout, step, workspace, gpu);
    }
  }
}

#define LIT_SHIFT_INSTANTIATE(T) template void blocks(const Layout&, bool, T*);
LIT_SHIFT_EACH_TYPE(LIT_SHIFT_INSTANTIATE)

}  // namespace lit_shift::cuda::network
