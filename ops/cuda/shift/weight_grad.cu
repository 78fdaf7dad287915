// A grouped 1x1 convolution's weight gradient. Within each group, with a column for each pixel of the batch:
//   dw[r][d] = sum over the columns of rows[r][column] * depths[d][column].
//
// Layout. Both operands are NCHW maps, and move in the chunks of chunks.cuh. dw is float32.
//
// Tiling. The result is small and the sum is long, so the sum is split (split-K). A block keeps up to
// kPanelRows x kPanelRows sums, and streams tiles of 8 chunks of both operands past them. Its warps lie
// 2 down by 4 across. Each block leaves a part, and a second kernel adds the parts in order, without atomics.
#include "job_batch.cuh"
#include "conv.h"
#include "tile.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kGradStages = 3, kTileChunks = 8, kPitch = kTileChunks + 1, kSteps = kTileChunks / 2;
constexpr int kAcross = 2;

template <class T>
struct WeightGradArgs {
  Panels rows, depths;
  int groups, blocks_per_job;
  int row_pitch, depth_pitch;  // in a group's gradient
  ChannelChunks<T> columns;
  float* parts;
  bool tf32;

  constexpr int stage_chunks() const { return (rows.height + depths.height) * kPitch; }
};

// A block's rows of one operand.
template <class Source>
struct Operand {
  const Source& source;
  int first_channel, count;

  template <bool kFinish>
  LIT_SHIFT_DEVICE void load(Chunk* rows, const ChunkPosition& pos) const {
    const int column = threadIdx.x % kTileChunks, own = threadIdx.x / kTileChunks;
    // Rows past the count reach only sums that are never stored.
    _Pragma("unroll 1") for (int row = own; row - own % 4 < count; row += kThreads / kTileChunks) {
      Chunk* slot = rows + row * kPitch + column;
      if (kFinish) source.finish(slot, pos, first_channel + row, row < count);
      else source.start(slot, pos, first_channel + row, row < count, column == kTileChunks - 1);
    }
  }
};

template <class T, class Source>
LIT_SHIFT_KERNEL weight_grad_kernel(const __grid_constant__ WeightGradArgs<T> args,
                                    const __grid_constant__ Source row_source,
                                    const __grid_constant__ Planes<T> depth_source) {
  wait_then_start_next();
  int rest = blockIdx.x;
  const int depth_panel = rest % args.depths.count, row_panel = (rest /= args.depths.count) % args.rows.count;
  const int group = (rest /= args.rows.count) % args.groups, rank = rest / args.groups;
  const int first_row = row_panel * args.rows.height, first_depth = depth_panel * args.depths.height;
  const Operand<Source> rows{row_source, group * args.rows.rows + first_row, args.rows.rows_in(row_panel)};
  const Operand<Planes<T>> depths{depth_source, group * args.depths.rows + first_depth,
                                  args.depths.rows_in(depth_panel)};

  // The warps that share a scheduler take different depths, of which narrow layers have few.
  const int warp_row = threadIdx.x / kWarp % 2 * kTile, warp_depth = threadIdx.x / kWarp / 2 * kTile;
  const int down = (rows.count - warp_row + 2 * kTile - 1) / (2 * kTile);
  const int across = (depths.count - warp_depth + kWarpsAcross * kTile - 1) / (kWarpsAcross * kTile);
  Accumulator<T, kDown, kAcross> accumulator;

  const int stages = stages_on(ptx::architecture(), kGradStages), step = args.blocks_per_job * kTileChunks;
  const int end = args.columns.chunks, column = threadIdx.x % kTileChunks, lead = (stages - 1) * step;
  Chunk* ring = &shared<Chunk>();
  // The first turns only start copies.
  int stage = 1;
  for (int chunk = rank * kTileChunks - lead; chunk < end; chunk += step) {
    Chunk *now = ring + stage * args.stage_chunks(), *now_depths = now + args.rows.height * kPitch;
    if (chunk >= 0) {
      wait_for_copies<kGradStages - 2>();
      if (row_source.needs_finish()) rows.template load<true>(now, args.columns[chunk + column]);
      if (depth_source.needs_finish()) depths.template load<true>(now_depths, args.columns[chunk + column]);
      __syncthreads();
    }
    if (chunk + lead < end) {
      Chunk* ahead = ring + (stage ? stage - 1 : stages - 1) * args.stage_chunks();
      const ChunkPosition pos = args.columns[chunk + lead + column];
      rows.template load<false>(ahead, pos);
      depths.template load<false>(ahead + args.rows.height * kPitch, pos);
    }
    commit_copies();
    if (chunk >= 0) {
      const KMajorOperand<T, kPitch, 2 * kTile> a{now + warp_row * kPitch};
      const KMajorOperand<T, kPitch, kWarpsAcross * kTile> b{now_depths + warp_depth * kPitch};
      accumulator.template add<kSteps>(a, down, b, across, kSteps, args.tf32);
    }
    stage = stage + 1 == stages ? 0 : stage + 1;
  }

  const int row = warp_row + threadIdx.x % kWarp / 4, depth = warp_depth + threadIdx.x % 4 * 2;
  float* part = args.parts + (Index(rank) * args.groups + group) * args.rows.rows * args.depths.rows +
                Index(first_row + row) * args.row_pitch + Index(first_depth + depth) * args.depth_pitch;
  LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
    const int below = i / 2 * 2 * kTile + i % 2 * 8;
    if (row + below >= rows.count) break;
    LIT_SHIFT_UNROLL for (int j = 0; j < 4 * kAcross; ++j) {
      const int right = j / 4 * kWarpsAcross * kTile + j / 2 % 2 * 8 + j % 2;
      if (depth + right >= depths.count) break;
      part[Index(below) * args.row_pitch + Index(right) * args.depth_pitch] =
          accumulator.sums[i / 2][j / 4][j / 2 % 2][i % 2 * 2 + j % 2];
    }
  }
}

