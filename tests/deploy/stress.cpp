// For the sanitizers: loads each model.bin with three threads, and calls it from three more at once.
// Prints a line for each: "ok", or why it was refused. Fails if two calls on one image disagree.
#include <atomic>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "lit_shift.h"

namespace {

constexpr int kSizes[][2] = {{1, 1}, {37, 20}, {3, 120}, {16, 16}};

// The answers for every size, as pixels and as prepared input. Each buffer has no byte to spare.
std::vector<float> answers(const lit_shift_model* model, std::string& error) {
  const int classes = lit_shift_num_classes(model);
  std::vector<float> all, out(classes);
  const auto keep = [&](int status) {
    if (status) error = lit_shift_error();
    else all.insert(all.end(), out.begin(), out.end());
  };
  for (const auto [width, height] : kSizes) {
    std::vector<std::uint8_t> rgb(3 * width * height);
    for (std::size_t i = 0; i < rgb.size(); ++i) rgb[i] = i * i % 251;
    const std::vector<float> input(rgb.begin(), rgb.end());
    keep(lit_shift_classify(model, rgb.data(), width, height, 3 * width, out.data(), classes));
    keep(lit_shift_forward(model, input.data(), 3, height, width, out.data(), classes));
  }
  return all;
}

}  // namespace

// stress ROUNDS MODEL...; with no rounds, there is one caller and one thread.
int main(int argc, char** argv) {
  const int rounds = std::stoi(argv[1]);
  std::atomic<int> disagreements{0};
  for (int i = 2; i < argc; ++i) {
    lit_shift_model* const model = lit_shift_load(argv[i], rounds ? 3 : 1);
    std::string error = model ? "ok" : lit_shift_error();
    if (model) {
      const std::vector<float> expected = answers(model, error);
      std::vector<std::thread> callers(rounds ? 3 : 0);
      for (std::thread& caller : callers) {
        caller = std::thread([&] {
          std::string ignored;
          for (int round = 0; round < rounds; ++round) disagreements += answers(model, ignored) != expected;
        });
      }
      for (std::thread& caller : callers) caller.join();
    }
    std::puts(error.c_str());
    std::fflush(stdout);
    lit_shift_free(model);
  }
  return disagreements != 0;
}
