// Chooses a kernel for each grouped GEMM.
#include <climits>

#include "core/access.h"
#include "core/error.h"
#include "core/kernel_table.h"
#include "kernels/gemm/problem.cuh"

namespace tigon {
namespace {

int checked_extent(int64_t size) {
  require(size <= INT_MAX / 2, "GEMM: a dimension of ", size, " is too large; split the batch");
  return static_cast<int>(size);
}

bool uses_sm90(const Gpu& gpu) { return runs_sm90(Operator::grouped_gemm, gpu); }

bool can_fuse(const GroupedWgrad& op) {
  return all_bf16({op.a, op.b}) && op.a.rows > 0 && op.a.rows_aligned(8) &&
         all_aligned({op.b, op.out, op.partial}, 8);
}

// The sm80 kernels hold a row's index and its stride in bytes as 32-bit integers.
const Matrix& checked_for_int32(const Matrix& matrix) {
  checked_extent(larger(matrix.rows, matrix.stride));
  return matrix;
}

void run(const Problem& problem, const Gpu& gpu) {
  const bool is_aligned = all_aligned({problem.a, problem.b, problem.out}, 8);
  problem.a.dtype != DType::f32&& is_aligned ? run_sm80(problem, gpu) : run_simt(problem, gpu);
}

}  // namespace

Problem problem_of(const GroupedGemm& op) {
  return {.layout = op.transposed ? GemmLayout::a_bt : GemmLayout::a_b,
          .a = checked_for_int32(op.a),
          .a_rows = op.a_rows,
          .b = checked_for_int32(op.b),
          .lora = op.lora,
          .out = checked_for_int32(op.out),
          .offsets = op.groups.offsets,
          .groups = checked_extent(op.groups.count),
          .m = checked_extent(op.out.rows),
          .n = checked_extent(op.transposed ? op.b.rows / op.groups.count : op.b.cols),
          .k = checked_extent(op.a.cols),
          .accumulate = op.accumulate};
}

bool can_fuse(const GroupedGemm& op) {
  return op.a.rows > 0 && all_bf16({op.a, op.b, op.out}) &&
         all_aligned({op.a, op.b, op.lora.activations, op.lora.factor, op.out}, 8);
}

void run(const GroupedGemm& op, const Gpu& gpu) {
  const Problem problem = problem_of(op);
  require(can_fuse(op) || (op.a_rows == nullptr && !op.lora.activations.present()),
          "GEMM: only aligned bf16 can gather rows or add a LoRA term");
  uses_sm90(gpu) && can_fuse(op) ? run_sm90(op, gpu) : run(problem, gpu);
}

void run(const GroupedWgrad& op, const Gpu& gpu) {
  const Problem problem{.layout = GemmLayout::at_b,
                        .a = checked_for_int32(op.a),
                        .a_rows = op.a_rows,
                        .b = checked_for_int32(op.b),
                        .b_rows = op.b_rows,
                        .out = checked_for_int32(op.out),
                        .offsets = op.groups.offsets,
                        .by_size = op.groups.by_size,
                        .groups = checked_extent(op.groups.count),
                        .m = checked_extent(op.a.cols),
                        .n = checked_extent(op.b.cols),
                        .k = checked_extent(op.a.rows),
                        .accumulate = op.accumulate};
  const bool gathers = op.a_rows != nullptr || op.b_rows != nullptr;
  require(!gathers || (can_fuse(op) && (op.a_rows == nullptr || op.b_rows == nullptr)),
          "GEMM: only aligned bf16 can gather rows, and only those of one operand");
  require((!op.partial.present() && op.scale == nullptr) || (supports_sm90(op, gpu) && !gathers),
          "GEMM: a partial sum or a scale needs Hopper, and cannot be combined with gathered rows");
  supports_sm90(op, gpu) ? run_sm90(SummedWgrad{{&op, 1}}, gpu) : run(problem, gpu);
}

void run(const SummedWgrad& op, const Gpu& gpu) {
  require(!op.terms.empty() && op.terms.size() <= kMaxWgradTerms, "GEMM: a sum takes 1 to ", kMaxWgradTerms,
          " terms");
  const GroupedWgrad& first = op.terms.front();
  for (const GroupedWgrad& term : op.terms) {
    require(can_fuse(term) && (first.a_rows != nullptr ? term.a_rows : term.b_rows) != nullptr,
            "GEMM: the terms of a sum must be aligned bf16, and gather rows of the same operand");
  }
  if (supports_sm90(first, gpu)) return run_sm90(op, gpu);
  run(first, gpu);
  for (GroupedWgrad term : op.terms.subspan(1)) {
    term.out = first.out;
    term.accumulate = true;
    run(term, gpu);
  }
}

void run(const GroupedSwiglu& op, const Gpu& gpu) { uses_sm90(gpu) ? run_sm90(op, gpu) : run_sm80(op, gpu); }

void run(const GroupedSwigluGradient& op, const Gpu& gpu) {
  uses_sm90(gpu) ? run_sm90(op, gpu) : run_sm80(op, gpu);
}

bool supports_sm90(const GroupedWgrad& op, const Gpu& gpu) {
  return uses_sm90(gpu) && can_fuse(op) && op.out.dtype != DType::f16;
}

bool fills_sm90(const GroupedWgrad& op, const Gpu& gpu) {
  const int64_t tiles = sm90_tiles(op);
  return supports_sm90(op, gpu) && 5 * tiles >= 4 * round_up(tiles, gpu.multiprocessors);
}

}  // namespace tigon
