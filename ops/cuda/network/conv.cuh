// out = bias + W · shift(x) + shortcut and any ReLU: a grouped 1×1 convolution on channels-last maps.
//
// At batch 1 a layer is a few microseconds of latency, so its tiles are small, and a block does all
// it can before the previous kernel has ended: it finds its addresses, and fetches its weights into
// shared memory, where they lie as the fragments of mma's operand A.
//
// A warp takes 16 pixels and up to kMaxUnits units of columns. A block's warps lie side by side along
// the pixels, or split the depth where a map has few. No two warps read the same input, so it goes from
// global memory straight into operand B: in each step, lane 4g + t loads chunk t of the pixels g and
// g + 8, the two halves. The sums pass through shared memory, and that lane stores quad t of each unit.
#pragma once

#include "map.cuh"

namespace lit_shift::cuda::network {

constexpr int kWarpRows = 16, kMaxUnits = 3;
constexpr int kRoundSteps = 4;          // a warp has this many steps' loads in flight
constexpr int kStepChunks = 2 * kWarp;  // of weights, for one unit

using Chunk = Words<kChunkBytes>;

// Shared memory holds a round's weights, Chunk[step][unit][kStepChunks]; the warps' sums,
// Quad[unit][half][thread]; and the quads of an added shortcut, PackedQuad[turn][thread].
template <class T>
struct ConvArgs {
  NhwcMap<T> source, target, shortcut;
  const int *bounds, *groups;
  Index group_size;
  int depth_steps, units, stride, concat_columns;
  bool adds, has_relu;
  int log_split, tile_units;       // 2^log_split warps share a pixel's depth
  int sums_start, shortcut_start;  // in shared memory, in chunks
  FastDivisor group_tiles, all_tiles;  // along the columns
  int conv_blocks;                 // the blocks after these copy the concatenated shortcut
  FastDivisor concat_quads;
};

// Where a warp keeps a half's quad. Neither its writers nor its readers meet in a bank.
LIT_SHIFT_DEVICE int slot(int pixel, int quad) {
  return pixel % 2 * 16 + (pixel / 2 ^ pixel % 2) * 4 + (quad ^ (pixel / 2 & 2));
}

// A unit's sums on tensor cores. Rows g and g + 8 of A and D are its columns 2g and 2g + 1.
template <class T>
struct MmaSums {
  float sums[2][4] = {};

  LIT_SHIFT_DEVICE void start(const Quad* bias, int lane) {
    const float2 own = reinterpret_cast<const float2*>(bias)[lane / 4];
    LIT_SHIFT_UNROLL for (auto& d : sums) d[0] = d[1] = own.x, d[2] = d[3] = own.y;
  }

  static LIT_SHIFT_DEVICE void step(MmaSums (&all)[kMaxUnits], int units, Chunk (&x)[2], const Chunk* weights,
                                    int lane) {
    if constexpr (sizeof(T) == 4) {
      LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) x[i / 4].words[i % 4] = round_to_tf32(x[i / 4].words[i % 4]);
    }
    LIT_SHIFT_UNROLL for (int unit = 0; unit < kMaxUnits; ++unit) {
      if (unit && unit >= units) break;
      LIT_SHIFT_UNROLL for (int k = 0; k < 2; ++k) {
        Chunk w = weights[unit * kStepChunks + k * kWarp + lane];
        if constexpr (sizeof(T) == 4) {  // round_to_tf32, for values that are finite
          LIT_SHIFT_UNROLL for (unsigned& word : w.words) word += 0x1000;
        }
        LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
          mma<T>(all[unit].sums[half], w.words, x[half].words[2 * k], x[half].words[2 * k + 1]);
        }
      }
    }
  }

  LIT_SHIFT_DEVICE void store_shared(Quad* quads, int lane) const {
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
      Quad* quad = quads + i / 2 * kThreads + slot(lane % 4 * 2 + i % 2, lane / 8);
      reinterpret_cast<float2*>(quad)[lane / 4 % 2] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
    }
  }
};

// The same in exact float32, from the same weights. A lane sums the quads that it will store.
struct FmaSums {
  Quad sums[2] = {};

  LIT_SHIFT_DEVICE void start(const Quad* bias, int lane) { sums[0] = sums[1] = bias[lane % 4]; }

