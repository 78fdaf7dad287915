// Nothing in the file is trusted: each size is checked here, or by the engine's `Layout`.
#include "classifier.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace lit_shift::deploy {
namespace {

constexpr Index kMaxSide = 1 << 14, kMaxChannels = 1 << 20;

std::vector<const char*> read_classes(ModelFile& file) {
  const std::string_view names = file.text("classes");
  require(!names.empty() && names.size() <= INT_MAX && !names.back(), "its class names are malformed");
  std::vector<const char*> classes;
  for (std::size_t at = 0; at < names.size(); at = names.find('\0', at) + 1) classes.push_back(&names[at]);
  return classes;
}

Record read_record(ModelFile& file) {
  return {.image_size = file.number("image_size", 0, kMaxSide),
          .crop_size = file.number("crop_size", 0, kMaxSide),
          .interpolation = file.text("interpolation"),
          .crop_mode = file.text("crop_mode"),
          .mean = file.array<float>("mean"),
          .std = file.array<float>("std")};
}

Reading read_reading(ModelFile& file) {
  if (file.format() == 1) return {};
  const std::string_view colour = file.text("colour");
  const auto range = file.array<double>("grey_range");
  require(colour == "srgb" || colour == "stored", "its colour is unknown");
  require(range.size() == 0 || range.size() == 2, "its grey_range is not two numbers");
  return {.is_srgb = colour == "srgb", .grey_range = range};
}

// In format 1 a step ends before `zero_points`: it has none, and always a ReLU.
std::vector<cpu::Step> read_steps(ModelFile& file) {
  const std::size_t size = file.format() == 1 ? offsetof(cpu::Step, zero_points) : sizeof(cpu::Step);
  const std::string_view bytes = file.text("steps");
  require(bytes.size() % size == 0, "its section 'steps' has a wrong length");
  std::vector<cpu::Step> steps(bytes.size() / size);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    steps[i].zero_points = -1, steps[i].relu = 1;
    std::memcpy(&steps[i], &bytes[i * size], size);
  }
  return steps;
}

cpu::Program read_program(ModelFile& file, std::vector<cpu::Step>& steps) {
  const Index per_word = file.number("channels_per_word", 1, 4);
  require(per_word == 1 || per_word == 4, "it is neither in float32 nor in int8");
  steps = read_steps(file);
  return {.steps = {steps.data(), steps.size()},
          .groups = file.array<cpu::ConvGroup>("groups"),
          .runs = file.array<cpu::ChannelRun>("runs"),
          .packed_weights = file.array<float>("packed_weights"),
          .result = {file.number("result_region", 0, kRegions - 1), file.number("result_row", 0, kMaxChannels),
                     file.number("result_channels", 1, kMaxChannels),
                     file.format() == 1 ? -1 : file.number("result_zero_points", -1, INT_MAX)},
          .image_channels = file.number("image_channels", 1, kMaxChannels),
          .micro = *cpu::network_kernels(per_word)};
}

HeadArgs read_head(ModelFile& file, Index classes, Index features) {
  const auto weight = file.array<float>("weight"), bias = file.array<float>("bias");
  require(Index(weight.size()) == classes * features && Index(bias.size()) == classes,
          "its classifier does not fit its ", classes, " classes and ", features, " features");
  return {.averages = true, .classes = classes, .weight = weight.data(), .bias = bias.data()};
}

}  // namespace

Classifier::Classifier(const char* path, Index threads)
    : file_(path),
      classes_(read_classes(file_)),
      gaps_(file_.text("gaps")),
      record_(read_record(file_)),
      reading_(read_reading(file_)),
      program_(read_program(file_, steps_)),
      head_(read_head(file_, classes_.size(), program_.result.channels)),
      pool_(threads) {
  require(file_.at_end(), "it has more sections than its format");
  if (gaps_.empty()) check_record(record_, channels());
  cpu::Layout(program_, 1, 1);  // throws if the program is malformed
}

void Classifier::forward(const float* input, Index height, Index width, float* logits) const {
  const cpu::Layout layout(program_, height, width);
  const ThreadPool::Lease lease(pool_);
  const Index words = cpu::network_workspace_size(program_, layout, /*batch=*/1, lease.workers());
  auto workspace = workspaces_.take(words * sizeof(float));
  const auto run_workers = [&](Index, const std::function<void(Index)>& body) { lease.run(body); };
  cpu::run_network(program_, layout, head_, input, /*batch=*/1, lease.workers(), run_workers,
                   workspace->as<float>(), logits);
  workspaces_.put_back(std::move(workspace));
}

void Classifier::classify(ImageView image, const Converter& convert, float* probabilities) const {
  require(gaps_.empty(), "the model was trained through a loader whose ", gaps_,
          " was not recorded; prepare the input as that loader did, and call lit_shift_forward");
  forward(preprocess(record_, image, convert).data(), record_.crop_size, record_.crop_size, probabilities);
  float* const end = probabilities + head_.classes;
  const float largest = *std::max_element(probabilities, end);
  double sum = 0;
  for (float* p = probabilities; p != end; ++p) sum += *p = std::exp(*p - largest);
  require(std::isfinite(sum), "the model gives NaN or infinite logits for this image");
  for (float* p = probabilities; p != end; ++p) *p /= sum;
}

}  // namespace lit_shift::deploy
