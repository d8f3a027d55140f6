// cuDNN's execution plans for attention on ragged (THD) tensors, and their cache. Any thread may use them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>

namespace cudnn_frontend::graph {
class Graph;
}

namespace tigon {

// The tensors that have ragged offsets. A gradient shares the stride and the offsets of its tensor.
enum Ragged : int { kRaggedQ, kRaggedK, kRaggedV, kRaggedOut, kRaggedLse, kRaggedCount };

// Everything that a plan is compiled for.
struct CudnnShape {
  int device;
  int architecture;
  bool backward;
  bool causal;
  float scale;
  int64_t num_seqs;  // an upper bound
  int64_t tokens;    // an upper bound, for the batch and so for each sample
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  std::array<int64_t, kRaggedCount> strides;  // from one token to the next, in elements

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 mistakes the implicit 0 for a pointer.
  auto operator<=>(const CudnnShape&) const = default;
};

struct CudnnBuffers {
  std::array<void*, kRaggedCount> tensors;     // lse is fp32 [tokens, heads]
  std::array<void*, kRaggedLse> gradients;     // in the backward pass only
  std::array<int64_t*, kRaggedCount> offsets;  // [num_seqs + 1] each, in elements
  int32_t* lengths;                            // [num_seqs]
  void* workspace;
};

class CudnnPlan {
 public:
  // Compiles the plan the first time that it is asked for, which may be during a CUDA graph's capture.
  // Returns null if cuDNN has none, or if torch has not loaded cuDNN. Plans last as long as the process.
  static const CudnnPlan* find(const CudnnShape& shape);
  // How many shapes have been given to cuDNN to compile.
  static int64_t count();

  const CudnnShape& shape() const { return shape_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  void execute(const CudnnBuffers& buffers, void* stream) const;

 private:
  explicit CudnnPlan(const CudnnShape& shape);

  CudnnShape shape_;
  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;  // null if cuDNN has no plan
  int64_t workspace_bytes_ = 0;
};

}  // namespace tigon
