// From decoded pictures to the vision tower's patches, all in bytes.
#pragma once

#include <cstdint>
#include <span>

#include "core/backend.h"

namespace tigon {

// Red, green, blue and one unused byte, in that order in memory. Decoders write this form.
using Pixel = int32_t;
constexpr int kChannels = 3;

// A borrowed view. Its steps count pixels and may be negative, so turning a picture copies nothing.
struct Picture {
  const Pixel* origin;
  int64_t width;
  int64_t height;
  int64_t column_step = 1;
  int64_t row_step = width;

  const Pixel* row(int64_t y) const { return origin + y * row_step; }
};

// The picture as a viewer shows it, given its EXIF orientation from 1 to 8.
Picture upright(const Picture& stored, int64_t orientation);

// Whose fixed-point weights to use: Pillow's have 22 fractional bits, and torch's as many as fit an int16.
enum class Rounding { pillow, torch };

// Antialiased bicubic resampling with the bits that either library gives. Rows are filtered before columns,
// as in torch and in Pillow 11; Pillow 13 takes some tall pictures the other way round.
void resize(const Picture& from, Pixel* to, int64_t width, int64_t height, Rounding rounding, const Cpu& cpu);

// Writes [patches, channel, frame, patch, patch], with the patches in merge x merge blocks. The frames have
// one size, a multiple of patch * merge, and adjacent columns.
void cut_patches(std::span<const Picture> frames, int64_t patch, int64_t merge, uint8_t* to, const Cpu& cpu);

}  // namespace tigon
