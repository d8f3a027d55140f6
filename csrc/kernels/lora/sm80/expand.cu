// The two GEMMs whose K is a LoRA rank. A block keeps its columns of the factors in shared memory, in slices
// of 16 ranks, and walks down the rows. It writes its results from registers.
#include "core/access.h"
#include "kernels/activation/loops.h"
#include "kernels/dropout/mask.h"
#include "kernels/lora/lora.h"
#include "kernels/lora/sm80/tile.cuh"

namespace tigon {
namespace {

using namespace lora;

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 2;
constexpr int kStepRows = 64;
constexpr int kMaxSteps = 8;
constexpr int kMaxSwigluSteps = 2;  // its rows move six times the bytes
constexpr int kBlockCols = 128;
constexpr int kWarpSide = 32;
constexpr int kPack = 8;

using HTile = Tile<kStepRows, kLoraSlice>;
using BTile = Tile<kBlockCols, kLoraSlice>;
using ATile = Tile<kLoraSlice, kBlockCols>;

struct Slice {
  char factor[BTile::kBytes];
  char h[2][HTile::kBytes];
};

struct Shared {
  uint32_t row_keys[2][kMaxLoraAdapters][kStepRows];
  Slice slices[kMaxLoraRanks / kLoraSlice];  // only those in use are allocated
};
static_assert(sizeof(Shared) <= kPortableCapabilities.shared_bytes);

template <class Op>
struct Arguments {
  Op op;
  LoraAdapter adapters[kMaxLoraAdapters];
  int count;
  int rows;
  int block_rows;
  int blocks_across;

  __device__ int top() const { return blockIdx.x / blocks_across * block_rows; }
  __device__ int left() const { return blockIdx.x % blocks_across * kBlockCols; }
};

TIGON_INLINE int slices_of(const LoraAdapter& adapter) {
  return (static_cast<int>(adapter.rank()) + kLoraSlice - 1) / kLoraSlice;
}

// The factor's columns are permuted as they are copied, so that a lane's accumulators are 8 adjacent columns
// of the output, and make one 16-byte store.
__device__ int permuted(int col) { return col / 32 * 32 + col / 2 % 4 * 8 + col / 8 % 4 * 2 + col % 2; }

__device__ int warp_top() { return warp_index() / (kBlockCols / kWarpSide) * kWarpSide; }
__device__ int warp_left() { return warp_index() % (kBlockCols / kWarpSide) * kWarpSide; }
__device__ int lane_left() { return warp_left() + WarpTeam::lane() % 4 * kPack; }

// A lane's accumulators for kRows x 32 outputs: one pack of columns in every eighth row.
template <int kRows>
struct Term : Accumulators<kRows / kFragment, kWarpSide / kFragment> {
  __device__ __forceinline__ float& at(int pack, int i) {
    return this->values[pack / 2][i / 2][pack % 2 * 2 + i % 2];
  }

  template <class FactorTile>
  __device__ __forceinline__ void add_slices(const Slice* slices, int count, int stage, int first_row) {
#pragma unroll 2
    for (const Slice* slice = slices; slice < slices + count; ++slice) {
      uint32_t h[kRows / kFragment][4];
#pragma unroll
      for (int i = 0; i < kRows / kFragment; ++i)
        HTile::in(slice->h[stage]).load_a<false>(h[i], first_row + i * kFragment, 0);
      this->template add<std::is_same_v<FactorTile, ATile>>(h, FactorTile::in(slice->factor), warp_left(), 0);
    }
  }
};

// The same packs of an input, which are zero outside it. They stay in bf16 until they are used, so that the
// MMAs do not wait for them.
template <int kCount>
struct Packs {
  uint4 words[kCount] = {};

  __device__ __forceinline__ Packs(const Matrix& matrix, int row, int col) {
    const int rows_inside = col < static_cast<int>(matrix.cols) ? static_cast<int>(matrix.rows) - row : 0;
#pragma unroll
    for (int pack = 0; pack < kCount; ++pack) {
      if (8 * pack < rows_inside)
        words[pack] = *reinterpret_cast<const uint4*>(matrix.at<BFloat16>(row + 8 * pack, col));
    }
  }

