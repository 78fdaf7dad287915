// What the kernels of look-up scoring share: how a score becomes a matrix product, and the workspace.
//
// A class's sum of levels is  sum_k counts[class][k] * levels[sample][k],  where a column k stands
// for a coordinate, and counts says how many sections that coordinate wins. Sections share their
// coordinates, so at the default settings this is a quarter as deep as a product with one-hot codes.
// Where a layer is too wide for that to pay, a column stands for one place of one section.
#pragma once

#include "topk.cuh"

namespace lit_shift::cuda {

// A block multiplies tiles of kTileClasses classes with kBlockSamples samples, kDepth columns at once.
constexpr int kTileClasses = 32, kWarpSamples = 32, kBlockSamples = kWarps * kWarpSamples;
constexpr int kDepth = 512;
// The codes that are counted at once. Their 128 sections cannot overflow a byte.
constexpr int kStepCodes = 64;
// The classes of a tile whose scores one thread gets.
constexpr int kGroup = 8;

// The columns come in slabs of kDepth. A depth step takes the counts of some codes within one slab.
// By coordinate, each slab's depth steps go through all codes; otherwise a slab has one depth step.
struct CountColumns {
  bool by_coordinate;
  unsigned count, slabs, step_codes, depth_steps;

  static constexpr CountColumns of(const HashWindows& w) {
    const bool by_coordinate = w.width < 16 * std::min<Index>(w.sections, 2 * kStepCodes);
    const unsigned count = by_coordinate ? w.width : 16 * w.sections, slabs = ceil_div(count, kDepth);
    if (!by_coordinate) return {false, count, slabs, kDepth / 32, slabs};
    return {true, count, slabs, kStepCodes, slabs * unsigned(ceil_div(w.sections, 2 * kStepCodes))};
  }
};

// A depth step's table has each winner's `count_bit`, as [section % 4, section / 4, 16].
constexpr int kTableSize = 2 * kStepCodes * 16;

// A tile is half of a block of codes, 32 bytes of each code. Byte 4*g + i of those is this class.
constexpr unsigned class_in_tile(unsigned tile, unsigned i, unsigned g) {
  return tile / 2 * CodeLayout::kBlock + 16 * i + tile % 2 * 8 + g;
}

// A tile's counts are bytes, [kDepth / 16 + 1, i, g, 16]: `load_matrices` reads them without bank
// conflicts. Winners outside the depth step's slab are counted at column kDepth, which nothing reads.
// This gives the byte offset of a column's word, times 32, plus the place of its lowest bit there.
constexpr unsigned count_bit(unsigned column) {
  return (column / 16 * 16 * kTileClasses + column % 16 / 4 * 4) * 32 + column % 4 * 8;
}

// Levels lie as `mma` takes them, [slab, samples / 16, kDepth / 32, lane, 16]. This is within a slab.
constexpr Index level_offset(Index sample, unsigned column) {
  const unsigned lane = sample % 8 * 4 + column % 16 / 4, word = sample % 16 / 8 + column % 32 / 16 * 2;
  return sample / 16 * 16 * kDepth + column / 32 * 512 + lane * 16 + word * 4 + column % 4;
}

// Classes are ranked by their scores, and under sampling once more with noise; see `Sampling::key`.
enum Ranking { kByScore, kWithNoise };

struct SampleState {
  Quantizer quantizer;
  unsigned first_rank;  // that of class 0
  unsigned hash;        // for its noise
  Key thresholds[2];    // by ranking; a candidate reaches either
};

struct __align__(8) Candidate {
  unsigned label;
  std::int32_t score;
};

struct LookupArgs {
  HashWindows windows;
  CodeLayout layout;
  CountColumns columns;
  const float* x;
  const std::uint8_t* codes;
  ScoreTerms terms;
  Selection selection;
  Sampling sampling;
  unsigned reciprocal;     // tie_multiplier * 2^32 / classes
  unsigned tiles, parts;   // part p scans tiles p, p + parts, ...
  unsigned stride;         // the survey takes every so many tiles
  unsigned capacity;       // of a list of candidates
  Index first;             // this piece of the batch starts here,
  unsigned batch;          // and has so many samples
  SampleState* samples;    // [batch]
  std::uint8_t* levels;
  unsigned* tables;        // [depth_steps, kTableSize]
  Key* group_keys;         // [batch, rankings(), groups()]: one key of each surveyed group
  Candidate* lists;        // [batch, parts, capacity]
  unsigned* found;         // [batch, parts]; above `capacity` where a list has overflowed

  constexpr unsigned rankings() const { return sampling.num_sampled ? 2 : 1; }
  constexpr Index groups() const { return ceil_div(tiles, stride) * (kTileClasses / kGroup); }
  constexpr Index slab_bytes() const { return ceil_div(batch, kWarpSamples) * kWarpSamples * kDepth; }

  // The coordinate at a place of a section, kept in range.
  LIT_SHIFT_DEVICE unsigned coordinate(unsigned section, unsigned place) const {
    const unsigned named = windows.coordinates[section * unsigned(windows.window) + place];
    return min(named, unsigned(windows.width - 1));
  }

  // With Selection::rank, by Shoup's multiplication in place of a division.
  LIT_SHIFT_DEVICE Key key(const SampleState& sample, unsigned label, std::int32_t score) const {
    const unsigned classes = selection.classes;
    unsigned rank = label * unsigned(selection.tie_multiplier) - __umulhi(label, reciprocal) * classes;
    rank = min(rank, rank - classes) + sample.first_rank;
    return key_of(score, min(rank, rank - classes));
  }

  // The key of the same class in the ranking kWithNoise.
  LIT_SHIFT_DEVICE Key with_noise(const SampleState& sample, unsigned class_hash, Key key) const {
    const std::int32_t noise = Sampling::noise(sample.hash * class_hash);
    return key_of(sampling.key(score_of(key), noise), ~unsigned(key));
  }
};

}  // namespace lit_shift::cuda
