// dw[r][d] = sum over the columns of rows[r][column] * depths[d][column], within each group.
//
// A block keeps up to kSlab x kSlab sums, and streams tiles of 8 chunks of both operands past them.
// Its warps lie 2 down by 4 across. Blocks that share the columns each leave a part, and a second
// kernel adds the parts in order.
#include "batch.cuh"
#include "conv.h"
#include "tile.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kStages = 3, kColumnChunks = 8, kPitch = kColumnChunks + 1, kSteps = kColumnChunks / 2;
constexpr int kDown = kSlab / kTile / 2, kAcross = 2, kWarpsAcross = 4;

template <class T>
struct Correlation {
  Slabs rows, depths;
  int groups, team;
  int row_pitch, depth_pitch;  // in a group's gradient
  Columns<T> columns;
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
  LIT_SHIFT_DEVICE void load(Chunk* rows, const Place& place) const {
    const int column = threadIdx.x % kColumnChunks, own = threadIdx.x / kColumnChunks;
    // Rows past the count reach only sums that are never stored.
    _Pragma("unroll 1") for (int row = own; row - own % 4 < count; row += kThreads / kColumnChunks) {
      Chunk* slot = rows + row * kPitch + column;
      if (kFinish) source.finish(slot, place, first_channel + row, row < count);
      else source.start(slot, place, first_channel + row, row < count, column == kColumnChunks - 1);
    }
  }
};

template <class T, class Source>
LIT_SHIFT_KERNEL weight_grad_kernel(const __grid_constant__ Correlation<T> job,
                                    const __grid_constant__ Source row_source,
                                    const __grid_constant__ Planes<T> depth_source) {
  take_turn();
  int rest = blockIdx.x;
  const int depth_slab = rest % job.depths.count, row_slab = (rest /= job.depths.count) % job.rows.count;
  const int group = (rest /= job.rows.count) % job.groups, member = rest / job.groups;
  const int first_row = row_slab * job.rows.height, first_depth = depth_slab * job.depths.height;
  const Operand<Source> rows{row_source, group * job.rows.rows + first_row, job.rows.rows_in(row_slab)};
  const Operand<Planes<T>> depths{depth_source, group * job.depths.rows + first_depth,
                                  job.depths.rows_in(depth_slab)};

  // The warps that share a scheduler take different depths, of which narrow layers have few.
  const int warp_row = threadIdx.x / kWarp % 2 * kTile, warp_depth = threadIdx.x / kWarp / 2 * kTile;
  const int down = (rows.count - warp_row + 2 * kTile - 1) / (2 * kTile);
  const int across = (depths.count - warp_depth + kWarpsAcross * kTile - 1) / (kWarpsAcross * kTile);
  Accumulator<T, kDown, kAcross> product;

  const int stages = stages_on(ptx::architecture(), kStages), step = job.team * kColumnChunks;
  const int end = job.columns.chunks, column = threadIdx.x % kColumnChunks, lead = (stages - 1) * step;
  Chunk* ring = &shared<Chunk>();
  // The first turns only start copies.
  int stage = 1;
  for (int chunk = member * kColumnChunks - lead; chunk < end; chunk += step) {
    Chunk *now = ring + stage * job.stage_chunks(), *now_depths = now + job.rows.height * kPitch;
    if (chunk >= 0) {
      wait_for_copies<kStages - 2>();
      rows.template load<true>(now, job.columns[chunk + column]);
      __syncthreads();
    }
    if (chunk + lead < end) {
      Chunk* ahead = ring + (stage ? stage - 1 : stages - 1) * job.stage_chunks();
      const Place place = job.columns[chunk + lead + column];
      rows.template load<false>(ahead, place);
      depths.template load<false>(ahead + job.rows.height * kPitch, place);
    }
    commit_copies();
    if (chunk >= 0) {
      const AlongDepth<T, kPitch, 2 * kTile> a{now + warp_row * kPitch};
      const AlongDepth<T, kPitch, kWarpsAcross * kTile> b{now_depths + warp_depth * kPitch};
      product.template add<kSteps>(a, down, b, across, kSteps, job.tf32);
    }
    stage = stage + 1 == stages ? 0 : stage + 1;
  }

  const int row = warp_row + threadIdx.x % kWarp / 4, depth = warp_depth + threadIdx.x % 4 * 2;
  float* part = job.parts + (Index(member) * job.groups + group) * job.rows.rows * job.depths.rows +
                Index(first_row + row) * job.row_pitch + Index(first_depth + depth) * job.depth_pitch;
  LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
    const int below = i / 2 * 2 * kTile + i % 2 * 8;
    if (row + below >= rows.count) break;
    LIT_SHIFT_UNROLL for (int j = 0; j < 4 * kAcross; ++j) {
      const int right = j / 4 * kWarpsAcross * kTile + j / 2 % 2 * 8 + j % 2;
      if (depth + right >= depths.count) break;
      part[Index(below) * job.row_pitch + Index(right) * job.depth_pitch] =
          product.sums[i / 2][j / 4][j / 2 % 2][i % 2 * 2 + j % 2];
    }
  }
}

struct SumJob {
  const float* parts;
  Index count, size;
  float* total;
};

LIT_SHIFT_KERNEL add_parts_kernel(const __grid_constant__ Batch<SumJob> batch) {
  take_turn();
  const SumJob& job = batch.own();
  for (Index i = batch.first(); i < job.size; i += batch.blocks_each * kThreads) {
    float sum = 0;
    _Pragma("unroll 16") for (Index part = 0; part < job.count; ++part) sum += job.parts[part * job.size + i];
    job.total[i] = sum;
  }
}

}  // namespace

template <class T, class Source>
void WeightGrads::add(const Weight& w, const Source& rows, const Planes<T>& depths, Index batch, float* dw) {
  const Slabs row_slabs(w.rows), depth_slabs(w.depth);
  const Columns<T> columns(batch, depths.pixels, Source::kGap);
  const Index jobs = Index(w.groups) * row_slabs.count * depth_slabs.count;
  const Index size = Index(w.groups) * w.rows * w.depth;
  const int team = batch ? team_size(jobs, ceil_div(columns.chunks, kColumnChunks)) : 0;
  pending_.push_back({Scratch<float>(team * size), team, size, dw});
  const Correlation<T> job{row_slabs, depth_slabs, w.groups, team, w.transposed ? 1 : w.depth,
                           w.transposed ? w.rows : 1, columns, pending_.back().parts.at(), tf32_};
  const int chunks = stages_on(limits().architecture, kStages) * job.stage_chunks();
  launch<kEarly>(weight_grad_kernel<T, Source>, jobs * team, chunks * sizeof(Chunk), job, rows, depths);
  if (pending_.size() == kMostJobs) finish();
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

#define INSTANTIATE(T)                                                                              \
  template void WeightGrads::add(const Weight&, const Planes<T>&, const Planes<T>&, Index, float*); \
  template void WeightGrads::add(const Weight&, const Shifted<T>&, const Planes<T>&, Index, float*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
