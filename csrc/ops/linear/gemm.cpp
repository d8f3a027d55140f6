#include "ops/linear/gemm.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <array>

#include "kernels/add/add.h"
#include "ops/torch_cuda.h"

namespace tigon {
namespace {

// Most CPUs have no fast bf16 or fp16 product, so there operands are widened first.
DType product_dtype(const Call& call, const Array& operand) {
  return call.gpu() != nullptr ? operand.dtype : DType::f32;
}

// Torch's product, on operands that already have the dtype it is to run in.
void torch_product(const Call& call, const Tensor& a, const Tensor& b, const Array& addend,
                   const Array& out) {
  const Tensor target = out.tensor();
  if (!addend.owner) {
    const auto mm = call.gpu() != nullptr ? TIGON_TORCH_CUDA(aoti_torch_cuda_mm_out) : aoti_torch_cpu_mm_out;
    TORCH_ERROR_CODE_CHECK(mm(target.get(), a.get(), b.get()));
    return;
  }
  // The same handle tells torch to add in place, and a vector lets it add the bias in the product's epilogue.
  Tensor term = target;
  if (addend.data != out.data) term = addend.rows == 1 ? addend.view({addend.cols}, {1}) : addend.tensor();
  const auto addmm =
      call.gpu() != nullptr ? TIGON_TORCH_CUDA(aoti_torch_cuda_addmm_out) : aoti_torch_cpu_addmm_out;
  TORCH_ERROR_CODE_CHECK(addmm(target.get(), term.get(), a.get(), b.get(), 1.0, 1.0));
}

// The product in fp32, unrounded.
Array wide_product(const Call& call, const Tensor& a, const Tensor& b) {
  if (a.scalar_type() == ScalarType::Float) {
    Array out = call.empty(a.size(0), b.size(1), DType::f32);
    torch_product(call, a, b, {}, out);
    return out;
  }
  using torch::stable::detail::from;
  std::array<StableIValue, 3> stack{from(a), from(b), from(ScalarType::Float)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "dtype", stack.data(), TORCH_ABI_VERSION));
  return call.input(torch::stable::detail::to<Tensor>(stack[0]), "a product");
}

Array for_rows_of(const Array& addend, const Array& out) {
  return addend.owner && addend.rows != out.rows ? addend.repeated(out.rows) : addend;
}

template <class Body>
void for_each_group(const Groups& groups, const Body& body) {
  for (int64_t group = 0; group < groups.count; ++group) {
    body(group, groups.offsets[group], groups.offsets[group + 1] - groups.offsets[group]);
  }
}

// Runs the product if there is a GPU and `takes` it there, and says whether it did.
template <class Op, class Takes>
bool run_on_gpu([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op,
                [[maybe_unused]] const Takes& takes) {
#ifdef TIGON_WITH_CUDA
  if (call.gpu() == nullptr || !takes(op, *call.gpu())) return false;
  run(op, *call.gpu());
  return true;
#else
  return false;
#endif
}

constexpr auto kAlways = [](const auto&, const Gpu&) { return true; };

void multiply_each_group(const Call& call, const GroupedGemm& op, const Array& a, const Array& b,
                         const Array& out) {
  const Array before = op.accumulate ? out : Array{};
  if (op.groups.offsets == nullptr) return gemm(call, a, b, op.transposed, before, out);
  if (run_on_gpu(call, op, kAlways)) return;
  const int64_t height = b.rows / op.groups.count;
  for_each_group(op.groups, [&](int64_t group, int64_t first, int64_t count) {
    const Array part = out.row_range(first, count);
    gemm(call, a.row_range(first, count), b.row_range(group * height, height), op.transposed,
         op.accumulate ? part : Array{}, part);
  });
}

GroupedWgrad into(const Sink& sink, const WgradTerm& term) {
  return {.a = term.a.source,
          .a_rows = term.a.index,
          .b = term.b.source,
          .b_rows = term.b.index,
          .groups = term.groups,
          .accumulate = sink.accumulate,
          .out = sink.gradient};
}

}  // namespace

void gemm(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
          const Array& out) {
  if (out.rows == 0) return;
  const DType dtype = product_dtype(call, a);
  const Tensor left = call.cast(a, dtype).tensor();
  const Tensor right = transposed ? call.cast(b, dtype).transposed() : call.cast(b, dtype).tensor();
  if (out.dtype == dtype) return torch_product(call, left, right, call.cast(addend, dtype), out);
  call.launch(Add{.a = wide_product(call, left, right), .b = for_rows_of(addend, out), .out = out});
}

void wgrad(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& seed,
           const float* scale) {
  if (!sink.wanted()) return;
  const Array& out = sink.gradient;
  const Array before = sink.accumulate ? out : Array{};
  const DType dtype = product_dtype(call, a);
  if (a.rows == 0 && !seed.owner) return sink.accumulate ? void() : fill_zero(out.tensor());

  const Tensor left = call.cast(a, dtype).transposed();
  const Tensor right = call.cast(b, dtype).tensor();
  if (out.dtype == dtype && !seed.owner && scale == nullptr)
    return torch_product(call, left, right, before, out);
  // Torch can neither add into fp32 from narrower operands nor read a scale from the device.
  const GroupedWgrad op{
      .a = a, .b = b, .seed = seed, .scale = scale, .accumulate = sink.accumulate, .out = out};
  if (run_on_gpu(call, op, [](const auto&... both) { return fills_sm90(both...); })) return;
  const Array gemm = wide_product(call, left, right);
  if (seed.owner) call.launch(Add{.a = gemm, .b = seed, .out = gemm});
  call.launch(Add{.a = gemm, .b = before, .out = out, .scale = scale});
}

bool run_if_worth_fusing(const Call& call, const FusedGemm& op) {
  return run_on_gpu(call, op, [](const auto&... both) { return is_worth_fusing(both...); });
}

void grouped_gemm(const Call& call, const Groups& groups, const GatheredRows& a, const Array& b,
                  bool transposed, const LoraTerm& lora, const Array& out) {
  GroupedGemm op{
      .a = a.source, .a_rows = a.index, .b = b, .transposed = transposed, .groups = groups, .out = out};
  if (!lora.present()) return multiply_each_group(call, op, a.source, b, out);
  if (groups.offsets == nullptr) {
    if (run_if_worth_fusing(call, {.backward = !transposed,
                                   .a = a.source,
                                   .segments = 1,
                                   .weights = {b},
                                   .lora = lora.view(),
                                   .out = out}))
      return;
  } else {
    GroupedGemm joined = op;
    joined.lora = lora.view();
    if (run_on_gpu(call, joined, [](const auto& gemm, const Gpu&) { return can_fuse(gemm); })) return;
  }
  multiply_each_group(call, op, a.source, b, out);
  op = {.a = lora.thin,
        .b = lora.factor,
        .transposed = transposed,
        .groups = groups,
        .accumulate = true,
        .out = out};
  multiply_each_group(call, op, lora.thin, lora.factor, out);
}

void grouped_wgrad(const Call& call, const Groups& groups, const GatheredRows& a, const GatheredRows& b,
                   const Sink& sink) {
  if (!sink.wanted()) return;
  if (groups.offsets == nullptr) return wgrad(call, a.source, b.source, sink);
  if (run_on_gpu(call, into(sink, {groups, a, b}), kAlways)) return;
  const int64_t height = a.source.cols;
  for_each_group(groups, [&](int64_t group, int64_t first, int64_t count) {
    wgrad(call, a.source.row_range(first, count), b.source.row_range(first, count),
          {sink.gradient.row_range(group * height, height), sink.accumulate});
  });
}

void sum_wgrads(const Call& call, std::span<const WgradTerm> terms, Sink sink) {
  if (!sink.wanted()) return;
  const auto picks = [](const WgradTerm& term) { return term.a.index != nullptr || term.b.index != nullptr; };
  if (terms.size() <= kMaxWgradTerms && std::ranges::all_of(terms, picks)) {
    std::vector<GroupedWgrad> all;
    for (const WgradTerm& term : terms) all.push_back(into(sink, term));
    if (run_on_gpu(call, SummedWgrad{all}, kAlways)) return;
  }
  for (const WgradTerm& term : terms) {
    grouped_wgrad(call, term.groups, term.a, term.b, sink);
    sink.accumulate = true;
  }
}

}  // namespace tigon
