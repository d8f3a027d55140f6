"""The function that transformers calls for `experts_implementation="tigon"`."""

from typing import Any

from torch import Tensor

from tigon import ops
from tigon.errors import TigonError
from tigon.models.patch.activations import experts_obstacle
from tigon.models.patch.modules import weight_of
from tigon.models.spec import EXPERT_WEIGHTS


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Runs a layer's routed experts with Tigon's grouped GEMMs."""
    if obstacle := experts_obstacle(self):
        raise TigonError(
            'experts_implementation="tigon" computes SwiGLU experts without biases, but '
            f'{type(self).__name__} {obstacle}. Use "grouped_mm" or "eager".'
        )
    weights = [weight_of(self, name) for name in EXPERT_WEIGHTS]
    return ops.experts(hidden_states, top_k_index.int(), top_k_weights.float(), *weights).to(
        hidden_states.dtype
    )
