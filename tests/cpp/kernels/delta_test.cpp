// The delta rule's GPU kernels, emulated, against its CPU kernels. tests/ops holds those to the definition.
#include <numeric>
#include <random>

#include "kernels/delta/chunk_passes.h"
#include "kernels/delta/loops.h"
#include "simt.h"
#include "support.h"

namespace tigon {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

class Samples {
 public:
  explicit Samples(const std::vector<int32_t>& lengths) : starts_(lengths.size() + 1) {
    std::partial_sum(lengths.begin(), lengths.end(), starts_.begin() + 1);
    table_.resize(Chunks::slots_for(tokens(), std::ssize(lengths)));
    run(CutChunks{chunks()}, Cpu{});
  }

  int64_t tokens() const { return starts_.back(); }
  Chunks chunks() {
    return {starts_.data(), table_.data(), &used_, std::ssize(table_), std::ssize(starts_) - 1};
  }
  const std::vector<Chunk>& table() const { return table_; }

 private:
  std::vector<int32_t> starts_;
  std::vector<Chunk> table_;
  int32_t used_ = 0;
};

// Evenly between the two bounds.
void draw(const Matrix& matrix, float low = -1.0F, float high = 1.0F) {
  std::mt19937 bits(matrix.rows * matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col)
      set_element(matrix, row, col, low + (high - low) * 0x1p-32F * static_cast<float>(bits()));
  }
}

// Judges each run of `width` columns on its own, and in it the whole and the worst row. Small rows are judged
// as typical ones.
void expect_close(const Matrix& actual, const Matrix& expected, int64_t width, double bound,
                  const char* name) {
  constexpr double kWorstRowFactor = 8;
  for (int64_t first = 0; first < expected.cols; first += width) {
    std::vector<double> gaps(expected.rows);
    std::vector<double> sizes(expected.rows);
    for (int64_t row = 0; row < expected.rows; ++row) {
      for (int64_t col = first; col < first + width; ++col) {
        gaps[row] += std::pow(element(actual, row, col) - element(expected, row, col), 2);
        sizes[row] += std::pow(element(expected, row, col), 2);
      }
    }
    const double size = std::reduce(sizes.begin(), sizes.end());
    ASSERT_LE(std::sqrt(std::reduce(gaps.begin(), gaps.end())), bound * std::sqrt(size))
        << name << ", column " << first;
    for (int64_t row = 0; row < expected.rows; ++row) {
      ASSERT_LE(std::sqrt(gaps[row]),
                kWorstRowFactor * bound * std::sqrt(larger(sizes[row], size / expected.rows)))
          << name << ", row " << row << ", column " << first;
    }
  }
}

constexpr double kFp32Bound = 1e-5;
constexpr double kBf16Bound =
    0x1p-7;  // One step of the format. A path rounds several times, by half of that.

TEST(DeltaChunks, SkipEmptySamplesAndLeaveSpareSlotsEmpty) {
  Samples samples({0, 130, 0, 64});
  EXPECT_EQ(*samples.chunks().used, 4);
  const auto spare = FieldsAre(0, 0, 0, 0);
  EXPECT_THAT(samples.table(),
              ElementsAre(FieldsAre(0, 1, 0, 130), FieldsAre(64, 1, 0, 130), FieldsAre(128, 1, 0, 130),
                          FieldsAre(130, 3, 130, 194), spare, spare, spare));
}

// Inputs of the recurrence, which bf16 holds exactly.
struct Problem {
  DeltaShape shape;
  Samples samples;
  TestMatrix mixed;
  TestMatrix gates;
  TestMatrix grad_o;

  // Each value head's g lies between 0 and minus its rate.
  Problem(const DeltaShape& sizes, const std::vector<int32_t>& lengths, const std::vector<float>& rates,
          DType dtype)
      : shape(sizes),
        samples(lengths),
        mixed(samples.tokens(), shape.channels(), dtype),
        gates(samples.tokens(), int64_t{2} * shape.heads),
        grad_o(samples.tokens(), shape.value_width(), dtype) {
    // Keys are about one long, and lean the same way, as they do after a SiLU.
    const float scale = std::sqrt(3.0F / shape.key_size);
    draw(mixed, -0.5F * scale, scale);
    draw(grad_o);
    for (const Matrix matrix : {Matrix(mixed), Matrix(grad_o)}) {
      for (int64_t i = 0; i < matrix.rows * matrix.cols; ++i)
        set_element(matrix, 0, i, round_to(DType::bf16, element(matrix, 0, i)));
    }
    draw(gates, 0.0F, 1.0F);
    for (int64_t row = 0; row < samples.tokens(); ++row) {
      for (int head = 0; head < shape.heads; ++head) {
        if (row % 5 == head) *gates->at<float>(row, head) = row % 2;
        *gates->at<float>(row, shape.heads + head) *= -rates[head];
      }
    }
  }

