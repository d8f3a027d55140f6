// What an epilogue reads comes through the same pipeline as the operands, 64 columns to a stage, so it is
// already in shared memory when the last product ends.
#include <climits>
#include <cute/arch/copy_sm90_tma.hpp>

#include "core/access.h"
#include "kernels/activation/curve.h"
#include "kernels/matmul/fused.h"
#include "kernels/matmul/sm90_pipeline.cuh"

namespace tigon {
namespace {

using namespace sm90;

constexpr int kBlocks = 2;  // Neighbours in M share the weights.
constexpr int kBandTiles =
    16;  // Tiles run down a band of rows and then across, to share both operands in L2.
constexpr int kChunks = kTileN / kBox;
constexpr int kPairs = kBox / 4;  // a thread's share of a chunk

struct Arguments {
  CUtensorMap a;
  CUtensorMap weights[kMaxFusedSegments];
  CUtensorMap side;
  CUtensorMap out;
  CUtensorMap activated;
  const BFloat16* biases[kMaxFusedSegments];
  int starts[kMaxFusedSegments];  // each segment's first row of W; past the end for those unused
  int depth;
  int width;  // of the product, or of one half of a gated forward one
  int tiles_down;
  int tiles_across;
  bool has_side;
  bool has_out;
  bool has_activated;

  __device__ int segment_of(int row) const { return (row >= starts[1]) + (row >= starts[2]); }
};

struct Place {
  int m;
  int n;
};

template <bool kBackward, Activation kKind>
struct Fused {
  // A gated forward tile alternates chunks of gate and up, so that a thread holds both.
  static constexpr bool kInterleaved = !kBackward && is_gated(kKind);
  static constexpr int kSideParts = kBackward && is_gated(kKind) ? 2 : 1;
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;

  const Arguments& arguments;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const int per_band = kBandTiles * arguments.tiles_across;
    for (int index = blockIdx.x; index < arguments.tiles_down * arguments.tiles_across; index += gridDim.x) {
      const int top = index / per_band * kBandTiles;
      const int height = smaller(kBandTiles, arguments.tiles_down - top);
      const int place = index % per_band;
      body(Place{(top + place % height) * kTileM, place / height * kTileWidth});
    }
  }

  __device__ void load_weights(Stage& stage, TransferBarrier& barrier, int n, int k) const {
#pragma unroll
    for (int pair = 0; pair < kChunks / kBlocks; ++pair) {
      const int box = pair * kBlocks + blockIdx.x % kBlocks;
      const int place = n + (kInterleaved ? pair : box) * kBox;
      const int segment = kInterleaved ? box % 2 : arguments.segment_of(kBackward ? k : place);
      const int row = kInterleaved ? place : (kBackward ? k : place) - arguments.starts[segment];
      load_box(arguments.weights[segment], barrier, stage.b[box], kBackward ? place : k, row, 0, true);
    }
  }

  // Calls body(box, col, row) for the boxes of one chunk of `side`.
  template <class Body>
  __device__ void for_each_side_box(Place tile, int chunk, const Body& body) const {
#pragma unroll
    for (int box = 0; box < 2 * kSideParts; ++box)
      body(box, box / 2 * arguments.width + tile.n + chunk * kBox, tile.m + box % 2 * kBox);
  }

  __device__ void produce(Producer& producer) const {
    const int stages = (arguments.depth + kBox - 1) / kBox;
    for_each_tile([&](Place tile) {
      for (int index = 0; index < stages; ++index) {
        producer.send(sizeof(Stage), [&](Stage& stage, TransferBarrier& barrier) {
          load_box(arguments.a, barrier, stage.a[0], index * kBox, tile.m, 0);
          load_box(arguments.a, barrier, stage.a[1], index * kBox, tile.m + kBox, 0);
          load_weights(stage, barrier, tile.n, index * kBox);
        });
        // All blocks reach their epilogues together, so they spread those reads over the time before.
        if (const int chunk = (stages - 1 - index) / 4;
            arguments.has_side && chunk < kChunks && (stages - index) % 4 == 0) {
          for_each_side_box(tile, chunk, [&](int, int col, int row) {
            cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&arguments.side, col, row, 0);
          });
        }
      }
      for (int chunk = 0; arguments.has_side && chunk < kChunks; ++chunk) {
        producer.send(2 * kSideParts * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
          for_each_side_box(tile, chunk, [&](int box, int col, int row) {
            load_box(arguments.side, barrier, stage.b[box], col, row, 0);
          });
        });
      }
    });
  }

  static __device__ __forceinline__ void receive_side(Consumer& consumer,
                                                      uint32_t (&side)[kSideParts][kPairs]) {
    consumer.receive([&](Stage& stage) {
#pragma unroll
      for (int part = 0; part < kSideParts; ++part) {
#pragma unroll
        for (int col = 0; col < kBox; col += 16)
          load_piece(stage.b[2 * part] + consumer.first_row() * kBoxRowBytes, col, side[part] + col / 4);
      }
      // The copy engine will write here next, which does not wait for ordinary reads.
      cute::tma_store_fence();
    });
  }

  // The biases are where the sums start.
  __device__ __forceinline__ void load_biases(int n, float (&sums)[kSums]) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int col = n + (kInterleaved ? chunk / 2 : chunk) * kBox;
      const int segment = kInterleaved ? chunk % 2 : arguments.segment_of(col);
      if (arguments.biases[segment] == nullptr) continue;
      const BFloat16* biases = arguments.biases[segment] - (kInterleaved ? 0 : arguments.starts[segment]);
