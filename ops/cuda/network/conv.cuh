// out = relu(bias + W · shift(x) + shortcut), a grouped 1×1 convolution on channels-last maps.
//
// At batch 1 a layer is a few microseconds of latency, so its tiles are small, and a block does all
// it can before the previous kernel has ended: it finds its addresses, and fetches its weights into
// shared memory, where they lie in the order of the tensor cores' fragments.
//
// A warp takes 16 pixels and up to kMostUnits units of columns. A block's warps lie side by side along
// the pixels, or split the depth where a map has few. No two warps read the same input, so it goes from
// global memory straight into fragments: in each step, lane 4g + t loads chunk t of pixels g and g + 8.
// The weights' columns are ordered so that the same lane ends with quad t of each unit.
#pragma once

#include "map.cuh"

namespace lit_shift::cuda::network {

constexpr int kWarpRows = 16, kMostUnits = 3;
constexpr int kRoundSteps = 4;          // a warp has this many steps' loads in flight
constexpr int kStepChunks = 2 * kWarp;  // of weights, for one unit

using Chunk = Words<kChunkBytes>;

template <class T>
struct ConvArgs {
  Map<T> source, target, shortcut;  // the shortcut's data is null if there is none
  const int *bounds, *groups;
  Index group_size;
  int steps, units, stride, joined;
  int log_split, tile_units;     // 2^log_split warps share a pixel's depth
  Divisor group_tiles, all_tiles;  // along the columns
  int conv_blocks;               // the blocks after these copy the joined shortcut
  Divisor joined_quads;
};

// Steps of weights that shared memory holds at once. The warps' partial sums follow them.
__host__ LIT_SHIFT_DEVICE int staged_steps(int steps, int log_split) {
  return steps < kRoundSteps << log_split ? steps : kRoundSteps << log_split;
}

// sums[j] is the 16 × 8 tile j of a unit, with mma's layout. `weights` is that unit's step.
template <class T>
LIT_SHIFT_DEVICE void mma_step(float (&sums)[2][4], const Chunk (&x)[2], const Chunk* weights) {
  LIT_SHIFT_UNROLL for (int j = 0; j < 2; ++j) {
    Chunk w = weights[j * kWarp + threadIdx.x % kWarp];
    if constexpr (sizeof(T) == 4) {  // round_to_tf32, for values that are finite
      LIT_SHIFT_UNROLL for (unsigned& word : w.words) word += 0x1000;
    }
    LIT_SHIFT_UNROLL for (int k = 0; k < 4; k += 2) {
      const unsigned a[] = {x[0].words[k], x[1].words[k], x[0].words[k + 1], x[1].words[k + 1]};
      mma<T>(sums[j], a, w.words[k], w.words[k + 1]);
    }
  }
}

// The same in exact float32, for one chunk of the step.
LIT_SHIFT_DEVICE void fma_chunk(float (&sums)[2][4], const Chunk (&x)[2], const Chunk* weights, int chunk) {
  LIT_SHIFT_UNROLL for (int column = 0; column < kQuad; ++column) {
    const Chunk w = weights[column / 2 * kWarp + (threadIdx.x % 4 * 2 + column % 2) * 4 + chunk];
    LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
      LIT_SHIFT_UNROLL for (int k = 0; k < 4; ++k) {
        sums[column / 2][2 * half + column % 2] +=
            __uint_as_float(x[half].words[k]) * __uint_as_float(w.words[k]);
      }
    }
  }
}

template <class T, bool kTensorCores>
LIT_SHIFT_DEVICE void multiply_step(float (&sums)[kMostUnits][2][4], Chunk (&x)[2], const Chunk* weights,
                                    int units, int unit_chunks) {
  if constexpr (kTensorCores) {
    if constexpr (sizeof(T) == 4) {
      LIT_SHIFT_UNROLL for (Chunk& chunk : x) {
        LIT_SHIFT_UNROLL for (unsigned& word : chunk.words) word = round_to_tf32(word);
      }
    }
    LIT_SHIFT_UNROLL for (int unit = 0; unit < kMostUnits; ++unit) {
      if (unit < units) mma_step<T>(sums[unit], x, weights + unit * unit_chunks);
    }
  } else {
    // The four lanes of a pixel pass their chunks round.
    _Pragma("unroll 1") for (int turn = 0; turn < 4; ++turn) {
      Chunk other[2];
      LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
        other[i / 4].words[i % 4] = __shfl_xor_sync(0xffffffff, x[i / 4].words[i % 4], turn);
      }
      LIT_SHIFT_UNROLL for (int unit = 0; unit < kMostUnits; ++unit) {
        if (unit < units) fma_chunk(sums[unit], other, weights + unit * unit_chunks, threadIdx.x % 4 ^ turn);
      }
    }
  }
}

