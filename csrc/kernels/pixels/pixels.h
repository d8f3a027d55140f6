#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Computes out = (byte - mean) / deviation for each channel. A still image's one frame fills every frame of
// `out`.
struct NormalizePixels {
  struct Channel {
    float mean;
    float deviation;
  };
  const uint8_t* bytes;  // [R, 3, frames or 1, area]
  bool still;
  int frames;
  int area;  // the pixels in one patch
  Channel red, green, blue;
  Matrix out;  // [R, 3 * frames * area]
};
TIGON_KERNEL(NormalizePixels);

}  // namespace tigon