#pragma unroll
      for (int group = 0; group < kBox / 8; ++group) {
        const int at = col + group * 8 + WarpTeam::lane() % 4 * 2;
        const uint32_t pair = at < arguments.width ? *reinterpret_cast<const uint32_t*>(biases + at) : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[chunk * kBox / 2 + group * 4 + i] = sm90::widen(&pair, i % 2);
      }
    }
  }

  __device__ __forceinline__ void finish_sum(Consumer& consumer, float* sums, int col, int row) const {
    if (arguments.has_side) {
      uint32_t side[kSideParts][kPairs];
      receive_side(consumer, side);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) sums[i] += sm90::widen(side[0], i);
    }
    uint32_t out[kPairs];
    sm90::narrow(sums, out);
    consumer.send(arguments.out, col, row, 0, false, out);
  }

  // The activation sees rounded values, as it will when the backward pass makes it again.
  __device__ __forceinline__ void finish_activation(Consumer& consumer, float* sums, int col, int row) const {
    if (col >= arguments.width) return;
    uint32_t x[kPairs];
    uint32_t up[kPairs];
    sm90::narrow(sums, x);
    if (arguments.has_out) consumer.send(arguments.out, col, row, 0, false, x);
    if constexpr (kInterleaved) {
      sm90::narrow(sums + 2 * kPairs, up);
      if (arguments.has_out) consumer.send(arguments.out, arguments.width + col, row, 0, false, up);
    }
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      sums[i] = curve<kKind>(sm90::widen(x, i)).value;
      if constexpr (kInterleaved) sums[i] *= sm90::widen(up, i);
    }
    sm90::narrow(sums, x);
    consumer.send(arguments.activated, col, row, 0, false, x);
  }

  __device__ __forceinline__ void finish_gradient(Consumer& consumer, const float* sums, int col,
                                                  int row) const {
    uint32_t side[kSideParts][kPairs];
    receive_side(consumer, side);
    if (col >= arguments.width) return;
    uint32_t activated[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float* g = sums + 2 * pair;
      const Curve f[] = {curve<kKind>(sm90::widen(side[0], 2 * pair)),
                         curve<kKind>(sm90::widen(side[0], 2 * pair + 1))};
      float up[] = {1.0F, 1.0F};
      if constexpr (is_gated(kKind)) {
        up[0] = sm90::widen(side[1], 2 * pair);
        up[1] = sm90::widen(side[1], 2 * pair + 1);
        side[1][pair] = narrow_pair(g[0] * f[0].value, g[1] * f[1].value);
      }
      side[0][pair] = narrow_pair(g[0] * f[0].slope * up[0], g[1] * f[1].slope * up[1]);
      activated[pair] = narrow_pair(f[0].value * up[0], f[1].value * up[1]);
    }
#pragma unroll
    for (int part = 0; part < kSideParts; ++part)
      consumer.send(arguments.out, part * arguments.width + col, row, 0, false, side[part]);
    if (arguments.has_activated) consumer.send(arguments.activated, col, row, 0, false, activated);
  }

  __device__ __forceinline__ void consume(Consumer& consumer) const {
    for_each_tile([&](Place tile) {
      float sums[kSums] = {};
      if constexpr (!kBackward) load_biases(tile.n, sums);
      consumer.multiply<true, !kBackward, true>((arguments.depth + kBox - 1) / kBox * kStageSteps, sums);
      const int row = tile.m + consumer.first_row();
#pragma unroll
      for (int offset = 0; offset < kTileWidth; offset += kBox) {
        float* chunk = sums + offset * kSums / kTileWidth;
        if constexpr (kKind == Activation::none) {
          finish_sum(consumer, chunk, tile.n + offset, row);
        } else if constexpr (kBackward) {
          finish_gradient(consumer, chunk, tile.n + offset, row);
        } else {
          finish_activation(consumer, chunk, tile.n + offset, row);
        }
      }
    });
  }
};

