#pragma once

#include "core/access.h"
#include "kernels/adamw/adamw.h"

namespace tigon {

// Rounds to one of the two neighbouring bf16 values, with probabilities that make the rounding unbiased.
TIGON_INLINE float round_stochastically(float value, uint32_t noise) {
  const float rounded = bit_cast<float>((bit_cast<uint32_t>(value) + (noise & 0xffffU)) & 0xffff0000U);
  return fabsf(value) < INFINITY ? rounded : value;
}

// Returns the bits of the nearest bf16 value. Ties round away from zero.
TIGON_INLINE uint32_t nearest_bf16_bits(float value) { return (bit_cast<uint32_t>(value) + 0x8000U) >> 16; }

template <int Width>
struct alignas(2 * Width) Halves {
  int16_t bits[Width];

  TIGON_INLINE static Halves& at(void* values, int64_t index) {
    return *reinterpret_cast<Halves*>(static_cast<int16_t*>(values) + index);
  }
};

TIGON_INLINE bool has_finite_norm(const AdamwSettings& settings) { return *settings.norm < INFINITY; }

TIGON_INLINE bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

TIGON_INLINE bool is_aligned(const AdamwTensor& tensor) {
  return is_aligned(tensor.parameter) && is_aligned(tensor.gradient) && is_aligned(tensor.master) &&
         is_aligned(tensor.remainder) && is_aligned(tensor.first_moment) && is_aligned(tensor.second_moment);
}

class AdamwUpdate {
 public:
  TIGON_INLINE AdamwUpdate(const AdamwTensor& tensor, const AdamwSettings& settings)
      : tensor_(tensor), settings_(settings) {
    const int32_t step = *tensor.step + 1;
    clip_ = settings.max_norm > 0.0F ? smaller(1.0F, settings.max_norm / (*settings.norm + 1e-6F)) : 1.0F;
    step_size_ = tensor.learning_rate / -expm1f(static_cast<float>(step) * log1pf(-settings.one_minus_beta1));
    bias_correction_ = inverse_sqrt(-expm1f(static_cast<float>(step) * log1pf(-settings.one_minus_beta2)));
    key_ = hash_bits(tensor.seed + hash_bits(static_cast<uint32_t>(step)));
  }

  // Updates this lane's part of one chunk.
  TIGON_INLINE void update_chunk(int64_t index, int lane, int lanes) const {
    const int64_t begin = index * kOptimizerChunk;
    const int64_t end = smaller(tensor_.size, begin + kOptimizerChunk);
    const int64_t packed_end = is_aligned(tensor_) ? end / 8 * 8 : begin;
    const int64_t first = begin + int64_t{lane} * 8;
    const int64_t stride = int64_t{lanes} * 8;
    if (tensor_.state_dtype == DType::bf16) {
      for (int64_t i = first; i < packed_end; i += stride) update<TunedAccess, TunedAccess>(i);
    } else {
      for (int64_t i = first; i < packed_end; i += stride) update<Access<float, 8>, AlignedAccess>(i);
    }
    for (int64_t i = packed_end + lane; i < end; i += lanes) update<RaggedAccess, RaggedAccess>(i);
  }

  // Updates eight aligned elements, and returns the parameter's new values.
  TIGON_INLINE Floats<8> update_pack(int64_t index) const {
    return tensor_.state_dtype == DType::bf16 ? update<TunedAccess, TunedAccess>(index)
                                              : update<Access<float, 8>, AlignedAccess>(index);
  }

