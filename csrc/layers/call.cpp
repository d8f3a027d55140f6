#include "layers/call.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "kernels/add/add.h"
#include "layers/torch_cuda.h"

namespace tigon {
namespace {

std::string shape_of(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes()) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string size_text(int64_t size) { return size == kAnySize ? "any" : std::to_string(size); }

std::string device_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "an unsupported device";
}

// Returns whether the tensor consists of contiguous rows that lie a constant stride apart.
bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.is_contiguous() ||
         (tensor.dim() == 2 && tensor.stride(1) == 1 && tensor.stride(0) >= tensor.size(1));
}

void use_torch_threads(int64_t count, int64_t grain, Cpu::Task task, void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
}

}  // namespace

ScalarType scalar_type(DType dtype) {
  if (dtype == DType::f32) return ScalarType::Float;
  return dtype == DType::bf16 ? ScalarType::BFloat16 : ScalarType::Half;
}

void fill_zero(const Tensor& tensor) { TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get())); }

Tensor as_matrix(const Tensor& weight) {
  return weight.dim() > 3 ? torch::stable::flatten(weight, 1) : weight;
}

Tensor Array::view(const Shape& sizes, const Shape& strides) const {
  const int64_t offset = (static_cast<char*>(data) - static_cast<char*>(owner->data_ptr())) / size_of(dtype);
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(owner->get(), std::ssize(sizes), sizes.data(),
                                                        strides.data(), offset, &handle));
  return Tensor(handle);
}

Call::Call(const char* name, const Tensor& first, ExecutionMode mode)
    : name_(name),
      mode_(mode),
      device_index_(first.is_cuda() ? first.get_device_index() : -1),
      cpu_{use_torch_threads} {
  require(first.is_cpu() || first.is_cuda(), "tensors must be on the CPU or a CUDA device");
  if (first.is_cpu()) return;
#ifdef TIGON_WITH_CUDA
  void* stream = nullptr;
  guard_.emplace(device_index_);
  TORCH_ERROR_CODE_CHECK(TIGON_TORCH_CUDA(aoti_torch_get_current_cuda_stream)(device_index_, &stream));
  gpu_ = open_gpu(device_index_, stream);
#else
  require(false, "this Tigon was built without CUDA. Install it again with TIGON_CUDA=ON.");
#endif
}

void Call::check_device(const Tensor& tensor, const char* name) const {
  if (gpu_ ? tensor.is_cuda() && tensor.get_device_index() == device_index_ : tensor.is_cpu()) return;
  require(false, name, " is on ", device_of(tensor), ", but the first argument is on ",
          gpu_ ? "cuda:" + std::to_string(device_index_) : "cpu", ". Move them to one device.");
}

DType Call::dtype(ScalarType type, const char* name) const {
  if (type == ScalarType::BFloat16) return DType::bf16;
  if (type == ScalarType::Half) return DType::f16;
  require(type == ScalarType::Float, name, " is ", toString(type), ". Use float32, bfloat16 or float16.");
  return DType::f32;
}

Array Call::input(const Tensor& tensor, const char* name, int64_t rows, int64_t cols) const {
  if (has_contiguous_rows(tensor)) return aligned(output(tensor, name, rows, cols));
  return aligned(output(torch::stable::contiguous(tensor), name, rows, cols));
}

Array Call::output(const Tensor& tensor, const char* name, int64_t rows, int64_t cols) const {
  check_device(tensor, name);
  const DType type = dtype(tensor.scalar_type(), name);
  const int64_t dimensions = tensor.dim();
  const int64_t width = dimensions == 0 ? 1 : tensor.size(dimensions - 1);
  const int64_t height = width == 0 ? 0 : tensor.numel() / width;
  if (width == 0 || (rows != kAnySize && rows != height) || (cols != kAnySize && cols != width)) {
    require(false, name, " has shape ", shape_of(tensor), ", but needs ", size_text(rows), " rows of ",
            size_text(cols), " elements");
  }
  const bool is_contiguous = tensor.is_contiguous();
  require(is_contiguous || has_contiguous_rows(tensor), name,
          " is written in place, so it must be contiguous");
  return {{tensor.data_ptr(), type, height, width, is_contiguous ? width : tensor.stride(0)}, tensor};
}

Tensor Call::checked_values(const Tensor& tensor, const char* name, ScalarType type, int64_t size) const {
  check_device(tensor, name);
  require(tensor.scalar_type() == type, name, " is ", toString(tensor.scalar_type()), ", but must be ",
          toString(type));
  if (size != kAnySize && size != tensor.numel())
    require(false, name, " has shape ", shape_of(tensor), ", but needs ", size, " elements");
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Tensor Call::empty(const Shape& shape, ScalarType type) const {
  Shape strides(shape.size(), 1);
  for (int64_t i = std::ssize(shape) - 2; i >= 0; --i)
    strides[i] = strides[i + 1] * larger<int64_t>(1, shape[i + 1]);
  return allocate(shape, strides, type);
}

Tensor Call::allocate(std::span<const int64_t> sizes, std::span<const int64_t> strides,
                      ScalarType type) const {
  const auto type_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  const int32_t device_type = gpu_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), type_code, device_type,
                               device_index_, &handle) != TORCH_SUCCESS) {
    const int64_t elements = sizes.empty() ? 1 : sizes[0] * strides[0];
    throw std::runtime_error(std::string("tigon.") + name_ + ": out of memory allocating " +
                             std::to_string(elements) + " " + toString(type) + " elements");
  }
  return Tensor(handle);
}

Array Call::empty(int64_t rows, int64_t cols, DType dtype) const {
  Tensor tensor = allocate(std::array{rows, cols}, std::array<int64_t, 2>{larger<int64_t>(1, cols), 1},
                           scalar_type(dtype));
  return {{tensor.data_ptr(), dtype, rows, cols, cols}, std::move(tensor)};
}

Array Call::aligned(Array array) const {
  if (!array.owner || array.cols % 8 != 0 || array.rows_aligned(8)) return array;
  Array result = empty(array.rows, array.cols, array.dtype);
  launch(Add{.a = array, .out = result});
  return result;
}

Array Call::cast(const Array& array, DType dtype) const {
  if (!array.owner || array.dtype == dtype) return array;
  Array result = empty(array.rows, array.cols, dtype);
  launch(Add{.a = array, .out = result});
  return result;
}

}  // namespace tigon
