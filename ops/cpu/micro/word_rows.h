// What inference does to rows of words besides multiplying; `NetworkMicro` has the formulas.

void gather(Rows rows, const Piece* pieces, Index count, Index stride, float* dst, Index pitch) {
  for (const Piece* piece = pieces; piece != pieces + count; ++piece) {
    for (Index i = 0; i < kLineWords; i += kLanes) {
      const auto each_row = [&](auto load) LIT_SHIFT_LAMBDA {
        const float* from = rows.first + piece->from + i * stride;
        float* to = dst + piece->to + i;
        for (Index r = 0; r < rows.count; ++r, from += rows.pitch, to += pitch)
          Whole().store(to, load(from));
      };
      const Index left = piece->count - i;
      if (stride == 1) {
        each_row([lanes = Partial(left)](const float* p) LIT_SHIFT_LAMBDA { return lanes.load(p); });
      } else {
        const Pair<Partial> pair(2 * left - 1);
        each_row([pair](const float* p) LIT_SHIFT_LAMBDA { return pair.load_evens(p); });
      }
    }
  }
}

template <class Word>
void carry(const Carry& job) {
  Mask lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  const Index count = job.count, pitch = job.pitch;
  for (Index p = job.begin / kLanes * kLanes; p < job.end; p += kLanes) {
    const Mask moves = (lanes >= int(job.begin - p)) & (lanes < int(job.end - p));
    Vec beside = Whole().load(job.incoming + p - job.begin);
    const auto move = [&](Index r, auto step) LIT_SHIFT_LAMBDA {
      float* row = job.rows + r * pitch + p;
      const Vec words = Whole().load(row);
      Whole().store(row, moves ? step(words) : words);
      beside = words;
    };
    if (job.forward) {
      for (Index r = count; r--;) move(r, [&](Vec own) LIT_SHIFT_LAMBDA { return Word::onward(own, beside); });
    } else {
      for (Index r = 0; r < count; ++r)
        move(r, [&](Vec own) LIT_SHIFT_LAMBDA { return Word::backward(beside, own); });
    }
  }
}

template <class Word>
void pool_planes(Rows rows, Grid grid, Index first, Index last, float* dst, Index pitch) {
  for (Index r = 0; r < rows.count; ++r)
    pool_rows<Word>(rows.first + r * rows.pitch, grid, first, last, dst + r * pitch);
}

template <class Word>
void mean(Rows rows, Index pixels, float* out) {
  for (Index c = 0; c < rows.count * Word::kChannels; ++c) {
    const float* row = rows.first + c / Word::kChannels * rows.pitch;
    double total = 0;
    for (Index begin = 0; begin < pixels; begin += kSpan) {
      Vec sum = {};
      for_vectors(begin, std::min(begin + kSpan, pixels), [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
        sum += Word::channel(lanes.load(row + i), c % Word::kChannels);
      });
      total += sum_lanes(sum);
    }
    out[c] = total / pixels;
  }
}

template <class Word>
void planes(Rows rows, Index pixels, float* out) {
  for (Index c = 0; c < rows.count * Word::kChannels; ++c, out += pixels) {
    const float* row = rows.first + c / Word::kChannels * rows.pitch;
    for_vectors(0, pixels, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
      lanes.store(out + i, Word::channel(lanes.load(row + i), c % Word::kChannels));
    });
  }
}

template <class Word>
constexpr NetworkMicro kNetworkOf = {
    Word::kChannels, multiply_packed<Word, Word>, multiply_packed<Floats, Word>, gather,
    carry<Word>,     pool_planes<Word>,           mean<Word>,                    planes<Word>};
