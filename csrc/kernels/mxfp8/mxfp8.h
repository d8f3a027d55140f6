// MXFP8 operands, as cuBLASLt and torch's scaled grouped GEMM read them. Each block of 32 E4M3 values along a
// GEMM's K shares one E8M0 scale: the least power of two that brings its amax within 448. A block with an
// infinity or a NaN gets a NaN scale.
//
// An [R, C] matrix, where C is a multiple of 32, is quantised separately for each direction:
//   rowwise      [R, C], with blocks along the rows         for a GEMM whose K is C
//   columnwise   the transpose, with blocks along columns   for a GEMM whose K is R
// The rows come in G groups, and no block spans two. The transpose is padded with zeros:
//   equal groups    [G, C, R / G rounded up to 32]   stacked weights, or one matrix
//   ragged groups   [C, 128 x tiles]                 the experts' tokens. Each group fills whole tiles.
//
// A buffer holds the scales and then the data. The scales of a tile of 128 x 128 values take 512 swizzled
// bytes. Each group's scale tiles are contiguous, with K varying fastest.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kMxBlock = 32;
constexpr int kMxTile = 128;
constexpr int kMxTileBlocks = kMxTile / kMxBlock;
constexpr int kMxTileScales = kMxTile * kMxTileBlocks;

// The position of a scale within its tile. `line` counts rows in the rowwise layout, and otherwise columns.
TIGON_INLINE constexpr int swizzled(int line, int block) { return line % 32 * 16 + line / 32 * 4 + block; }

// Up to 128 rows of one group.
struct MxRowTile {
  int32_t first_row;
  int32_t rows;
  int32_t rowwise_index;  // among the tiles that have rows, since only those have rowwise scales
  int32_t group_start;    // the index of the group's first tile
  int32_t group_tiles;    // 0 for a tile that no group uses
};

// Enough for any sizes of the groups, so that none has to come back to the host.
TIGON_INLINE int64_t max_ragged_tiles(int64_t rows, int64_t groups) { return rows / kMxTile + groups; }

struct MxLayout {
  int64_t rows;  // of all groups together
  int64_t cols;
  int64_t groups = 1;
  const MxRowTile* ragged = nullptr;  // from TileGroups, or null for equal groups

  // The other fields follow from those, and spare each thread the divisions.
  int64_t group_rows = rows / groups;  // if the groups are equal
  int64_t row_tiles =
      ragged != nullptr ? max_ragged_tiles(rows, groups) : groups * ceil_div(group_rows, kMxTile);
  int64_t col_tiles = ceil_div(cols, kMxTile);
  int64_t padded_rows = ragged != nullptr ? row_tiles * kMxTile : round_up(group_rows, kMxBlock);
  int64_t scale_bytes = row_tiles * col_tiles * kMxTileScales;

  int64_t bytes(bool is_columnwise) const {
    const int64_t transposes = ragged != nullptr ? 1 : groups;
    return scale_bytes + cols * (is_columnwise ? transposes * padded_rows : rows);
  }
};

// Cuts ragged groups into tiles. An empty group gets one tile of zeros, because torch's grouped GEMM leaves
// the result of a group with K = 0 unwritten.
struct TileGroups {
  const int32_t* offsets;  // [G + 1] as in Groups
  int64_t groups;
  int64_t rows;
  MxRowTile* tiles;      // [max_ragged_tiles] out
  int32_t* ends;         // [G] out: where each group's rows end
  int32_t* padded_ends;  // [G] out: where each group ends in a row of the transpose
};
TIGON_KERNEL(TileGroups);

// Reads the values once for both layouts, and so moves 4.06 bytes for each bf16 element.
struct CastToMxfp8 {
  Matrix values;                   // bf16 or fp32, with rows that start on 16 bytes
  const int32_t* index = nullptr;  // [R] optional: the rows to gather. -1 gives zeros.
  int64_t first_row = 0;           // Stacked weights are quantised one by one. This is a multiple of 32.
  MxLayout layout;
  uint8_t* rowwise = nullptr;  // out, each optional
  uint8_t* columnwise = nullptr;
};
TIGON_KERNEL(CastToMxfp8);

// For devices that emulate the GEMMs. It is exact. Rows that are in no group are not written.
struct CastFromMxfp8 {
  const uint8_t* buffer;
  bool is_columnwise;
  MxLayout layout;
  Matrix values;  // [R, C] out
};
TIGON_KERNEL(CastFromMxfp8);

}  // namespace tigon
