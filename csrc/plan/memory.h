// The device memory that a micro-batch needs beyond weights, gradients and optimizer state. It adds up the
// footprints that the blocks in csrc/layers declare.
#pragma once

#include <cstdint>
#include <vector>

#include "layers/footprint.h"

namespace tigon {

// A rank's part of the model, with one micro-batch in it.
struct StepShape {
  StackShape text;
  StackShape vision;
  int64_t element_bytes = 2;
  int64_t vocabulary = 0;
  int64_t labelled = 0;
  int64_t unread_rows = 0;  // those that the last layer drops
  int64_t logit_rows = 0;   // in one chunk of the loss
  bool head_trains = false;
  bool drops_unread_rows = false;  // The last layer may compute only the labelled rows after its mixer.
  int64_t patch_width = 0;
  int64_t mergers = 0;
  bool mergers_have_backward = false;
  KernelPath kernel_path = KernelPath::portable;
  int64_t in_flight = 1;  // micro-batches whose forward pass is done and backward pass is not

  TIGON_FIELDS(text, vision, element_bytes, vocabulary, head_trains, drops_unread_rows, patch_width, mergers,
               mergers_have_backward, kernel_path)

  bool on_hopper() const { return kernel_path == KernelPath::hopper; }
};

// The first text layers may offload what they save, in place of recomputation. Their copies queue up on the
// link to the host, and each layer's has the next `window` layers to hide behind.
struct EarlyOffload {
  int64_t blocks = 0;
  int64_t window = 0;
  int64_t host_bytes = 0;

  TIGON_FIELDS(blocks, window, host_bytes)
};

// Each block's recompute level, and what else is done to save memory.
struct ActivationPlan {
  std::vector<Recompute> text;
  std::vector<Recompute> vision;
  bool offloads = false;  // What all the blocks save is offloaded to host memory.
  // The mixers save what they would recompute: the delta rule's convolution and states, or q and k after a
  // QK-norm.
  bool saves_states = false;
  bool saves_inputs = false;  // The dense blocks save their norms' and activations' outputs too.
  EarlyOffload early_offload;

  TIGON_FIELDS(text, vision, offloads, saves_states, saves_inputs, early_offload)
};

// The bytes that the stack's mean block saves for its backward pass, and the FLOPs that it recomputes there.
int64_t saved_bytes(const StackShape& stack, int64_t element_bytes, Recompute level);
double recomputed_flops(const StackShape& stack, Recompute level);

// The bytes that `saves_states` adds to the mean block.
int64_t mixer_state_bytes(const StackShape& stack, int64_t element_bytes);

// The most memory that activations take at any moment of the forward and backward pass.
int64_t peak_bytes(const StepShape& step, const ActivationPlan& plan);

}  // namespace tigon