  __device__ __forceinline__ Floats<kPack> operator[](int pack) const {
    const uint32_t pairs[] = {words[pack].x, words[pack].y, words[pack].z, words[pack].w};
    Floats<kPack> result;
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      result[i] = bit_cast<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
    return result;
  }
};

__device__ __forceinline__ void copy_h(const LoraAdapter& adapter, const Matrix& h, Slice* slices, int stage,
                                       int top) {
  constexpr int kSliceThreads = kStepRows * HTile::kChunks;
  const Matrix own = adapter.part_of_h(h);
#pragma unroll 1
  for (int i = threadIdx.x / kSliceThreads; i < slices_of(adapter); i += kThreads / kSliceThreads)
    HTile::in(slices[i].h[stage]).copy<kSliceThreads>(own, top, i * kLoraSlice);
}

// Walks down the block's rows, with h double-buffered. `start_step(stage, top)` starts a step's copies. A
// warp takes kRows at a time, for which `load(row)` returns the inputs and `finish(inputs, stage, first_row,
// row)` does the rest. `first_row` is the warp's within the step, and `row` is the lane's within the output.
template <int kRows, class Op, class StartStep, class Load, class Finish>
__device__ __forceinline__ void walk_rows(const Arguments<Op>& arguments, const StartStep& start_step,
                                          const Load& load, const Finish& finish) {
  const int bottom = smaller(arguments.top() + arguments.block_rows, arguments.rows);
  start_step(0, arguments.top());
#pragma unroll 1
  for (int top = arguments.top(), stage = 0; top < bottom; top += kStepRows, stage ^= 1) {
#pragma unroll 1
    for (int first_row = warp_top(); first_row < warp_top() + kWarpSide; first_row += kRows) {
      const int row = top + first_row + fragment_row();
      const auto inputs = load(row);
      if (first_row == warp_top()) {
        sm80::commit_copies();
        sm80::wait_for_copies<0>();
        __syncthreads();
        if (top + kStepRows < bottom) start_step(stage ^ 1, top + kStepRows);
      }
      finish(inputs, stage, first_row, row);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    lora_up(const __grid_constant__ Arguments<LoraUp> arguments) {
  constexpr int kPacks = kWarpSide / 8;
  extern __shared__ uint4 shared[];
  Slice* slices = reinterpret_cast<Shared*>(shared)->slices;
  const LoraUp& op = arguments.op;
  int left = arguments.left();
  int which = 0;
  for (; left >= arguments.adapters[which].b.rows; ++which)
    left -= round_up(arguments.adapters[which].b.rows, kBlockCols);
  const LoraAdapter& adapter = arguments.adapters[which];
  const int col = left + lane_left();
  const int y_col = adapter.first_column + col;
  wait_for_previous_kernel();

#pragma unroll 1
  for (int i = 0; i < slices_of(adapter); ++i)
    BTile::in(slices[i].factor)
        .copy<kThreads>(adapter.b, left, i * kLoraSlice, permuted(BTile::thread_row<kThreads>()));
  const Packs<1> bias(adapter.bias, 0, col);

  walk_rows<kWarpSide>(
      arguments, [&](int stage, int top) { copy_h(adapter, op.h, slices, stage, top); },
      [&](int row) { return Packs<kPacks>(op.residual, row, y_col); },
      [&](const Packs<kPacks>& residual, int stage, int first_row, int row) {
        Term<kWarpSide> term;
        term.add_slices<BTile>(slices, slices_of(adapter), stage, first_row);
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          Floats<kPack> y = residual[pack];
#pragma unroll
          for (int i = 0; i < kPack; ++i) y[i] += term.at(pack, i) + bias[0][i];
          if (row + 8 * pack < arguments.rows && col < adapter.b.rows)
            TunedAccess::store(op.y, row + 8 * pack, y_col, y);
        }
      });
}

// A's columns are adjacent in memory, so permuting them takes a copy for each pair.
__device__ __forceinline__ void copy_permuted(const ATile& tile, const Matrix& a, int top, int left) {
  constexpr int kPairs = kBlockCols / 2;
  const int col = threadIdx.x % kPairs * 2;
  const int from = left + permuted(col);
#pragma unroll
  for (int first = 0; first < kLoraSlice; first += kThreads / kPairs) {
    const int row = first + threadIdx.x / kPairs;
    const int bytes = top + row < a.rows && from < a.cols ? 4 : 0;
    cp_async_word(tile.address(row, col), a.at<BFloat16>(top + row, from), bytes);
  }
}

// Calls body(index, adapter, its slices) for each adapter.
template <class Body>
__device__ __forceinline__ void for_each_adapter(const Arguments<LoraDownDgrad>& arguments, Slice* slices,
                                                 const Body& body) {
#pragma unroll 1
  for (int which = 0; which < arguments.count; slices += slices_of(arguments.adapters[which++]))
    body(which, arguments.adapters[which], slices);
}

template <int kRows>
__device__ __forceinline__ void add_masked(Term<kRows>& total, Term<kRows>& term, DropoutMask mask,
                                           const uint32_t* row_keys, int col) {
#pragma unroll
  for (int pack = 0; pack < kRows / 8; ++pack) {
    const uint32_t row_key = row_keys[8 * pack + fragment_row()];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (mask.keeps(row_key, DropoutMask::column_key(col + i))) total.at(pack, i) += term.at(pack, i);
    }
  }
}

template <bool kSwiglu>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    lora_down_dgrad(const __grid_constant__ Arguments<LoraDownDgrad> arguments) {
  // SwiGLU's inputs take the registers of the other 16 rows.
  constexpr int kRows = kSwiglu ? kFragment : kWarpSide;
  struct Inputs {
    Packs<kRows / 8> addend;
    Packs<kRows / 8> gate;
    Packs<kRows / 8> up;
  };
  extern __shared__ uint4 shared[];
  auto& [row_keys, all_slices] = *reinterpret_cast<Shared*>(shared);
  const LoraDownDgrad& op = arguments.op;
  const int width = arguments.adapters[0].a.cols;
  const int col = arguments.left() + lane_left();
  wait_for_previous_kernel();

  for_each_adapter(arguments, all_slices, [&](int, const LoraAdapter& adapter, Slice* slices) {
#pragma unroll 1
    for (int i = 0; i < slices_of(adapter); ++i)
      copy_permuted(ATile::in(slices[i].factor), adapter.a, i * kLoraSlice, arguments.left());
  });
  // Each thread hashes one row of one adapter.
  static_assert(kThreads == kMaxLoraAdapters * kStepRows);
  const int own = threadIdx.x / kStepRows;
  const bool hashes = arguments.adapters[own].dropout > 0;
  const int32_t seed = hashes ? *arguments.adapters[own].seed : 0;

  const auto start_step = [&](int stage, int top) {
    for_each_adapter(arguments, all_slices, [&](int, const LoraAdapter& adapter, Slice* slices) {
      copy_h(adapter, op.grad_h, slices, stage, top);
    });
    const int row = threadIdx.x % kStepRows;
    if (hashes) row_keys[stage][own][row] = DropoutMask::row_key(seed, top + row);
  };
  const auto load = [&](int row) {
    return Inputs{{op.addend, row, col}, {op.gate_up, row, col}, {op.gate_up, row, width + col}};
  };
  walk_rows<kRows>(arguments, start_step, load, [&](const Inputs& inputs, int stage, int first_row, int row) {
    Term<kRows> total;
    for_each_adapter(arguments, all_slices, [&](int which, const LoraAdapter& adapter, const Slice* slices) {
      if (adapter.dropout == 0)
        return total.template add_slices<ATile>(slices, slices_of(adapter), stage, first_row);
      Term<kRows> term;
      term.template add_slices<ATile>(slices, slices_of(adapter), stage, first_row);
      add_masked(total, term, DropoutMask(adapter.dropout), row_keys[stage][which] + first_row, col);
    });
#pragma unroll
    for (int pack = 0; pack < kRows / 8; ++pack, row += 8) {
      if (row >= arguments.rows || col >= width) continue;
      Floats<kPack> gradient = inputs.addend[pack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) gradient[i] += total.at(pack, i);
      if constexpr (kSwiglu) {
        const auto result =
            activation_gradients<Activation::swiglu>(inputs.gate[pack], inputs.up[pack], gradient, 1.0F);
        TunedAccess::store(op.grad_x, row, col, result.grad_x);
        TunedAccess::store(op.grad_x, row, width + col, result.grad_up);
        if (op.activated.present()) TunedAccess::store(op.activated, row, col, result.y);
      } else {
        TunedAccess::store(op.grad_x, row, col, gradient);
      }
    }
  });
}

template <class Op>
void launch_blocks(void (*kernel)(Arguments<Op>), const Op& op, int64_t rows, int64_t blocks_across,
                   int slices, int max_steps, const Gpu& gpu) {
  // Tall blocks copy the factors less often, but there must be enough of them to fill the GPU.
  const int64_t blocks_down = larger<int64_t>(1, kBlocksPerSm * gpu.multiprocessors / blocks_across);
  const int64_t steps = std::clamp<int64_t>(ceil_div(rows, blocks_down * kStepRows), 1, max_steps);
  Arguments<Op> arguments{.op = op,
                          .count = static_cast<int>(op.adapters.size()),
                          .rows = static_cast<int>(rows),
                          .block_rows = static_cast<int>(steps * kStepRows),
                          .blocks_across = static_cast<int>(blocks_across)};
  std::ranges::copy(op.adapters, arguments.adapters);
  const Grid grid{.blocks = dim3(ceil_div(rows, arguments.block_rows) * blocks_across),
                  .threads = kThreads,
                  .shared_bytes = static_cast<int64_t>(offsetof(Shared, slices) + slices * sizeof(Slice)),
                  .programmatic_launch = true};
  launch(gpu, kernel, grid, arguments);
}

}  // namespace

void run(const LoraUp& op, const Gpu& gpu) {
  int64_t blocks_across = 0;
  int slices = 0;
  for (const LoraAdapter& adapter : op.adapters) {
    blocks_across += ceil_div(adapter.b.rows, kBlockCols);
    slices = larger(slices, slices_of(adapter));
  }
  launch_blocks(lora_up, op, op.y.rows, blocks_across, slices, kMaxSteps, gpu);
}

void run(const LoraDownDgrad& op, const Gpu& gpu) {
  int slices = 0;
  for (const LoraAdapter& adapter : op.adapters) slices += slices_of(adapter);
  const bool is_swiglu = op.gate_up.present();
  launch_blocks(is_swiglu ? lora_down_dgrad<true> : lora_down_dgrad<false>, op, op.grad_x.rows,
                ceil_div(op.adapters[0].a.cols, kBlockCols), slices, is_swiglu ? kMaxSwigluSteps : kMaxSteps,
                gpu);
}

}  // namespace tigon
