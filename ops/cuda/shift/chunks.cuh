// The unit of every shift kernel is a chunk: 16 bytes of consecutive pixels of one channel. A
// plane's last chunk may be short, and then reads as if it ended in zeros.
//
// A sample has fewer than 2^31 elements, so offsets within one are 32-bit.
#pragma once

#include "../divisor.cuh"
#include "../instructions.cuh"
#include "kernels.h"

namespace lit_shift::cuda {

using Chunk = Words<16>;

template <class T>
constexpr int kChunk = sizeof(Chunk) / sizeof(T);

#define LIT_SHIFT_EACH_PIXEL(j) LIT_SHIFT_UNROLL for (int j = 0; j < kChunk<T>; ++j)

// A chunk's pixels as floats.
template <class T>
struct FloatChunk {
  float at[kChunk<T>] = {};

  FloatChunk() = default;

  LIT_SHIFT_DEVICE explicit FloatChunk(const Chunk& chunk) {
    LIT_SHIFT_EACH_PIXEL(j) at[j] = value_at<T>(chunk.words, j);
  }

  LIT_SHIFT_DEVICE Chunk rounded() const {
    Chunk chunk;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) chunk.words[i] = word_at<T>(at, i);
    return chunk;
  }

  // The same after a ReLU.
  LIT_SHIFT_DEVICE Chunk relu_rounded() const {
    Chunk chunk;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) chunk.words[i] = __float_as_uint(relu(at[i]));
      else chunk.words[i] = pack_relu<T>(at[2 * i], at[2 * i + 1]);
    }
    return chunk;
  }

  LIT_SHIFT_DEVICE float& operator[](int j) { return at[j]; }
  LIT_SHIFT_DEVICE float operator[](int j) const { return at[j]; }
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, unsigned, std::uint16_t>;

// Fills pixel j of a chunk that began as zeros.
template <class T>
LIT_SHIFT_DEVICE void insert(Chunk& chunk, int j, const T* from) {
  const unsigned bits = *reinterpret_cast<const Bits<T>*>(from);
  chunk.words[j * sizeof(T) / 4] |= bits << j * sizeof(T) % 4 * 8;
}

template <class T>
LIT_SHIFT_DEVICE void clear(Chunk& chunk, int j) {
  chunk.words[j * sizeof(T) / 4] &= ~(unsigned(Bits<T>(-1)) << j * sizeof(T) % 4 * 8);
}

// A `Grid` for the device.
struct DeviceGrid {
  int height, pixels, out_height;
  FastDivisor width, out_width, stride;

  explicit DeviceGrid(const Grid& g)
      : height(g.height), pixels(g.pixels()), out_height(g.out_height()), width(g.width),
        out_width(g.out_width()), stride(g.stride) {}
};

// Where a chunk lies in any channel. It has `count` pixels if that is between 0 and kChunk.
struct ChunkPosition {
  int sample, pixel, count;
};

// The chunks of one channel through the batch, with `gap` empty ones after each sample.
template <class T>
struct ChannelChunks {
  int pixels;
  FastDivisor per_sample;
  unsigned chunks;

  ChannelChunks(Index batch, Index plane, int gap = 0)
      : pixels(plane), per_sample(ceil_div(plane, kChunk<T>) + gap), chunks(batch * per_sample.value) {
    if (std::max(batch * per_sample.value, plane) > INT32_MAX - (1 << 20))
      fail("on a GPU, one channel of the batch is limited to about 2^31 chunks");
  }

  // Chunks past the end are empty.
  LIT_SHIFT_DEVICE ChunkPosition operator[](unsigned chunk) const {
    const unsigned own = min(chunk, chunks - 1), sample = per_sample.divide(own);
    const int pixel = (own - sample * per_sample.value) * kChunk<T>;
    return {int(sample), pixel, chunk < chunks ? pixels - pixel : 0};
  }
};

// A chunk that starts at any pixel. It lies in two aligned chunks.
template <class T>
struct UnalignedChunk {
  const Chunk* aligned;
  unsigned bytes;

  LIT_SHIFT_DEVICE explicit UnalignedChunk(const T* first) {
    bytes = reinterpret_cast<std::uintptr_t>(first) % 16;
    aligned = reinterpret_cast<const Chunk*>(reinterpret_cast<const char*>(first) - bytes);
  }

  // Whether the one at this offset has that many aligned chunks inside a sample of this length.
  static LIT_SHIFT_DEVICE bool fits(int offset, int chunks, int length) {
    return offset >= kChunk<T> && offset <= length - chunks * kChunk<T>;
  }

  LIT_SHIFT_DEVICE Chunk from(const Chunk& low, const Chunk& high) const {
    unsigned words[8];
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[4 + i] = high.words[i];
    LIT_SHIFT_UNROLL for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
    LIT_SHIFT_UNROLL for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
    Chunk chunk;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
      chunk.words[i] = sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * bytes);
    }
    return chunk;
  }

  LIT_SHIFT_DEVICE Chunk load() const {
    const Chunk low = aligned[0], high = aligned[1];
    return from(low, high);
  }

  // For a source of the tiled kernels; see tile.cuh. The low half goes to the slot. The high half is the next
  // slot's low one, and at a sample's end the next slot is the gap's.
  LIT_SHIFT_DEVICE void start(Chunk* slot, int offset, int length, bool last) const {
    if (fits(offset, 1, length)) copy_async(slot, aligned);
    if (last && fits(offset, 2, length)) copy_async(slot + 1, aligned + 1);
  }

  LIT_SHIFT_DEVICE Chunk finish(const Chunk* slot) const {
    const Chunk low = slot[0], high = slot[1];
    return from(low, high);
  }
};