  DeltaInputs inputs() { return {shape, samples.chunks(), mixed, gates}; }
  int64_t seam_heads() const { return samples.tokens() / kChunkRows * shape.heads; }
};

struct Results {
  TestMatrix o;
  TestMatrix states;
  TestMatrix grad_mixed;
  TestMatrix grad_gates;

  explicit Results(Problem& problem)
      : o(problem.samples.tokens(), problem.shape.value_width(), problem.mixed->dtype),
        states(problem.samples.chunks().samples * problem.shape.heads,
               int64_t{problem.shape.key_size} * problem.shape.value_size),
        grad_mixed(o->rows, problem.shape.channels(), o->dtype),
        grad_gates(o->rows, problem.gates->cols) {}

  void expect_close_to(const Results& expected, int64_t width, double bound) const {
    expect_close(o, expected.o, width, bound, "o");
    expect_close(states, expected.states, states->cols, bound, "states");
    expect_close(grad_mixed, expected.grad_mixed, width, bound, "grad_mixed");
    expect_close(grad_gates, expected.grad_gates, 1, bound, "grad_gates");
  }
};

template <class Run>
void run_by_token(Problem& problem, const Results& results, const Run& run_op) {
  const TestMatrix errors(results.o->rows, results.o->cols);
  const TestMatrix history(results.o->rows, results.o->cols / problem.shape.group());
  const TestMatrix states(problem.seam_heads(), results.states->cols);
  const TestMatrix grad_states(problem.seam_heads(), results.states->cols);
  run_op(DeltaRule{problem.inputs(), results.o, results.states->at<float>(0, 0)});
  run_op(DeltaRuleBackward{problem.inputs(), problem.grad_o, results.grad_mixed, results.grad_gates, errors,
                           history, states, grad_states});
}

template <bool kPortable>
void run_by_chunk(Problem& problem, const Results& results, int multiprocessors, EmulatedLaunch launch,
                  bool keeps) {
  const TestMatrix errors(results.o->rows, results.o->cols, DType::bf16);
  const TestMatrix states(problem.seam_heads() * kChunkedDeltaSize, kChunkedDeltaSize, DType::bf16);
  const TestMatrix grad_states(states->rows, states->cols, DType::bf16);
  const TestMatrix records(problem.samples.chunks().slots * problem.shape.heads, kDeltaRecordBytes / 4);
  draw(results.states, 0.0F, 0.0F);
  const auto run_op = [&](const auto& op) {
    delta::run_passes<EmulatedSimt<kPortable>>(op, multiprocessors, launch);
  };
  const DeltaNotes notes{records->data, errors, states};
  run_op(ChunkedDeltaRule{problem.inputs(), results.o, results.states->at<float>(0, 0),
                          keeps ? notes : DeltaNotes{.records = records->data}});
  if (!keeps) run_op(ChunkedDeltaRule{problem.inputs(), {}, nullptr, notes});
  run_op(ChunkedDeltaRuleBackward{problem.inputs(), notes, problem.grad_o, results.grad_mixed,
                                  results.grad_gates, grad_states});
}

const auto kOnCpu = [](const auto& op) { run(op, Cpu{}); };
const auto kOnWarps = [](const auto& op) { delta::run_loops(op, EmulatedWarps{}); };

void expect_chunks_match_tokens(int key_heads, const std::vector<float>& rates,
                                const std::vector<int32_t>& lengths, int multiprocessors,
                                EmulatedLaunch launch, bool keeps = false) {
  const DeltaShape shape{key_heads, kChunkedDeltaSize, static_cast<int>(rates.size()), kChunkedDeltaSize};
  Problem wide(shape, lengths, rates, DType::f32);
  Problem narrow(shape, lengths, rates, DType::bf16);
  const Results expected(wide);
  const Results actual(narrow);
  run_by_token(wide, expected, kOnCpu);
  run_by_chunk<false>(narrow, actual, multiprocessors, launch, keeps);
  actual.expect_close_to(expected, kChunkedDeltaSize, kBf16Bound);
  // Buffers are reused sooner on the portable path, so both orders of the warps must give Hopper's bits.
  for (const bool last_warp_first : {false, true}) {
    const Results portable(narrow);
    run_by_chunk<true>(narrow, portable, multiprocessors, {last_warp_first}, keeps);
    portable.expect_close_to(actual, kChunkedDeltaSize, 0.0);
  }
}

