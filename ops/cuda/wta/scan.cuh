// Scores tiles of classes on int8 tensor cores; lookup.cuh has the product and the layouts.
//
// A warp keeps 32 samples' levels in 128 registers, so only codes are read as the block goes through
// its tiles. The block turns them into counts in shared memory. A step multiplies one buffer, counts
// into the next and clears the third, behind one barrier. Half of the warps multiply first and the
// others last, so that the tensor cores have work throughout.
#pragma once

#include "../instructions.cuh"
#include "lookup.cuh"

namespace lit_shift::cuda {

struct TileBuffer {
  Words<16> counts[(kDepth / 16 + 1) * kTileClasses];
  Words<8> terms[3][4][4];  // gains, priors and the classes' hashes, by i and g / 2
};

struct ScanMemory {
  TileBuffer buffers[3];
  SampleState samples[kBlockSamples];
  unsigned found[kBlockSamples];
};
static_assert(sizeof(ScanMemory) <= 64 << 10);

// A thread's sums, less the expected sum. Number 8*r + 2*i + e is for the warp's sample 8*r + lane / 4, and
// the tile's class i, g = lane % 4 * 2 + e.
struct TileSums {
  int fragments[2][4][4];

  LIT_SHIFT_DEVICE int& operator[](unsigned n) {
    return fragments[n / 16][n / 2 % 4][n / 8 % 2 * 2 + n % 2];
  }

  // Number first + n % kCount. As an index, an n that is known only at run time would move the sums
  // out of the registers.
  template <unsigned kCount>
  LIT_SHIFT_DEVICE int select(unsigned first, unsigned n) {
    if constexpr (kCount == 1) {
      return (*this)[first];
    } else {
      const int low = select<kCount / 2>(first, n), high = select<kCount / 2>(first + kCount / 2, n);
      return n & kCount / 2 ? high : low;
    }
  }
};

// A float estimate rules out nearly all classes. Truncation and rounding leave a score less than
// kSlack above it, unless a term was raised to -kMaxTerm. While the sum's term stays within
// kSafeTerm, such a score is at most -kSafeTerm. So a higher threshold is safe to test on the estimate.
constexpr float kSlack = 128, kSafeTerm = kMaxTerm / 2;

// Twice `Sampling::noise`'s float. A product is odd, so the subtraction drops the same bit as the shift.
LIT_SHIFT_DEVICE unsigned uniform_bits(unsigned product) { return __float_as_uint(float(product - 1)); }

// The noise is at most kNoiseOrigin - 2 * noise_steps(bits), which spares a second conversion.
constexpr std::int32_t kNoiseOrigin = Sampling::kNoiseOfZero + Sampling::kLog2Unit + (1 << 24);
LIT_SHIFT_DEVICE float noise_steps(unsigned bits) {
  return __uint_as_float(__funnelshift_r(bits, 0x4b, 8));  // 2^23 + bits / 256
}

// A step's place: its tile, its depth step, and that depth step's first code and slab.
struct ScanCursor {
  unsigned tile, depth_step, code, slab;
};

// One thread's part in a scan. With kSurvey it writes `group_keys`, and otherwise `lists`.
// kOneStep spares a tile's only depth step the cursor's arithmetic, and has kDraws say whether it samples.
template <bool kSurvey, bool kOneStep, bool kDraws>
struct Scanner {
  const LookupArgs& args;
  ScanMemory& memory;
  const unsigned warp, part, first_sample;
  unsigned levels[2][kDepth / 32][4];
  TileSums sums;
  unsigned fetched[2] = {}, fetched_term = 0;
  int expected_sum[4];
  float scale[4], threshold[4];  // the scale is that of the gains under sampling, and else of the priors
  float noisy_threshold[4];
  unsigned hash[4], cap_bits[4];
  unsigned unfiltered = 0;  // bits for the sums' numbers

  LIT_SHIFT_DEVICE bool draws() const { return kOneStep ? kDraws : args.sampling.num_sampled > 0; }
  static LIT_SHIFT_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
  // A thread counts this code of a depth step and the next, for the classes g = lane % 8.
  static LIT_SHIFT_DEVICE unsigned own_code() { return threadIdx.x / 8 * 2; }
  LIT_SHIFT_DEVICE unsigned own_sample(unsigned r) const {
    return warp * kWarpSamples + 8 * r + lane() / 4;
  }