  // The four lanes of a pixel pass their chunks round.
  static LIT_SHIFT_DEVICE void step(FmaSums (&all)[kMaxUnits], int units, Chunk (&x)[2], const Chunk* weights,
                                    int lane) {
    _Pragma("unroll 1") for (int turn = 0; turn < 4; ++turn) {
      float values[2][4];
      LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
        values[i / 4][i % 4] = __uint_as_float(__shfl_xor_sync(0xffffffff, x[i / 4].words[i % 4], turn));
      }
      const Chunk* own = weights + lane % 4 * 8 + (lane % 4 ^ turn);
      LIT_SHIFT_UNROLL for (int unit = 0; unit < kMaxUnits; ++unit) {
        if (unit && unit >= units) break;
        LIT_SHIFT_UNROLL for (int part = 0; part < 4; ++part) {
          const int k = part / 2, pair = part % 2;
          const Chunk w = own[unit * kStepChunks + k * kWarp + pair * 4];
          LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
            const int half = i / 4, word = i % 4;
            all[unit].sums[half].values[2 * pair + word % 2] +=
                values[half][2 * k + word / 2] * __uint_as_float(w.words[word]);
          }
        }
      }
    }
  }

  LIT_SHIFT_DEVICE void store_shared(Quad* quads, int lane) const {
    LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
      quads[half * kThreads + slot(lane / 4, lane % 4)] = sums[half];
    }
  }
};

// Copies a quad of the shortcut in front of the branch. Across a stride it is the mean of 3 × 3 pixels.
template <class T>
LIT_SHIFT_DEVICE void concat_shortcut(const ConvArgs<T>& args, int item) {
  const NhwcMap<T>&from = args.shortcut, &to = args.target;
  const int row = args.concat_quads.divide(item), column = (item - row * args.concat_quads.value) * kQuad;
  const Pixel pixel = to.pixel(row);
  const int y = to.by_width.divide(pixel.index), x = pixel.index - y * to.width;
  const int stride = args.stride, reach = stride - 1;
  const T* centre = from.at({pixel.sample, (y * from.width + x) * stride}) + column;
  wait_for_previous_kernel();
  start_next_kernel();
  if (row >= to.rows) return;
  PackedQuad<T> taps[9] = {};
  LIT_SHIFT_UNROLL for (int tap = 0; tap < 9; ++tap) {
    const int dy = tap / 3 - 1, dx = tap % 3 - 1;
    if ((reach || tap == 4) && unsigned(y * stride + dy) < unsigned(from.height) &&
        unsigned(x * stride + dx) < unsigned(from.width))
      taps[tap] = *reinterpret_cast<const PackedQuad<T>*>(centre + Index(dy * from.width + dx) * from.pitch);
  }
  Quad mean{};
  LIT_SHIFT_UNROLL for (const auto& tap : taps) {
    const Quad quad = unpacked<T>(tap);
    LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) mean.values[i] += quad.values[i] * (reach ? 1.f / 9 : 1);
  }
  to.store(pixel, column, mean, 0, args.concat_columns);
}

