// A grouped 1x1 convolution, or its input's gradient. Within each group, with a column for each pixel of
// the batch:  out[row][column] = sum over k of weight[row][k] * source[k][column],  and then `Epilogue`.
//
// Layout. Maps are NCHW, and move in the chunks of chunks.cuh. `pack_weights` first rounds the weight to T,
// as row-major [groups, rows, depth], padded with zeros to whole tiles.
//
// Tiling. The layers are narrow, so memory sets the pace. A block keeps a panel of up to kPanelRows rows
// by 16 chunks of columns, and so reads the source once for most layers. It goes from tile to tile through
// one cp.async pipeline, which loads the next tile during this one's stores. Its warps lie 2 down by 4 across.
#include "job_batch.cuh"
#include "conv.h"
#include "tile.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kStages = 4, kDepth = 32, kColumnChunks = 16, kSourcePitch = kColumnChunks + 1;
constexpr int kWarpChunks = kColumnChunks / kWarpsAcross;
// A warp turns its fragments into chunks through a staging tile of its own.
constexpr int kStagingPitch = kWarpChunks + 1, kStagingChunks = kWarps * kTile * kStagingPitch;

template <class T>
constexpr int kWeightPitch = kDepth / kChunk<T> + 1;

struct PackJob {
  const float* from;
  void* to;
  int groups, rows, depth;
  bool transposed;
};

template <class T>
LIT_SHIFT_KERNEL pack_kernel(const __grid_constant__ JobBatch<PackJob> batch) {
  wait_then_start_next();
  const PackJob& job = batch.own();
  const int rows = round_up(job.rows, kTile), depth = round_up(job.depth, kDepth);
  // A warp for each row.
  for (int line = batch.first() / kWarp; line < job.groups * rows; line += batch.blocks_each * kWarps) {
    const int row = line % rows;
    const float* from = job.from + Index(line / rows) * job.rows * job.depth;
    for (int k = threadIdx.x % kWarp; k < depth; k += kWarp) {
      const Index at = job.transposed ? Index(k) * job.rows + row : Index(row) * job.depth + k;
      static_cast<T*>(job.to)[Index(line) * depth + k] = from_float<T>(row < job.rows && k < job.depth ? from[at] : 0);
    }
  }
}

template <class T>
struct GemmArgs {
  const T* weight;
  Panels panels;
  int groups, depth, blocks_per_job;
  ChannelChunks<T> columns;
  Epilogue<T> epilogue;
  PartialSums moments;
  bool tf32;

  constexpr int stage_chunks() const { return kDepth * kSourcePitch + panels.height * kWeightPitch<T>; }
};

// Sums about a row's first value, so that a large mean does not cancel the variance.
struct RowMoments {
  float pivot = 0, sum = 0, squares = 0;

  template <class T>
  LIT_SHIFT_DEVICE void add(FloatChunk<T> x, int count, bool first) {
    if (first) pivot = x[0];
    if (count < kChunk<T>) LIT_SHIFT_EACH_PIXEL(j) x[j] = j < count ? x[j] : pivot;
    LIT_SHIFT_EACH_PIXEL(j) {
      const float excess = x[j] - pivot;
      sum += excess, squares += excess * excess;
    }
  }

  LIT_SHIFT_DEVICE SumPair about_zero(double count) const {
    return {sum + count * pivot, squares + (2.0 * sum + count * pivot) * pivot};
  }
};

// A block's way through its tiles of columns, and through the depth of each.
struct GemmCursor {
  unsigned chunk;  // the tile's first
  int k, stage;
  ChunkPosition pos;  // of the chunk that this thread loads

  template <class T>
  LIT_SHIFT_DEVICE void advance(const GemmArgs<T>& args) {
    stage = stage + 1 == stages_on(ptx::architecture(), kStages) ? 0 : stage + 1;
    if ((k += kDepth) < args.depth) return;
    k = 0, chunk += args.blocks_per_job * kColumnChunks;
    pos = args.columns[chunk + threadIdx.x % kColumnChunks];
  }
};

template <class T, class Source>
struct GemmBlock {
  static constexpr int kAcross = kWarpChunks * kChunk<T> / kTile, kStep = 2 * kChunk<T>;
  const GemmArgs<T>& args;
  const Source& source;
  int panel, group, rank;
  Accumulator<T, kDown, kAcross> accumulator;
  RowMoments moments[kDown][2];
  Index counted = 0;

  static LIT_SHIFT_DEVICE int warp_row() { return threadIdx.x / kWarp / kWarpsAcross * kTile; }
  static LIT_SHIFT_DEVICE int warp_column() { return threadIdx.x / kWarp % kWarpsAcross; }
  LIT_SHIFT_DEVICE int rows() const { return args.panels.rows_in(panel); }
  LIT_SHIFT_DEVICE int down() const { return (rows() - warp_row() + 2 * kTile - 1) / (2 * kTile); }
  LIT_SHIFT_DEVICE int first_channel() const { return group * args.panels.rows + panel * args.panels.height; }

