#include "layers/moe/deferred_wgrad.h"

#include "core/access.h"
#include "layers/fp8/projection.h"
#include "layers/moe/torch_grouped_gemm.h"

namespace tigon {
namespace {

void sum_in_fp8(const Call& call, std::span<const DeferredWgrad> terms, Groups groups, const Sink& sink) {
  const int64_t height = sink.gradient.rows / groups.count;
  const int64_t width = sink.gradient.cols;
  call.require(height % kFp8TileRows == 0 && width % kFp8TileRows == 0, "the gradient is ", height, " x ",
               width, ", but FP8 needs multiples of ", kFp8TileRows);
  std::vector<Fp8WgradTerm> all;
  for (const DeferredWgrad& term : terms) {
    call.require(term.gradient_amax && term.gradient.dim() == 3 && term.gradient.is_contiguous() &&
                     term.input.is_contiguous(),
                 "a term must be what experts_backward returned");
    const int64_t rows = term.gradient.size(0) * kFp8TileRows;
    all.push_back({call.values<uint8_t>(term.gradient, "a gradient", rows * height).data,
                   call.values<float>(term.gradient_amax, "an amax", 1).data,
                   call.values<uint8_t>(term.input, "an input", rows * width).data,
                   call.values<int32_t>(term.offsets, "the plan's offsets", groups.count + 1).data, rows});
  }
  sum_fp8_wgrads(call, all, height, 0, groups, sink);
}

void sum_unquantized(const Call& call, std::span<const DeferredWgrad> terms, Groups groups, Sink sink) {
  std::vector<WgradTerm> gathering;
  for (const DeferredWgrad& term : terms) {
    const auto offsets = call.values<int32_t>(term.offsets, "the plan's offsets", groups.count + 1);
    const Array input = call.input(term.input, "an input", kAnySize, sink.gradient.cols);
    const Array gradient = call.cast(
        call.input(term.gradient, "a gradient", kAnySize, sink.gradient.rows / groups.count), input.dtype);
    // A pass without tokens adds nothing, so it runs only if no other pass has been found to write the sink.
    const bool is_last_chance = &term == &terms.back() && gathering.empty() && !sink.accumulate;
    if (smaller(input.rows, gradient.rows) == 0 && !is_last_chance) continue;

    const auto torch_gemm = TorchGroupedGemm::if_chosen(call, offsets, {gradient, input});
    const bool gathers = call.gpu() != nullptr && !torch_gemm && input.rows > 0 && gradient.rows > 0 &&
                         all_bf16({gradient, input}) && all_aligned({gradient, input, sink.gradient}, 8);
    const auto in_slots = [&](const Array& rows, const OptionalTensor& tokens) {
      return tokens ? permute(call, rows, call.values<int32_t>(tokens, "the plan's tokens"), gathers)
                    : GatheredRows{rows};
    };
    groups.offsets = offsets.data;
    const WgradTerm slots{groups, in_slots(gradient, term.gradient_tokens),
                          in_slots(input, term.input_tokens)};
    call.require(slots.a.count == slots.b.count, "a term must be what experts_backward returned");
    if (gathers) {
      gathering.push_back(slots);
      continue;
    }
    torch_gemm ? torch_gemm->wgrad(slots.a.source, slots.b.source, sink)
               : grouped_wgrad(call, groups, slots.a, slots.b, sink);
    sink.accumulate = true;
  }
  if (!gathering.empty()) sum_wgrads(call, gathering, sink);
}

}  // namespace

void sum_expert_wgrads(const Call& call, std::span<const DeferredWgrad> terms, const Values<int32_t>& by_size,
                       const Sink& sink) {
  // The GEMMs keep pointers into the plans, so those must not be copied.
  const auto is_dense = [](const OptionalTensor& tensor) { return !tensor || tensor->is_contiguous(); };
  for (const DeferredWgrad& term : terms) {
    call.require(is_dense(term.offsets) && is_dense(term.gradient_tokens) && is_dense(term.input_tokens),
                 "a plan must be what tigon.sort_by_expert returned");
  }
  const Groups groups{nullptr, by_size.size, by_size.data};
  if (terms.front().gradient_amax) return sum_in_fp8(call, terms, groups, sink);
  sum_unquantized(call, terms, groups, sink);
}

}  // namespace tigon