  LIT_SHIFT_DEVICE ScanCursor after(ScanCursor at) const {
    const CountColumns& columns = args.columns;
    if (kOneStep || at.depth_step + 1 == columns.depth_steps)
      return {at.tile + args.parts * (kSurvey ? args.stride : 1), 0, 0, 0};
    const unsigned code = at.code + columns.step_codes;
    if (code >= unsigned(args.layout.codes_per_row)) return {at.tile, at.depth_step + 1, 0, at.slab + 1};
    return {at.tile, at.depth_step + 1, code, at.slab + !columns.by_coordinate};
  }

  LIT_SHIFT_DEVICE unsigned codes_at(ScanCursor at) const {
    const unsigned left = unsigned(args.layout.codes_per_row) - at.code;
    return kOneStep ? left : min(args.columns.step_codes, left);
  }

  LIT_SHIFT_DEVICE void load_samples() {
    LIT_SHIFT_UNROLL for (int r = 0; r < 4; ++r) {
      const SampleState& sample = memory.samples[own_sample(r)];
      const Quantizer& q = sample.quantizer;
      expected_sum[r] = q.expected_sum, scale[r] = draws() ? q.gain_scale : q.prior_scale, hash[r] = sample.hash;
      threshold[r] = float(score_of(sample.thresholds[kByScore])) - kSlack;
      const Index key = score_of(sample.thresholds[kWithNoise]), noise_cap = args.sampling.noise_cap;
      noisy_threshold[r] = float(key - kNoiseOrigin - Index(kSlack));
      // Where the threshold is itself a capped key, it takes more noise than `noise_cap` to reach it.
      const Index enough = min(max(noise_cap + 1, key - Sampling::kCappedScore), Index{Sampling::kNoiseOfZero});
      cap_bits[r] = (Sampling::kNoiseOfZero + Sampling::kLog2Unit + 1 - enough) << 7;
      unfiltered |= threshold[r] > -kSafeTerm && (!draws() || noisy_threshold[r] > -kSafeTerm) ? 0 : 0xffu << 8 * r;
    }
  }

  LIT_SHIFT_DEVICE void load_levels(unsigned slab) {
    const std::uint8_t* from =
        args.levels + slab * args.slab_bytes() + level_offset(first_sample + warp * kWarpSamples, 0);
    LIT_SHIFT_UNROLL for (int m = 0; m < 2; ++m) {
      LIT_SHIFT_UNROLL for (int k = 0; k < kDepth / 32; ++k) {
        const auto four = reinterpret_cast<const Words<16>*>(from + level_offset(16 * m, 32 * k))[lane()];
        LIT_SHIFT_UNROLL for (int word = 0; word < 4; ++word) levels[m][k][word] = four.words[word];
      }
    }
  }

  // Starts the loads for the next call of `count`. Past the end, it takes the last tile again.
  LIT_SHIFT_DEVICE void fetch(ScanCursor at) {
    const unsigned tile = min(at.tile, args.tiles - 1);
    const auto* words = reinterpret_cast<const unsigned*>(args.codes) +
                        std::uint64_t(tile / 2) * (unsigned(args.layout.codes_per_row) * 16) +
                        ((at.code + own_code()) * 16 + tile % 2 * 8 + lane() % 8);
    LIT_SHIFT_UNROLL for (int c = 0; c < 2; ++c) {
      if (own_code() + c < codes_at(at)) fetched[c] = words[16 * c];
    }
    if (warp < 2) {
      const unsigned label = class_in_tile(tile, lane() / 8, lane() % 8);
      const float* terms = warp ? args.terms.prior : args.terms.gain;
      fetched_term = __float_as_uint(terms[min(label, unsigned(args.selection.classes) - 1)]);
    }
  }