// Channels of a dense map. They move 16 bytes at a time where the planes are aligned to that, else
// 8, else pixel by pixel. The tiled kernels load planes of such an odd size as unaligned chunks.
template <class T>
struct Planes {
  using Half = Words<8>;
  T* data = nullptr;
  int sample_length = 0, pixels = 0, alignment = 0;
  // The rest of a sample if its planes have an odd size, else 0. The address has no say, since a gap
  // changes the order of sums.
  int odd_length = 0;

  Planes() = default;

  // From channel `first` on, of a map that has `channels`.
  Planes(const T* map, Index channels, Index plane, Index first = 0)
      : data(const_cast<T*>(map) + first * plane), sample_length(channels * plane), pixels(plane) {
    const auto bits = reinterpret_cast<std::uintptr_t>(data) | plane * sizeof(T) | 16;
    alignment = bits & -bits;
    if (plane * sizeof(T) % sizeof(Half)) odd_length = (channels - first) * plane;
  }

  LIT_SHIFT_DEVICE T* at(const ChunkPosition& pos, int channel) const {
    return data + Index(pos.sample) * sample_length + offset_of(pos, channel);
  }

  LIT_SHIFT_DEVICE Chunk load(const ChunkPosition& pos, int channel) const {
    const T* from = at(pos, channel);
    Chunk chunk = {};
    if (alignment == 16) {
      if (pos.count > 0) chunk = *reinterpret_cast<const Chunk*>(from);
    } else if (alignment == 8) {
      LIT_SHIFT_UNROLL for (int i = 0; i < 2; ++i) {
        const Half half = pos.count > i * kChunk<T> / 2 ? reinterpret_cast<const Half*>(from)[i] : Half{};
        chunk.words[2 * i] = half.words[0], chunk.words[2 * i + 1] = half.words[1];
      }
    } else {
      chunk = gather(from, pos.count);
    }
    return chunk;
  }

  // The position must not be empty.
  LIT_SHIFT_DEVICE void store(const ChunkPosition& pos, int channel, const Chunk& chunk) const {
    T* to = at(pos, channel);
    if (alignment == 16) {
      *reinterpret_cast<Chunk*>(to) = chunk;
    } else if (alignment == 8) {
      reinterpret_cast<Half*>(to)[0] = {chunk.words[0], chunk.words[1]};
      if (pos.count > kChunk<T> / 2) reinterpret_cast<Half*>(to)[1] = {chunk.words[2], chunk.words[3]};
    } else {
      LIT_SHIFT_EACH_PIXEL(j) {
        if (j < pos.count)
          reinterpret_cast<Bits<T>*>(to)[j] = chunk.words[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8;
      }
    }
  }

  // As a source of the tiled kernels; see tile.cuh.
  int gap() const { return odd_length > 0; }
  LIT_SHIFT_DEVICE bool needs_finish() const { return alignment < 8; }

  LIT_SHIFT_DEVICE void start(Chunk* slot, ChunkPosition pos, int channel, bool wanted, bool last) const {
    if (!wanted) pos.count = 0;
    const T* from = at(pos, channel);
    if (alignment == 16) {
      copy_async(slot, from, pos.count > 0);
    } else if (alignment == 8) {
      copy_async<8>(slot->words, from, pos.count > 0);
      copy_async<8>(slot->words + 2, from + kChunk<T> / 2, pos.count > kChunk<T> / 2);
    } else if (wanted) {
      UnalignedChunk(from).start(slot, offset_of(pos, channel), odd_length, last);
    }
  }

  LIT_SHIFT_DEVICE void finish(Chunk* slot, const ChunkPosition& pos, int channel, bool wanted) const {
    __syncwarp();
    Chunk chunk = {};
    if (wanted && pos.count > 0) {
      const T* from = at(pos, channel);
      const bool copied = UnalignedChunk<T>::fits(offset_of(pos, channel), 2, odd_length);
      chunk = copied ? UnalignedChunk(from).finish(slot) : gather(from, pos.count);
      if (pos.count < kChunk<T>) LIT_SHIFT_EACH_PIXEL(j) if (j >= pos.count) clear<T>(chunk, j);
    }
    __syncwarp();
    *slot = chunk;
  }

 private:
  LIT_SHIFT_DEVICE unsigned offset_of(const ChunkPosition& pos, int channel) const {
    return unsigned(channel) * pixels + pos.pixel;
  }

  static LIT_SHIFT_DEVICE Chunk gather(const T* from, int count) {
    Chunk chunk = {};
    LIT_SHIFT_EACH_PIXEL(j) if (j < count) insert(chunk, j, from + j);
    return chunk;
  }
};

}  // namespace lit_shift::cuda
