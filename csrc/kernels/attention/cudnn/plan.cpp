// The only file that includes cuDNN's frontend, which is slow to compile.
#include "kernels/attention/cudnn/plan.h"

#include <cuda_runtime_api.h>
#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

// The frontend looks cuDNN's functions up in this library.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace tigon {
namespace {

namespace fe = cudnn_frontend;
using TensorNode = std::shared_ptr<fe::graph::Tensor_attributes>;

// The graph's tensors are bound by these numbers. A `Ragged` is added to each of the first three.
enum Uid : int64_t { kTensors = 10, kGradients = 20, kOffsets = 30, kQueryLengths = 40, kKeyLengths };

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuDNN: ") + fe::detail::get_error_string(status));
}

struct Library {
  std::mutex mutex;  // A handle serves one thread at a time.
  std::map<int, cudnnHandle_t> handles;
  std::map<CudnnShape, CudnnPlan> plans;

  Library() { fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD); }

  cudnnHandle_t handle(int device) {
    cudnnHandle_t& found = handles[device];
    if (found == nullptr) check(fe::detail::create_handle(&found));
    return found;
  }
};

Library& library() {
  // Never destroyed, because CUDA may shut down first.
  static auto* instance = new Library;
  return *instance;
}

// Creating a handle and loading kernels make calls that a capture on this thread would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Describes one pass of attention to the frontend.
class GraphBuilder {
 public:
  GraphBuilder(const CudnnShape& shape, fe::graph::Graph& graph) : shape_(shape), graph_(graph) {
    graph.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(shape.architecture);
    for (int ragged = 0; ragged < kRaggedCount; ++ragged)
      offsets_[ragged] = indices(kOffsets + ragged, shape.num_seqs + 1, fe::DataType_t::INT64);
  }

  void forward() {
    auto options = with_mask_and_scale(fe::graph::SDPA_attributes().set_generate_stats(true));
    const auto [out, lse] = graph_.sdpa(input(kRaggedQ), input(kRaggedK), input(kRaggedV), options);
    describe(*out, kRaggedOut, kTensors).set_output(true);
    describe(*lse, kRaggedLse, kTensors).set_output(true);
  }

  void backward() {
    // Without the totals, the workspace would be sized for every sample being as long as the batch.
    auto options = with_mask_and_scale(fe::graph::SDPA_backward_attributes()
                                           .set_max_total_seq_len_q(shape_.tokens)
                                           .set_max_total_seq_len_kv(shape_.tokens));
    const auto gradients =
        graph_.sdpa_backward(input(kRaggedQ), input(kRaggedK), input(kRaggedV), input(kRaggedOut),
                             input(kRaggedOut, kGradients), input(kRaggedLse), options);
    for (const Ragged ragged : {kRaggedQ, kRaggedK, kRaggedV})
      describe(*gradients[ragged], ragged, kGradients).set_output(true);
  }

 private:
  template <class Options>
  Options with_mask_and_scale(Options options) {
    options.set_attn_scale(shape_.scale)
        .set_causal_mask(shape_.causal)
        .set_padding_mask(true)
        .set_seq_len_q(indices(kQueryLengths, shape_.num_seqs, fe::DataType_t::INT32))
        .set_seq_len_kv(indices(kKeyLengths, shape_.num_seqs, fe::DataType_t::INT32));
    return options;
  }

  TensorNode indices(int64_t uid, int64_t count, fe::DataType_t type) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(uid)
                             .set_dim({count, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_data_type(type));
  }

  TensorNode input(Ragged ragged, int64_t first_uid = kTensors) {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, ragged, first_uid));
  }

  // cuDNN's dimensions are [sample, head, token, element]. The ragged offsets replace the first stride.
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Ragged ragged,
                                         int64_t first_uid) const {
    const int64_t heads = ragged == kRaggedK || ragged == kRaggedV ? shape_.kv_heads : shape_.heads;
    const int64_t size = ragged == kRaggedLse ? 1 : shape_.head_dim;
    const int64_t stride = shape_.strides[ragged];
    if (ragged == kRaggedLse) tensor.set_data_type(fe::DataType_t::FLOAT);
    return tensor.set_uid(first_uid + ragged)
        .set_dim({shape_.num_seqs, heads, shape_.tokens, size})
        .set_stride({shape_.tokens * stride, size, stride, 1})
        .set_ragged_offset(offsets_[ragged]);
  }

  const CudnnShape& shape_;
  fe::graph::Graph& graph_;
  std::array<TensorNode, kRaggedCount> offsets_;
};

}  // namespace

CudnnPlan::CudnnPlan(const CudnnShape& shape) : shape_(shape) {
  const RelaxedCapture relaxed;
  auto graph = std::make_shared<fe::graph::Graph>();
  GraphBuilder builder(shape, *graph);
  shape.backward ? builder.backward() : builder.forward();
  if (graph->build(library().handle(shape.device), {fe::HeurMode_t::A}).is_bad()) return;
  workspace_bytes_ = graph->get_workspace_size();
  graph_ = std::move(graph);
}

const CudnnPlan* CudnnPlan::find(const CudnnShape& shape) {
  Library& cudnn = library();
  if (fe::cudnn_dlhandle == nullptr) return nullptr;
  const std::scoped_lock lock(cudnn.mutex);
  auto found = cudnn.plans.find(shape);
  if (found == cudnn.plans.end()) found = cudnn.plans.emplace(shape, CudnnPlan(shape)).first;
  return found->second.graph_ ? &found->second : nullptr;
}

int64_t CudnnPlan::count() {
  const std::scoped_lock lock(library().mutex);
  return std::ssize(library().plans);
}

void CudnnPlan::execute(const CudnnBuffers& buffers, void* stream) const {
  std::unordered_map<int64_t, void*> pointers{{kQueryLengths, buffers.lengths},
                                              {kKeyLengths, buffers.lengths}};
  for (int ragged = 0; ragged < kRaggedCount; ++ragged) {
    pointers[kTensors + ragged] = buffers.tensors[ragged];
    pointers[kOffsets + ragged] = buffers.offsets[ragged];
    if (shape_.backward && ragged != kRaggedLse) pointers[kGradients + ragged] = buffers.gradients[ragged];
  }
  const std::scoped_lock lock(library().mutex);
  cudnnHandle_t handle = library().handle(shape_.device);
  check(fe::detail::set_stream(handle, static_cast<cudaStream_t>(stream)));
  auto status = graph_->execute(handle, pointers, buffers.workspace);
  if (status.is_bad()) throw std::runtime_error("cuDNN: " + status.get_message());
}

}  // namespace tigon
