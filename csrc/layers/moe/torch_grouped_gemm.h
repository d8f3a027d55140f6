// torch's grouped GEMM, which multiplies by the expert weights on the library path. The groups' offsets stay
// on the device. It neither gathers rows nor has epilogues, and it allocates its own result.
#pragma once

#include "layers/moe/routing.h"

namespace tigon {

class TorchGroupedGemm {
 public:
  // Returns nothing unless the kernel table chooses torch, and torch takes operands like these.
  static std::optional<TorchGroupedGemm> if_chosen(const Call& call, const Values<int32_t>& offsets,
                                                   std::initializer_list<Matrix> operands);

  // These compute what grouped_gemm and grouped_wgrad do.
  Array gemm(const Array& a, const Array& b, bool transposed) const;
  void wgrad(const Array& a, const Array& b, const Sink& sink) const;

 private:
  TorchGroupedGemm(const Call& call, const Values<int32_t>& offsets);

  // Multiplies [S, K] by [G, K, N] into [S, N], or [M, S] by [S, N] into [G * M, N].
  Array grouped_mm(const Tensor& a, const Tensor& b) const;

  const Call& call_;
  Groups groups_;
  Tensor ends_;  // the groups' offsets without the leading zero
};

}  // namespace tigon
