#include <numeric>

#include "core/threads.h"
#include "kernels/adamw/fp8_copy.h"

namespace tigon {

void run(const GradientNorm& op, const Cpu& cpu) {
  float* next = op.scratch;
  for (const Matrix& gradient : op.gradients) {
    const int64_t chunks = ceil_div(gradient.cols, kOptimizerChunk);
    parallel(cpu, chunks, kOptimizerChunk, [&](int64_t chunk) {
      next[chunk] = static_cast<float>(chunk_sum_of_squares<double>(gradient, chunk, 0, 1));
    });
    next += chunks;
  }
  *op.norm = static_cast<float>(std::sqrt(std::accumulate(op.scratch, next, 0.0)));
}

void run(const AdamwStep& op, const Cpu& cpu) {
  for (const AdamwFp8Tensor& tensor : op.with_fp8_copy) {
    parallel(cpu, tensor.size / kFp8FragmentElements, kFp8FragmentElements, [&](int64_t fragment) {
      Fp8FragmentRow staged_rows[kFp8TileRows];
      update_fragment(tensor, op.settings, fragment, staged_rows, 1);
    });
    if (has_finite_norm(op.settings)) ++*tensor.step;
  }
  if (!has_finite_norm(op.settings)) return;
  for (const AdamwTensor& tensor : op.tensors) {
    parallel(cpu, ceil_div(tensor.size, kOptimizerChunk), kOptimizerChunk,
             [&](int64_t chunk) { AdamwUpdate(tensor, op.settings).update_chunk(chunk, 0, 1); });
    ++*tensor.step;
  }
}

}  // namespace tigon
