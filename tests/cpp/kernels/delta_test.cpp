// Compares the delta rule's emulated GPU kernels with its CPU kernels, which tests/ops compares with the
// definition.
#include <numeric>
#include <random>

#include "kernels/delta/chunk_launch.h"
#include "kernels/delta/loops.h"
#include "simt.h"
#include "support.h"

namespace tigon {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

class PackedSequences {
 public:
  explicit PackedSequences(const std::vector<int32_t>& lengths) : cu_seqlens_(lengths.size() + 1) {
    std::partial_sum(lengths.begin(), lengths.end(), cu_seqlens_.begin() + 1);
    table_.resize(Chunks::capacity_for(tokens(), std::ssize(lengths)));
    run(BuildChunkTable{chunks()}, Cpu{});
  }

  int64_t tokens() const { return cu_seqlens_.back(); }
  Chunks chunks() {
    return {cu_seqlens_.data(), table_.data(), &num_chunks_, std::ssize(table_), std::ssize(cu_seqlens_) - 1};
  }
  const std::vector<Chunk>& table() const { return table_; }

 private:
  std::vector<int32_t> cu_seqlens_;
  std::vector<Chunk> table_;
  int32_t num_chunks_ = 0;
};

// Fills the matrix with values that are uniform between the two bounds.
void fill_uniform(const Matrix& matrix, float low = -1.0F, float high = 1.0F) {
  std::mt19937 bits(matrix.rows * matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col)
      set_element(matrix, row, col, low + (high - low) * 0x1p-32F * static_cast<float>(bits()));
  }
}

// Checks each group of `width` columns separately, both as a whole and row by row. A row of small magnitude
// is held to the bound of a typical row.
void expect_close(const Matrix& actual, const Matrix& expected, int64_t width, double bound,
                  const char* name) {
  constexpr double kWorstRowFactor = 8;
  for (int64_t first = 0; first < expected.cols; first += width) {
    std::vector<double> squared_errors(expected.rows);
    std::vector<double> squared_norms(expected.rows);
    for (int64_t row = 0; row < expected.rows; ++row) {
      for (int64_t col = first; col < first + width; ++col) {
        squared_errors[row] += std::pow(element(actual, row, col) - element(expected, row, col), 2);
        squared_norms[row] += std::pow(element(expected, row, col), 2);
      }
    }
    const double total_squared_norm = std::reduce(squared_norms.begin(), squared_norms.end());
    ASSERT_LE(std::sqrt(std::reduce(squared_errors.begin(), squared_errors.end())),
              bound * std::sqrt(total_squared_norm))
        << name << ", column " << first;
    for (int64_t row = 0; row < expected.rows; ++row) {
      ASSERT_LE(
          std::sqrt(squared_errors[row]),
          kWorstRowFactor * bound * std::sqrt(larger(squared_norms[row], total_squared_norm / expected.rows)))
          << name << ", row " << row << ", column " << first;
    }
  }
}

constexpr double kFp32Bound = 1e-5;
// This is one ulp of bf16. A result is rounded several times, each by up to half of that.
constexpr double kBf16Bound = 0x1p-7;

TEST(DeltaChunks, SkipEmptySequencesAndLeaveUnusedEntriesEmpty) {
  PackedSequences seqs({0, 130, 0, 64});
  EXPECT_EQ(*seqs.chunks().num_chunks, 4);
  const auto unused = FieldsAre(0, 0, 0, 0);
  EXPECT_THAT(seqs.table(),
              ElementsAre(FieldsAre(0, 1, 0, 130), FieldsAre(64, 1, 0, 130), FieldsAre(128, 1, 0, 130),
                          FieldsAre(130, 3, 130, 194), unused, unused, unused));
}

// Inputs for the recurrence, with values that bf16 represents exactly.
struct Problem {
  DeltaShape shape;
  PackedSequences seqs;
  TestMatrix qkv;
  TestMatrix gates;
  TestMatrix grad_o;
  Forks forks;

  // Each value head's g lies between 0 and minus its rate.
  Problem(const DeltaShape& sizes, const std::vector<int32_t>& lengths, const std::vector<float>& rates,
          DType dtype)
      : shape(sizes),
        seqs(lengths),
        qkv(seqs.tokens(), shape.channels(), dtype),
        gates(seqs.tokens(), int64_t{2} * shape.value_heads),
        grad_o(seqs.tokens(), shape.value_width(), dtype) {
    // Keys have about unit norm and a positive mean, as they do after a SiLU.
    const float scale = std::sqrt(3.0F / shape.head_k_dim);
    fill_uniform(qkv, -0.5F * scale, scale);
    fill_uniform(grad_o);
    for (const Matrix matrix : {Matrix(qkv), Matrix(grad_o)}) {
      for (int64_t i = 0; i < matrix.rows * matrix.cols; ++i)
        set_element(matrix, 0, i, round_to(DType::bf16, element(matrix, 0, i)));
    }
    fill_uniform(gates, 0.0F, 1.0F);
    for (int64_t row = 0; row < seqs.tokens(); ++row) {
      for (int head = 0; head < shape.value_heads; ++head) {
        if (row % 5 == head) *gates->at<float>(row, head) = row % 2;
        *gates->at<float>(row, shape.value_heads + head) *= -rates[head];
      }
    }
  }

