// Checks a program, and sizes each region by the largest map in it.
#include "layout.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

namespace lit_shift::cuda::network {
namespace {

constexpr Index kMaxColumns = 1 << 19, kMaxRows = 1 << 30;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the network's program has a wrong ") + what);
}

bool within(Index value, Index least, Index most) { return least <= value && value <= most; }

}  // namespace

Layout::Layout(const Program& program, const Images& images) : program(program), images(images) {
  if (!images.height || !images.width) throw std::invalid_argument("the images have no pixels");
  for (const MapSpec& map : program.maps) {
    require(within(map.region, 0, kRegions - 1) && within(map.level, 0, 30) &&
            within(map.max_move, 0, INT16_MAX) && within(map.pitch, 1, kMaxColumns) &&
            map.pitch % kPitchStep == 0 && within(map.first, 0, map.pitch) &&
            within(map.channels, 1, map.pitch - map.first),
            "map");
    const Index rows = images.batch * plane(map).span();
    if (rows > kMaxRows)
      throw std::invalid_argument("on a GPU, a map must have at most 2^30 pixels, got " +
                                  std::to_string(rows));
    Index& size = starts_[map.region + 1];
    size = std::max(size, round_up(rows * map.pitch, 64));
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  require(!program.steps.empty(), "number of steps");
  for (const Step& step : program.steps) check(step);
}

Plane Layout::plane(const MapSpec& map) const {
  const Index scale = Index(1) << map.level, width = ceil_div(images.width, scale);
  return {ceil_div(images.height, scale), width, map.max_move * (width + 1)};
}

void Layout::check(const Step& step) const {
  const auto map = [&](Index number) {
    require(within(number, 0, Index(program.maps.size()) - 1), "number of a map");
    return program.maps[number];
  };
  require(within(step.kind, kStem, kCopy) && (step.kind == kStem) == (&step == &program.steps[0]),
          "kind of step");
  const MapSpec target = map(step.target), source = step.kind == kStem ? MapSpec{-1} : map(step.source);
  require(source.region != target.region, "region");
  require(within(target.level - source.level, 0, step.kind != kCopy), "stride");

  Index words = 2 * target.pitch;
  if (step.kind == kStem) words = (1 + 9 * images.channels) * round_up(target.pitch, kStemColumns);
  if (step.kind == kConv) {
    for (Index count : {step.groups, step.depth_steps, step.units})
      require(within(count, 1, kMaxColumns / 8), "size of a convolution");
    words = bounds_size(step) + step.groups * group_size(step);
    if (step.shortcut != -1) {
      const MapSpec shortcut = map(step.shortcut);
      const Index columns = step.concat_columns ? step.concat_columns : target.pitch;
      require(shortcut.region != target.region && within(columns, 1, target.pitch) &&
              within(target.level - shortcut.level, 0, step.concat_columns != 0) &&
              within(step.shortcut_column, 0, shortcut.pitch - columns) &&
              step.shortcut_column % kPitchStep == 0,
              "shortcut");
    }
    require(step.shortcut != -1 || !step.concat_columns, "shortcut");
    require(within(step.relu, 0, 1), "activation");
  }
  require(step.offset % (kChunkBytes / 4) == 0 &&
          within(step.offset, 0, Index(program.constants.size()) - words),
          "offset");
}

}  // namespace lit_shift::cuda::network
