// The operands of the head's search, on either device. lit_shift/functional/bounded_topk.py says what they mean.
#pragma once

#include "wta_shapes.h"

namespace lit_shift {

// What a coordinate's two bits stand for; CODE_VALUES has the same.
constexpr float kCodeValues[] = {-1.5104f, -0.4528f, 0.4528f, 1.5104f};
// A level for a product of 0, in the CPU's look-up tables. Four levels add within a byte.
constexpr int kZeroLevel = 31;

// The last two arrays are padded to whole blocks.
struct RowCodes {
  CodeLayout layout;
  const std::uint8_t* codes;
  const std::int32_t* scales;  // a row's gain in the high half and its deviation in the low one, as bfloat16
  const float* anchors;
};

// Each block of `size` coordinates is multiplied by its own matrix, and the blocks are then mixed.
struct Turn {
  const float *within, *across;  // [blocks, size, size] and [blocks, blocks]
  Index blocks, size;
};

struct ExactRows {
  const void* weight;  // [classes, width] of float32 or bfloat16, or on a GPU float16
  Index width;
  bool is_bfloat16, is_float16, unit;
};

// A row for each sample, one that all share, or none.
template <class T>
struct PerSample {
  const T* data = nullptr;
  Index columns = 0;
  bool is_shared = true;

  constexpr const T* row(Index sample) const { return is_shared ? data : data + sample * columns; }
};

struct Search {
  Index batch, k, limit;
  float deviations;
  const float *x, *centre, *turned_mean, *bias;  // the last may be null
  Turn turn;
  RowCodes rows;
  ExactRows exact;
  PerSample<bool> permitted;
  PerSample<Index> excluded;
  float* values;
  Index *classes, *computed;
};

}  // namespace lit_shift
