// `resize_image`.
#pragma once

#include "../../tensors.h"
#include "resize.h"

namespace lit_shift::cpu {

// `pixels` is [height, width, 4] as stored, and `orientation` is EXIF's. The upright image's `box` is scaled to
// `size`, of which `out`, [height, width, 3], takes the part at `corner`. These go as in Pillow, with x first.
inline void resize_image(Tensor pixels, Index orientation, std::string filter_name, std::vector<double> box,
                         std::vector<Index> size, std::vector<Index> corner, Tensor out) {
  check_rank(pixels, "pixels", 3);
  check_rank(out, "out", 3);
  const Filter* filter = find_filter(filter_name);
  STD_TORCH_CHECK(filter, "there is no filter ", filter_name);
  STD_TORCH_CHECK(box.size() == 4 && size.size() == 2 && corner.size() == 2, "box needs 4 numbers, and size and corner 2");
  const Index height = pixels.size(0), width = pixels.size(1);
  const ImageView stored{checked<std::uint8_t>(pixels, "pixels", {height, width, 4}), width, height, 4 * width, 4, true};
  const ImageView image = upright(stored, orientation);
  const auto axis = [&](int i, Index length) {
    const Axis own{float(box[i]), float(box[i + 2]), size[i], corner[i], out.size(1 - i)};
    STD_TORCH_CHECK(0 <= own.from && own.from < own.to && own.to <= length, "box must lie in the image");
    STD_TORCH_CHECK(0 <= own.first && 0 < own.count && own.first <= own.size - own.count, "out must lie within size");
    return own;
  };
  resize(image, *filter, axis(0, image.width), axis(1, image.height),
         checked<std::uint8_t>(out, "out", {out.size(0), out.size(1), 3}));
}

}  // namespace lit_shift::cpu
