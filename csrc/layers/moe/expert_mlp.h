// The part of the experts that depends on their precision: the GEMMs and SwiGLU, on rows in slot order.
#pragma once

#include <memory>
#include <span>

#include "layers/linear/segments.h"
#include "layers/moe/routing.h"

namespace tigon {

// The operands of a deferred wgrad GEMM. An operator's result may not alias its arguments, so an operand is
// left out if the caller already has it: x, y's gradient, or the saved FP8 activation.
struct WgradOperands {
  OptionalTensor gradient;
  OptionalTensor gradient_amax;  // only in FP8
  OptionalTensor input;
};

class ExpertMlp {
 public:
  // All but the pre-activation are saved only in FP8.
  enum SavedTensor { kPreActivation, kFp8Activation, kActivationAmaxes, kMaxDerivative, kSavedTensors };
  using Saved = std::array<OptionalTensor, kSavedTensors>;

  struct Forward {
    Array rows;  // [S, D]
    Saved saved;
  };
  struct Backward {
    Array grad_rows;                        // [S, D]
    Array grad_scales;                      // as `Routing::weights_gradient` takes it
    std::array<WgradOperands, 2> deferred;  // of gate_up and of down
  };

  // The segments are gate_up [E * 2F, D] and down [E * D, F]. The routing must outlive the result.
  static std::unique_ptr<ExpertMlp> unquantized(const Call& call, const Array& x, const Routing& routing,
                                                const std::array<Segment, 2>& segments);
  static std::unique_ptr<ExpertMlp> in_fp8(const Call& call, const Array& x, const Routing& routing,
                                           const std::array<Segment, 2>& segments, const std::string& recipe,
                                           std::span<const OptionalTensor> copies);
  virtual ~ExpertMlp() = default;

  virtual Forward forward(bool saves, bool trains_down) = 0;
  virtual Backward backward(const Array& grad_y, const Saved& saved, Sinks& sinks, bool defers_wgrad) = 0;
};

}  // namespace tigon
