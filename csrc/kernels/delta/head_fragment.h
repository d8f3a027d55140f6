// The layout of one head of one token across the lanes of a team.
#pragma once

#include "core/access.h"
#include "kernels/delta/delta.h"

namespace tigon::delta {

// The configuration for bf16 heads of dimension 128. It loads kBatch rows before it uses any, which keeps
// enough loads in flight.
struct TunedConfig {
  using Elements = Access<BFloat16, 4>;
  static constexpr int kMaxDim = 128;
  static constexpr int kBatch = 4;
  static constexpr bool kIsExactDim = true;
};

struct GenericConfig {
  using Elements = RaggedAccess;
  static constexpr int kMaxDim = kMaxDeltaHeadDim;
  static constexpr int kBatch = 1;
  static constexpr bool kIsExactDim = false;
};

template <class Body>
void with_config(const DeltaShape& shape, std::initializer_list<Matrix> operands, const Body& body) {
  const bool tuned = shape.head_k_dim == TunedConfig::kMaxDim && shape.head_v_dim == TunedConfig::kMaxDim &&
                     all_bf16(operands) && all_aligned(operands, TunedConfig::Elements::width);
  tuned ? body(TunedConfig{}) : body(GenericConfig{});
}

// One lane's elements of a head. Loop bodies receive `slot`, the element's position in Values, and `index`,
// its position in the head. On a GPU the loops are unrolled, so that Values stays in registers.
template <class Config, class Team>
class HeadFragment {
  using Elements = typename Config::Elements;
  static constexpr int kWidth = Elements::width;
  static constexpr int kSlots = Config::kMaxDim / Team::size;

 public:
  using Values = Floats<kSlots>;
  using Batch = Values[Config::kBatch];

  TIGON_INLINE explicit HeadFragment(int dim) : dim_(Config::kIsExactDim ? Config::kMaxDim : dim) {}

  template <class Body>
  TIGON_INLINE void for_each(const Body& body) const {
    visit<1>(body);
  }

  // Sums what `body` returns over every element of the head, across the whole team.
  template <class Body>
  TIGON_INLINE float sum(const Body& body) const {
    float total = 0.0F;
#ifndef __CUDACC__
    if constexpr (Team::size == 1) {
#pragma omp simd reduction(+ : total)
      for (int index = 0; index < dim_; ++index) total += body(index, index);
      return total;
    }
#endif
    for_each([&](int slot, int index) { total += body(slot, index); });
    return Team::sum(total);
  }

  TIGON_INLINE void load(Values& values, const Matrix& matrix, int64_t row, int col) const {
    visit<kWidth>([&](int slot, int index) {
      const auto pack = Elements::load(matrix, row, col + index);
      TIGON_UNROLL
      for (int i = 0; i < kWidth; ++i) values[slot + i] = pack[i];
    });
  }

  TIGON_INLINE void store(const Values& values, const Matrix& matrix, int64_t row, int col) const {
    visit<kWidth>([&](int slot, int index) {
      Floats<kWidth> pack;
      TIGON_UNROLL
      for (int i = 0; i < kWidth; ++i) pack[i] = values[slot + i];
      Elements::store(matrix, row, col + index, pack);
    });
  }

  // Rows from `end` on load row end - 1 again, and store_batch skips them.
  TIGON_INLINE void load_batch(Batch& batch, const Matrix& matrix, int first, int end, int col) const {
    TIGON_UNROLL
    for (int i = 0; i < Config::kBatch; ++i) load(batch[i], matrix, smaller(first + i, end - 1), col);
  }

  TIGON_INLINE void store_batch(const Batch& batch, const Matrix& matrix, int first, int end, int col) const {
    TIGON_UNROLL
    for (int i = 0; i < Config::kBatch; ++i) {
      if (first + i < end) store(batch[i], matrix, first + i, col);
    }
  }

  // Prefetches the batch after next into L2, with one lane for each 32 bytes, up to row `end`. That hides the
  // memory latency without the registers that a larger batch would take.
  TIGON_INLINE void prefetch([[maybe_unused]] const Matrix& matrix, [[maybe_unused]] int first,
                             [[maybe_unused]] int end, [[maybe_unused]] int col) const {
#ifdef __CUDA_ARCH__
    if constexpr (Config::kIsExactDim) {
      constexpr int kRowLanes = Team::size / Config::kBatch;
      const int row = first + 2 * Config::kBatch + Team::lane() / kRowLanes;
      const int index = Team::lane() % kRowLanes * (Config::kMaxDim / kRowLanes);
      if (row < end) asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.at<BFloat16>(row, col + index)));
    }
#endif
  }

 private:
  template <int kStep, class Body>
  TIGON_INLINE void visit(const Body& body) const {
    if constexpr (Team::size == 1) {
      for (int index = 0; index < dim_; index += kStep) body(index, index);
    } else {
      TIGON_UNROLL
      for (int slot = 0; slot < kSlots; slot += kStep) {
        const int index = (slot / kWidth * Team::size + Team::lane()) * kWidth + slot % kWidth;
        if (Config::kIsExactDim || index < dim_) body(slot, index);
      }
    }
  }

  int dim_;
};

}  // namespace tigon::delta
