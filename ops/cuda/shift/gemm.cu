// out[row][column] = sum over k of weight[row][k] * source[k][column], within each group; a column is
// a pixel of the batch.
//
// The layers are narrow, so memory sets the pace. A block keeps up to kSlab rows of a tile of 16
// chunks of columns, and so reads the source once for most layers. It goes from tile to tile through
// one pipeline, which loads the next tile during this one's stores. Its warps lie 2 down by 4 across.
#include "batch.cuh"
#include "conv.h"
#include "tile.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kStages = 4, kDepth = 32, kColumnChunks = 16, kSourcePitch = kColumnChunks + 1;
constexpr int kDown = kSlab / kTile / 2, kWarpsAcross = 4, kWarpChunks = kColumnChunks / kWarpsAcross;
// A warp turns its fragments into chunks through a tile of its own.
constexpr int kTurnPitch = kWarpChunks + 1, kTurnChunks = kWarps * kTile * kTurnPitch;

template <class T>
constexpr int kWeightPitch = kDepth / kChunk<T> + 1;

struct PackJob {
  const float* from;
  void* to;
  int groups, rows, depth;
  bool transposed;
};

template <class T>
LIT_SHIFT_KERNEL pack_kernel(const __grid_constant__ Batch<PackJob> batch) {
  take_turn();
  const PackJob& job = batch.own();
  const int rows = round_up(job.rows, kTile), depth = round_up(job.depth, kDepth);
  // A warp for each row.
  for (int line = batch.first() / kWarp; line < job.groups * rows; line += batch.blocks_each * kWarps) {
    const int row = line % rows;
    const float* from = job.from + Index(line / rows) * job.rows * job.depth;
    for (int k = threadIdx.x % kWarp; k < depth; k += kWarp) {
      const Index at = job.transposed ? Index(k) * job.rows + row : Index(row) * job.depth + k;
      static_cast<T*>(job.to)[Index(line) * depth + k] = narrow<T>(row < job.rows && k < job.depth ? from[at] : 0);
    }
  }
}

template <class T>
struct Gemm {
  const T* weight;
  Slabs slabs;
  int groups, depth, team;
  Columns<T> columns;
  Epilogue<T> epilogue;
  PartialSums moments;
  bool tf32;

  constexpr int stage_chunks() const { return kDepth * kSourcePitch + slabs.height * kWeightPitch<T>; }
};

// Sums about a row's first value, so that a large mean does not cancel the variance.
struct Moments {
  float pivot = 0, sum = 0, squares = 0;

  template <class T>
  LIT_SHIFT_DEVICE void add(Values<T> x, int count, bool first) {
    if (first) pivot = x[0];
    if (count < kChunk<T>) LIT_SHIFT_EACH_PIXEL(j) x[j] = j < count ? x[j] : pivot;
    LIT_SHIFT_EACH_PIXEL(j) {
      const float excess = x[j] - pivot;
      sum += excess, squares += excess * excess;
    }
  }

  LIT_SHIFT_DEVICE Sums about_zero(double count) const {
    return {sum + count * pivot, squares + (2.0 * sum + count * pivot) * pivot};
  }
};

// A block's way through its tiles of columns, and through the depth of each.
struct Cursor {
  unsigned chunk;  // the tile's first
  int k, stage;
  Place place;  // of the chunk that this thread loads

  template <class T>
  LIT_SHIFT_DEVICE void advance(const Gemm<T>& job) {
    stage = stage + 1 == stages_on(ptx::architecture(), kStages) ? 0 : stage + 1;
    if ((k += kDepth) < job.depth) return;
    k = 0, chunk += job.team * kColumnChunks;
    place = job.columns[chunk + threadIdx.x % kColumnChunks];
  }
};

template <class T, class Source>
struct Worker {
  static constexpr int kAcross = kWarpChunks * kChunk<T> / kTile, kStep = 2 * kChunk<T>;
  const Gemm<T>& job;
  const Source& source;
  int slab, group, member;
  Accumulator<T, kDown, kAcross> product;
  Moments moments[kDown][2];
  Index counted = 0;

  static LIT_SHIFT_DEVICE int warp_row() { return threadIdx.x / kWarp / kWarpsAcross * kTile; }
  static LIT_SHIFT_DEVICE int warp_column() { return threadIdx.x / kWarp % kWarpsAcross; }
  LIT_SHIFT_DEVICE int rows() const { return job.slabs.rows_in(slab); }
  LIT_SHIFT_DEVICE int down() const { return (rows() - warp_row() + 2 * kTile - 1) / (2 * kTile); }
  LIT_SHIFT_DEVICE int first_channel() const { return group * job.slabs.rows + slab * job.slabs.height; }

