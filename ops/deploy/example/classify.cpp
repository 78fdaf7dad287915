// Prints each image's likeliest classes: a line for each, of its path, the probability and the name.
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "image_file.h"
#include "lit_shift.h"

namespace {

constexpr char kUsage[] = "usage: classify [--threads N] [--top N] MODEL IMAGE...\n";

struct Options {
  int threads = 1, top = 5;
  bool help = false;
  std::vector<const char*> paths;
};

int positive(const std::string& flag, const std::string& text) {
  int value = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 1)
    throw std::invalid_argument(flag + " must be a positive number, got '" + text + "'");
  return value;
}

Options parse(int argc, char** argv) {
  Options options;
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i], flag = word.substr(0, word.find('='));
    if (flag == "--threads" || flag == "--top") {
      const std::string value = flag != word ? word.substr(flag.size() + 1) : ++i < argc ? argv[i] : "";
      (flag == "--top" ? options.top : options.threads) = positive(flag, value);
    } else if (word == "--help" || word == "-h") {
      options.help = true;
    } else if (word.rfind("--", 0) == 0) {
      throw std::invalid_argument("there is no option " + flag);
    } else {
      options.paths.push_back(argv[i]);
    }
  }
  if (options.paths.size() < 2 && !options.help) throw std::invalid_argument("give a model and an image");
  return options;
}

// A name with a control character would break its line. It is quoted as Python's `repr` does it.
std::string printable(std::string_view text) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 127; };
  if (std::none_of(text.begin(), text.end(), is_control)) return std::string(text);
  const char quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  std::string quoted(1, quote);
  for (const char letter : text) {
    char code[5] = {'\\', letter == '\t' ? 't' : letter == '\n' ? 'n' : letter == '\r' ? 'r' : letter};
    if (is_control(code[1])) std::snprintf(code + 1, 4, "x%02x", std::uint8_t(letter));
    quoted += is_control(letter) || letter == quote || letter == '\\' ? code : code + 1;
  }
  return quoted + quote;
}

void classify(const lit_shift_model* model, const char* path, int top) {
  Image image = read_image(path, lit_shift_least_jpeg_side(model));
  auto transform = std::string_view(lit_shift_colour(model)) == "srgb" ? srgb_transform(image) : nullptr;
  if (transform && image.is_grey) {  // only colours are converted after scaling
    convert_to_srgb(transform.get(), image.rgb.data(), image.rgb.size() / 3);
    transform = nullptr;
  }
  const int classes = lit_shift_num_classes(model);
  std::vector<float> probabilities(classes);
  if (lit_shift_classify_converted(model, image.rgb.data(), image.width, image.height, image.row_bytes(),
                                   transform ? convert_to_srgb : nullptr, transform.get(), probabilities.data(),
                                   classes))
    throw std::runtime_error(lit_shift_error());

  std::vector<int> order(classes);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return probabilities[a] > probabilities[b]; });
  order.resize(std::min(top, classes));
  for (const int index : order)
    std::printf("%s\t%.6f\t%s\n", printable(path).c_str(), probabilities[index],
                printable(lit_shift_class_name(model, index)).c_str());
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  try {
    options = parse(argc, argv);
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "%sclassify: %s\n", kUsage, error.what());
    return 2;
  }
  if (options.help) return std::fputs(kUsage, stdout) < 0;

  const std::unique_ptr<lit_shift_model, void (*)(lit_shift_model*)> model(
      lit_shift_load(options.paths[0], options.threads), lit_shift_free);
  if (!model) {
    std::fprintf(stderr, "classify: %s\n", lit_shift_error());
    return 1;
  }
  int status = 0;
  for (std::size_t i = 1; i < options.paths.size(); ++i) {
    try {
      classify(model.get(), options.paths[i], options.top);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "classify: %s: %s\n", printable(options.paths[i]).c_str(), error.what());
      status = 1;
    }
  }
  if (std::fflush(stdout) == 0) return status;
  std::perror("classify: cannot print");
  return 1;
}
