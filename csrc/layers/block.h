// The interface that every block of a layer offers, and what the blocks of one call share.
#pragma once

#include <memory>

#include "layers/linear/epilogue.h"
#include "layers/linear/fused_lora.h"
#include "layers/spec.h"

namespace tigon {

// What one block hands to the next. In the backward pass, these are their gradients.
struct Activations {
  Array x;
  Array residual;  // The first norm sets it aside, and the mixer's output projection adds it.
  std::optional<Epilogue> epilogue;  // what the receiving block offered, if the GEMM that made x ran it
};

// The tensors that a forward pass saves, as a stack. The backward pass pops them, and so frees each in turn.
class Saved {
 public:
  // A stack that is not wanted drops what is pushed.
  explicit Saved(bool is_wanted) : is_wanted_(is_wanted) {}
  explicit Saved(std::vector<OptionalTensor> tensors) : tensors_(std::move(tensors)) {}

  bool is_wanted() const { return is_wanted_; }
  const std::vector<OptionalTensor>& tensors() const { return tensors_; }

  void push(std::initializer_list<OptionalTensor> tensors) {
    if (is_wanted_) tensors_.insert(tensors_.end(), tensors);
  }

  // These return the tensors of the last push, in their order.
  template <size_t kCount>
  std::array<OptionalTensor, kCount> peek() const {
    require(tensors_.size() >= kCount, "tigon.layer_backward: saved must be what the forward pass returned");
    std::array<OptionalTensor, kCount> top;
    std::copy(tensors_.end() - kCount, tensors_.end(), top.begin());
    return top;
  }

  template <size_t kCount>
  std::array<OptionalTensor, kCount> pop() {
    auto top = peek<kCount>();
    tensors_.resize(tensors_.size() - kCount);
    return top;
  }

 private:
  bool is_wanted_ = true;
  std::vector<OptionalTensor> tensors_;
};

// These two hold the fields of the classes in src/tigon/ops/forest.py.
struct RowCopies {
  Tensor rows;
  Tensor sorted_rows;
  Tensor order;
};

struct ForestIndices {
  Tensor cu_rows;
  RowCopies tokens;
  RowCopies forked_tokens;
  Tensor own_tokens;
  Tensor inverse_own_tokens;
  Tensor forked_cu_seqlens;
  Tensor children;
  Tensor level_ends;  // on the CPU
};

// What a layer reads of its batch, beside the activations. Blocks check the tensors that they need.
struct LayerBatch {
  OptionalTensor table;  // RoPE's [cos | sin] for each row
  OptionalTensor cu_seqlens;
  // If these are given, only `rows` go on after the mixer. They are the two indices of a Selection.
  OptionalTensor rows;
  OptionalTensor inverse_rows;
  // These three are for the rows that reach the router. moe/router.h takes the first two.
  OptionalTensor valid_rows;
  OptionalTensor replayed;
  OptionalTensor router_bias;
  std::optional<ForestIndices> forest;  // With it, cu_seqlens counts tokens, and all else rows.
  int64_t max_seqlen = 0;
};

// The results beside a layer's output.
struct LayerResults {
  // With `keeps_attention`. If a forward pass begins with them, it does not compute attention again.
  OptionalTensor attention;
  OptionalTensor lse;
  OptionalTensor cached;  // with `fills_cache`: gated attention's keys, or the delta rule's final states
  // The router's logits, its load with `returns_router_load`, and each token's experts.
  OptionalTensor logits;
  OptionalTensor load;
  OptionalTensor chosen;
};

class Block;

// One forward or backward call of a layer.
struct LayerCall {
  const Call& call;
  DType dtype;  // of the GEMMs' operands
  LayerOptions options;
  LayerBatch batch;
  LayerResults results;

  // These are for a backward pass.
  OptionalTensor grad_logits;
  OptionalTensor grad_load;
  bool deterministic = false;
  // With this flag, the experts leave in `deferred` their saved FP8 activation, their plan, and the operands
  // of their wgrad GEMMs.
  bool defers_wgrad = false;
  std::vector<OptionalTensor> deferred;

  // These describe the block that is running.
  bool needs_grad_x = true;
  bool owns_x = false;          // An earlier block made x, so this one may overwrite it.
  const Block* next = nullptr;  // the block that runs after it in this pass, if any

  LoraWgradQueue lora_wgrads{call};
};

struct LinearParameters {
  SegmentList segments;
  std::string recipe;
  OptionalTensor fp8_copy;
  bool trains_weights = false;
  bool trains_adapters = false;
};

// A layer's parameters, which its blocks take in order.
class Parameters {
 public:
  // `trains` has a flag for each tensor, `lora` two numbers for each segment, and `fp8_copies` a copy or None
  // for each FP8 projection.
  Parameters(const Call& call, std::span<const OptionalTensor> tensors, std::span<const int64_t> trains,
             std::span<const double> lora, std::span<const OptionalTensor> fp8_copies);

  std::vector<OptionalTensor> take(size_t count);
  LinearParameters take(const LinearSpec& spec);

  size_t position() const { return position_; }
  // Returns whether any tensor that was taken from this position on needs a gradient.
  bool trains_since(size_t position) const;
  void require_all_taken() const;

 private:
  std::span<const OptionalTensor> advance(size_t count);

  const Call& call_;
  std::span<const OptionalTensor> tensors_;
  std::span<const int64_t> trains_;
  std::span<const double> lora_;
  std::span<const OptionalTensor> fp8_copies_;
  size_t position_ = 0;
};

// Returns tensors of which none may be None.
inline std::vector<Tensor> all_present(const std::vector<OptionalTensor>& tensors) {
  std::vector<Tensor> present;
  for (const OptionalTensor& tensor : tensors) {
    require(tensor.has_value(), "tigon.layer: a tensor that its blocks need is None");
    present.push_back(*tensor);
  }
  return present;
}

// A block takes its parameters when it is made, and keeps nothing else between its two passes.
class Block {
 public:
  virtual ~Block() = default;

  virtual Activations forward(LayerCall& layer, Activations in, Saved& saved) const = 0;
  // Pops what `forward` pushed. The sinks are those of the block's own parameters.
  virtual Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const = 0;

  // These return what the block offers to the GEMM that runs just before it. `shape` is its input with no
  // data yet. In the backward pass, the top of `saved` must be this block's.
  virtual std::optional<Epilogue> forward_epilogue(const LayerCall& /*layer*/, const Array& /*shape*/,
                                                   const Saved& /*saved*/) const {
    return std::nullopt;
  }
  virtual std::optional<Epilogue> backward_epilogue(const LayerCall& /*layer*/,
                                                    const Saved& /*saved*/) const {
    return std::nullopt;
  }
};

// The range of work that a backward pass repeats. src/tigon/profile/trace.py reads this name.
constexpr const char* kRecomputeRange = "recompute";

// A named range in torch's profiler, which costs next to nothing unless that is recording.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  TraceRange(const TraceRange&) = delete;
  ~TraceRange();

 private:
  AtenRecordFunctionHandle handle_ = nullptr;
};

}  // namespace tigon