template <bool kBackward, Activation kKind>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fused(const __grid_constant__ Arguments arguments) {
  const Fused<kBackward, kKind> fused{arguments};
  run_pipeline(
      kBlocks, [&](Producer producer) { fused.produce(producer); },
      [&](Consumer consumer) { fused.consume(consumer); });
}

template <bool kBackward>
auto kernel_for(Activation kind) {
  if (kind == Activation::none) return sm90_fused<kBackward, Activation::none>;
  return kind == Activation::swiglu ? sm90_fused<kBackward, Activation::swiglu>
                                    : sm90_fused<kBackward, Activation::gelu_tanh>;
}

int64_t width_of(const FusedProduct& op) {
  if (op.backward) return op.weights[0].cols;
  return op.activation == Activation::none ? op.out.cols : op.activated.cols;
}

int64_t tiles_down(const FusedProduct& op) { return round_up(ceil_div(op.a.rows, kTileM), kBlocks); }

int64_t tile_width(const FusedProduct& op) {
  return !op.backward && is_gated(op.activation) ? kTileN / 2 : kTileN;
}

bool is_supported(const FusedProduct& op) {
  using enum Activation;
  const auto suits = [](std::initializer_list<Matrix> operands) {
    return all_bf16(operands) && all_aligned(operands, 8);
  };
  bool supported = (op.activation == none || op.activation == swiglu || op.activation == gelu_tanh) &&
                   op.a.rows > 0 && op.a.rows < INT_MAX / 2 && suits({op.a, op.side, op.out, op.activated});
  for (int i = 0; i < op.segments; ++i) {
    supported = supported && suits({op.weights[i], op.biases[i]}) &&
                (op.segments == 1 || op.weights[i].rows % kBox == 0);
  }
  if (op.activation != swiglu) return supported;
  return supported && width_of(op) % kBox == 0 &&
         (op.backward || (op.segments == 2 && op.weights[0].rows == op.weights[1].rows));
}

}  // namespace

bool is_worth_fusing(const FusedProduct& op, const Gpu& gpu) {
  if (!gpu.hopper || !is_supported(op)) return false;
  // Torch has many tile shapes to fill the GPU with, and this has one.
  const int64_t tiles = tiles_down(op) * ceil_div(width_of(op), tile_width(op));
  const double fill = static_cast<double>(op.a.rows * width_of(op)) /
                      static_cast<double>(round_up(tiles, gpu.multiprocessors) * kTileM * tile_width(op));
  return fill >= (op.activation == Activation::none ? 0.9 : 0.75);
}

void run(const FusedProduct& op, const Gpu& gpu) {
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .starts = {0, INT_MAX, INT_MAX},
                      .depth = static_cast<int>(op.a.cols),
                      .width = static_cast<int>(width_of(op)),
                      .tiles_down = static_cast<int>(tiles_down(op)),
                      .tiles_across = static_cast<int>(ceil_div(width_of(op), tile_width(op))),
                      .has_side = op.side.present(),
                      .has_out = op.out.present(),
                      .has_activated = op.activated.present()};
  for (int i = 0; i < op.segments; ++i) {
    arguments.weights[i] = tensor_map(op.weights[i], 1, kBox);
    arguments.biases[i] = static_cast<const BFloat16*>(op.biases[i].data);
    if (i > 0) arguments.starts[i] = arguments.starts[i - 1] + static_cast<int>(op.weights[i - 1].rows);
  }
  if (arguments.has_side) arguments.side = tensor_map(op.side, 1, kBox);
  if (arguments.has_out) arguments.out = tensor_map(op.out, 1, kWarpRows);
  if (arguments.has_activated) arguments.activated = tensor_map(op.activated, 1, kWarpRows);
  launch(gpu, op.backward ? kernel_for<true>(op.activation) : kernel_for<false>(op.activation),
         pipeline_grid(gpu, kBlocks), arguments);
}

}  // namespace tigon
