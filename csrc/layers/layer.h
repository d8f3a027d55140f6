// A text layer or a vision block, or any part of one, as a sequence of blocks. It decides which of them save
// anything, and recomputes the rest.
#pragma once

#include "layers/block.h"

namespace tigon {

class Layer {
 public:
  // `needs_grad_x` says whether the layer's input needs a gradient.
  Layer(const LayerCall& layer, const LayerSpec& spec, Parameters parameters, bool needs_grad_x);

  Array forward(LayerCall& layer, Activations in, Saved& saved) const;
  // Returns the gradient of the layer's input, if that needs one.
  Array backward(LayerCall& layer, Activations grad, Saved& saved, const Sinks& sinks) const;

 private:
  struct Stage {
    const char* name;
    std::unique_ptr<Block> block;
    size_t first_parameter;
    bool needs_grad_x;  // The layer's input, or a parameter of an earlier block, needs a gradient.
    bool has_backward;
  };

  Activations run_blocks(LayerCall& layer, Activations in, Saved& saved) const;

  std::vector<Stage> stages_;
};

}  // namespace tigon
