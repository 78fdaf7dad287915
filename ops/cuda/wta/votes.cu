// Counts each sample's collisions through the hash tables, and keeps its best classes; see `Choice`.
// A block takes a sample, and a warp a bucket. The counts are integers, so atomics repeat.
#include "best.cuh"

namespace lit_shift::cuda {
namespace {

LIT_SHIFT_KERNEL votes_kernel(const CodeLayout layout, const std::int16_t* keys, const Tables t,
                              const Choice c, Index first, std::int32_t* votes) {
  const Index sample = first + blockIdx.x;
  const unsigned classes = c.classes;
  votes += blockIdx.x * c.classes;
  for (Index h = threadIdx.x / kWarp; h < t.hashes; h += kWarps) {
    const int key = keys[layout.at(sample, h)];
    if (key < 0 || key >= t.buckets) continue;
    const std::int32_t* edges = t.starts + h * (t.buckets + 1) + key;
    const unsigned end = min(unsigned(edges[1]), classes);
    for (unsigned i = edges[0] + threadIdx.x % kWarp; i < end; i += kWarp)
      if (const unsigned n = t.members[h * c.classes + i]; n < classes) atomicAdd(votes + n, 1);
  }
  __syncthreads();
  for (Index f = threadIdx.x; f < c.forced_count; f += kThreads)
    if (const Index n = c.forced[sample * c.forced_count + f]; 0 <= n && n < c.classes)
      votes[n] = kForcedScore;
  // bound_of_best begins with a barrier.
  const auto key = [&](Index n) { return key_of(votes[n], c.rank(sample, n)); };
  const Key bound = bound_of_best(c.classes, c.count, key);
  write_rising(
      c.classes, c.count, [&](Index n) { return key(n) >= bound; }, [](Index n) { return n; },
      c.active + sample * c.count);
}

}  // namespace

void select_by_votes(const CodeLayout& layout, const std::int16_t* keys, const Tables& tables,
                     const Choice& choice) {
  const Index piece = std::min(ceil_div(kMostScratch, 4 * choice.classes), choice.batch);
  const Scratch<std::int32_t> votes(piece * choice.classes);
  for (Index first = 0; first < choice.batch; first += piece) {
    const Index samples = std::min(piece, choice.batch - first);
    zero(votes.at(), samples * choice.classes);
    launch(votes_kernel, samples, sizeof(Counters), layout, keys, tables, choice, first, votes.at());
  }
}

}  // namespace lit_shift::cuda
