// How a team divides one head of one token among its lanes.
#pragma once

#include "core/access.h"
#include "kernels/delta/delta.h"

namespace tigon::delta {

// kBatch rows are loaded before any is used, which keeps enough loads in flight.
struct TunedHeads {
  using Elements = Access<BFloat16, 4>;
  static constexpr int kMostSize = 128;
  static constexpr int kBatch = 4;
  static constexpr bool kExact = true;
};

struct AnyHeads {
  using Elements = RaggedAccess;
  static constexpr int kMostSize = kMaxDeltaHeadSize;
  static constexpr int kBatch = 1;
  static constexpr bool kExact = false;
};

template <class Body>
void with_heads(const DeltaShape& shape, std::initializer_list<Matrix> operands, const Body& body) {
  const bool tuned = shape.key_size == TunedHeads::kMostSize && shape.value_size == TunedHeads::kMostSize &&
                     all_bf16(operands) && all_aligned(operands, TunedHeads::Elements::width);
  tuned ? body(TunedHeads{}) : body(AnyHeads{});
}

// A lane's elements of a head. Bodies get `slot`, an element's place in Values, and `index`, its place in the
// head. On a GPU the loops unroll, so that Values stays in registers.
template <class Heads, class Team>
class Share {
  using Elements = typename Heads::Elements;
  static constexpr int kWidth = Elements::width;
  static constexpr int kSlots = Heads::kMostSize / Team::size;

 public:
  using Values = Floats<kSlots>;
  using Batch = Values[Heads::kBatch];

  TIGON_INLINE explicit Share(int size) : size_(Heads::kExact ? Heads::kMostSize : size) {}

  template <class Body>
  TIGON_INLINE void each(const Body& body) const {
    visit<1>(body);
  }

  // Of what the body returns, over the whole team.
  template <class Body>
  TIGON_INLINE float sum(const Body& body) const {
    float total = 0.0F;
#ifndef __CUDACC__
    if constexpr (Team::size == 1) {
#pragma omp simd reduction(+ : total)
      for (int index = 0; index < size_; ++index) total += body(index, index);
      return total;
    }
#endif
    each([&](int slot, int index) { total += body(slot, index); });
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

  // Rows from `end` on repeat the one before it, and are not stored.
  TIGON_INLINE void load_batch(Batch& batch, const Matrix& matrix, int first, int end, int col) const {
    TIGON_UNROLL
    for (int i = 0; i < Heads::kBatch; ++i) load(batch[i], matrix, smaller(first + i, end - 1), col);
  }

  TIGON_INLINE void store_batch(const Batch& batch, const Matrix& matrix, int first, int end, int col) const {
    TIGON_UNROLL
    for (int i = 0; i < Heads::kBatch; ++i) {
      if (first + i < end) store(batch[i], matrix, first + i, col);
    }
  }

  // Asks L2 for the batch after next, of the rows before `end`: a lane for each 32 bytes. That hides the wait
  // for memory without the registers that a longer batch would take.
  TIGON_INLINE void expect([[maybe_unused]] const Matrix& matrix, [[maybe_unused]] int first,
                           [[maybe_unused]] int end, [[maybe_unused]] int col) const {
#ifdef __CUDA_ARCH__
    if constexpr (Heads::kExact) {
      constexpr int kRowLanes = Team::size / Heads::kBatch;
      const int row = first + 2 * Heads::kBatch + Team::lane() / kRowLanes;
      const int index = Team::lane() % kRowLanes * (Heads::kMostSize / kRowLanes);
      if (row < end) asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.at<BFloat16>(row, col + index)));
    }
#endif
  }

 private:
  template <int kStep, class Body>
  TIGON_INLINE void visit(const Body& body) const {
    if constexpr (Team::size == 1) {
      for (int index = 0; index < size_; index += kStep) body(index, index);
    } else {
      TIGON_UNROLL
      for (int slot = 0; slot < kSlots; slot += kStep) {
        const int index = (slot / kWidth * Team::size + Team::lane()) * kWidth + slot % kWidth;
        if (Heads::kExact || index < size_) body(slot, index);
      }
    }
  }

  int size_;
};

}  // namespace tigon::delta