  LIT_SHIFT_DEVICE void count(ScanCursor at, TileBuffer& buffer) {
    auto* terms = reinterpret_cast<unsigned*>(buffer.terms);
    if (warp < 2) terms[threadIdx.x] = fetched_term;
    if (warp == 2 && draws())
      terms[threadIdx.x] = Sampling::odd_hash(class_in_tile(at.tile, lane() / 8, lane() % 8));
    if (own_code() >= codes_at(at)) return;
    // Byte i of `places` is the low byte of a winner's place in the table, and `row` has the others.
    const unsigned row = at.depth_step * kTableSize + threadIdx.x / 8 * 16;
    unsigned bits[4][4];
    LIT_SHIFT_UNROLL for (int s = 0; s < 4; ++s) {
      const unsigned places = (fetched[s / 2] >> s % 2 * 4 & 0x0f0f0f0f) | row % 256 * 0x01010101;
      LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
        bits[s][i] = (args.tables + __byte_perm(places, row, 0x7650 + i))[s * kTableSize / 4];
      }
    }
    auto* counts = reinterpret_cast<std::uint8_t*>(buffer.counts + lane() % 8);
    LIT_SHIFT_UNROLL for (int n = 0; n < 16; ++n) {
      const unsigned bit = bits[n / 4][n % 4];
      atomicAdd(reinterpret_cast<unsigned*>(counts + bit / 32) + n % 4 * 32, __funnelshift_l(0, 1, bit));
    }
  }

  LIT_SHIFT_DEVICE void clear(TileBuffer& buffer) {
    LIT_SHIFT_UNROLL for (unsigned k = 0; k < kDepth; k += 128) buffer.counts[2 * k + threadIdx.x] = {};
  }

  // While buffer `current` is multiplied, this readies the other two.
  LIT_SHIFT_DEVICE void prepare(ScanCursor next, ScanCursor later, int current) {
    count(next, memory.buffers[current == 2 ? 0 : current + 1]), fetch(later);
    clear(memory.buffers[current == 0 ? 2 : current - 1]);
  }

  LIT_SHIFT_DEVICE void reset_sums() {
    LIT_SHIFT_UNROLL for (int n = 0; n < 32; ++n) sums[n] = -expected_sum[n / 8];
  }