TEST(DeltaTensorCores, CarryStatesThroughMoreChunksThanStages) {
  expect_chunks_match_tokens(1, {0.002F}, {3, 270}, 1, {.last_warp_first = false});
}

TEST(DeltaTensorCores, ShareAPackAmongSpans) {
  expect_chunks_match_tokens(1, {0.05F, 200.0F}, {0, 1, 64, 0, 100}, 6, {.last_warp_first = true});
}

TEST(DeltaTensorCores, KeepNotesInTheForwardPass) {
  expect_chunks_match_tokens(1, {0.01F}, {130, 5}, 1, {.last_warp_first = true}, /*keeps=*/true);
}

TEST(DeltaTensorCores, GroupValueHeads) {
  expect_chunks_match_tokens(2, {0.0F, 10.0F, 1.0F, 0.1F}, {81}, 132, {.last_warp_first = false});
}

TEST(DeltaWarps, RunTheRecurrenceAsTheCpuDoes) {
  for (const DeltaShape& shape : {DeltaShape{1, 35, 2, 2}, DeltaShape{1, 2, 2, 35}}) {
    Problem problem(shape, {66, 0, 2}, {0.01F, 5.0F}, DType::f32);
    const Results expected(problem);
    const Results actual(problem);
    run_by_token(problem, expected, kOnCpu);
    run_by_token(problem, actual, kOnWarps);
    actual.expect_close_to(expected, 1, kFp32Bound);
  }
}

// Runs the kernels around the recurrence, and returns all that they write.
template <class Run>
std::deque<TestMatrix> run_surroundings(const DeltaShape& shape, DType dtype, const Run& run_op) {
  Samples samples({66, 0, 2});
  const Chunks chunks = samples.chunks();
  const int64_t tokens = samples.tokens();
  std::deque<TestMatrix> inputs;
  std::deque<TestMatrix> outputs;
  const auto in = [&](int64_t rows, int64_t cols, DType type) -> Matrix {
    const int64_t skipped = std::ssize(inputs);  // so that inputs of one shape differ
    const Matrix matrix = inputs.emplace_back(rows + skipped, cols, type, 8);
    draw(matrix);
    return matrix.block(skipped, 0, rows, cols);
  };
  const auto out = [&](int64_t rows, int64_t cols, DType type) -> Matrix {
    return outputs.emplace_back(rows, cols, type);
  };

  const Matrix x = in(tokens, shape.channels(), dtype);
  const Matrix taps = in(x.cols, kMaxDeltaTaps, dtype);
  run_op(DeltaMix{shape, chunks, x, taps, out(tokens, x.cols, dtype)});
  run_op(DeltaMixBackward{shape, chunks, x, taps, in(tokens, x.cols, dtype), out(tokens, x.cols, dtype),
                          out(chunks.slots, x.cols * taps.cols, DType::f32)});
  const int64_t gates = int64_t{2} * shape.heads;
  run_op(DeltaGatesBackward{chunks, in(tokens, gates, dtype), in(1, shape.heads, dtype),
                            in(1, shape.heads, dtype), in(tokens, gates, DType::f32),
                            out(tokens, gates, dtype), out(chunks.slots, gates, DType::f32)});
  const int64_t width = shape.value_width();
  const GatedNorm norm{shape,
                       chunks,
                       in(tokens, width, dtype),
                       in(tokens, width, dtype),
                       in(1, shape.value_size, dtype),
                       1e-3F,
                       out(tokens, width, dtype)};
  run_op(norm);
  run_op(GatedNormBackward{norm, in(tokens, width, dtype), out(tokens, width, dtype),
                           out(tokens, width, dtype),
                           out(chunks.slots * shape.heads, shape.value_size, DType::f32)});
  return outputs;
}

TEST(DeltaWarps, ConvolveAndNormalizeAsTheCpuDoes) {
  for (const auto& [shape, dtype] : {std::pair{DeltaShape{1, 35, 2, 250}, DType::f32},
                                     std::pair{DeltaShape{1, 128, 2, 128}, DType::bf16}}) {
    const auto expected = run_surroundings(shape, dtype, kOnCpu);
    const auto actual = run_surroundings(shape, dtype, kOnWarps);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double bound = expected[i]->dtype == DType::f32 ? kFp32Bound : kBf16Bound;
      expect_close(actual[i], expected[i], expected[i]->cols, bound, std::to_string(i).c_str());
    }
  }
}

}  // namespace
}  // namespace tigon