  DeltaInputs inputs() { return {shape, seqs.chunks(), qkv, gates, forks}; }
  int64_t boundary_heads() const { return seqs.tokens() / kChunkRows * shape.value_heads; }
};

struct Results {
  TestMatrix o;
  TestMatrix states;
  TestMatrix grad_qkv;
  TestMatrix grad_gates;

  explicit Results(Problem& problem)
      : o(problem.seqs.tokens(), problem.shape.value_width(), problem.qkv->dtype),
        states(problem.seqs.chunks().num_seqs * problem.shape.value_heads,
               int64_t{problem.shape.head_k_dim} * problem.shape.head_v_dim),
        grad_qkv(o->rows, problem.shape.channels(), o->dtype),
        grad_gates(o->rows, problem.gates->cols) {}

  void expect_close_to(const Results& expected, int64_t width, double bound) const {
    expect_close(o, expected.o, width, bound, "o");
    expect_close(states, expected.states, states->cols, bound, "states");
    expect_close(grad_qkv, expected.grad_qkv, width, bound, "grad_qkv");
    expect_close(grad_gates, expected.grad_gates, 1, bound, "grad_gates");
  }
};

template <class Run>
void run_recurrent(Problem& problem, const Results& results, const Run& run_op) {
  const TestMatrix v_new(results.o->rows, results.o->cols);
  const TestMatrix decayed_states(results.o->rows, results.o->cols / problem.shape.group());
  const TestMatrix states(problem.boundary_heads(), results.states->cols);
  const TestMatrix grad_states(problem.boundary_heads(), results.states->cols);
  run_op(DeltaRule{problem.inputs(), results.o, results.states->at<float>(0, 0)});
  run_op(DeltaRuleBackward{problem.inputs(), problem.grad_o, results.grad_qkv, results.grad_gates, v_new,
                           decayed_states, states, grad_states});
}

template <bool kPortable>
void run_chunked(Problem& problem, const Results& results, int multiprocessors, EmulatedLaunch launch,
                 bool save_states) {
  const TestMatrix v_new(results.o->rows, results.o->cols, DType::bf16);
  const TestMatrix states(problem.boundary_heads() * kChunkedDeltaHeadDim, kChunkedDeltaHeadDim, DType::bf16);
  const TestMatrix grad_states(states->rows, states->cols, DType::bf16);
  const TestMatrix factors(problem.seqs.chunks().capacity * problem.shape.value_heads,
                           kDeltaFactorsBytes / 4);
  fill_uniform(results.states, 0.0F, 0.0F);
  const auto run_op = [&](const auto& op) {
    delta::launch_chunked<EmulatedSimt<kPortable>>(op, multiprocessors, launch);
  };
  const DeltaSaved saved{factors->data, v_new, states};
  run_op(ChunkedDeltaRule{problem.inputs(), results.o, results.states->at<float>(0, 0),
                          save_states ? saved : DeltaSaved{.factors = factors->data}});
  if (!save_states) run_op(ChunkedDeltaRule{problem.inputs(), {}, nullptr, saved});
  run_op(ChunkedDeltaRuleBackward{problem.inputs(), saved, problem.grad_o, results.grad_qkv,
                                  results.grad_gates, grad_states});
}

const auto kOnCpu = [](const auto& op) { run(op, Cpu{}); };
const auto kOnWarps = [](const auto& op) { delta::run_loops(op, EmulatedWarps{}); };

void expect_chunked_matches_recurrent(int key_heads, const std::vector<float>& rates,
                                      const std::vector<int32_t>& lengths, int multiprocessors,
                                      EmulatedLaunch launch, bool save_states = false,
                                      const Forks& forks = {}) {
  const DeltaShape shape{key_heads, kChunkedDeltaHeadDim, static_cast<int>(rates.size()),
                         kChunkedDeltaHeadDim};
  Problem fp32(shape, lengths, rates, DType::f32);
  Problem bf16(shape, lengths, rates, DType::bf16);
  fp32.forks = bf16.forks = forks;
  const Results expected(fp32);
  const Results actual(bf16);
  run_recurrent(fp32, expected, kOnCpu);
  run_chunked<false>(bf16, actual, multiprocessors, launch, save_states);
  actual.expect_close_to(expected, kChunkedDeltaHeadDim, kBf16Bound);
  // The portable path reuses buffers sooner, so both warp orders must match Hopper's results bit for bit.
  for (const bool last_warp_first : {false, true}) {
    const Results portable(bf16);
    run_chunked<true>(bf16, portable, multiprocessors, {last_warp_first}, save_states);
    portable.expect_close_to(actual, kChunkedDeltaHeadDim, 0.0);
  }
}

TEST(DeltaTensorCores, CarryStatesThroughMoreChunksThanStages) {
  expect_chunked_matches_recurrent(1, {0.002F}, {3, 270}, 1, {.last_warp_first = false});
}