struct SumJob {
  const float* parts;
  Index count, size;
  float* total;
};

LIT_SHIFT_KERNEL add_parts_kernel(const __grid_constant__ JobBatch<SumJob> batch) {
  wait_then_start_next();
  const SumJob& job = batch.own();
  for (Index i = batch.first(); i < job.size; i += batch.blocks_each * kThreads) {
    float sum = 0;
    _Pragma("unroll 16") for (Index part = 0; part < job.count; ++part) sum += job.parts[part * job.size + i];
    job.total[i] = sum;
  }
}

}  // namespace

template <class T, class Source>
void WeightGrads::add(const WeightView& w, const Source& rows, const Planes<T>& depths, Index batch, float* dw) {
  const Panels row_panels(w.rows), depth_panels(w.depth);
  const ChannelChunks<T> columns(batch, depths.pixels, std::max(rows.gap(), depths.gap()));
  const Index jobs = Index(w.groups) * row_panels.count * depth_panels.count;
  const Index size = Index(w.groups) * w.rows * w.depth;
  const int blocks_per_job = batch ? blocks_for_each_job(jobs, ceil_div(columns.chunks, kTileChunks)) : 0;
  pending_.push_back({Workspace<float>(blocks_per_job * size), blocks_per_job, size, dw});
  const WeightGradArgs<T> args{row_panels, depth_panels, w.groups, blocks_per_job, w.transposed ? 1 : w.depth,
                               w.transposed ? w.rows : 1, columns, pending_.back().parts.at(), tf32_};
  const int chunks = stages_on(device_limits().architecture, kGradStages) * args.stage_chunks();
  launch<kEarly>(weight_grad_kernel<T, Source>, jobs * blocks_per_job, chunks * sizeof(Chunk), args, rows, depths);
  if (pending_.size() == kMaxJobs) finish();
}

void WeightGrads::finish() {
  std::vector<SumJob> jobs;
  Index largest = 0;
  for (const Pending& each : pending_) {
    jobs.push_back({each.parts.at(), each.count, each.size, each.dw});
    largest = std::max(largest, each.size);
  }
  launch_batches(add_parts_kernel, jobs, ceil_div(largest, kThreads));
  pending_.clear();
}

#define INSTANTIATE(T)                                                                                  \
  template void WeightGrads::add(const WeightView&, const Planes<T>&, const Planes<T>&, Index, float*); \
  template void WeightGrads::add(const WeightView&, const ShiftedPlanes<T>&, const Planes<T>&, Index, float*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
