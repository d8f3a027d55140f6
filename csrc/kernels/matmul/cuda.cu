// Chooses a kernel for each product.
#include <climits>

#include "core/access.h"
#include "core/error.h"
#include "core/kernel_table.h"
#include "kernels/matmul/problem.cuh"

namespace tigon {
namespace {

int extent(int64_t size) {
  require(size <= INT_MAX / 2, "product: a side of ", size, " is too long; split the batch");
  return static_cast<int>(size);
}

bool suits_hopper(const GroupedOuterProduct& op, const Gpu& gpu) {
  return runs_sm90(Operator::grouped_gemm, gpu) && op.a.dtype == DType::bf16 && op.out.dtype != DType::f16 &&
         op.a.rows > 0 && op.a.rows_aligned(8) && all_aligned({op.b, op.out, op.seed}, 8);
}

void run(const Problem& problem, const Gpu& gpu) {
  if (problem.a.dtype != DType::f32 && all_aligned({problem.a, problem.b, problem.out, problem.seed}, 8)) {
    return run_portable(problem, gpu);
  }
  run_plain(problem, gpu);
}

}  // namespace

bool suits_hopper(const GroupedProduct& op, const Gpu& gpu) {
  return runs_sm90(Operator::grouped_gemm, gpu) && op.a.rows > 0 && all_bf16({op.a, op.b, op.out}) &&
         all_aligned({op.a, op.b, op.extra.thin, op.extra.factor, op.out}, 8);
}

void run(const GroupedProduct& op, const Gpu& gpu) {
  const Problem problem{.form = op.transposed ? Form::a_bt : Form::a_b,
                        .a = op.a,
                        .b = op.b,
                        .out = op.out,
                        .offsets = op.groups.offsets,
                        .groups = extent(op.groups.count),
                        .m = extent(op.out.rows),
                        .n = extent(op.out.cols),
                        .k = extent(op.a.cols),
                        .accumulate = op.accumulate};
  if (suits_hopper(op, gpu)) return run_sm90(op, gpu);
  require(op.a_rows == nullptr && !op.extra.thin.present(), "product: only Hopper picks rows or adds a term");
  run(problem, gpu);
}

void run(const GroupedOuterProduct& op, const Gpu& gpu) {
  const Problem problem{.form = Form::at_b,
                        .a = op.a,
                        .b = op.b,
                        .out = op.out,
                        .seed = op.seed,
                        .offsets = op.groups.offsets,
                        .scale = op.scale,
                        .groups = extent(op.groups.count),
                        .m = extent(op.a.cols),
                        .n = extent(op.b.cols),
                        .k = extent(op.a.rows),
                        .accumulate = op.accumulate};
  const bool picks = op.a_rows != nullptr || op.b_rows != nullptr;
  require(!picks || (suits_hopper(op, gpu) && !op.seed.present() && op.scale == nullptr),
          "product: only Hopper picks rows, and then takes no seed or scale");
  suits_hopper(op, gpu) ? run_sm90(SummedOuterProducts{{&op, 1}}, gpu) : run(problem, gpu);
}

void run(const SummedOuterProducts& op, const Gpu& gpu) {
  require(!op.terms.empty() && op.terms.size() <= kMaxOuterTerms, "product: a sum takes 1 to ",
          kMaxOuterTerms, " terms");
  const bool picks_a = op.terms.front().a_rows != nullptr;
  for (const GroupedOuterProduct& term : op.terms) {
    require(suits_hopper(term, gpu) && (picks_a ? term.a_rows : term.b_rows) != nullptr,
            "product: only Hopper sums terms, and they must pick rows of the same operand");
  }
  run_sm90(op, gpu);
}

bool fills_hopper(const GroupedOuterProduct& op, const Gpu& gpu) {
  const int64_t tiles = sm90_tiles(op);
  return suits_hopper(op, gpu) && 5 * tiles >= 4 * round_up(tiles, gpu.multiprocessors);
}

}  // namespace tigon