 private:
  // `StateAccess` loads and stores the optimizer state and the value that is updated, which share a dtype.
  // `ParameterAccess` stores the parameter that is rounded from a master.
  template <class StateAccess, class ParameterAccess>
  TIGON_INLINE Floats<StateAccess::width> update(int64_t index) const {
    const DType dtype = tensor_.state_dtype;
    const Matrix values{tensor_.master != nullptr ? tensor_.master : tensor_.parameter, dtype};
    const Matrix first{tensor_.first_moment, dtype};
    const Matrix second{tensor_.second_moment, dtype};
    const auto gradient = StateAccess::load(Matrix{tensor_.gradient, dtype}, 0, index);
    auto value = tensor_.remainder != nullptr ? load_split_master<StateAccess::width>(index)
                                              : StateAccess::load(values, 0, index);
    auto m = StateAccess::load(first, 0, index);
    auto v = StateAccess::load(second, 0, index);
    const uint32_t key = key_ + static_cast<uint32_t>(index >> 32);
    TIGON_UNROLL
    for (int i = 0; i < StateAccess::width; ++i) {
      const float g = gradient[i] * clip_;
      m[i] += settings_.one_minus_beta1 * (g - m[i]);
      v[i] += settings_.one_minus_beta2 * (g * g - v[i]);
      const float direction = quotient(m[i], square_root(v[i]) * bias_correction_ + settings_.epsilon);
      value[i] -= tensor_.learning_rate * tensor_.weight_decay * value[i] + step_size_ * direction;
      if (dtype == DType::bf16) {
        const uint32_t noise = hash_bits(static_cast<uint32_t>(index + i) * 0x9e3779b9U + key);
        value[i] = round_stochastically(value[i], noise);
        m[i] = round_stochastically(m[i], noise >> 16);
        v[i] = round_stochastically(v[i], (noise * 0x9e3779b9U) >> 16);
      }
    }
    StateAccess::store(first, 0, index, m);
    StateAccess::store(second, 0, index, v);
    if (tensor_.remainder != nullptr) return store_split_master(index, value);
    StateAccess::store(values, 0, index, value);
    if (tensor_.master == nullptr) return value;
    if (tensor_.parameter_dtype == DType::bf16) return store_split_master(index, value);
    const Matrix parameter{tensor_.parameter, tensor_.parameter_dtype};
    ParameterAccess::store(parameter, 0, index, value);
    TIGON_UNROLL
    for (int i = 0; i < StateAccess::width; ++i) value[i] = ParameterAccess::rounded(parameter, value[i]);
    return value;
  }

  template <int Width>
  TIGON_INLINE Floats<Width> load_split_master(int64_t index) const {
    const auto upper = Halves<Width>::at(tensor_.parameter, index);
    const auto lower = Halves<Width>::at(tensor_.remainder, index);
    Floats<Width> value;
    TIGON_UNROLL
    for (int i = 0; i < Width; ++i)
      value[i] = bit_cast<float>((static_cast<uint32_t>(upper.bits[i]) << 16) +
                                 static_cast<uint32_t>(lower.bits[i]));
    return value;
  }

  template <int Width>
  TIGON_INLINE Floats<Width> store_split_master(int64_t index, Floats<Width> value) const {
    Halves<Width> upper;
    Halves<Width> lower;
    TIGON_UNROLL
    for (int i = 0; i < Width; ++i) {
      upper.bits[i] = static_cast<int16_t>(nearest_bf16_bits(value[i]));
      lower.bits[i] = static_cast<int16_t>(bit_cast<uint32_t>(value[i]));
      value[i] = bit_cast<float>(nearest_bf16_bits(value[i]) << 16);
    }
    Halves<Width>::at(tensor_.parameter, index) = upper;
    if (tensor_.remainder != nullptr) Halves<Width>::at(tensor_.remainder, index) = lower;
    return value;
  }

  AdamwTensor tensor_;
  AdamwSettings settings_;
  float clip_;
  float step_size_;
  float bias_correction_;
  uint32_t key_;
};

// Returns this lane's part of one chunk's sum of squares.
template <class Sum>
TIGON_INLINE Sum chunk_sum_of_squares(const Matrix& gradient, int64_t index, int lane, int lanes) {
  const int64_t begin = index * kOptimizerChunk;
  const int64_t end = smaller(gradient.cols, begin + kOptimizerChunk);
  const int64_t packed_end = is_aligned(gradient.data) ? end / 8 * 8 : begin;
  Sum sum = 0;
  const auto add = [&](auto access, int64_t from, int64_t to) {
    using A = decltype(access);
    for (int64_t col = from + int64_t{lane} * A::width; col < to; col += int64_t{lanes} * A::width) {
      const auto g = A::load(gradient, 0, col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) sum += g[i] * g[i];
    }
  };
  add(AlignedAccess{}, begin, packed_end);
  add(RaggedAccess{}, packed_end, end);
  return sum;
}

}  // namespace tigon
