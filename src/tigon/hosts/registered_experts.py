"""What transformers calls for `experts_implementation="tigon"`."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from tigon import ops
from tigon.errors import TigonError
from tigon.models.modules import weight_of

# What transformers says of a class of experts, with the value that the kernels compute.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if obstacle := _obstacle(self):
        raise TigonError(
            'experts_implementation="tigon" computes SwiGLU experts without biases, but '
            f'{type(self).__name__} {obstacle}. Use "grouped_mm" or "eager".'
        )
    banks = weight_of(self, "gate_up_proj"), weight_of(self, "down_proj")
    return ops.experts(hidden_states, top_k_index.int(), top_k_weights.float(), *banks).to(
        hidden_states.dtype
    )


def _obstacle(bank: Any) -> str | None:
    for name, plain in _PLAIN_EXPERTS.items():
        if getattr(bank, name, plain) != plain:
            return f"has {name}={not plain}"
    if getattr(bank._apply_gate, "__func__", None) is not moe._default_apply_gate:
        return "has a gate of its own"
    if type(bank.act_fn) not in (nn.SiLU, SiLUActivation) and bank.act_fn is not nn.functional.silu:
        return f"activates with {bank.act_fn}"
    return None
