#include "ops/products.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <array>

#include "kernels/add/add.h"
#include "kernels/matmul/matmul.h"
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

// Returns whether there was a GPU to run it on.
template <class Op>
bool run_on_gpu([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op,
                [[maybe_unused]] bool only_if_faster = false) {
#ifdef TIGON_WITH_CUDA
  if (call.gpu() == nullptr) return false;
  if constexpr (std::is_same_v<Op, GroupedOuterProduct>) {
    if (only_if_faster && !fills_hopper(op, *call.gpu())) return false;
  }
  run(op, *call.gpu());
  return true;
#else
  return false;
#endif
}

}  // namespace

void multiply(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
              const Array& out) {
  if (out.rows == 0) return;
  const DType dtype = product_dtype(call, a);
  const Tensor left = call.cast(a, dtype).tensor();
  const Tensor right = transposed ? call.cast(b, dtype).transposed() : call.cast(b, dtype).tensor();
  if (out.dtype == dtype) return torch_product(call, left, right, call.cast(addend, dtype), out);
  call.launch(Add{.a = wide_product(call, left, right), .b = for_rows_of(addend, out), .out = out});
}

void outer_product(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& seed,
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
  const GroupedOuterProduct op{
      .a = a, .b = b, .seed = seed, .scale = scale, .accumulate = sink.accumulate, .out = out};
  if (run_on_gpu(call, op, /*only_if_faster=*/true)) return;
  const Array product = wide_product(call, left, right);
  if (seed.owner) call.launch(Add{.a = product, .b = seed, .out = product});
  call.launch(Add{.a = product, .b = before, .out = out, .scale = scale});
}

Array multiply_groups(const Call& call, const Groups& groups, const Array& a, const Array& b,
                      bool transposed) {
  const int64_t height = b.rows / groups.count;
  Array out = call.empty(a.rows, transposed ? height : b.cols, a.dtype);
  if (run_on_gpu(call, GroupedProduct{a, b, transposed, groups.offsets, groups.count, out})) return out;
  for_each_group(groups, [&](int64_t group, int64_t first, int64_t count) {
    multiply(call, a.row_range(first, count), b.row_range(group * height, height), transposed, {},
             out.row_range(first, count));
  });
  return out;
}

void outer_product_groups(const Call& call, const Groups& groups, const Array& a, const Array& b,
                          const Sink& sink) {
  if (!sink.wanted()) return;
  const GroupedOuterProduct op{.a = a,
                               .b = b,
                               .offsets = groups.offsets,
                               .groups = groups.count,
                               .accumulate = sink.accumulate,
                               .out = sink.gradient};
  if (run_on_gpu(call, op)) return;
  for_each_group(groups, [&](int64_t group, int64_t first, int64_t count) {
    outer_product(call, a.row_range(first, count), b.row_range(first, count),
                  {sink.gradient.row_range(group * a.cols, a.cols), sink.accumulate});
  });
}

}  // namespace tigon
