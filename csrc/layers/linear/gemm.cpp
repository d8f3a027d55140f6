#include "layers/linear/gemm.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <array>

#include "kernels/add/add.h"
#include "layers/torch_cuda.h"

namespace tigon {
namespace {

// Most CPUs have no fast bf16 or fp16 GEMM, so on the CPU the operands are converted to fp32 first.
DType gemm_dtype(const Call& call, const Array& operand) {
  return call.gpu() != nullptr ? operand.dtype : DType::f32;
}

// Calls torch's GEMM. The operands must already have the dtype that it is to run in.
void torch_gemm(const Call& call, const Tensor& a, const Tensor& b, const Array& addend, const Array& out) {
  const Tensor target = out.tensor();
  if (!addend.owner) {
    const auto mm = call.gpu() != nullptr ? TIGON_TORCH_CUDA(aoti_torch_cuda_mm_out) : aoti_torch_cpu_mm_out;
    TORCH_ERROR_CODE_CHECK(mm(target.get(), a.get(), b.get()));
    return;
  }
  // Passing the same handle makes torch accumulate in place, and passing a vector lets it add the bias in the
  // GEMM's epilogue.
  Tensor term = target;
  if (addend.data != out.data) term = addend.rows == 1 ? addend.view({addend.cols}, {1}) : addend.tensor();
  const auto addmm =
      call.gpu() != nullptr ? TIGON_TORCH_CUDA(aoti_torch_cuda_addmm_out) : aoti_torch_cpu_addmm_out;
  TORCH_ERROR_CODE_CHECK(addmm(target.get(), term.get(), a.get(), b.get(), 1.0, 1.0));
}

// Returns the GEMM's fp32 accumulators, without rounding them.
Array fp32_gemm(const Call& call, const Tensor& a, const Tensor& b) {
  if (a.scalar_type() == ScalarType::Float) {
    Array out = call.empty(a.size(0), b.size(1), DType::f32);
    torch_gemm(call, a, b, {}, out);
    return out;
  }
  using torch::stable::detail::from;
  std::array<StableIValue, 3> stack{from(a), from(b), from(ScalarType::Float)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "dtype", stack.data(), TORCH_ABI_VERSION));
  return call.input(torch::stable::detail::to<Tensor>(stack[0]), "a GEMM's result");
}

Array broadcast_to(const Array& addend, const Array& out) {
  return addend.owner && addend.rows != out.rows ? addend.repeated(out.rows) : addend;
}

template <class Body>
void for_each_group(const Groups& groups, const Body& body) {
  for (int64_t group = 0; group < groups.count; ++group) {
    body(group, groups.offsets[group], groups.offsets[group + 1] - groups.offsets[group]);
  }
}

// Runs `op` if the call is on a GPU and `should_run` holds there. Returns whether it ran.
template <class Op, class ShouldRun>
bool run_on_gpu([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op,
                [[maybe_unused]] const ShouldRun& should_run) {
#ifdef TIGON_WITH_CUDA
  if (call.gpu() == nullptr || !should_run(op, *call.gpu())) return false;
  run(op, *call.gpu());
  return true;
#else
  return false;
#endif
}

constexpr auto kAlways = [](const auto&, const Gpu&) { return true; };

// Returns whether a GEMM over this many tokens belongs to a layer that takes the host longer to launch than
// the GPU to compute. Its size stands in for the layer's, so that a layer gets the same kernels whole and in
// parts. Below one tile of rows, a GEMM is bound by reading its weights, which torch's narrow tiles do far
// better.
bool is_host_bound(const Call& call, int64_t tokens, int64_t weight_elements) {
  constexpr int64_t kMinTokens = 128;
  constexpr int64_t kMaxTokens = 1536;
  constexpr int64_t kMaxProducts = 16'000'000'000;  // about 50 microseconds on an H100
  return call.mode() == ExecutionMode::eager && tokens >= kMinTokens && tokens <= kMaxTokens &&
         tokens * weight_elements <= kMaxProducts;
}

void gemm_each_group(const Call& call, const GroupedGemm& op, const Array& a, const Array& b,
                     const Array& out) {
  const Array previous = op.accumulate ? out : Array{};
  if (op.groups.offsets == nullptr) return gemm(call, a, b, op.transposed, previous, out);
  if (run_on_gpu(call, op, kAlways)) return;
  const int64_t height = b.rows / op.groups.count;
  for_each_group(op.groups, [&](int64_t group, int64_t first, int64_t count) {
    const Array part = out.row_range(first, count);
    gemm(call, a.row_range(first, count), b.row_range(group * height, height), op.transposed,
         op.accumulate ? part : Array{}, part);
  });
}

GroupedWgrad make_wgrad(const Sink& sink, const WgradTerm& term) {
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
  // With nothing to fuse, our kernel gains only the host's time. It can add a bias, but no other addend.
  if (is_host_bound(call, a.rows, b.rows * b.cols) && (!addend.owner || (transposed && addend.rows == 1)) &&
      run_if_worth_fusing(
          call,
          {.backward = !transposed, .a = a, .segments = 1, .weights = {b}, .biases = {addend}, .out = out}))
    return;
  const DType dtype = gemm_dtype(call, a);
  const Tensor left = call.cast(a, dtype).tensor();
  const Tensor right = transposed ? call.cast(b, dtype).transposed() : call.cast(b, dtype).tensor();
  if (out.dtype == dtype) return torch_gemm(call, left, right, call.cast(addend, dtype), out);
  call.launch(Add{.a = fp32_gemm(call, left, right), .b = broadcast_to(addend, out), .out = out});
}

void wgrad(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& partial,
           const float* scale) {
  if (!sink.wanted()) return;
  const Array& out = sink.gradient;
  const Array previous = sink.accumulate ? out : Array{};
  const DType dtype = gemm_dtype(call, a);
  if (a.rows == 0 && !partial.owner) return sink.accumulate ? void() : fill_zero(out.tensor());

  // torch can neither accumulate 16-bit operands into an fp32 output nor read a scale from the device.
  const bool suits_torch = out.dtype == dtype && !partial.owner && scale == nullptr;
  const auto prefers_ours = [&](const auto& gemm, const Gpu& gpu) {
    if (is_host_bound(call, a.rows, a.cols * b.cols)) return supports_sm90(gemm, gpu);
    return !suits_torch && fills_sm90(gemm, gpu);
  };
  const GroupedWgrad op{
      .a = a, .b = b, .partial = partial, .scale = scale, .accumulate = sink.accumulate, .out = out};
  if (run_on_gpu(call, op, prefers_ours)) return;

  const Tensor left = call.cast(a, dtype).transposed();
  const Tensor right = call.cast(b, dtype).tensor();
  if (suits_torch) return torch_gemm(call, left, right, previous, out);
  const Array result = fp32_gemm(call, left, right);
  if (partial.owner) call.launch(Add{.a = result, .b = partial, .out = result});
  call.launch(Add{.a = result, .b = previous, .out = out, .scale = scale});
}

bool run_if_worth_fusing(const Call& call, const FusedGemm& op) {
  int64_t weight_elements = 0;
  for (const Matrix& weight : op.weights) weight_elements += weight.rows * weight.cols;
  return run_on_gpu(call, op, [&](const auto& gemm, const Gpu& gpu) {
    return is_worth_fusing(gemm, gpu, is_host_bound(call, gemm.a.rows, weight_elements));
  });
}

void grouped_gemm(const Call& call, const Groups& groups, const GatheredRows& a, const Array& b,
                  bool transposed, const LoraTerm& lora, const Array& out) {
  const GroupedGemm op{
      .a = a.source, .a_rows = a.index, .b = b, .transposed = transposed, .groups = groups, .out = out};
  if (!lora.present()) return gemm_each_group(call, op, a.source, b, out);
  if (groups.offsets == nullptr) {
    if (run_if_worth_fusing(call, {.backward = !transposed,
                                   .a = a.source,
                                   .segments = 1,
                                   .weights = {b},
                                   .lora = lora.view(),
                                   .out = out}))
      return;
  } else {
    GroupedGemm with_lora = op;
    with_lora.lora = lora.view();
    if (run_on_gpu(call, with_lora, [](const auto& gemm, const Gpu&) { return can_fuse(gemm); })) return;
  }
  gemm_each_group(call, op, a.source, b, out);
  add_lora_term(call, groups, lora, transposed, out);
}

void add_lora_term(const Call& call, const Groups& groups, const LoraTerm& lora, bool transposed,
                   const Array& out) {
  if (!lora.present()) return;
  const GroupedGemm op{.a = lora.activations,
                       .b = lora.factor,
                       .transposed = transposed,
                       .groups = groups,
                       .accumulate = true,
                       .out = out};
  gemm_each_group(call, op, lora.activations, lora.factor, out);
}

void grouped_wgrad(const Call& call, const Groups& groups, const GatheredRows& a, const GatheredRows& b,
                   const Sink& sink) {
  if (!sink.wanted()) return;
  if (groups.offsets == nullptr) return wgrad(call, a.source, b.source, sink);
  if (run_on_gpu(call, make_wgrad(sink, {groups, a, b}), kAlways)) return;
  const int64_t height = a.source.cols;
  for_each_group(groups, [&](int64_t group, int64_t first, int64_t count) {
    wgrad(call, a.source.row_range(first, count), b.source.row_range(first, count),
          {sink.gradient.row_range(group * height, height), sink.accumulate});
  });
}

void sum_wgrads(const Call& call, std::span<const WgradTerm> terms, Sink sink) {
  if (!sink.wanted()) return;
  const auto gathers = [](const WgradTerm& term) {
    return term.a.index != nullptr || term.b.index != nullptr;
  };
  if (terms.size() <= kMaxWgradTerms && std::ranges::all_of(terms, gathers)) {
    std::vector<GroupedWgrad> all;
    for (const WgradTerm& term : terms) all.push_back(make_wgrad(sink, term));
    if (run_on_gpu(call, SummedWgrad{all}, kAlways)) return;
  }
  for (const WgradTerm& term : terms) {
    grouped_wgrad(call, term.groups, term.a, term.b, sink);
    sink.accumulate = true;
  }
}

}  // namespace tigon