// Copies a quad of the shortcut in front of the branch. Across a stride it is the mean of 3 × 3 pixels.
template <class T>
LIT_SHIFT_DEVICE void join(const ConvArgs<T>& args, int item) {
  const Map<T>&from = args.shortcut, &to = args.target;
  const int row = args.joined_quads.quotient(item), column = (item - row * args.joined_quads.value) * kQuad;
  const Pixel pixel = to.pixel(row);
  const int y = to.width.quotient(pixel.index), x = pixel.index - y * to.width.value;
  const int stride = args.stride, reach = stride - 1;
  const T* centre = from.at({pixel.sample, (y * from.width.value + x) * stride}) + column;
  wait_for_previous_kernel();
  if (row >= to.rows) return;
  PackedQuad<T> taps[9] = {};
  LIT_SHIFT_UNROLL for (int tap = 0; tap < 9; ++tap) {
    const int dy = tap / 3 - 1, dx = tap % 3 - 1;
    if ((reach || tap == 4) && unsigned(y * stride + dy) < unsigned(from.height) &&
        unsigned(x * stride + dx) < unsigned(from.width.value))
      taps[tap] = *reinterpret_cast<const PackedQuad<T>*>(centre + Index(dy * from.width.value + dx) * from.pitch);
  }
  Quad mean{};
  LIT_SHIFT_UNROLL for (const auto& tap : taps) {
    const Quad quad = unpacked<T>(tap);
    LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) mean.values[i] += quad.values[i] * (reach ? 1.f / 9 : 1);
  }
  to.store(pixel, column, mean, 0, args.joined);
}

