// The support that every operator needs: checked views of its tensors, allocation, and kernel launches.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/error.h"
#include "core/matrix.h"
#include "layers/spec.h"

namespace tigon {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

constexpr int64_t kAnySize = -1;

ScalarType scalar_type(DType dtype);

// A Matrix that keeps its tensor alive.
struct Array : Matrix {
  OptionalTensor owner;

  Array columns(int64_t first, int64_t count) const { return {block(0, first, rows, count), owner}; }
  Array row_range(int64_t first, int64_t count) const { return {block(first, 0, count, cols), owner}; }
  // Broadcasts a single row to `times` rows.
  Array repeated(int64_t times) const { return {{data, dtype, times, cols, 0}, owner}; }

  Tensor view(const Shape& sizes, const Shape& strides) const;
  Tensor tensor() const { return view({rows, cols}, {stride, 1}); }
  Tensor transposed() const { return view({cols, rows}, {1, stride}); }
};

// A contiguous tensor of indices, FP8 data or fp32 values.
template <class T>
struct Values {
  OptionalTensor owner;
  T* data = nullptr;
  int64_t size = 0;

  const Tensor& tensor() const { return owner.value(); }
};

// One call of an operator, on the device of its first tensor. Errors name the operator and the argument.
class Call {
 public:
  Call(const char* name, const Tensor& first, ExecutionMode mode = ExecutionMode::replayed);

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    tigon::require(condition, "tigon.", name_, ": ", parts...);
  }

  // Views a floating-point tensor as a matrix, with its leading dimensions flattened into rows. The tensor is
  // copied only if its layout demands it.
  Array input(const Tensor& tensor, const char* name, int64_t rows = kAnySize, int64_t cols = kAnySize) const;
  Array input(const OptionalTensor& tensor, const char* name, int64_t rows = kAnySize,
              int64_t cols = kAnySize) const {
    return tensor ? input(*tensor, name, rows, cols) : Array{};
  }
  // Views a tensor as `input` does, but never copies it, because the operator writes to it.
  Array output(const Tensor& tensor, const char* name, int64_t rows = kAnySize,
               int64_t cols = kAnySize) const;

  template <class T>
  Values<T> values(const OptionalTensor& tensor, const char* name, int64_t size = kAnySize) const {
    if (!tensor) return {};
    const Tensor dense = checked_values(*tensor, name, type_of<T>(), size);
    return {dense, static_cast<T*>(dense.data_ptr()), dense.numel()};
  }

  DType dtype(ScalarType type, const char* name) const;
  void check_device(const Tensor& tensor, const char* name) const;

  Tensor empty(const Shape& shape, ScalarType type) const;
  Array empty(int64_t rows, int64_t cols, DType dtype) const;
  template <class T>
  Values<T> empty(const Shape& shape) const {
    const Tensor tensor = empty(shape, type_of<T>());
    return {tensor, static_cast<T*>(tensor.data_ptr()), tensor.numel()};
  }
  // Returns an empty tensor, as the placeholder for a result that was not requested.
  Tensor nothing() const { return empty({0}, ScalarType::Float); }
  Tensor result(const Array& array) const { return array.owner ? *array.owner : nothing(); }

  template <class T>
  Tensor result(const Values<T>& values) const {
    return values.owner ? *values.owner : empty({0}, type_of<T>());
  }

  Array cast(const Array& array, DType dtype) const;

  // Returns null if the call runs on the CPU.
  const Gpu* gpu() const { return gpu_ ? &*gpu_ : nullptr; }

  ExecutionMode mode() const { return mode_; }

  template <class Body>
  auto on_backend(const Body& body) const {
#ifdef TIGON_WITH_CUDA
    if (gpu_) return body(*gpu_);
#endif
    return body(cpu_);
  }

  template <class Op>
  void launch(const Op& op) const {
    on_backend([&](const auto& backend) { run(op, backend); });
  }

 private:
  template <class T>
  static constexpr ScalarType type_of() {
    if constexpr (std::is_same_v<T, float>) return ScalarType::Float;
    if constexpr (std::is_same_v<T, uint8_t>) return ScalarType::Byte;
    return std::is_same_v<T, int32_t> ? ScalarType::Int : ScalarType::Long;
  }

  // Copies a view whose width would let its rows be 16-byte aligned, if they are not. The fast kernels need
  // that alignment.
  Array aligned(Array array) const;
  Tensor checked_values(const Tensor& tensor, const char* name, ScalarType type, int64_t size) const;
  Tensor allocate(std::span<const int64_t> sizes, std::span<const int64_t> strides, ScalarType type) const;

  const char* name_;
  ExecutionMode mode_;
  int32_t device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Cpu cpu_;
  std::optional<Gpu> gpu_;
};

void fill_zero(const Tensor& tensor);
// Flattens a convolution's weight to [out_features, in_features]. A tensor of up to three dimensions stays.
Tensor as_matrix(const Tensor& weight);

// Declares an operator and gives it one implementation for every device.
template <auto kFunction>
void define(torch::stable::detail::StableLibrary& library, const std::string& schema) {
  using Library = torch::stable::detail::StableLibrary;
  // This object is never destroyed, because the operators must outlive whatever Python finalises last.
  static auto* implementations =
      new Library(Library::Kind::IMPL, "tigon", "CompositeExplicitAutograd", __FILE__, __LINE__);
  library.def(schema.c_str());
  implementations->impl(
      schema.substr(0, schema.find('(')).c_str(),
      torch::stable::detail::boxer<std::remove_pointer_t<decltype(kFunction)>, kFunction>::boxed_fn);
}

}  // namespace tigon
