// Plans which pixels of which channels a tile holds, and where; mid_tile.h has the layout.
#include "mid_tile.h"

#include <algorithm>
#include <numeric>

#include "../lines.h"

namespace lit_shift::cpu {

MidTile::MidTile(const BlockShape& shape, Index first_row, Index count)
    : first(first_row), overlaps(count) {
  if (shape.grid.stride > 1) plan_strided(shape, count);
  else if (shape.padded) plan_apart(shape, count);
  else plan_whole(shape, count);
  if (shape.padded) plan_padding(shape);
}

// Positions may lie before or after the sample; a plane there is that of its channel modulo mid.
void MidTile::plan_whole(const BlockShape& shape, Index count) {
  const Index pixels = shape.grid.pixels(), per_group = shape.mid / shape.groups;
  for (Index c = first; c < first + count; ++c) rows.push_back(c * pixels + shape.shift.offsets[c]);
  Index begin = *std::min_element(rows.begin(), rows.end());
  Index end = *std::max_element(rows.begin(), rows.end()) + pixels;
  const Index first_plane = floor_div(begin, pixels), origin = first_plane * pixels;
  for (Index& row : rows) row -= origin;
  begin -= origin, end -= origin;
  size = round_up(end, pixels);
  // A plane that is mostly needed is cheaper to compute whole, in a tile with its neighbours.
  if (begin < pixels / 2) begin = 0;
  if (size - end < pixels / 2) end = size;

  for (Index at = 0; at < size; at += pixels) {
    const Index channel = floor_mod(first_plane + at / pixels, shape.mid);
    const Index from = std::max(begin, at), length = std::min(end, at + pixels) - from;
    if (!segments.empty() && length == pixels && segments.back().pixels == pixels && channel % per_group)
      ++segments.back().channels;
    else
      segments.push_back({channel, 1, from - at, length, 0, from, pixels});
  }

  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](Index a, Index b) { return rows[a] < rows[b]; });
  for (Index i = 1; i < count; ++i)
    if (rows[order[i]] < rows[order[i - 1]] + pixels) overlaps[order[i]] = overlaps[order[i - 1]] = 1;
  for (Index k : order) {
    if (overlaps[k]) continue;
    if (begin < rows[k]) unwritten.push_back({begin, rows[k]});
    begin = rows[k] + pixels;
  }
  if (begin < end) unwritten.push_back({begin, end});
}

// A row's first pixels come from the plane it starts in, and the rest from the next plane.
void MidTile::plan_strided(const BlockShape& shape, Index count) {
  const Grid grid = shape.grid;
  const Index pixels = grid.pixels(), outputs = grid.out_pixels();
  size = count * outputs;
  for (Index k = 0; k < count; ++k) rows.push_back(k * outputs);
  for (const Index next : {0, 1}) {
    for (Index k = 0; k < count; ++k) {
      const Index start = (first + k) * pixels + shape.shift.offsets[first + k];
      const Index left = pixels - floor_mod(start, pixels);  // in the first plane
      const Index row = left / (grid.stride * grid.width), rest = left % (grid.stride * grid.width);
      const Index split = std::min(
          row * grid.out_width() + std::min(ceil_div(rest, grid.stride), grid.out_width()), outputs);
      const Index pixel = next ? split : 0, length = next ? outputs - split : split;
      const Index channel = floor_mod(floor_div(start, pixels) + next, shape.mid);
      const Segment segment{channel, 1, pixel, length, next ? -left : pixels - left, rows[k] + pixel, outputs};
      if (length == 0) continue;
      Segment* last = segments.empty() ? nullptr : &segments.back();
      if (last && last->shift == segment.shift && last->channel + last->channels == channel &&
          last->at + last->channels * outputs == segment.at && channel % (shape.mid / shape.groups))
        ++last->channels;
      else
        segments.push_back(segment);
    }
  }
}

void MidTile::plan_apart(const BlockShape& shape, Index count) {
  const Index pixels = shape.grid.pixels(), margin = round_up(shape.grid.width + 1, kLineWords);
  const Index pitch = pitch_of(pixels + 2 * margin);
  size = count * pitch;
  segments.push_back({first, count, 0, pixels, 0, margin, pitch});
  for (Index k = 0, plane = margin; k < count; ++k, plane += pitch) {
    const Index offset = shape.shift.offsets[first + k];
    rows.push_back(plane + offset);
    if (offset > 0) unwritten.push_back({plane, plane + offset});
    if (offset < 0) unwritten.push_back({plane + pixels + offset, plane + pixels});
  }
}

// The gradient needs nothing more, since a ReLU passes none where its output is zero.
void MidTile::plan_padding(const BlockShape& shape) {
  const Grid grid = shape.grid;
  const Index height = grid.out_height(), width = grid.out_width();
  for (std::size_t k = 0; k < rows.size(); ++k) {
    const Index offset = shape.shift.offsets[first + k];
    const Index dy = floor_div(offset + 1, grid.width), dx = offset - dy * grid.width;
    if (dy < 0) padding.push_back({rows[k], width, 1});
    if (dx < 0) padding.push_back({rows[k], height, width});
    if ((height - 1) * grid.stride + dy == grid.height) padding.push_back({rows[k] + (height - 1) * width, width, 1});
    if ((width - 1) * grid.stride + dx == grid.width) padding.push_back({rows[k] + width - 1, height, width});
  }
}

MidTiles::MidTiles(const BlockShape& shape, Index parts) {
  const Index count = shape.mid / shape.groups / parts;
  for (Index first = 0; first < shape.mid; first += count) {
    all.emplace_back(shape, first, count);
    size = std::max(size, round_up(all.back().size, kLineWords));
  }
}

}  // namespace lit_shift::cpu