  LIT_SHIFT_DEVICE void accumulate(const TileBuffer& buffer) {
    // Matrices 0 and 1 are a step's columns for one i, and 2 and 3 for the next.
    const Words<16>* rows = buffer.counts + lane() / 8 % 2 * kTileClasses + lane() / 16 * 8 + lane() % 8;
    unsigned counts[2][2][4];
    load_matrices(counts[0][0], rows), load_matrices(counts[0][1], rows + 16);
    LIT_SHIFT_UNROLL for (unsigned k = 0; k < kDepth / 32; ++k) {
      if (k % 4 == 0 && k && 32 * k >= args.columns.count) break;
      if (k + 1 < kDepth / 32) {
        rows += 2 * kTileClasses;
        load_matrices(counts[(k + 1) % 2][0], rows), load_matrices(counts[(k + 1) % 2][1], rows + 16);
      }
      LIT_SHIFT_UNROLL for (int n = 0; n < 8; ++n) {
        const int m = n / 4, i = n % 4;
        const auto& b = counts[k % 2][i / 2];
        mma<std::uint8_t>(sums.fragments[m][i], levels[m][k], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }

  struct Scored {
    unsigned label, hash;
    std::int32_t score;
  };

  // The class of sum number n, with its exact score.
  LIT_SHIFT_DEVICE Scored exact(unsigned tile, const TileBuffer& buffer, unsigned n, int sum) const {
    const unsigned i = n / 2 % 4, g = lane() % 4 * 2 + n % 2;
    const unsigned* terms = reinterpret_cast<const unsigned*>(buffer.terms) + 8 * i + g;
    const Quantizer& q = memory.samples[own_sample(n / 8)].quantizer;
    const Quantizer centred{0, 0, draws() ? q.gain_scale : 1, draws() ? 1 : q.prior_scale};
    return {class_in_tile(tile, i, g), terms[2 * kTileClasses],
            centred.score(sum, __uint_as_float(terms[0]), __uint_as_float(terms[kTileClasses]))};
  }

  struct GroupTerms {
    float gain[kGroup], prior[kGroup];
    unsigned hash[kGroup];
  };

  static LIT_SHIFT_DEVICE GroupTerms terms_in(const TileBuffer& buffer) {
    GroupTerms terms;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
      const Words<8> gains = buffer.terms[0][i][lane() % 4], priors = buffer.terms[1][i][lane() % 4];
      const Words<8> hashes = buffer.terms[2][i][lane() % 4];
      LIT_SHIFT_UNROLL for (int e = 0; e < 2; ++e) {
        terms.gain[2 * i + e] = __uint_as_float(gains.words[e]);
        terms.prior[2 * i + e] = __uint_as_float(priors.words[e]);
        terms.hash[2 * i + e] = hashes.words[e];
      }
    }
    return terms;
  }

  // Of each group, the key of the class whose estimate is highest. Its number rides in the low bits.
  template <Ranking kRanking>
  LIT_SHIFT_DEVICE void keep_best(unsigned tile, const TileBuffer& buffer) {
    const GroupTerms terms = terms_in(buffer);
    const unsigned group = tile / args.stride * (kTileClasses / kGroup) + lane() % 4;
    LIT_SHIFT_UNROLL for (int r = 0; r < 4; ++r) {
      const float gain_scale = draws() ? scale[r] : 1, prior_scale = draws() ? 1 : scale[r];
      float best = -INFINITY;
      LIT_SHIFT_UNROLL for (int n = 0; n < kGroup; ++n) {
        float estimate = fmaf(sums[8 * r + n] * terms.gain[n], gain_scale, terms.prior[n] * prior_scale);
        if constexpr (kRanking == kWithNoise) {
          const std::int32_t noise = Sampling::noise(hash[r] * terms.hash[n]);
          estimate = noise + (noise > args.sampling.noise_cap ? Sampling::kCappedScore : estimate);
        }
        best = fmaxf(best, __uint_as_float((__float_as_uint(estimate) & ~7u) | n));
      }
      const unsigned n = __float_as_uint(best) % kGroup, own = own_sample(r);
      const Scored c = exact(tile, buffer, 8 * r + n, sums.select<kGroup>(8 * r, n));
      Key key = args.key(memory.samples[own], c.label, c.score);
      if constexpr (kRanking == kWithNoise) key = args.with_noise(memory.samples[own], c.hash, key);
      if (first_sample + own < args.batch)
        args.group_keys[((first_sample + own) * args.rankings() + kRanking) * args.groups() + group] =
            c.label < unsigned(args.selection.classes) ? key : 0;
    }
  }

  // Bits for the sums whose estimates lie below the threshold.
  LIT_SHIFT_DEVICE unsigned ruled_out(const GroupTerms& terms) {
    float gains = 0;
    LIT_SHIFT_UNROLL for (int n = 0; n < kGroup; ++n) gains += fabsf(terms.gain[n]);
    unsigned below[2] = {};
    LIT_SHIFT_UNROLL for (int n = 31; n >= 0; --n) {
      const float rest = fmaf(terms.prior[n % 8], scale[n / 8], -threshold[n / 8]);
      const float lead = fmaf(float(sums[n]), terms.gain[n % 8], rest);
      below[n / 16] = __funnelshift_l(__float_as_uint(lead), below[n / 16], 1);
    }
    const bool safe = gains * float(kLevels * int(args.windows.sections)) <= kSafeTerm;
    return safe ? below[0] | below[1] << 16 : 0;
  }

  // The same for both rankings: noise lowers a class's threshold, and enough of it passes any score. Here it
  // is the priors that must stay within kSafeTerm. They have no scale, so they can be raised as their terms are.
  LIT_SHIFT_DEVICE unsigned ruled_out_with_noise(const GroupTerms& terms) {
    float highest = 0;
    unsigned passed[2] = {};
    LIT_SHIFT_UNROLL for (int n = 0; n < kGroup; ++n) {
      const float prior = fmaxf(terms.prior[n], -kMaxTerm);
      highest = fmaxf(highest, prior);
      LIT_SHIFT_UNROLL for (int r = 0; r < 4; ++r) {
        const float estimate = fmaf(sums[8 * r + n] * terms.gain[n], scale[r], prior);
        const unsigned bits = uniform_bits(hash[r] * terms.hash[n]);
        const float lowered = fminf(threshold[r], fmaf(noise_steps(bits), 2, noisy_threshold[r]));
        if ((estimate >= lowered) | (bits < cap_bits[r])) passed[r % 2] |= 1u << (8 * r + n);
      }
    }
    return highest <= kSafeTerm ? ~(passed[0] | passed[1]) : 0;
  }

  LIT_SHIFT_DEVICE void keep_candidates(unsigned tile, const TileBuffer& buffer) {
    const GroupTerms terms = terms_in(buffer);
    const unsigned skipped = draws() ? ruled_out_with_noise(terms) : ruled_out(terms);
    for (unsigned left = ~skipped | unfiltered; left; left &= left - 1) {
      const unsigned n = __ffs(left) - 1, own = own_sample(n / 8);
      const SampleState& sample = memory.samples[own];
      const Scored c = exact(tile, buffer, n, sums.select<32>(0, n));
      const Key key = args.key(sample, c.label, c.score);
      bool reaches = key >= sample.thresholds[kByScore];
      if (draws()) reaches |= args.with_noise(sample, c.hash, key) >= sample.thresholds[kWithNoise];
      if (reaches && c.label < unsigned(args.selection.classes))
        if (const unsigned slot = atomicAdd(memory.found + own, 1u); slot < args.capacity)
          args.lists[((first_sample + own) * args.parts + part) * args.capacity + slot] = {c.label, c.score};
    }
  }

  LIT_SHIFT_DEVICE void keep(unsigned tile, const TileBuffer& buffer) {
    if constexpr (kSurvey) {
      keep_best<kByScore>(tile, buffer);
      if (draws()) keep_best<kWithNoise>(tile, buffer);
    } else {
      keep_candidates(tile, buffer);
    }
  }
};

template <bool kSurvey, bool kOneStep, bool kDraws = false>
__global__ void __launch_bounds__(kThreads, 1) scan_kernel(const __grid_constant__ LookupArgs args) {
  // Neighbouring blocks take the same classes, and so find their codes in L2.
  const unsigned sample_blocks = gridDim.x / args.parts, part = blockIdx.x / sample_blocks;
  const unsigned first_sample = blockIdx.x % sample_blocks * kBlockSamples;
  const unsigned sample = first_sample + threadIdx.x;
  // The shuffle tells the compiler that a warp's lanes branch alike.
  const unsigned warp = __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0);
  const bool multiplies = first_sample + warp * kWarpSamples < args.batch, late = warp >= kWarps / 2;
  auto& memory = shared<ScanMemory>();
  Scanner<kSurvey, kOneStep, kDraws> scan{args, memory, warp, part, first_sample};

  ScanCursor now{part * (kSurvey ? args.stride : 1), 0, 0, 0}, next = scan.after(now);
  scan.fetch(now);
  if (multiplies) scan.load_levels(0);
  // No class reaches the threshold of a sample that is not there.
  memory.samples[threadIdx.x] = sample < args.batch ? args.samples[sample] : SampleState{{}, 0, 0, {kNever, kNever}};
  memory.found[threadIdx.x] = 0;
  scan.clear(memory.buffers[0]), scan.clear(memory.buffers[1]);
  __syncthreads();
  scan.load_samples(), scan.count(now, memory.buffers[0]), scan.fetch(next);
  __syncthreads();

  for (int current = 0; now.tile < args.tiles; current = current == 2 ? 0 : current + 1) {
    const ScanCursor later = scan.after(next);
    const TileBuffer& buffer = memory.buffers[current];
    if (late) scan.prepare(next, later, current);
    if (multiplies) {
      if (now.depth_step == 0) scan.reset_sums();
      scan.accumulate(buffer);
      if (next.slab != now.slab) scan.load_levels(next.slab);
      if (!late && next.depth_step == 0) scan.keep(now.tile, buffer);
    }
    if (!late) scan.prepare(next, later, current);
    __syncthreads();
    // The next step clears this buffer's counts, but leaves its terms.
    if (late && multiplies && next.depth_step == 0) scan.keep(now.tile, buffer);
    now = next, next = later;
  }
  __syncthreads();
  if (!kSurvey && sample < args.batch) args.found[sample * args.parts + part] = memory.found[threadIdx.x];
}

}  // namespace lit_shift::cuda
