#include <numeric>

#include "core/threads.h"
#include "kernels/adamw/copied.h"

namespace tigon {

void run(const GradientNorm& op, const Cpu& cpu) {
  float* next = op.scratch;
  for (const Matrix& gradient : op.gradients) {
    const int64_t chunks = ceil_div(gradient.cols, kOptimizerChunk);
    parallel(cpu, chunks, kOptimizerChunk, [&](int64_t chunk) {
      next[chunk] = static_cast<float>(chunk_squares<double>(gradient, chunk, 0, 1));
    });
    next += chunks;
  }
  *op.norm = static_cast<float>(std::sqrt(std::accumulate(op.scratch, next, 0.0)));
}

void run(const AdamwStep& op, const Cpu& cpu) {
  for (const CopiedTensor& tensor : op.copied) {
    parallel(cpu, tensor.size / kPatchElements, kPatchElements, [&](int64_t patch) {
      PatchRow held[kSlabRows];
      update_patch(tensor, op.settings, patch, held, 1);
    });
    if (is_usable(op.settings)) ++*tensor.step;
  }
  if (!is_usable(op.settings)) return;
  for (const AdamwTensor& tensor : op.tensors) {
    parallel(cpu, ceil_div(tensor.size, kOptimizerChunk), kOptimizerChunk,
             [&](int64_t chunk) { AdamwUpdate(tensor, op.settings).chunk(chunk, 0, 1); });
    ++*tensor.step;
  }
}

}  // namespace tigon
