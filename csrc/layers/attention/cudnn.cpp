#include "layers/attention/cudnn.h"

#include "core/kernel_table.h"
#include "kernels/attention/cudnn/attention.h"

namespace tigon {
#ifdef TIGON_WITH_CUDA
namespace {

// In fp16, cuDNN's gradients have up to three times the error of stock transformers'. Its plans here give
// every key a query, so shared prefixes run on the portable kernels.
bool is_chosen(const Call& call, const AttentionInputs& inputs) {
  return call.gpu() != nullptr && kernels_for(Operator::attention, *call.gpu()) == Kernels::cudnn &&
         inputs.q.dtype == DType::bf16 && inputs.q.rows > 0 && inputs.head_dim % 8 == 0 &&
         inputs.forest == nullptr;
}

template <class Op>
void run_plan(const Call& call, const Op& op, const CudnnPlan& plan) {
  const auto scratch = call.empty<uint8_t>({scratch_bytes(plan)});
  run(OnCudnn<Op>{op, &plan, scratch.data}, *call.gpu());
}

// A tensor of the backward pass, in a layout that cuDNN takes. That is a copy if its heads must be padded, or
// if it must be dense and is not. `fill` makes the copy, once a plan is known to exist.
class Staged {
 public:
  Staged(const Call& call, const Array& given, int64_t head_dim, bool must_be_dense)
      : call_(call), given_(given), array_(given), heads_(given.cols / head_dim) {
    const int64_t width = heads_ * round_up(head_dim, kCudnnBackwardHeadAlignment);
    if (width != given.cols || (must_be_dense && given.stride != width))
      array_ = call.empty(given.rows, width, given.dtype);
  }

  const Array& array() const { return array_; }

  void fill() const {
    if (array_.data != given_.data) run(ResizeHeads{given_, array_, heads_}, *call_.gpu());
  }

  // Where cuDNN is to write the gradient, which shares the tensor's stride.
  Array gradient_buffer(const Array& destination) const {
    if (destination.cols == array_.cols && destination.stride == array_.stride) return destination;
    return call_.empty(array_.rows, array_.stride, array_.dtype).columns(0, array_.cols);
  }

  Array unpadded(const Array& gradient, const Array& destination) const {
    if (gradient.cols == destination.cols) return gradient;
    run(ResizeHeads{gradient, destination, heads_}, *call_.gpu());
    return destination;
  }

 private:
  const Call& call_;
  Array given_;
  Array array_;
  int64_t heads_;
};

}  // namespace

std::optional<std::tuple<Tensor, Tensor>> cudnn_forward(const Call& call, const AttentionInputs& inputs) {
  if (!is_chosen(call, inputs)) return std::nullopt;
  const Array out = call.empty(inputs.q.rows, inputs.q.cols, inputs.q.dtype);
  const auto lse = call.empty<float>({out.cols / inputs.head_dim, out.rows});
  const Attention op = kernel_for(inputs, out, lse.data);
  const CudnnPlan* plan = cudnn_plan(op, *call.gpu());
  if (plan == nullptr) return std::nullopt;
  run_plan(call, op, *plan);
  return std::tuple{call.result(out), lse.tensor()};
}

std::optional<AttentionGradients> cudnn_backward(const Call& call, const AttentionInputs& inputs,
                                                 const AttentionBackwardInputs& backward,
                                                 const AttentionGradients& destinations) {
  const int64_t head_dim = inputs.head_dim;
  // cuDNN's deterministic kernels store every score.
  if (!is_chosen(call, inputs) || backward.deterministic) return std::nullopt;
  // Under GQA, the workspace has gradients of k and v for each query head, and multiplies any gaps in them.
  const bool shares_heads = inputs.k.cols != inputs.q.cols;
  const Staged q(call, inputs.q, head_dim, /*must_be_dense=*/false);
  const Staged k(call, inputs.k, head_dim, shares_heads);
  const Staged v(call, inputs.v, head_dim, shares_heads);
  const Staged out(call, backward.out, head_dim, /*must_be_dense=*/true);
  const Staged grad_out(call, backward.grad_out, head_dim, /*must_be_dense=*/true);
  const AttentionGradients grads{q.gradient_buffer(destinations.q), k.gradient_buffer(destinations.k),
                                 v.gradient_buffer(destinations.v)};

  Attention forward = kernel_for(inputs, out.array(), backward.lse.data);
  forward.q = q.array();
  forward.k = k.array();
  forward.v = v.array();
  forward.head_dim = round_up(head_dim, kCudnnBackwardHeadAlignment);
  const AttentionBackward op{forward, grad_out.array(), grads.q, grads.k, grads.v};
  const CudnnPlan* plan = cudnn_plan(op, *call.gpu());
  if (plan == nullptr) return std::nullopt;

  for (const Staged* tensor : {&q, &k, &v, &out, &grad_out}) tensor->fill();
  run_plan(call, op, *plan);
  return AttentionGradients{q.unpadded(grads.q, destinations.q), k.unpadded(grads.k, destinations.k),
                            v.unpadded(grads.v, destinations.v)};
}
#else
std::optional<std::tuple<Tensor, Tensor>> cudnn_forward(const Call&, const AttentionInputs&) { return {}; }

std::optional<AttentionGradients> cudnn_backward(const Call&, const AttentionInputs&,
                                                 const AttentionBackwardInputs&, const AttentionGradients&) {
  return {};
}
#endif

}  // namespace tigon
