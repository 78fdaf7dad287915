// One thread's view of a block's first convolution: it fills windows, and takes their gradients.
#pragma once

#include "norm.h"
#include "window.h"

namespace lit_shift::cpu {

class Middle {
 public:
  Middle(const Block&, const Folded&, const Windows&, Index chunk, Prefetch&);

  // Computes relu(w x + b) over the window, and returns the second convolution's input rows.
  const Sources& compute(const Window&, Index first, Index samples);

  // Adds one piece's share to dx, dw and db. `grad` is laid out as the buffer of `compute`.
  void backward(const Window::Piece&, Index first, Index samples, float* grad, float* dx,
                double* dw, double* db);

  // The first input channel that a piece is computed from.
  Index first_input(const Window::Piece& piece) const {
    return piece.channel / (shape_.mid / shape_.groups) * depth_;
  }

 private:
  void find_inputs(const Window::Piece&, Index first, Index samples);
  void find_outputs(const Window::Piece&, Index samples, float* buffer);
  float* gathered(Index s, Index k) const { return gathered_.at((s * depth_ + k) * pixels_); }

  const Micro& kernels_ = micro();
  const BlockShape& shape_;
  const Index depth_, pixels_, size_;
  const float* x_;
  const Folded& folded_;
  Prefetch& prefetch_;
  Scratch<float> buffer_, gathered_;
  Sources inputs_, rows_;
  Targets outputs_, input_grads_;
};

}  // namespace lit_shift::cpu
