// From RGB bytes to the network's input, as `Resize` and `Crop` of lit_shift/preprocessing/ make it.
#pragma once

#include <functional>

#include "cpu/image/resize.h"
#include "cpu/span.h"

namespace lit_shift::deploy {

using cpu::ImageView;

// Changes so many scaled RGB pixels in place. It may be empty.
using Converter = std::function<void(std::uint8_t*, Index)>;

// The record of preprocessing, under its own keys.
struct Record {
  Index image_size, crop_size;
  std::string_view interpolation, crop_mode;
  cpu::Span<const float> mean, std;
};

// Throws unless the record is sound, and makes input with this many channels.
void check_record(const Record&, Index channels);

// Returns [channels][crop_size][crop_size]. The record has been checked.
std::vector<float> preprocess(const Record&, ImageView image, const Converter&);

}  // namespace lit_shift::deploy
