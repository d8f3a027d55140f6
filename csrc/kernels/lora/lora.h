// LoRA's GEMMs for all segments of one dense projection, on any GPU. For each adapter:
//   h = scale * mask(x) A^T        grad_h = scale * grad_y B        grad_A = grad_h^T mask(x)
//   y += h B^T                     grad_x += mask(grad_h A)         grad_B = grad_y^T h
// `mask` zeroes what DropoutMask drops, and y is the adapter's own columns of the output. The adapters'
// low-rank activations h lie side by side in one [T, R] matrix, as do their gradients.
//
// Operands are bf16, with widths that are multiples of 8 and rows that start on 16 bytes. Only grad_A and
// grad_B may have any dtype and alignment. T may be 0. Accumulators are fp32, and are added in a fixed order.
// Every kernel is memory-bound, unless it applies a mask, and passes once over its [T, K] or [T, N] operand.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"
#include "kernels/norm/norm.h"

namespace tigon {

constexpr int kMaxLoraAdapters = 4;
// The most that the adapters' ranks may add up to, once each is rounded up to a multiple of kLoraSlice.
constexpr int kMaxLoraRanks = 192;
constexpr int kLoraSlice = 16;

struct LoraOutput {
  Matrix matrix;  // absent if it is not wanted
  bool accumulate = false;
};

struct LoraAdapter {
  Matrix a;                       // [rank, K]
  Matrix b;                       // [width, rank]
  Matrix bias;                    // [1, width] optional
  int64_t first_column = 0;       // in y
  int64_t first_rank = 0;         // in h
  float scale = 1.0F;             // includes dropout's 1 / (1 - rate)
  float dropout = 0.0F;           // the rate
  const int32_t* seed = nullptr;  // one value on the device, required with dropout
  LoraOutput grad_a;
  LoraOutput grad_b;

  TIGON_INLINE int64_t rank() const { return a.rows; }
  TIGON_INLINE Matrix part_of_h(const Matrix& h) const { return h.block(0, first_rank, h.rows, rank()); }
  TIGON_INLINE Matrix part_of_y(const Matrix& y) const { return y.block(0, first_column, y.rows, b.rows); }
};

using LoraAdapters = std::span<const LoraAdapter>;

// out (+)= scale * the sum of `count` matrices, which lie `pitch` elements apart from `first` on. Only fp32
// ones may be more than one. With a count of 1 this is a copy, and with 0 it writes zeros.
struct ScaledSum {
  Matrix first;
  int64_t count = 1;
  int64_t pitch = 0;
  float scale = 1.0F;
  LoraOutput out;
  // If this is present, column c is also scaled by column_offset + column_scales[c].
  Matrix column_scales;
  float column_offset = 0.0F;
  // If this is present, it gets a copy of the result in bf16, with each row scaled by its rstd.
  const RowMoments* moments = nullptr;
  Matrix times_rstd;
};

// Many of those in one launch.
struct ScaledSums {
  std::span<const ScaledSum> sums;
};
void run(const ScaledSums& op, const Gpu& gpu);

// The next three are split-K GEMMs. Each needs a workspace of `workspace_size` floats, and ends with a launch
// that reduces it. Their `copies` share that launch.

// Computes h.
struct LoraDown {
  LoraAdapters adapters;
  Matrix x;  // [T, K]
  Matrix h;  // [T, R] out
  std::span<const ScaledSum> copies;
  float* workspace = nullptr;
};
int64_t workspace_size(const LoraDown& op, const Gpu& gpu);
void run(const LoraDown& op, const Gpu& gpu);

// Computes grad_h, grad_B or both, and gives each the same bits either way. Above rank 16, both take two
// passes over grad_y, because the partial sums of a single pass would be as large as it is.
struct LoraUpBackward {
  LoraAdapters adapters;
  Matrix grad_y;  // [T, N]
  Matrix h;       // [T, R], read only for grad_B
  Matrix grad_h;  // [T, R] out, optional
  bool computes_grad_b = false;
  const RowMoments* moments = nullptr;
  Matrix grad_h_times_rstd;  // [T, R] out, optional; it needs `moments` and grad_h
  std::span<const ScaledSum> copies;
  float* workspace = nullptr;
};
int64_t workspace_size(const LoraUpBackward& op, const Gpu& gpu);
void run(const LoraUpBackward& op, const Gpu& gpu);

// One projection's grad_A. The output of an RMSNorm need not exist for it, because the norm only scales rows
// and columns: pass the norm's input as x, grad_h_times_rstd as grad_h, and the norm's weight.
struct LoraDownWgrad {
  LoraAdapters adapters;
  Matrix x;            // [T, K]
  Matrix grad_h;       // [T, R]
  Matrix norm_weight;  // [1, K] optional, of any dtype
  float norm_offset = 0.0F;
};

constexpr int kMaxLoraWgrads = 2;

// Computes grad_A for up to kMaxLoraWgrads projections with the same T.
struct LoraDownWgrads {
  std::span<const LoraDownWgrad> projections;
  // Lets the GEMMs start on the SMs that the previous kernel has left, before that kernel ends. It must be a
  // FusedGemm that writes none of these inputs, and none of whose operands shares memory with the workspace.
  bool overlaps = false;
  float* workspace = nullptr;
};
int64_t workspace_size(const LoraDownWgrads& op, const Gpu& gpu);
void run(const LoraDownWgrads& op, const Gpu& gpu);

// y = h B^T + bias + residual, rounded once. Columns that have no adapter are left alone.
struct LoraUp {
  LoraAdapters adapters;
  Matrix h;         // [T, R]
  Matrix residual;  // [T, N] optional
  Matrix y;         // [T, N] out
};
void run(const LoraUp& op, const Gpu& gpu);

// With g = addend + the sum over adapters of mask(grad_h A), which is not rounded:
//   grad_x = g, or where x was swiglu(gate_up), the gradient of gate_up
//   activated = swiglu(gate_up)
struct LoraDownDgrad {
  LoraAdapters adapters;
  Matrix grad_h;     // [T, R]
  Matrix addend;     // [T, K] optional; may be an output of the same shape
  Matrix gate_up;    // [T, 2K] optional
  Matrix grad_x;     // [T, K], or [T, 2K] with gate_up; out
  Matrix activated;  // [T, K] out, optional
};
void run(const LoraDownDgrad& op, const Gpu& gpu);

}  // namespace tigon
