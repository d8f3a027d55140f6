// Turns decoded images into the vision tower's patches, with 8 bits for each channel throughout. An image
// takes one thread, because the loader has a thread for each core, and an OpenMP team for each would swamp
// them.
#pragma once

#include <cstdint>
#include <span>

namespace tigon {

// A pixel is red, green, blue and one unused byte, in that order in memory. Decoders write this form.
using Pixel = int32_t;
constexpr int kChannels = 3;

// A borrowed view. Its strides count pixels and may be negative, so rotating or flipping an image copies
// nothing.
struct Image {
  const Pixel* origin;
  int64_t width;
  int64_t height;
  int64_t column_stride = 1;
  int64_t row_stride = width;

  const Pixel* row(int64_t y) const { return origin + y * row_stride; }
};

// Returns the image as a viewer shows it, given its EXIF orientation from 1 to 8.
Image upright(const Image& stored, int64_t orientation);

// The library whose fixed-point weights to match. Pillow's have 22 fractional bits, and torch's have as many
// as fit an int16.
enum class Rounding { pillow, torch };

// Resamples with an antialiased bicubic filter, and matches either library bit for bit. Rows are filtered
// before columns, as in torch and in Pillow 11. Pillow 13 takes some tall images in the other order.
void resize(const Image& from, Pixel* to, int64_t width, int64_t height, Rounding rounding);

// Writes [patches, channel, frame, patch, patch], with the patches in merge x merge blocks. All frames must
// have the same size, a multiple of patch * merge, and a column stride of 1.
void cut_patches(std::span<const Image> frames, int64_t patch, int64_t merge, uint8_t* to);

}  // namespace tigon
