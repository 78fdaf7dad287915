// A separable filter, as two passes with bytes between them; micro/filter.h has a pass.
//
// When the image shrinks, the filter widens by as much. An output pixel's weights are computed in float64,
// divided by their sum, and rounded to 22 binary places. Each rounding is placed as Pillow places it, so
// no multiply-add may be fused.
#include "resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#endif

namespace lit_shift::cpu {
namespace {

constexpr double kPi = 3.141592653589793;

double sinc(double x) { return x ? std::sin(kPi * x) / (kPi * x) : 1; }

double box(double x) { return -0.5 < x && x <= 0.5; }
double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }
double lanczos3(double x) { return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0; }
double hamming(double x) {
  return !x ? 1 : std::abs(x) < 1 ? sinc(x) * (0.54f + 0.46f * std::cos(kPi * x)) : 0;
}
double catmull_rom(double x) {
  const double d = std::abs(x);
  return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : d < 2 ? (4 - ((d - 5) * d + 8) * d) / 2 : 0;
}

constexpr Filter kFilters[] = {{"bilinear", triangle, 1}, {"bicubic", catmull_rom, 2}, {"lanczos", lanczos3, 3},
                               {"hamming", hamming, 1},   {"box", box, 0.5},           {"nearest", nullptr, 0}};

std::vector<Taps> nearest_taps(Axis axis, Index length) {
  const double step = double(axis.to - axis.from) / axis.size;
  std::vector<Taps> all;
  double centre = axis.from + step / 2;
  // The rounding of this running sum decides ties.
  for (Index i = 0; i < axis.first + axis.count; ++i, centre += step)
    if (i >= axis.first) all.push_back({std::min(Index(centre), length - 1), {1 << kWeightPlaces}});
  return all;
}

std::vector<Taps> taps_of(const Filter& filter, Axis axis, Index length) {
  if (!filter.weight) return nearest_taps(axis, length);
  const double step = double(axis.to - axis.from) / axis.size, widening = std::max(step, 1.0);
  const double reach = filter.support * widening, narrowing = 1 / widening;
  std::vector<Taps> all(axis.count);
  std::vector<double> exact;
  for (Index i = 0; i < axis.count; ++i) {
    const double centre = axis.from + (axis.first + i + 0.5) * step;
    const Index start = all[i].start = std::clamp<Index>(centre - reach + 0.5, 0, length);
    exact.resize(std::clamp<Index>(centre + reach + 0.5, start, length) - start);
    double sum = 0;
    for (std::size_t k = 0; k < exact.size(); ++k)
      sum += exact[k] = filter.weight((start + Index(k) - centre + 0.5) * narrowing);
    all[i].weights.reserve(exact.size());
    for (const double weight : exact) {
      const double scaled = (sum ? weight / sum : weight) * (1 << kWeightPlaces);
      all[i].weights.push_back(std::int32_t(scaled + std::copysign(0.5, scaled)));
    }
  }
  return all;
}

// Makes the taps count from the first input that any reads. Returns it, and how many they span.
std::pair<Index, Index> trim(std::vector<Taps>& all) {
  const Index first = all.front().start, count = all.back().start + all.back().weights.size() - first;
  for (Taps& taps : all) taps.start -= first;
  return {first, count};
}

ImageView along_rows(ImageView image, const std::vector<Taps>& all, std::vector<std::uint32_t>& memory) {
  const Index count = all.size(), pitch = round_up(image.height, kLineWords);
  std::vector<std::uint32_t> staged(image.width * std::min(image.height, kLineWords) + kLineWords);
  memory.resize(count * pitch);
  network_kernels(1)->filter_lines(image, all.data(), count, staged.data(), memory.data());
  return {reinterpret_cast<const std::uint8_t*>(memory.data()), count, image.height, 4, 4 * pitch, true};
}

}  // namespace

const Filter* find_filter(std::string_view name) {
  for (const Filter& filter : kFilters)
    if (filter.name == name) return &filter;
  return nullptr;
}

ImageView upright(ImageView image, Index orientation) {
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8)
    image.pixels = image.at(image.width - 1, 0), image.step_bytes *= -1;
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7)
    image.pixels = image.at(0, image.height - 1), image.row_bytes *= -1;
  return 5 <= orientation && orientation <= 8 ? image.transposed() : image;
}

void resize(ImageView image, const Filter& filter, Axis x, Axis y, std::uint8_t* out) {
  std::vector<Taps> columns = taps_of(filter, x, image.width), rows = taps_of(filter, y, image.height);
  // Pillow 13's order of passes. It also bounds what lies between them, however tall the image is.
  const bool is_tall = image.height - y.size > 2 * std::max<Index>(image.width - x.size, 0);
  const auto [left, width] = trim(columns);
  const auto [top, height] = trim(rows);
  image.pixels = image.at(left, top), image.width = width, image.height = height;
  std::vector<std::uint32_t> first, second;
  if (!is_tall) image = along_rows(image, columns, first);
  image = along_rows(image.transposed(), rows, second).transposed();
  if (is_tall) image = along_rows(image, columns, first);
  for (Index j = 0; j < y.count; ++j)
    for (Index i = 0; i < x.count; ++i, out += 3) std::memcpy(out, image.at(i, j), 3);
}

}  // namespace lit_shift::cpu
