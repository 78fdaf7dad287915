#include "preprocess.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace lit_shift::deploy {
namespace {

using cpu::Axis;

constexpr Index kMostAspect = 32;  // MOST_ASPECT in lit_shift/preprocessing/resize.py

// Python's round(n / 2), which takes a tie to the even side.
Index rounded_half(Index n) { return n / 2 + (n % 4 == 3); }

Axis axis_of(const Record& record, ImageView image, Index side) {
  const Index shorter = std::min(image.width, image.height), longer = std::max(image.width, image.height);
  const bool square = record.crop_mode == "square", center = record.crop_mode == "center";
  Axis axis{.from = 0, .to = float(side), .size = record.image_size, .first = 0, .count = record.crop_size};
  if (square || (center && longer > kMostAspect * shorter))
    axis.from = (side - shorter) / 2.0, axis.to = (side + shorter) / 2.0;
  else if (center)
    axis.size = record.image_size * side / shorter;
  const Index margin = axis.size - axis.count;
  axis.first = square ? margin / 2 : rounded_half(margin);
  return axis;
}

// torchvision's `rgb_to_grayscale`, rounded.
float grey(const std::uint8_t* rgb) { return std::nearbyint(0.2989f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2]); }

}  // namespace

void check_record(const Record& record, Index channels) {
  require(0 < record.crop_size && record.crop_size <= record.image_size, "its crop_size is ", record.crop_size,
          ", and must be from 1 to its image_size, ", record.image_size);
  require(cpu::find_filter(record.interpolation), "its interpolation is unknown");
  require(record.crop_mode == "center" || record.crop_mode == "squash" || record.crop_mode == "square",
          "its crop_mode is unknown");
  require((channels == 1 || channels == 3) && Index(record.mean.size()) == channels &&
              Index(record.std.size()) == channels,
          "its mean and std do not fit a network of ", channels, " channels");
}

std::vector<float> preprocess(const Record& record, ImageView image, const Converter& convert) {
  const Index pixels = record.crop_size * record.crop_size, channels = record.mean.size();
  std::vector<std::uint8_t> crop(3 * pixels);
  resize(image, *cpu::find_filter(record.interpolation), axis_of(record, image, image.width),
         axis_of(record, image, image.height), crop.data());
  if (convert) convert(crop.data(), pixels);
  std::vector<float> input(channels * pixels);
  for (Index c = 0; c < channels; ++c) {
    const float mean = record.mean[c] * 255, deviation = record.std[c] * 255;
    for (Index p = 0; p < pixels; ++p)
      input[c * pixels + p] = ((channels == 1 ? grey(&crop[3 * p]) : crop[3 * p + c]) - mean) / deviation;
  }
  return input;
}

}  // namespace lit_shift::deploy
