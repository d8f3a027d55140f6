// Where images and videos sit among the tokens, and where their patches sit in the vision tower.
// The tower sees all images and then all videos, in one pass.
#pragma once

#include "batch/packing.h"

namespace tigon {

struct MediaGrid {
  int64_t frames;
  int64_t height;  // in patches
  int64_t width;
};

// Reads (frames, height, width) triples, whose sides must be multiples of `merge`.
std::vector<MediaGrid> read_grids(Numbers triples, int64_t merge);

struct MediaKind {
  const char* name;
  int64_t token;
  std::vector<MediaGrid> grids;  // If there are no grids, the token is plain text.
};

struct MediaLayout {
  Indices positions;         // [3, T] time, height, width; each sample counts from 0
  Indices feature_of_token;  // [T] the tower's output row, or -1 for text
  int64_t features = 0;
};

// Computes the M-RoPE positions. Each frame is one run of tokens, and advances later positions by its longer
// side.
MediaLayout place_media(Numbers tokens, Numbers lengths, const MediaKind& images, const MediaKind& videos,
                        int64_t merge);

struct PatchLayout {
  Indices positions;           // [2, P] row, column
  Indices taps;                // [P, 4] the corners around each patch in the position table
  std::vector<float> weights;  // [P, 4] bilinear, with the table's corners on the image's
  Indices frame_lengths;       // attention stays within a frame
};

// Patches come in merge x merge blocks, as the processor emits them. The position table is side x side.
PatchLayout place_patches(const std::vector<MediaGrid>& grids, int64_t merge, int64_t side);

}  // namespace tigon