TEST(DeltaTensorCores, DividePackedSequencesAmongSpans) {
  expect_chunked_matches_recurrent(1, {0.05F, 200.0F}, {0, 1, 64, 0, 100}, 6, {.last_warp_first = true});
}

TEST(DeltaTensorCores, SaveStatesInTheForwardPass) {
  expect_chunked_matches_recurrent(1, {0.01F}, {130, 5}, 1, {.last_warp_first = true}, /*save_states=*/true);
}

TEST(DeltaTensorCores, GroupValueHeads) {
  expect_chunked_matches_recurrent(2, {0.0F, 10.0F, 1.0F, 0.1F}, {81}, 132, {.last_warp_first = false});
}

TEST(DeltaTensorCores, ForkStatesAndSumTheirGradients) {
  // Sequences 1 and 2 continue from row 64, and sequence 3 from row 259, which is in sequence 2.
  const std::vector<int32_t> level_ends{1, 3, 4};
  std::vector<Forks::Range> children(5);
  children[boundary_before(64)] = {1, 3};
  children[boundary_before(65 + 66 + 128)] = {3, 4};
  const TestMatrix states(3, int64_t{kChunkedDeltaHeadDim} * kChunkedDeltaHeadDim);
  expect_chunked_matches_recurrent(1, {0.002F}, {65, 66, 130, 70}, 132, {.last_warp_first = true},
                                   /*save_states=*/false,
                                   {children.data(), level_ends, 1, states->at<float>(0, 0)});
}

TEST(DeltaWarps, RunTheRecurrenceAsTheCpuDoes) {
  for (const DeltaShape& shape : {DeltaShape{1, 35, 2, 2}, DeltaShape{1, 2, 2, 35}}) {
    Problem problem(shape, {66, 0, 2}, {0.01F, 5.0F}, DType::f32);
    const Results expected(problem);
    const Results actual(problem);
    run_recurrent(problem, expected, kOnCpu);
    run_recurrent(problem, actual, kOnWarps);
    actual.expect_close_to(expected, 1, kFp32Bound);
  }
}

// Runs the kernels around the recurrence, and returns all that they write.
template <class Run>
std::deque<TestMatrix> run_conv_gates_and_norm(const DeltaShape& shape, DType dtype, const Run& run_op) {
  PackedSequences seqs({66, 0, 2});
  const Chunks chunks = seqs.chunks();
  const int64_t tokens = seqs.tokens();
  std::deque<TestMatrix> inputs;
  std::deque<TestMatrix> outputs;
  const auto in = [&](int64_t rows, int64_t cols, DType type) -> Matrix {
    const int64_t skipped = std::ssize(inputs);  // This makes inputs of the same shape differ.
    const Matrix matrix = inputs.emplace_back(rows + skipped, cols, type, 8);
    fill_uniform(matrix);
    return matrix.block(skipped, 0, rows, cols);
  };
  const auto out = [&](int64_t rows, int64_t cols, DType type) -> Matrix {
    return outputs.emplace_back(rows, cols, type);
  };

  const Matrix x = in(tokens, shape.channels(), dtype);
  const Matrix taps = in(x.cols, kMaxConvTaps, dtype);
  run_op(DeltaConv{shape, chunks, x, taps, out(tokens, x.cols, dtype)});
  run_op(DeltaConvBackward{shape, chunks, x, taps, in(tokens, x.cols, dtype), out(tokens, x.cols, dtype),
                           out(chunks.capacity, x.cols * taps.cols, DType::f32)});
  const int64_t gates = int64_t{2} * shape.value_heads;
  run_op(DeltaGatesBackward{chunks, in(tokens, gates, dtype), in(1, shape.value_heads, dtype),
                            in(1, shape.value_heads, dtype), in(tokens, gates, DType::f32),
                            out(tokens, gates, dtype), out(chunks.capacity, gates, DType::f32)});
  const int64_t width = shape.value_width();
  const GatedNorm norm{shape,
                       chunks,
                       in(tokens, width, dtype),
                       in(tokens, width, dtype),
                       in(1, shape.head_v_dim, dtype),
                       1e-3F,
                       out(tokens, width, dtype)};
  run_op(norm);
  run_op(GatedNormBackward{norm, in(tokens, width, dtype), out(tokens, width, dtype),
                           out(tokens, width, dtype),
                           out(chunks.capacity * shape.value_heads, shape.head_v_dim, DType::f32)});
  return outputs;
}

TEST(DeltaWarps, ConvolveAndNormalizeAsTheCpuDoes) {
  for (const auto& [shape, dtype] : {std::pair{DeltaShape{1, 35, 2, 250}, DType::f32},
                                     std::pair{DeltaShape{1, 128, 2, 128}, DType::bf16}}) {
    const auto expected = run_conv_gates_and_norm(shape, dtype, kOnCpu);
    const auto actual = run_conv_gates_and_norm(shape, dtype, kOnWarps);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double bound = expected[i]->dtype == DType::f32 ? kFp32Bound : kBf16Bound;
      expect_close(actual[i], expected[i], expected[i]->cols, bound, std::to_string(i).c_str());
    }
  }
}

}  // namespace
}  // namespace tigon
