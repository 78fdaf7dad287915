// A model.bin in memory, with the threads and workspaces on which the engine runs it.
#pragma once

#include "cpu/network/network.h"
#include "model_file.h"
#include "preprocess.h"
#include "thread_pool.h"
#include "workspaces.h"

namespace lit_shift::deploy {

// The record's keys for the way from a file to RGB bytes, which is the caller's part.
struct Reading {
  bool is_srgb;
  cpu::Span<const double> grey_range;  // empty, or black and white
};

class Classifier {
 public:
  // Throws if the file is not sound.
  Classifier(const char* path, Index threads);

  const std::vector<const char*>& classes() const { return classes_; }
  const Record& record() const { return record_; }
  const Reading& reading() const { return reading_; }
  Index channels() const { return program_.image_channels; }

  // Threads may call these at once.
  void classify(ImageView image, const Converter&, float* probabilities) const;
  void forward(const float* input, Index height, Index width, float* logits) const;

 private:
  // In the order of the file's sections, into which they point.
  ModelFile file_;
  std::vector<const char*> classes_;
  std::string_view gaps_;  // the keys that the record lacks
  Record record_;
  Reading reading_;
  std::vector<cpu::Step> steps_;
  cpu::Program program_;
  HeadArgs head_;

  mutable ThreadPool pool_;
  mutable Workspaces workspaces_;
};

}  // namespace lit_shift::deploy
