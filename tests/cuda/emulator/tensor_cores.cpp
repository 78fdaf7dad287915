// ldmatrix and mma.sync, with the fragment layouts that ops/cuda/instructions.cuh describes.
#include "cuda_fp16.h"
#include "ptx.h"

namespace lit_shift::cuda::ptx {
namespace {

// Each is the dot product of two words of its type.
float dot_f16(unsigned a, unsigned b) {
  const auto at = [](unsigned bits) { return __half2float(__ushort_as_half(bits)); };
  return at(a) * at(b) + at(a >> 16) * at(b >> 16);
}

float dot_bf16(unsigned a, unsigned b) {
  const auto at = [](unsigned bits) { return __uint_as_float(bits << 16); };
  return at(a) * at(b) + at(a >> 16) * at(b >> 16);
}

float dot_tf32(unsigned a, unsigned b) { return __uint_as_float(a & ~0x1fff) * __uint_as_float(b & ~0x1fff); }

template <class Byte>
int dot_bytes(unsigned a, unsigned b) {
  int sum = 0;
  for (int i = 0; i < 32; i += 8) sum += Byte(a >> i) * Byte(b >> i);
  return sum;
}

// An offer is {a0, a1, a2, a3, b0, b1}. `sums` is 2 for 8 rows and 4 for 16, and `halves` is the
// depth in units of 16 bytes.
template <auto dot, class Sum>
void multiply(Sum* d, int sums, int halves, const emulator::Offer& own) {
  const emulator::Offer* lanes = emulator::exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < sums; ++i)
    for (int half = 0; half < halves; ++half)
      for (int word = 0; word < 4; ++word)
        d[i] += dot(lanes[4 * g + word].words[2 * half + i / 2],
                    lanes[4 * (2 * t + i % 2) + word].words[4 + half]);
}

template <auto dot, class Sum>
void multiply_from_sm80(Sum* d, const unsigned* a, unsigned b0, unsigned b1) {
  emulator::needs_sm80();
  multiply<dot>(d, 4, 2, {{a[0], a[1], a[2], a[3], b0, b1}});
}

template <class Byte>
void multiply_8_rows(int& d0, int& d1, unsigned a, unsigned b) {
  int d[] = {d0, d1};
  multiply<dot_bytes<Byte>>(d, 2, 1, {{a, 0, 0, 0, b}});
  d0 = d[0], d1 = d[1];
}

}  // namespace

void distribute_matrices(unsigned* m, int count, bool transposed, const emulator::Bytes<16>& row) {
  emulator::Offer own;
  std::memcpy(&own, &row, sizeof row);
  const emulator::Offer* rows = emulator::exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < count; ++i, rows += 8) {
    const auto value = [&](int r) { return rows[r].words[g / 2] >> g % 2 * 16 & 0xffff; };
    m[i] = transposed ? value(2 * t) | value(2 * t + 1) << 16 : rows[g].words[t];
  }
}

void mma_m16n8k16_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_from_sm80<dot_f16>(d, a, b0, b1);
}

void mma_m16n8k16_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_from_sm80<dot_bf16>(d, a, b0, b1);
}

void mma_m16n8k8_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_from_sm80<dot_tf32>(d, a, b0, b1);
}

void mma_m16n8k32_u8(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_from_sm80<dot_bytes<std::uint8_t>>(d, a, b0, b1);
}

void mma_m16n8k32_s8(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_from_sm80<dot_bytes<std::int8_t>>(d, a, b0, b1);
}

void mma_m16n8k8_f16(float (&d)[4], unsigned a0, unsigned a1, unsigned b) {
  multiply<dot_f16>(d, 4, 1, {{a0, a1, 0, 0, b}});
}

void mma_m8n8k16_u8(int& d0, int& d1, unsigned a, unsigned b) { multiply_8_rows<std::uint8_t>(d0, d1, a, b); }
void mma_m8n8k16_s8(int& d0, int& d1, unsigned a, unsigned b) { multiply_8_rows<std::int8_t>(d0, d1, a, b); }

}  // namespace lit_shift::cuda::ptx
