// The functions of lit_shift.h. They check their arguments, and let no exception reach C.
#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "classifier.h"
#include "cpu/isa.h"
#include "lit_shift.h"
#include "require.h"

using namespace lit_shift;
using namespace lit_shift::deploy;

struct lit_shift_model : Classifier {
  using Classifier::Classifier;
};

namespace {

constexpr int kMaxThreads = 256;
constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};  // in the order of cpu::Isa

thread_local char last_error[1024];

template <class Result, class Body>
Result guarded(Result failure, Body body) noexcept {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    std::snprintf(last_error, sizeof last_error, "out of memory");
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
  }
  return failure;
}

Index capped_isa() {
  const char* const given = std::getenv("LIT_SHIFT_ISA");
  std::string name;
  for (const unsigned char letter : std::string(given ? given : ""))
    if (!std::isspace(letter)) name += char(std::tolower(letter));
  if (name.empty()) return cpu::best_isa();
  const auto found = std::find(std::begin(kIsaNames), std::end(kIsaNames), name);
  require(found != std::end(kIsaNames), "LIT_SHIFT_ISA is '", given, "'; use one of baseline, avx2, avx512");
  return std::min<Index>(found - kIsaNames, cpu::best_isa());
}

// The choice is made once in a process.
Index chosen_isa() {
  static const Index isa = (cpu::select_isa(capped_isa()), cpu::current_isa());
  return isa;
}

int classes_of(const lit_shift_model* model) {
  require(model, "the model is NULL");
  return int(model->classes().size());
}

void check_call(const lit_shift_model* model, const void* image, int width, int height, const float* out,
                int num_classes) {
  const int own = classes_of(model);
  require(image && out, image ? "the output" : "the image", " is NULL");
  require(width > 0 && height > 0, "the width and height must be positive, got ", width, " and ", height);
  require(num_classes == own, "num_classes is ", num_classes, ", and the model has ", own);
}

}  // namespace

lit_shift_model* lit_shift_load(const char* path, int threads) {
  return guarded<lit_shift_model*>(nullptr, [&] {
    require(path, "the path is NULL");
    require(1 <= threads && threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads, ", got ", threads);
    chosen_isa();
    try {
      return new lit_shift_model(path, threads);
    } catch (const std::invalid_argument& error) {
      fail("cannot load ", path, ": ", error.what());
    }
  });
}

void lit_shift_free(lit_shift_model* model) { delete model; }

int lit_shift_num_classes(const lit_shift_model* model) {
  return guarded(-1, [&] { return classes_of(model); });
}

const char* lit_shift_class_name(const lit_shift_model* model, int index) {
  return guarded<const char*>(nullptr, [&] {
    const int count = classes_of(model);
    require(0 <= index && index < count, "the index must be from 0 to ", count - 1, ", got ", index);
    return model->classes()[index];
  });
}

const char* lit_shift_colour(const lit_shift_model* model) {
  return guarded<const char*>(nullptr, [&] {
    require(model, "the model is NULL");
    return model->reading().is_srgb ? "srgb" : "stored";
  });
}

int lit_shift_grey_range(const lit_shift_model* model, double* black, double* white) {
  return guarded(-1, [&] {
    require(model && black && white, model ? "the output" : "the model", " is NULL");
    const auto range = model->reading().grey_range;
    if (range.size()) *black = range[0], *white = range[1];
    return int(range.size() > 0);
  });
}

int lit_shift_least_jpeg_side(const lit_shift_model* model) {
  return guarded(-1, [&] {
    require(model, "the model is NULL");
    return model->record().crop_mode == "square" ? int(2 * model->record().image_size) : 0;
  });
}

int lit_shift_classify(const lit_shift_model* model, const uint8_t* rgb, int width, int height,
                       size_t row_bytes, float* probabilities, int num_classes) {
  return lit_shift_classify_converted(model, rgb, width, height, row_bytes, nullptr, nullptr, probabilities,
                                      num_classes);
}

int lit_shift_classify_converted(const lit_shift_model* model, const uint8_t* rgb, int width, int height,
                                 size_t row_bytes, lit_shift_converter convert, void* context,
                                 float* probabilities, int num_classes) {
  return guarded(-1, [&] {
    check_call(model, rgb, width, height, probabilities, num_classes);
    require(row_bytes / 3 >= size_t(width) && row_bytes <= size_t(PTRDIFF_MAX) / height, "row_bytes is ",
            row_bytes, ", and a row of ", width, " pixels has ", 3 * Index(width));
    Converter bound;
    if (convert) bound = [=](uint8_t* pixels, Index count) { convert(context, pixels, count); };
    model->classify({rgb, width, height, Index(row_bytes)}, bound, probabilities);
    return 0;
  });
}

int lit_shift_forward(const lit_shift_model* model, const float* input, int channels, int height, int width,
                      float* logits, int num_classes) {
  return guarded(-1, [&] {
    check_call(model, input, width, height, logits, num_classes);
    require(channels == model->channels(), "the model takes ", model->channels(), " channels, got ", channels);
    model->forward(input, height, width, logits);
    return 0;
  });
}

const char* lit_shift_instruction_set(void) {
  return guarded<const char*>(nullptr, [] { return kIsaNames[chosen_isa()]; });
}

const char* lit_shift_error(void) { return last_error; }
