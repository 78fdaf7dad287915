// A block, forward and backward.
//
// The wide map between the convolutions is stored once, as the first one leaves it. Batch-norm, ReLU
// and both shifts are applied by the loads of its readers, and so is batch-norm's backward pass.
// The shortcut's gradient is the epilogue of the input's.
#include "correlate.cuh"
#include "norm.cuh"
#include "shifted_conv.h"

namespace lit_shift::cuda {
namespace {

// The block's output: relu(x + branch), or relu of the pooled input and then the branch.
template <class T>
struct Joined {
  Rows<T> x, z;
  const Affine* norm;
  const float* keep;
  int shortcut;
  Size size;

  LIT_SHIFT_DEVICE float pooled(Index sample, int pixel, int channel) const {
    const auto patch = Patches<T>{x.data, shortcut, size}.at(sample, pixel);
    float sum = 0;
    LIT_SHIFT_UNROLL for (int tap = 0; tap < 9; ++tap) sum += patch(channel * 9 + tap);
    return sum / 9;
  }

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    return [this, sample, pixel, factor = keep ? keep[sample] : 1](int row) {
      if (row < shortcut)
        return relu(size.stride == 1 ? x.at(sample, pixel)(row) : pooled(sample, pixel, row));
      const float branch = factor * norm[row - shortcut](z.at(sample, pixel)(row - shortcut));
      return relu(shortcut ? branch : branch + x.at(sample, pixel)(row));
    };
  }
};

// What reaches the second batch-norm. `grad` and `out` start at the branch's channels.
template <class T>
struct IntoBranch {
  Rows<T> grad, out, z;
  const float* keep;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    return [grads = grad.at(sample, pixel), outs = out.at(sample, pixel), zs = z.at(sample, pixel),
            factor = keep ? keep[sample] : 1](int row) {
      return Arriving{factor * gated(grads(row), outs(row)), zs(row)};
    };
  }
};

// Adds the shortcut's gradient to the branch's, and stores the input's. dx may be grad.
template <class T>
struct WithShortcut : TilesOnly {
  Store<T> dx;
  Rows<T> grad, out;
  bool pools;
  Size size;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    // The windows that hold this pixel: one, or two along each odd coordinate.
    const int h = pixel / size.width, w = pixel % size.width;
    const int down = pools && h % 2 && h / 2 + 1 < size.out_height ? 2 : 1;
    const int across = pools && w % 2 && w / 2 + 1 < size.out_width ? 2 : 1;
    const int first = pools ? h / 2 * size.out_width + w / 2 : pixel;
    return [this, store = dx.at(sample, pixel), sample, first, down, across](int row, float y) {
      float sum = 0;
      for (int i = 0; i < down; ++i) {
        for (int j = 0; j < across; ++j) {
          const int p = first + i * size.out_width + j;
          sum += gated(grad.at(sample, p)(row), out.at(sample, p)(row));
        }
      }
      store(row, y + (pools ? sum / 9 : sum));
    };
  }
};

struct Geometry {
  Columns before, after;
  int groups, in, mid;  // the last two per group
  Index out;
  ConvShape second;

  explicit Geometry(const BlockShape& s)
      : before{s.batch, int(s.grid.pixels())}, after{s.batch, int(s.grid.out_pixels())},
        groups(s.groups), in(s.in / s.groups), mid(s.mid / s.groups), out(s.shortcut + s.branch),
        second{s.batch, s.mid, s.branch, s.groups, 0, s.grid, s.shift} {}
};

template <class T>
void forward(const BlockOf<T>& b) {
  const BlockShape& s = b.shape;
  const Geometry g(s);
  const Rows<T> x = rows_of(b.x, s.in, g.before);
  const auto norm1 = normalised(b.first.norm, g.before, [&](Moments* moments) {
    multiply<T>({b.first.weight, g.groups, g.mid, g.in, false, g.before, moments}, x,
                store_in(b.first.map, s.mid, g.before));
  });
  const auto norm2 = normalised(b.second.norm, g.after, [&](Moments* moments) {
    shifted_conv(g.second, b.first.map, norm1.at(), b.second.weight, nullptr, b.z, moments);
  });
  const Rows<T> z = rows_of(b.z, s.branch, g.after);
  write(Joined<T>{x, z, norm2.at(), b.keep, int(s.shortcut), Size(s.grid)}, g.after, g.out, b.out);
}

template <class T>
void backward(const BlockOf<T>& b, const T* grad, const BlockGradsOf<T>& grads) {
  const BlockShape& s = b.shape;
  const Geometry g(s);
  const Scratch<T> middle_grad(s.mid * g.before.count());
  const auto norm1 = affine_of(b.first.norm);
  {
    const Index branch = s.out_at(0, s.shortcut);
    const IntoBranch<T> arriving{rows_of(grad + branch, g.out, g.after),
                                 rows_of(b.out + branch, g.out, g.after),
                                 rows_of(b.z, s.branch, g.after), b.keep};
    const auto backward2 = backward_of(b.second.norm, arriving, g.after, grads.second);
    const Scratch<T> dz(s.branch * g.after.count());
    write(BehindNorm<IntoBranch<T>>{arriving, backward2.at()}, g.after, s.branch, dz.at());
    shifted_conv_weight_grad(g.second, dz.at(), b.first.map, norm1.at(), grads.second.weight);
    shift_conv_input_grad(g.second, dz.at(), b.second.weight, middle_grad.at());
  }
  const ThroughRelu<T> arriving{rows_of(middle_grad.at(), s.mid, g.before),
                                rows_of(b.first.map, s.mid, g.before), norm1.at()};
  const auto backward1 = backward_of(b.first.norm, arriving, g.before, grads.first);
  const BehindNorm<ThroughRelu<T>> dy{arriving, backward1.at()};
  correlate<T>({g.groups, g.mid, g.in, g.before}, dy, rows_of(b.x, s.in, g.before),
               grads.first.weight);
  multiply<T>({b.first.weight, g.groups, g.in, g.mid, true, g.before}, dy,
              WithShortcut<T>{{}, store_in(grads.dx, s.in, g.before), rows_of(grad, g.out, g.after),
                              rows_of(b.out, g.out, g.after), s.grid.stride == 2, Size(s.grid)});
}

}  // namespace

template <class T>
void blocks(const std::vector<BlockOf<T>>& chain) {
  for (const BlockOf<T>& block : chain) forward(block);
}

template <class T>
void blocks_grad(const std::vector<BlockOf<T>>& chain, const T* grad,
                 const std::vector<BlockGradsOf<T>>& grads) {
  for (std::size_t i = chain.size(); i-- > 0; grad = grads[i].dx) backward(chain[i], grad, grads[i]);
}

#define INSTANTIATE(T)                                                \
  template void blocks(const std::vector<BlockOf<T>>&);               \
  template void blocks_grad(const std::vector<BlockOf<T>>&, const T*, \
                            const std::vector<BlockGradsOf<T>>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