template <class T, bool kTensorCores>
LIT_SHIFT_KERNEL folded_conv_kernel(const __grid_constant__ ConvArgs<T> args) {
  using Sums = std::conditional_t<kTensorCores, MmaSums<T>, FmaSums>;
  if (kTensorCores && !has_mma<T>()) return;  // it is not launched there
  if (int(blockIdx.x) >= args.conv_blocks)
    return concat_shortcut(args, (blockIdx.x - args.conv_blocks) * kThreads + threadIdx.x);

  const NhwcMap<T>&source = args.source, &target = args.target;
  // The shuffle tells the compiler that a warp's lanes branch alike.
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp, t = lane % 4;
  const int split = 1 << args.log_split, share = warp & (split - 1);
  const int row_tile = args.all_tiles.divide(blockIdx.x), tile = blockIdx.x - row_tile * args.all_tiles.value;
  const int group = args.group_tiles.divide(tile);
  const int first_unit = (tile - group * args.group_tiles.value) * args.tile_units;
  const int units = min(args.tile_units, args.units - first_unit);

  const auto* reads = reinterpret_cast<const ShiftedRead*>(args.groups + group * args.group_size);
  const auto* biases = reinterpret_cast<const Quad*>(reads + args.depth_steps * 4);
  const auto* weights = reinterpret_cast<const Chunk*>(biases + args.units * 4) + first_unit * kStepChunks;
  const int begin = args.bounds[group], end = args.bounds[group + 1];
  const int column = (begin & -kQuad) + first_unit * kUnit + t * kQuad;

  // Rows past the end repeat the last one, and are not stored.
  const int row = ((row_tile * kWarps + warp) >> args.log_split) * kWarpRows + lane / 4;
  const auto input = [](const ConvArgs<T>& args, int row) {
    const Pixel pixel = args.target.pixel(min(row, args.target.rows - 1));
    const int y = args.target.by_width.divide(pixel.index), x = pixel.index - y * args.target.width;
    return args.source.at({pixel.sample, (y * args.source.width + x) * args.stride});
  };
  const T* inputs[] = {input(args, row), input(args, row + 8)};

  Sums sums[kMaxUnits];
  LIT_SHIFT_UNROLL for (int unit = 0; unit < kMaxUnits; ++unit) {
    if (unit < units && !share) sums[unit].start(biases + (first_unit + unit) * 4, lane);
  }

  Chunk* staged = &shared<Chunk>();
  auto* added = reinterpret_cast<PackedQuad<T>*>(staged + args.shortcut_start) + threadIdx.x;
  const int step_chunks = args.tile_units * kStepChunks;
  for (int done = 0; done < args.depth_steps; done += kRoundSteps * split) {
    const int steps = min(args.depth_steps - done, kRoundSteps * split);
    if (done) __syncthreads();
    _Pragma("unroll 1") for (int step = warp / 2; step < steps; step += kWarps / 2) {
      Chunk* to = staged + step * step_chunks + threadIdx.x % kStepChunks;
      const Chunk* from = weights + Index(done + step) * args.units * kStepChunks + threadIdx.x % kStepChunks;
      LIT_SHIFT_UNROLL for (int unit = 0; unit < kMaxUnits; ++unit) {
        if (unit < units) copy_async(to + unit * kStepChunks, from + unit * kStepChunks);
      }
    }
    int offsets[kRoundSteps];
    LIT_SHIFT_UNROLL for (int i = 0; i < kRoundSteps; ++i) {
      const ShiftedRead read = reads[(done + min(share + i * split, steps - 1)) * 4 + t];
      offsets[i] = (read.dy * source.width + read.dx) * source.pitch + read.column;
    }

    if (!done) wait_for_previous_kernel();
    Chunk x[kRoundSteps][2];
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kRoundSteps; ++i) {
      if (share + i / 2 * split < steps)
        x[i / 2][i % 2] = *reinterpret_cast<const Chunk*>(inputs[i % 2] + offsets[i / 2]);
    }
    start_next_kernel();
    commit_copies();
    if (!done && args.adds) {
      _Pragma("unroll 1") for (int i = share; i < 2 * units; i += split) {
        const int own_row = row + i % 2 * 8, own = column + i / 2 * kUnit;
        if (own_row < target.rows && own < end)
          copy_async<sizeof(*added)>(added + (i >> args.log_split) * kThreads,
                                     args.shortcut.at(target.pixel(own_row)) + own);
      }
    }
    commit_copies();
    wait_for_copies<1>();
    __syncthreads();
    LIT_SHIFT_UNROLL for (int i = 0; i < kRoundSteps; ++i) {
      if (share + i * split >= steps) break;
      Sums::step(sums, units, x[i], staged + (share + i * split) * step_chunks, lane);
    }
  }

  // The warps that share a depth take turns at its quads, and add the parts in order.
  Quad* quads = reinterpret_cast<Quad*>(staged + args.sums_start) + warp * kWarp;
  LIT_SHIFT_UNROLL for (int unit = 0; unit < kMaxUnits; ++unit) {
    if (unit < units) sums[unit].store_shared(quads + 2 * unit * kThreads, lane);
  }
  wait_for_copies();
  if (split > 1) __syncthreads();
  else __syncwarp();
  _Pragma("unroll 1") for (int i = share; i < 2 * units; i += split) {
    const int own_row = row + i % 2 * 8, own = column + i / 2 * kUnit;
    const Quad* parts = quads + i * kThreads - share * kWarp + slot(lane / 4, t);
    Quad quad = parts[0];
    LIT_SHIFT_UNROLL for (int first = 1; first < kWarps; first *= 2) {
      if (first >= split) break;
      LIT_SHIFT_UNROLL for (int other = first; other < 2 * first; ++other) quad += parts[other * kWarp];
    }
    if (args.adds) quad += unpacked<T>(added[(i >> args.log_split) * kThreads]);
    if (args.has_relu) LIT_SHIFT_UNROLL for (float& value : quad.values) value = relu(value);
    if (own_row < target.rows && own < end) target.store(target.pixel(own_row), own, quad, begin, end);
  }
}

}  // namespace lit_shift::cuda::network