  LIT_SHIFT_DEVICE Chunk* stage(int index) const {
    return &shared<Chunk>() + kStagingChunks + index * args.stage_chunks();
  }

  // Weights that fit in the ring are loaded once, and stay.
  LIT_SHIFT_DEVICE bool weights_stay() const {
    return args.depth <= stages_on(ptx::architecture(), kStages) * kDepth;
  }

  LIT_SHIFT_DEVICE Chunk* weights(const GemmCursor& at) const {
    return stage(weights_stay() ? unsigned(at.k) / kDepth : at.stage) + kDepth * kSourcePitch;
  }

  template <bool kFinish>
  LIT_SHIFT_DEVICE void load_source(const GemmCursor& at) const {
    const int column = threadIdx.x % kColumnChunks;
    LIT_SHIFT_UNROLL for (int first = 0; first < kDepth; first += kThreads / kColumnChunks) {
      if (at.k + first >= args.depth) break;
      const int row = first + threadIdx.x / kColumnChunks, k = at.k + row;
      Chunk* slot = stage(at.stage) + row * kSourcePitch + column;
      if (kFinish) source.finish(slot, at.pos, group * args.depth + k, k < args.depth);
      else source.start(slot, at.pos, group * args.depth + k, k < args.depth, column == kColumnChunks - 1);
    }
  }

  LIT_SHIFT_DEVICE void load_weights(const GemmCursor& at) const {
    constexpr int kRowChunks = kDepth / kChunk<T>;
    const int column = threadIdx.x % kRowChunks, pitch = round_up(args.depth, kDepth);
    const Index first = Index(group) * round_up(args.panels.rows, kTile) + panel * args.panels.height;
    const T* from = args.weight + first * pitch + at.k + column * kChunk<T>;
    _Pragma("unroll 1")
    for (int row = threadIdx.x / kRowChunks; row < round_up(rows(), kTile); row += kThreads / kRowChunks)
      copy_async(weights(at) + row * kWeightPitch<T> + column, from + Index(row) * pitch);
  }

  LIT_SHIFT_DEVICE void start(GemmCursor& at) const {
    if (at.chunk < args.columns.chunks) {
      load_source<false>(at);
      if (!weights_stay() || at.chunk == rank * kColumnChunks) load_weights(at);
      at.advance(args);
    }
    commit_copies();
  }

  LIT_SHIFT_DEVICE void accumulate(const GemmCursor& at) {
    const KMajorOperand<T, kWeightPitch<T>, 2 * kTile> a{weights(at) + warp_row() * kWeightPitch<T>};
    const MnMajorOperand<T, kSourcePitch> b{stage(at.stage) + warp_column() * kWarpChunks};
    const int steps = unsigned(min(args.depth - at.k, kDepth) + kStep - 1) / kStep;
    accumulator.template add<kDepth / kStep>(a, down(), b, kAcross, steps, args.tf32);
  }

  // Moves a row of the fragments of tiles `m` to the warp's tile, and clears it.
  LIT_SHIFT_DEVICE void stage_row(int m, int half, float bias, Chunk* row) {
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
      float* pair = accumulator.sums[m][i / 2][i % 2] + 2 * half;
      const int at = 4 * i + threadIdx.x % 4;
      if constexpr (sizeof(T) == 2) reinterpret_cast<unsigned*>(row)[at] = pack<T>(pair[0] + bias, pair[1] + bias);
      else reinterpret_cast<float2*>(row)[at] = {pair[0] + bias, pair[1] + bias};
      pair[0] = pair[1] = 0;
    }
  }

  LIT_SHIFT_DEVICE void store(unsigned first_chunk) {
    const Epilogue<T>& e = args.epilogue;
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    const ChunkPosition pos = args.columns[first_chunk + warp_column() * kWarpChunks + t];
    Chunk* staged = &shared<Chunk>() + (threadIdx.x / kWarp * kTile + g) * kStagingPitch;
    LIT_SHIFT_UNROLL for (int m = 0; m < kDown; ++m) {
      if (m >= down()) break;
      const int row = 2 * kTile * m + warp_row() + g, channel = first_channel() + row;
      Chunk residuals[2];
      LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
        const bool inside = row + 8 * half < rows();
        if (kAdds && e.residual.data && inside) residuals[half] = e.residual.load(pos, channel + 8 * half);
        stage_row(m, half, !kAdds && e.bias && inside ? e.bias[channel + 8 * half] : 0,
                  staged + 8 * half * kStagingPitch);
      }
      __syncwarp();
      LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
        if (row + 8 * half >= rows() || pos.count <= 0) continue;
        Chunk chunk = staged[8 * half * kStagingPitch + t];
        if (kAdds && e.residual.data) {
          FloatChunk<T> sum(chunk), residual(residuals[half]);
          LIT_SHIFT_EACH_PIXEL(j) sum[j] += residual[j];
          chunk = sum.rounded();
        }
        e.out.store(pos, channel + 8 * half, chunk);
        if (e.collect_stats) moments[m][half].add(FloatChunk<T>(chunk), pos.count, counted == 0);
      }
      __syncwarp();
    }
    counted += max(0, min(pos.count, kChunk<T>));
  }

  // Takes the place of the warps' tiles.
  LIT_SHIFT_DEVICE void store_moments() const {
    auto& parts = shared<SumPair[kPanelRows][kWarpsAcross]>();
    static_assert(sizeof parts <= kStagingChunks * sizeof(Chunk));
    __syncthreads();
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
      if (i / 2 >= down()) break;
      const SumPair own = moments[i / 2][i % 2].about_zero(counted);
      const SumPair sums{warp_reduce<4>(own.first), warp_reduce<4>(own.second)};
      const int row = i / 2 * 2 * kTile + warp_row() + i % 2 * 8 + threadIdx.x % kWarp / 4;
      if (threadIdx.x % 4 == 0) parts[row][warp_column()] = sums;
    }
    __syncthreads();
    if (int(threadIdx.x) >= rows()) return;
    SumPair sums = {};
    LIT_SHIFT_UNROLL for (const SumPair& part : parts[threadIdx.x]) {
      sums.first += part.first, sums.second += part.second;
    }
    args.moments.at(first_channel() + threadIdx.x, rank) = sums;
  }

  // Only a dense source has a residual, and only a shifted one a bias.
  static constexpr bool kAdds = std::is_same_v<Source, Planes<T>>;
};

