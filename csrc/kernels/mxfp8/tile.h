// The work on one tile of 128 x 128 values, which the CPU and the GPU share.
#pragma once

#include "core/access.h"
#include "core/fp8.h"
#include "kernels/mxfp8/mxfp8.h"

namespace tigon {

constexpr int kE8m0Bias = 127;
constexpr int kE8m0NaN = 255;

// Where a tile's data and scales lie in their buffers.
struct MxTilePlace {
  MxRowTile tile;
  int64_t first_col;
  int cols;
  int64_t stride;  // of the transpose
  int transposed_rows;
  int64_t rowwise_data;
  int64_t rowwise_scales;
  int64_t columnwise_data;
  int64_t columnwise_scales;

  TIGON_INLINE MxTilePlace(const MxLayout& layout, int index, int col_tile)
      : first_col(int64_t{col_tile} * kMxTile),
        cols(static_cast<int>(smaller<int64_t>(kMxTile, layout.cols - first_col))),
        stride(layout.padded_rows) {
    int64_t transposed_start = int64_t{index} * kMxTile;
    if (layout.ragged != nullptr) {
      tile = layout.ragged[index];
      transposed_rows = kMxTile;
    } else {
      const int height = static_cast<int>(layout.group_rows);
      const int tiles = (height + kMxTile - 1) / kMxTile;
      const int group = index / tiles;
      const int above = index % tiles * kMxTile;
      tile = {group * height + above, smaller(kMxTile, height - above), index, group * tiles, tiles};
      transposed_rows = static_cast<int>(round_up(tile.rows, kMxBlock));
      transposed_start = group * layout.cols * stride + above;
    }
    const int64_t across = layout.col_tiles;
    const int64_t in_group = int64_t{col_tile} * tile.group_tiles + index - tile.group_start;
    rowwise_data = layout.scale_bytes + tile.first_row * layout.cols + first_col;
    rowwise_scales = (tile.rowwise_index * across + col_tile) * kMxTileScales;
    columnwise_data = layout.scale_bytes + transposed_start + first_col * stride;
    columnwise_scales = (tile.group_start * across + in_group) * kMxTileScales;
  }
};

struct MxBlock {
  Pack<uint32_t, kMxBlock / 4> data;
  uint8_t scale;

  static TIGON_INLINE MxBlock of(const Floats<kMxBlock>& values) {
    float amax = 0.0F;
    TIGON_UNROLL
    for (int i = 0; i < kMxBlock; ++i) update_amax(amax, values[i]);
    amax = magnitude_for_amax(amax);
    // The addition carries into the exponent if the mantissa exceeds that of 448.
    const int exponent = static_cast<int>((bit_cast<uint32_t>(amax) + 0x1fffffU) >> 23);
    const int biased = larger(0, exponent - max_exponent(Fp8::e4m3));
    // As in torchao and Transformer Engine, a block under the least scale is flushed to zero.
    const float inverse = biased == 0 ? 1.0F : power_of_two(kE8m0Bias - biased);
    MxBlock block;
    block.scale = static_cast<uint8_t>(amax < INFINITY ? biased : kE8m0NaN);
    TIGON_UNROLL
    for (int i = 0; i < kMxBlock; i += 4) {
      block.data.values[i / 4] = encode<Fp8::e4m3>(values[i] * inverse, values[i + 1] * inverse,
                                                   values[i + 2] * inverse, values[i + 3] * inverse);
    }
    return block;
  }
};

// A team of threads first stages the tile, padded with zeros. Each thread then quantises whole blocks from
// there, so none needs another's amax.
template <class T>
class MxTileQuantizer {
  static constexpr int kPack = 16 / sizeof(T);
  // The padding spreads a block's rows, and a column's four blocks, over the banks of shared memory.
  static constexpr int kStride = kMxTile + kPack;
  static constexpr int kSkew = 2 * kPack;
  using Packed = Pack<uint32_t, 4>;

 public:
  static constexpr int kStagedElements = kMxTile * kStride + kMxTileBlocks * kSkew;

  TIGON_INLINE MxTileQuantizer(const CastToMxfp8& op, int index, int col_tile, T* staged)
      : op_(op), place_(op.layout, index, col_tile), staged_(staged) {
    const int64_t start = op.first_row - place_.tile.first_row;
    const int64_t end = start + (op.index != nullptr ? op.layout.rows : op.values.rows);
    begin_ = static_cast<int>(larger<int64_t>(start, 0));
    end_ = static_cast<int>(smaller<int64_t>(end, place_.tile.rows));
    // The tile's padding is written with its last row.
    padded_end_ = end_ == place_.tile.rows ? kMxTile : end_;
  }

  TIGON_INLINE bool has_work() const { return place_.tile.group_tiles > 0 && begin_ < padded_end_; }

