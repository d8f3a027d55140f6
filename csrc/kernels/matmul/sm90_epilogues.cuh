// What a warp does with 64 columns of its sums. What an epilogue reads comes through the same pipeline as the
// operands, a chunk to a stage, so it is already in shared memory when the last product ends. What it writes
// leaves through the copy engine while the next tile is multiplied.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/activation/curve.h"
#include "kernels/matmul/sm90_pipeline.cuh"

namespace tigon::sm90 {

constexpr int kChunks = kTileN / kBox;
constexpr int kPairs = kBox / 4;  // a thread's share of a chunk

struct Results {
  CUtensorMap out;
  CUtensorMap activated;
  int width;  // of `activated`, or without an activation, of `out`
  bool has_out;
  bool has_activated;

  static Results of(const Matrix& out, const Matrix& activated, int64_t width) {
    return {out.present() ? tensor_map(out, 1, kWarpRows) : CUtensorMap{},
            activated.present() ? tensor_map(activated, 1, kWarpRows) : CUtensorMap{}, static_cast<int>(width),
            out.present(), activated.present()};
  }
};

// An epilogue's input: kParts matrices side by side, each `width` wide.
template <int kParts>
struct Side {
  const CUtensorMap& map;
  int width;
  int row;      // of the first warpgroup
  int spacing;  // to the second's
  int col;

  // All blocks reach their epilogues together, so they spread those reads over the stages before.
  __device__ void prefetch(int stages_left) const {
    if (stages_left % 4 != 0 || stages_left > 4 * kChunks) return;
    for_each_box(stages_left / 4 - 1,
                 [&](int, int c, int r) { cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, c, r, 0); });
  }

  template <class Producer>
  __device__ void send(Producer& producer) const {
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      producer.send(2 * kParts * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
        for_each_box(chunk, [&](int box, int c, int r) { load_box(map, barrier, stage.b[box], c, r, 0); });
      });
    }
  }

  static __device__ __forceinline__ void receive(Consumer& consumer, uint32_t (&side)[kParts][kPairs]) {
    consumer.receive([&](Stage& stage) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int c = 0; c < kBox; c += 16)
          load_piece(stage.b[2 * part] + consumer.first_row() * kBoxRowBytes, c, side[part] + c / 4);
      }
      // The copy engine will write here next, which does not wait for ordinary reads.
      cute::tma_store_fence();
    });
  }

  template <class Body>
  __device__ void for_each_box(int chunk, const Body& body) const {
#pragma unroll
    for (int box = 0; box < 2 * kParts; ++box)
      body(box, box / 2 * width + col + chunk * kBox, row + box % 2 * spacing);
  }
};

// A thread's two rows: what scales their activations, and its share of those scales' gradients.
struct RowScales {
  float values[2] = {1.0F, 1.0F};
  float gradients[2] = {};
};

// A gated tile alternates chunks of gate and up, so that a thread holds both. The activation sees rounded
// values, as it will when the backward pass makes it again.
template <Activation kKind>
__device__ __forceinline__ void finish_activation(Consumer& consumer, const Results& results, float* sums,
                                                  int col, int row, const RowScales& scales) {
  if (col >= results.width) return;
  uint32_t x[kPairs];
  uint32_t up[kPairs];
  sm90::narrow(sums, x);
  if (results.has_out) consumer.send(results.out, col, row, 0, false, x);
  if constexpr (is_gated(kKind)) {
    sm90::narrow(sums + 2 * kPairs, up);
    if (results.has_out) consumer.send(results.out, results.width + col, row, 0, false, up);
  }
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) {
    sums[i] = scales.values[i / 2 % 2] * curve<kKind>(sm90::widen(x, i)).value;
    if constexpr (is_gated(kKind)) sums[i] *= sm90::widen(up, i);
  }
  sm90::narrow(sums, x);
  consumer.send(results.activated, col, row, 0, false, x);
}

// The sums are the gradient of the activation's output, and its input comes as the side.
template <Activation kKind>
__device__ __forceinline__ void finish_gradient(Consumer& consumer, const Results& results, const float* sums,
                                                int col, int row, RowScales& scales) {
  constexpr int kParts = is_gated(kKind) ? 2 : 1;
  uint32_t side[kParts][kPairs];
  Side<kParts>::receive(consumer, side);
  if (col >= results.width) return;
  uint32_t activated[kPairs];
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const float scale = scales.values[pair % 2];
    float y[2];
    float grad_x[2];
    float grad_up[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float g = sums[2 * pair + i];
      const Curve f = curve<kKind>(sm90::widen(side[0], 2 * pair + i));
      const float up = is_gated(kKind) ? sm90::widen(side[kParts - 1], 2 * pair + i) : 1.0F;
      scales.gradients[pair % 2] += g * (f.value * up);
      y[i] = scale * (f.value * up);
      grad_x[i] = scale * g * f.slope * up;
      grad_up[i] = scale * g * f.value;
    }
    side[0][pair] = narrow_pair(grad_x[0], grad_x[1]);
    if constexpr (is_gated(kKind)) side[1][pair] = narrow_pair(grad_up[0], grad_up[1]);
    activated[pair] = narrow_pair(y[0], y[1]);
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    consumer.send(results.out, part * results.width + col, row, 0, false, side[part]);
  if (results.has_activated) consumer.send(results.activated, col, row, 0, false, activated);
}

}  // namespace tigon::sm90