template <class T, class Source>
LIT_SHIFT_KERNEL gemm_kernel(const __grid_constant__ GemmArgs<T> args, const __grid_constant__ Source source) {
  wait_then_start_next();
  // Panels of the same columns run side by side, and so find the source in L2.
  const int panel = blockIdx.x % args.panels.count, rest = blockIdx.x / args.panels.count;
  GemmBlock<T, Source> block{args, source, panel, rest % args.groups, rest / args.groups};
  const unsigned first = block.rank * kColumnChunks;
  GemmCursor now{first, 0, 0, args.columns[first + threadIdx.x % kColumnChunks]}, ahead = now;
  _Pragma("unroll 1") for (int i = 1; i < stages_on(ptx::architecture(), kStages); ++i) block.start(ahead);
  for (; now.chunk < args.columns.chunks; now.advance(args)) {
    wait_for_copies<kStages - 2>();
    if (source.needs_finish()) block.template load_source<true>(now);
    __syncthreads();
    block.start(ahead);
    block.accumulate(now);
    if (now.k + kDepth >= args.depth) block.store(now.chunk);
  }
  if (args.epilogue.collect_stats) block.store_moments();
}

}  // namespace

template <class T>
std::vector<PackedWeight<T>> pack_weights(const std::vector<WeightView>& weights) {
  std::vector<PackedWeight<T>> packed;
  std::vector<PackJob> jobs;
  Index most_rows = 0;
  for (const WeightView& w : weights) {
    const Index rows = Index(w.groups) * round_up(w.rows, kTile);
    packed.push_back({w, Workspace<T>(rows * round_up(w.depth, kDepth))});
    jobs.push_back({w.values, packed.back().values.at(), w.groups, w.rows, w.depth, w.transposed});
    most_rows = std::max(most_rows, rows);
  }
  launch_batches(pack_kernel<T>, jobs, ceil_div(most_rows, 2 * kWarps));
  return packed;
}

template <class T, class Source>
SumsWorkspace gemm(const PackedWeight<T>& weight, const Source& source, Index batch, const Epilogue<T>& epilogue,
                   bool tf32) {
  const WeightView& w = weight.shape;
  const Panels panels(w.rows);
  const ChannelChunks<T> columns(batch, epilogue.out.pixels, source.gap());
  const Index jobs = Index(w.groups) * panels.count;
  const int blocks_per_job = batch ? blocks_for_each_job(jobs, ceil_div(columns.chunks, kColumnChunks)) : 0;
  SumsWorkspace moments(w.groups * w.rows, epilogue.collect_stats ? blocks_per_job : 0);
  const GemmArgs<T> args{weight.values.at(), panels, w.groups, w.depth, blocks_per_job, columns, epilogue,
                         moments.sums, tf32};
  const int chunks = kStagingChunks + stages_on(device_limits().architecture, kStages) * args.stage_chunks();
  launch<kEarly>(gemm_kernel<T, Source>, jobs * blocks_per_job, chunks * sizeof(Chunk), args, source);
  return moments;
}

#define INSTANTIATE(T)                                                                                    \
  template std::vector<PackedWeight<T>> pack_weights(const std::vector<WeightView>&);                     \
  template SumsWorkspace gemm(const PackedWeight<T>&, const Planes<T>&, Index, const Epilogue<T>&, bool); \
  template SumsWorkspace gemm(const PackedWeight<T>&, const ShiftedPlanes<T>&, Index, const Epilogue<T>&, bool);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
