// A separable filter, as two passes with bytes between them:
//   out[i] = clamp((sum_k weight[i][k] * in[start[i] + k] + 2^21) >> 22, 0, 255)
//
// When the image shrinks, the filter widens by as much. An output pixel's weights are computed in float64,
// divided by their sum, and rounded to 22 binary places. Each rounding is placed as Pillow places it, so
// this file is compiled without fused multiply-adds.
#include "resize.h"

#include <algorithm>
#include <cmath>

namespace lit_shift::deploy {
namespace {

constexpr int kPlaces = 22;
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

// What one output pixel reads.
struct Taps {
  Index start;
  std::vector<std::int32_t> weights;

  Index end() const { return start + Index(weights.size()); }
};

std::vector<Taps> nearest_taps(Axis axis, Index length) {
  const double step = double(axis.to - axis.from) / axis.size;
  std::vector<Taps> all;
  double centre = axis.from + step / 2;
  // The rounding of this running sum decides ties.
  for (Index i = 0; i < axis.first + axis.count; ++i, centre += step)
    if (i >= axis.first) all.push_back({std::min(Index(centre), length - 1), {1 << kPlaces}});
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
      const double scaled = (sum ? weight / sum : weight) * (1 << kPlaces);
      all[i].weights.push_back(std::int32_t(scaled + std::copysign(0.5, scaled)));
    }
  }
  return all;
}

std::uint8_t to_byte(std::int32_t sum) { return std::clamp((sum + (1 << (kPlaces - 1))) >> kPlaces, 0, 255); }

std::vector<std::uint8_t> along_rows(RgbView image, const std::vector<Taps>& columns) {
  std::vector<std::uint8_t> scaled(image.height * columns.size() * 3);
  std::uint8_t* out = scaled.data();
  for (Index y = 0; y < image.height; ++y) {
    for (const Taps& taps : columns) {
      const std::uint8_t* in = image.pixels + y * image.row_bytes + 3 * taps.start;
      std::int32_t red = 0, green = 0, blue = 0;
      for (const std::int32_t weight : taps.weights)
        red += weight * in[0], green += weight * in[1], blue += weight * in[2], in += 3;
      *out++ = to_byte(red), *out++ = to_byte(green), *out++ = to_byte(blue);
    }
  }
  return scaled;
}

std::vector<std::uint8_t> along_columns(RgbView image, const std::vector<Taps>& rows) {
  std::vector<std::int32_t> sums(3 * image.width);
  std::vector<std::uint8_t> scaled(rows.size() * sums.size());
  auto out = scaled.begin();
  for (const Taps& taps : rows) {
    std::fill(sums.begin(), sums.end(), 0);
    Index y = taps.start;
    for (const std::int32_t weight : taps.weights) {
      const std::uint8_t* in = image.pixels + y++ * image.row_bytes;
      for (std::int32_t& sum : sums) sum += weight * *in++;
    }
    out = std::transform(sums.begin(), sums.end(), out, to_byte);
  }
  return scaled;
}

// Makes the taps count from the first input that any reads. Returns it, and how many they span.
std::pair<Index, Index> trim(std::vector<Taps>& all) {
  const Index first = all.front().start, count = all.back().end() - first;
  for (Taps& taps : all) taps.start -= first;
  return {first, count};
}

}  // namespace

const Filter* find_filter(std::string_view name) {
  for (const Filter& filter : kFilters)
    if (filter.name == name) return &filter;
  return nullptr;
}

std::vector<std::uint8_t> resize(RgbView image, const Filter& filter, Axis x, Axis y) {
  std::vector<Taps> columns = taps_of(filter, x, image.width), rows = taps_of(filter, y, image.height);
  const auto [left, width] = trim(columns);
  const auto [top, height] = trim(rows);
  const RgbView read{image.pixels + top * image.row_bytes + 3 * left, width, height, image.row_bytes};
  // Pillow 13's order of passes. It also bounds what lies between them, however tall the image is.
  if (image.height - y.size > 2 * std::max<Index>(image.width - x.size, 0)) {
    const auto between = along_columns(read, rows);
    return along_rows({between.data(), width, y.count, 3 * width}, columns);
  }
  const auto between = along_rows(read, columns);
  return along_columns({between.data(), x.count, height, 3 * x.count}, rows);
}

}  // namespace lit_shift::deploy
