// Inference's passes besides the GEMM: gathering pixels, moving address shift's spills, pooling, and
// converting the last map. `NetworkKernels` has each one's formula, and network.h the layout. Each works
// a cache line at a time, without masks on its stores, since rows are padded to whole lines.

void gather(Rows rows, const GatherSegment* segments, Index count, Index stride, float* dst, Index pitch) {
  for (const GatherSegment* segment = segments; segment != segments + count; ++segment) {
    for (Index i = 0; i < kLineWords; i += kLanes) {
      const auto each_row = [&](auto load) LIT_SHIFT_LAMBDA {
        const float* from = rows.first + segment->from + i * stride;
        float* to = dst + segment->to + i;
        for (Index r = 0; r < rows.count; ++r, from += rows.pitch, to += pitch)
          Unmasked().store(to, load(from));
      };
      const Index left = segment->count - i;
      if (left <= 0) {
        each_row([&](const float*) LIT_SHIFT_LAMBDA { return Vec{}; });
      } else if (stride == 1 && left >= kLanes) {
        each_row([&](const float* p) LIT_SHIFT_LAMBDA { return Unmasked().load(p); });
      } else if (stride == 1) {
        each_row([lanes = Masked(left)](const float* p) LIT_SHIFT_LAMBDA { return lanes.load(p); });
      } else {
        const VectorPair<Masked> pair(2 * left - 1);
        each_row([pair](const float* p) LIT_SHIFT_LAMBDA { return pair.load_evens(p); });
      }
    }
  }
}

template <class Word>
void move_spill(const SpillArgs& args) {
  IntVec lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  const Index count = args.count, pitch = args.pitch;
  for (Index p = args.begin / kLanes * kLanes; p < args.end; p += kLanes) {
    const IntVec moves = (lanes >= int(args.begin - p)) & (lanes < int(args.end - p));
    Vec beside = Unmasked().load(args.incoming + p - args.begin);
    const auto move = [&](Index r, auto step) LIT_SHIFT_LAMBDA {
      float* row = args.rows + r * pitch + p;
      const Vec words = Unmasked().load(row);
      Unmasked().store(row, moves ? step(words) : words);
      beside = words;
    };
    if (args.forward) {
      for (Index r = count; r--;) move(r, [&](Vec own) LIT_SHIFT_LAMBDA { return Word::next_channels(own, beside); });
    } else {
      for (Index r = 0; r < count; ++r)
        move(r, [&](Vec own) LIT_SHIFT_LAMBDA { return Word::previous_channels(beside, own); });
    }
  }
}

template <class Word>
void pool_planes(Rows rows, const float* padding, Grid grid, Index first, Index last, float* dst, Index pitch) {
  for (Index r = 0; r < rows.count; ++r)
    pool_rows<Word>(rows.first + r * rows.pitch, padding ? padding + r : nullptr, grid, first, last, dst + r * pitch);
}

template <class Word>
void mean(const float* map, Index channels, Index pixels, float* out) {
  for (Index c = 0; c < channels; ++c) {
    const float* row = map + c / Word::kChannels * pitch_of(pixels);
    double total = 0;
    for (Index begin = 0; begin < pixels; begin += kFloat32Span) {
      Vec sum = {};
      for_vectors(begin, std::min(begin + kFloat32Span, pixels), [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
        sum += Word::channel(lanes.load(row + i), c % Word::kChannels);
      });
      total += sum_lanes(sum);
    }
    out[c] = total / pixels;
  }
}

template <class Word>
void to_nchw(const float* map, Index channels, Index pixels, float* out) {
  for (Index c = 0; c < channels; ++c, out += pixels) {
    const float* row = map + c / Word::kChannels * pitch_of(pixels);
    for_vectors(0, pixels, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
      lanes.store(out + i, Word::channel(lanes.load(row + i), c % Word::kChannels));
    });
  }
}

template <class Word>
constexpr NetworkKernels kNetworkOf = {
    .channels_per_word = Word::kChannels,
    .gemm = packed_gemm<Word, Word>,
    .float32_gemm = packed_gemm<Float32Words, Word>,
    .quantize = nullptr,
    .has_nan = nullptr,
    .gather = gather,
    .move_spill = move_spill<Word>,
    .pool = pool_planes<Word>,
    .mean = mean<Word>,
    .to_nchw = to_nchw<Word>,
    .dots = dots,
    .filter_lines = Word::kChannels == 1 ? filter_lines : nullptr};
