#pragma once

#include "core/access.h"
#include "kernels/quantize/formats.h"
#include "kernels/quantize/quantize.h"

namespace tigon {

template <class Format, class A>
struct QuantizeBlock {
  Quantize op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    using Word = typename Format::Word;
    float amax = 0;
    for (int part = 0; part < kQuantizedBlock; part += 8) {
      const auto values = A::load(op.values, row, col + part);
      TIGON_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (std::isnan(values[i]) || std::fabs(values[i]) > amax) amax = std::fabs(values[i]);
      }
    }
    const int64_t first = row * op.values.cols + col;
    auto* words = static_cast<Word*>(op.packed);
    const BFloat16 scale = narrow<BFloat16>(amax);
    reinterpret_cast<BFloat16*>(words + op.values.rows * op.values.cols / 8)[first / kQuantizedBlock] = scale;
    const bool has_scale = widen(scale) > 0 && std::isfinite(widen(scale));
    for (int part = 0; part < kQuantizedBlock; part += 8) {
      const auto values = A::load(op.values, row, col + part);
      Word word = 0;
      TIGON_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float normalized = has_scale ? larger(-1.0F, smaller(1.0F, values[i] / widen(scale))) : 0.0F;
        word |= Word{Format::nearest(normalized)} << (i * Format::bits);
      }
      words[(first + part) / 8] = word;
    }
  }
};

// A thread dequantises the same position in each of a row's kParts parts, because one load at a time would
// not saturate the memory bandwidth.
template <class Format, class A>
struct DequantizePacks {
  static constexpr int kParts = 4;
  Dequantize op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    using Word = typename Format::Word;
    const auto* words = static_cast<const Word*>(op.packed);
    const auto* scales = reinterpret_cast<const BFloat16*>(words + op.values.rows * op.values.cols / 8);
    const int64_t width = op.values.cols / kParts;
    Word loaded_words[kParts];
    BFloat16 loaded_scales[kParts];
    TIGON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const uint64_t first = row * op.values.cols + col + part * width;
      loaded_words[part] = words[first / 8];
      loaded_scales[part] = scales[first / kQuantizedBlock];
    }
    TIGON_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Floats<8> values;
      TIGON_UNROLL
      for (int i = 0; i < 8; ++i)
        values[i] = widen(loaded_scales[part]) *
                    Format::level(static_cast<uint32_t>(loaded_words[part] >> (i * Format::bits)));
      A::store(op.values, row, col + part * width, values);
    }
  }
};

template <class Op, class Body>
void with_format(const Op& op, const Body& body) {
  const auto with = [&](auto access) {
    return op.bits == 4 ? body(Nf4Format{}, access) : body(Int8Format{}, access);
  };
  return all_bf16({op.values}) ? with(TunedAccess{}) : with(AlignedAccess{});
}

template <class Backend>
void run_loops(const Quantize& op, const Backend& backend) {
  with_format(op, [&]<class Format, class A>(Format, A) {
    for_each_pack<kQuantizedBlock>(backend, op.values.rows, op.values.cols, QuantizeBlock<Format, A>{op});
  });
}

template <class Backend>
void run_loops(const Dequantize& op, const Backend& backend) {
  with_format(op, [&]<class Format, class A>(Format, A) {
    using Body = DequantizePacks<Format, A>;
    for_each_pack<8>(backend, op.values.rows, op.values.cols / Body::kParts, Body{op});
  });
}

}  // namespace tigon