  LIT_SHIFT_DEVICE Chunk* stage(int index) const {
    return &shared<Chunk>() + kTurnChunks + index * job.stage_chunks();
  }

  // Weights that fit in the ring are loaded once, and stay.
  LIT_SHIFT_DEVICE bool weights_stay() const {
    return job.depth <= stages_on(ptx::architecture(), kStages) * kDepth;
  }

  LIT_SHIFT_DEVICE Chunk* weights(const Cursor& at) const {
    return stage(weights_stay() ? unsigned(at.k) / kDepth : at.stage) + kDepth * kSourcePitch;
  }

  template <bool kFinish>
  LIT_SHIFT_DEVICE void load_source(const Cursor& at) const {
    const int column = threadIdx.x % kColumnChunks;
    LIT_SHIFT_UNROLL for (int first = 0; first < kDepth; first += kThreads / kColumnChunks) {
      if (at.k + first >= job.depth) break;
      const int row = first + threadIdx.x / kColumnChunks, k = at.k + row;
      Chunk* slot = stage(at.stage) + row * kSourcePitch + column;
      if (kFinish) source.finish(slot, at.place, group * job.depth + k, k < job.depth);
      else source.start(slot, at.place, group * job.depth + k, k < job.depth, column == kColumnChunks - 1);
    }
  }

  LIT_SHIFT_DEVICE void load_weights(const Cursor& at) const {
    constexpr int kRowChunks = kDepth / kChunk<T>;
    const int column = threadIdx.x % kRowChunks, pitch = round_up(job.depth, kDepth);
    const Index first = Index(group) * round_up(job.slabs.rows, kTile) + slab * job.slabs.height;
    const T* from = job.weight + first * pitch + at.k + column * kChunk<T>;
    _Pragma("unroll 1")
    for (int row = threadIdx.x / kRowChunks; row < round_up(rows(), kTile); row += kThreads / kRowChunks)
      copy_async(weights(at) + row * kWeightPitch<T> + column, from + Index(row) * pitch);
  }

  LIT_SHIFT_DEVICE void start(Cursor& at) const {
    if (at.chunk < job.columns.chunks) {
      load_source<false>(at);
      if (!weights_stay() || at.chunk == member * kColumnChunks) load_weights(at);
      at.advance(job);
    }
    commit_copies();
  }

  LIT_SHIFT_DEVICE void multiply(const Cursor& at) {
    const AlongDepth<T, kWeightPitch<T>, 2 * kTile> a{weights(at) + warp_row() * kWeightPitch<T>};
    const AcrossDepth<T, kSourcePitch> b{stage(at.stage) + warp_column() * kWarpChunks};
    const int steps = unsigned(min(job.depth - at.k, kDepth) + kStep - 1) / kStep;
    product.template add<kDepth / kStep>(a, down(), b, kAcross, steps, job.tf32);
  }

  // Moves a row of the fragments of tiles `m` to the warp's tile, and clears it.
  LIT_SHIFT_DEVICE void turn(int m, int half, float bias, Chunk* row) {
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
      float* pair = product.sums[m][i / 2][i % 2] + 2 * half;
      const int at = 4 * i + threadIdx.x % 4;
      if constexpr (sizeof(T) == 2) reinterpret_cast<unsigned*>(row)[at] = pack<T>(pair[0] + bias, pair[1] + bias);
      else reinterpret_cast<float2*>(row)[at] = {pair[0] + bias, pair[1] + bias};
      pair[0] = pair[1] = 0;
    }
  }

  LIT_SHIFT_DEVICE void store(unsigned first_chunk) {
    const Epilogue<T>& e = job.epilogue;
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    const Place place = job.columns[first_chunk + warp_column() * kWarpChunks + t];
    Chunk* turned = &shared<Chunk>() + (threadIdx.x / kWarp * kTile + g) * kTurnPitch;
    LIT_SHIFT_UNROLL for (int m = 0; m < kDown; ++m) {
      if (m >= down()) break;
      const int row = 2 * kTile * m + warp_row() + g, channel = first_channel() + row;
      Chunk addends[2];
      LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
        const bool inside = row + 8 * half < rows();
        if (kAdds && e.addend.data && inside) addends[half] = e.addend.load(place, channel + 8 * half);
        turn(m, half, !kAdds && e.bias && inside ? e.bias[channel + 8 * half] : 0, turned + 8 * half * kTurnPitch);
      }
      __syncwarp();
      LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
        if (row + 8 * half >= rows() || place.count <= 0) continue;
        Chunk chunk = turned[8 * half * kTurnPitch + t];
        if (kAdds && e.addend.data) {
          Values<T> sum(chunk), addend(addends[half]);
          LIT_SHIFT_EACH_PIXEL(j) sum[j] += addend[j];
          chunk = sum.rounded();
        }
        e.out.store(place, channel + 8 * half, chunk);
        if (e.measure) moments[m][half].add(Values<T>(chunk), place.count, counted == 0);
      }
      __syncwarp();
    }
    counted += max(0, min(place.count, kChunk<T>));
  }

  // Takes the place of the warps' tiles.
  LIT_SHIFT_DEVICE void store_moments() const {
    auto& parts = shared<Sums[kSlab][kWarpsAcross]>();
    static_assert(sizeof parts <= kTurnChunks * sizeof(Chunk));
    __syncthreads();
    LIT_SHIFT_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
      if (i / 2 >= down()) break;
      const Sums own = moments[i / 2][i % 2].about_zero(counted);
      const Sums sums{across_lanes<4>(own.first), across_lanes<4>(own.second)};
      const int row = i / 2 * 2 * kTile + warp_row() + i % 2 * 8 + threadIdx.x % kWarp / 4;
      if (threadIdx.x % 4 == 0) parts[row][warp_column()] = sums;
    }
    __syncthreads();
    if (int(threadIdx.x) >= rows()) return;
    Sums sums = {};
    LIT_SHIFT_UNROLL for (const Sums& part : parts[threadIdx.x]) sums.first += part.first, sums.second += part.second;
    job.moments.at(first_channel() + threadIdx.x, member) = sums;
  }

  // Only a dense source has an addend, and only a shifted one a bias.
  static constexpr bool kAdds = std::is_same_v<Source, Planes<T>>;
};

