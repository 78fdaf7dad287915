// votes[b][n] = the number of hash tables in which class n shares sample b's bucket; and from those each
// sample's best classes. See `HashTables` for the layout, and `Selection`.
//
// A block takes a sample, and a warp a bucket, whose members are consecutive. The counts are [samples, classes]
// in global memory, for a part of the batch at a time. They are integers, so atomics give the same result each time.
#include "topk.cuh"

namespace lit_shift::cuda {
namespace {

LIT_SHIFT_KERNEL votes_kernel(const CodeLayout layout, const std::int16_t* keys, const HashTables t,
                              const Selection c, Index first, std::int32_t* votes) {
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
  // topk_threshold begins with a barrier.
  const auto key = [&](Index n) { return key_of(votes[n], c.rank(sample, n)); };
  const Key bound = topk_threshold(c.classes, c.num_active, key);
  write_ascending(
      c.classes, c.num_active, [&](Index n) { return key(n) >= bound; }, [](Index n) { return n; },
      c.active + sample * c.num_active);
}

}  // namespace

void select_by_votes(const CodeLayout& layout, const std::int16_t* keys, const HashTables& tables,
                     const Selection& selection) {
  const Index piece = std::min(ceil_div(kMaxWorkspaceBytes, 4 * selection.classes), selection.batch);
  const Workspace<std::int32_t> votes(piece * selection.classes);
  for (Index first = 0; first < selection.batch; first += piece) {
    const Index samples = std::min(piece, selection.batch - first);
    zero(votes.at(), samples * selection.classes);
    launch(votes_kernel, samples, sizeof(TopkMemory), layout, keys, tables, selection, first, votes.at());
  }
}

}  // namespace lit_shift::cuda
