// Chooses a kernel for each product.
#include <climits>

#include "core/access.h"
#include "core/error.h"
#include "kernels/matmul/problem.cuh"

namespace tigon {
namespace {

int extent(int64_t size) {
  require(size <= INT_MAX / 2, "product: a side of ", size, " is too long; split the batch");
  return static_cast<int>(size);
}

Problem problem_of(const GroupedOuterProduct& op) {
  return {.form = Form::at_b,
          .a = op.a,
          .b = op.b,
          .out = op.out,
          .seed = op.seed,
          .offsets = op.offsets,
          .scale = op.scale,
          .groups = extent(op.groups),
          .m = extent(op.a.cols),
          .n = extent(op.b.cols),
          .k = extent(op.a.rows),
          .accumulate = op.accumulate};
}

bool suits_hopper(const Problem& problem, const Gpu& gpu) {
  return gpu.hopper && problem.a.dtype == DType::bf16 && problem.out.dtype != DType::f16 &&
         problem.a.rows > 0 && problem.a.rows_aligned(8) &&
         all_aligned({problem.b, problem.out, problem.seed}, 8);
}

void run(const Problem& problem, const Gpu& gpu) {
  if (suits_hopper(problem, gpu)) return run_sm90(problem, gpu);
  if (problem.a.dtype != DType::f32 && all_aligned({problem.a, problem.b, problem.out, problem.seed}, 8)) {
    return run_portable(problem, gpu);
  }
  run_plain(problem, gpu);
}

}  // namespace

void run(const GroupedProduct& op, const Gpu& gpu) {
  run(Problem{.form = op.transposed ? Form::a_bt : Form::a_b,
              .a = op.a,
              .b = op.b,
              .out = op.out,
              .seed = {},
              .offsets = op.offsets,
              .scale = nullptr,
              .groups = extent(op.groups),
              .m = extent(op.a.rows),
              .n = extent(op.out.cols),
              .k = extent(op.a.cols),
              .accumulate = false},
      gpu);
}

void run(const GroupedOuterProduct& op, const Gpu& gpu) { run(problem_of(op), gpu); }

bool fills_hopper(const GroupedOuterProduct& op, const Gpu& gpu) {
  const Problem problem = problem_of(op);
  const int64_t tiles = sm90_tiles(problem);
  return suits_hopper(problem, gpu) && 5 * tiles >= 4 * round_up(tiles, gpu.multiprocessors);
}

}  // namespace tigon