template <class T, class Source>
LIT_SHIFT_KERNEL gemm_kernel(const __grid_constant__ Gemm<T> job, const __grid_constant__ Source source) {
  take_turn();
  // Slabs of the same columns run side by side, and so find the source in L2.
  const int slab = blockIdx.x % job.slabs.count, rest = blockIdx.x / job.slabs.count;
  Worker<T, Source> worker{job, source, slab, rest % job.groups, rest / job.groups};
  const unsigned first = worker.member * kColumnChunks;
  Cursor now{first, 0, 0, job.columns[first + threadIdx.x % kColumnChunks]}, ahead = now;
  _Pragma("unroll 1") for (int i = 1; i < stages_on(ptx::architecture(), kStages); ++i) worker.start(ahead);
  for (; now.chunk < job.columns.chunks; now.advance(job)) {
    wait_for_copies<kStages - 2>();
    worker.template load_source<true>(now);
    __syncthreads();
    worker.start(ahead);
    worker.multiply(now);
    if (now.k + kDepth >= job.depth) worker.store(now.chunk);
  }
  if (job.epilogue.measure) worker.store_moments();
}

}  // namespace

template <class T>
std::vector<Packed<T>> pack_weights(const std::vector<Weight>& weights) {
  std::vector<Packed<T>> packed;
  std::vector<PackJob> jobs;
  Index most_rows = 0;
  for (const Weight& w : weights) {
    const Index rows = Index(w.groups) * round_up(w.rows, kTile);
    packed.push_back({w, Scratch<T>(rows * round_up(w.depth, kDepth))});
    jobs.push_back({w.values, packed.back().values.at(), w.groups, w.rows, w.depth, w.transposed});
    most_rows = std::max(most_rows, rows);
  }
  launch_batches(pack_kernel<T>, jobs, ceil_div(most_rows, 2 * kWarps));
  return packed;
}

template <class T, class Source>
SumsWorkspace gemm(const Packed<T>& weight, const Source& source, Index batch, const Epilogue<T>& epilogue,
                   bool tf32) {
  const Weight& w = weight.shape;
  const Slabs slabs(w.rows);
  const Columns<T> columns(batch, epilogue.out.pixels, Source::kGap);
  const Index jobs = Index(w.groups) * slabs.count;
  const int team = batch ? team_size(jobs, ceil_div(columns.chunks, kColumnChunks)) : 0;
  SumsWorkspace moments(w.groups * w.rows, epilogue.measure ? team : 0);
  const Gemm<T> job{weight.values.at(), slabs, w.groups, w.depth, team, columns, epilogue, moments.sums, tf32};
  const int chunks = kTurnChunks + stages_on(limits().architecture, kStages) * job.stage_chunks();
  launch<kEarly>(gemm_kernel<T, Source>, jobs * team, chunks * sizeof(Chunk), job, source);
  return moments;
}

#define INSTANTIATE(T)                                                                              \
  template std::vector<Packed<T>> pack_weights(const std::vector<Weight>&);                         \
  template SumsWorkspace gemm(const Packed<T>&, const Planes<T>&, Index, const Epilogue<T>&, bool); \
  template SumsWorkspace gemm(const Packed<T>&, const Shifted<T>&, Index, const Epilogue<T>&, bool);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