  template <class Team>
  TIGON_INLINE void stage(Team team) const {
    constexpr int kAcross = kMxTile / kPack;
    constexpr int kInFlight = Team::size > 1 ? 8 : 1;
    for (int first = team.lane(); first < kMxTile * kAcross; first += kInFlight * Team::size) {
      Packed packs[kInFlight];
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const int item = first + turn * Team::size;
        packs[turn] = load(item / kAcross, item % kAcross * kPack);
      }
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const int item = first + turn * Team::size;
        *reinterpret_cast<Packed*>(at(item / kAcross, item % kAcross * kPack)) = packs[turn];
      }
    }
  }

  template <class Team>
  TIGON_INLINE void quantize(Team team) const {
    if (op_.rowwise != nullptr && place_.tile.rows > 0) {
      for (int item = team.lane(); item < kMxTileScales; item += Team::size)
        quantize_row(item / kMxTileBlocks, item % kMxTileBlocks);
    }
    if (op_.columnwise != nullptr) {
      for (int item = team.lane(); item < kMxTileScales / 2; item += Team::size)
        quantize_two_columns(item / kMxTileBlocks * 2, item % kMxTileBlocks);
    }
  }

 private:
  TIGON_INLINE T* at(int row, int col) const {
    return staged_ + row * kStride + row / kMxBlock * kSkew + col;
  }

  TIGON_INLINE Packed load(int row, int col) const {
    const bool is_inside = row >= begin_ && row < end_ && col < place_.cols;
    int source = place_.tile.first_row - static_cast<int>(op_.first_row) + row;
    if (op_.index != nullptr && is_inside) source = op_.index[source];
    if (!is_inside || source < 0) return {};
    return *reinterpret_cast<const Packed*>(op_.values.at<T>(source, place_.first_col + col));
  }

  TIGON_INLINE void quantize_row(int row, int block) const {
    if (row < begin_ || row >= padded_end_) return;
    const int col = block * kMxBlock;
    const MxBlock result = MxBlock::of(Access<T, kMxBlock>::load({at(row, col)}, 0, 0));
    op_.rowwise[place_.rowwise_scales + swizzled(row, block)] = result.scale;
    if (row < end_ && col < place_.cols)
      store_vectorized(op_.rowwise + place_.rowwise_data + row * op_.layout.cols + col, result.data);
  }

  // Two, because a word of shared memory holds two bf16 values.
  TIGON_INLINE void quantize_two_columns(int col, int block) const {
    const int row = block * kMxBlock;
    if (row < begin_ || row >= padded_end_) return;
    const Matrix pairs{.data = at(row, col), .stride = kStride};
    TIGON_UNROLL
    for (int side = 0; side < 2; ++side) {
      Floats<kMxBlock> column;
      TIGON_UNROLL
      for (int i = 0; i < kMxBlock; ++i) column[i] = Access<T, 2>::load(pairs, i, 0)[side];
      const MxBlock result = MxBlock::of(column);
      op_.columnwise[place_.columnwise_scales + swizzled(col + side, block)] = result.scale;
      if (row < place_.transposed_rows && col < place_.cols)
        store_vectorized(op_.columnwise + place_.columnwise_data + (col + side) * place_.stride + row,
                         result.data);
    }
  }

  const CastToMxfp8& op_;
  MxTilePlace place_;
  T* staged_;
  int begin_;  // The op's own rows within the tile.
  int end_;
  int padded_end_;
};

// One call for each group, and one more for the tiles that remain.
struct TileGroup {
  TileGroups op;

  TIGON_INLINE void operator()(int64_t /*row*/, int64_t group) const {
    const auto filled_tiles = [&](int64_t each) {
      return (op.offsets[each + 1] - op.offsets[each] + kMxTile - 1) / kMxTile;
    };
    int32_t start = 0;
    int32_t rowwise_start = 0;
    for (int64_t earlier = 0; earlier < group; ++earlier) {
      start += larger(1, filled_tiles(earlier));
      rowwise_start += filled_tiles(earlier);
    }
    if (group == op.groups) {
      for (int64_t i = start; i < max_ragged_tiles(op.rows, op.groups); ++i) op.tiles[i] = {};
      return;
    }
    const int32_t count = larger(1, filled_tiles(group));
    for (int32_t i = 0; i < count; ++i) {
      const int32_t first = op.offsets[group] + i * kMxTile;
      op.tiles[start + i] = {first, smaller(kMxTile, op.offsets[group + 1] - first), rowwise_start + i, start,
                             count};
    }
    op.ends[group] = op.offsets[group + 1];
    op.padded_ends[group] = (start + count) * kMxTile;
  }
};

// Rows are counted in whole tiles.
struct CastFromMxfp8Pack {
  CastFromMxfp8 op;

  TIGON_INLINE void operator()(int64_t tiled_row, int64_t first_col) const {
    const MxTilePlace place(op.layout, static_cast<int>(tiled_row / kMxTile),
                            static_cast<int>(first_col / kMxTile));
    const int row = static_cast<int>(tiled_row % kMxTile);
    if (row >= place.tile.rows) return;
    Floats<kMxBlock> values;
    TIGON_UNROLL
    for (int i = 0; i < kMxBlock; ++i) {
      const int col = static_cast<int>(first_col % kMxTile) + i;
      const int scale = op.buffer[op.is_columnwise ? place.columnwise_scales + swizzled(col, row / kMxBlock)
                                                   : place.rowwise_scales + swizzled(row, col / kMxBlock)];
      const uint8_t data = op.buffer[op.is_columnwise ? place.columnwise_data + col * place.stride + row
                                                      : place.rowwise_data + row * op.layout.cols + col];
      values[i] = scale == kE8m0NaN ? NAN : power_of_two(scale - kE8m0Bias) * decode(data, Fp8::e4m3);
    }
    Access<AnyType, kMxBlock>::store(op.values, place.tile.first_row + row, first_col, values);
  }
};

template <class Backend>
void run_loops(const TileGroups& op, const Backend& backend) {
  for_each_pack<1>(backend, 1, op.groups + 1, TileGroup{op});
}

template <class Backend>
void run_loops(const CastFromMxfp8& op, const Backend& backend) {
  for_each_pack<kMxBlock>(backend, op.layout.row_tiles * kMxTile, op.layout.cols, CastFromMxfp8Pack{op});
}

}  // namespace tigon