template <class T, bool kTensorCores>
LIT_SHIFT_KERNEL folded_conv_kernel(const __grid_constant__ ConvArgs<T> args) {
  if (kTensorCores && !has_mma<T>()) return;  // it is not launched there
  start_next_kernel();
  if (int(blockIdx.x) >= args.conv_blocks)
    return join(args, (blockIdx.x - args.conv_blocks) * kThreads + threadIdx.x);

  const Map<T>&source = args.source, &target = args.target;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, t = lane % 4;
  const int split = 1 << args.log_split, share = warp & (split - 1);
  const int row_tile = args.all_tiles.quotient(blockIdx.x), tile = blockIdx.x - row_tile * args.all_tiles.value;
  const int group = args.group_tiles.quotient(tile);
  const int first_unit = (tile - group * args.group_tiles.value) * args.tile_units;
  const int units = min(args.tile_units, args.units - first_unit);

  const auto* reads = reinterpret_cast<const Read*>(args.groups + group * args.group_size);
  const auto* biases = reinterpret_cast<const Quad*>(reads + args.steps * 4);
  const auto* weights = reinterpret_cast<const Chunk*>(biases + args.units * 4) +
                        Index(first_unit) * args.steps * kStepChunks;
  const int begin = args.bounds[group], end = args.bounds[group + 1];
  const int column = (begin & -kQuad) + first_unit * kUnit + t * kQuad;

  // Rows past the end repeat the last one, and are not stored.
  const int row = ((row_tile * kWarps + warp) >> args.log_split) * kWarpRows + lane / 4;
  Pixel pixels[2];
  const T* inputs[2];
  LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
    const Pixel pixel = pixels[half] = target.pixel(min(row + 8 * half, target.rows - 1));
    const int y = target.width.quotient(pixel.index), x = pixel.index - y * target.width.value;
    inputs[half] = source.at({pixel.sample, (y * source.width.value + x) * args.stride});
  }

  float sums[kMostUnits][2][4] = {};
  LIT_SHIFT_UNROLL for (int unit = 0; unit < kMostUnits; ++unit) {
    if (unit >= units || share) continue;
    const Quad bias = biases[(first_unit + unit) * 4 + t];
    LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) sums[unit][i / 4][i % 4] = bias.values[i / 4 * 2 + i % 2];
  }

  Chunk* staged = &shared<Chunk>();
  const int unit_chunks = staged_steps(args.steps, args.log_split) * kStepChunks;
  for (int done = 0; done < args.steps; done += kRoundSteps * split) {
    const int steps = staged_steps(args.steps - done, args.log_split);
    if (done) __syncthreads();
    _Pragma("unroll 1") for (int i = threadIdx.x; i < steps * kStepChunks; i += kThreads) {
      LIT_SHIFT_UNROLL for (int unit = 0; unit < kMostUnits; ++unit) {
        if (unit < units)
          copy_async(staged + unit * unit_chunks + i, weights + (unit * args.steps + done) * kStepChunks + i);
      }
    }
    commit_copies();
    int offsets[kRoundSteps];
    LIT_SHIFT_UNROLL for (int i = 0; i < kRoundSteps; ++i) {
      const Read read = reads[(done + min(share + i * split, steps - 1)) * 4 + t];
      offsets[i] = (read.dy * source.width.value + read.dx) * source.pitch + read.column;
    }

    if (!done) wait_for_previous_kernel();
    Chunk x[kRoundSteps][2];
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kRoundSteps; ++i) {
      if (share + i / 2 * split < steps)
        x[i / 2][i % 2] = *reinterpret_cast<const Chunk*>(inputs[i % 2] + offsets[i / 2]);
    }
    // The last share has the fewest steps.
    if (!done && share == split - 1 && args.shortcut.data && !args.joined) {
      PackedQuad<T> added[kMostUnits][2] = {};
      LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kMostUnits; ++i) {
        if (i / 2 < units && column + i / 2 * kUnit < end)
          added[i / 2][i % 2] = *reinterpret_cast<const PackedQuad<T>*>(args.shortcut.at(pixels[i % 2]) +
                                                                        column + i / 2 * kUnit);
      }
      LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kMostUnits; ++i) {
        const Quad quad = unpacked<T>(added[i / 2][i % 2]);
        LIT_SHIFT_UNROLL for (int k = 0; k < kQuad; ++k) sums[i / 2][k / 2][i % 2 * 2 + k % 2] += quad.values[k];
      }
    }
    wait_for_copies();
    __syncthreads();
    LIT_SHIFT_UNROLL for (int i = 0; i < kRoundSteps; ++i) {
      if (const int step = share + i * split; step < steps)
        multiply_step<T, kTensorCores>(sums, x[i], staged + step * kStepChunks, units, unit_chunks);
    }
  }

  // Quad[unit][half][thread]. The warps that share a depth then share its quads, and add in order.
  Quad* partial = reinterpret_cast<Quad*>(staged + args.tile_units * unit_chunks) + threadIdx.x;
  LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kMostUnits; ++i) {
    const auto& own = sums[i / 2];
    const int at = i % 2 * 2;
    if (i / 2 < units) partial[i * kThreads] = {own[0][at], own[0][at + 1], own[1][at], own[1][at + 1]};
  }
  if (split > 1) __syncthreads();
  _Pragma("unroll 1") for (int i = share; i < 2 * units; i += split) {
    const Quad* parts = partial + i * kThreads - share * kWarp;
    Quad quad = parts[0];
    if (split > 1) {
      LIT_SHIFT_UNROLL for (int other = 1; other < kWarps; ++other) {
        const Quad part = other < split ? parts[other * kWarp] : Quad{};
        LIT_SHIFT_UNROLL for (int k = 0; k < kQuad; ++k) quad.values[k] += part.values[k];
      }
    }
    LIT_SHIFT_UNROLL for (float& value : quad.values) value = relu(value);
    const Pixel pixel = {i % 2 ? pixels[1].sample : pixels[0].sample, i % 2 ? pixels[1].index : pixels[0].index};
    const int own = column + i / 2 * kUnit;
    if (row + i % 2 * 8 < target.rows && own < end) target.store(pixel, own, quad, begin, end);
  }
}

}  // namespace lit_shift::cuda::network
