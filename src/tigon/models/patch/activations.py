"""Recognises the activation that a block holds, which need not be the one that its config names."""

from typing import Any

from torch import nn
from transformers.integrations import moe

from tigon.models.patch.modules import is_fusable
from tigon.ops.linear import Activation

_FUNCTIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu_erf",
}
_GATED: dict[str | None, Activation] = {"silu": "swiglu", "gelu_tanh": "geglu"}
_PLAIN: dict[str | None, Activation] = {"gelu_tanh": "gelu_tanh", "gelu_erf": "gelu_erf"}
# The flags that transformers sets on a class of experts, each with the value that the kernels compute.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


def fused_activation(act_fn: Any, *, is_gated: bool) -> Activation | None:
    """The kernels' name for `act_fn`, or None if it has to be called."""
    return (_GATED if is_gated else _PLAIN).get(_function_of(act_fn))


def experts_obstacle(experts: Any) -> str | None:
    """Why these experts are not the SwiGLU without biases that the kernels compute, if they are not."""
    for name, plain in _PLAIN_EXPERTS.items():
        if getattr(experts, name, plain) != plain:
            return f"has {name}={not plain}"
    if getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate:
        return "has a gate of its own"
    return None if _function_of(experts.act_fn) == "silu" else f"activates with {experts.act_fn}"


def _function_of(act_fn: Any) -> str | None:
    if not isinstance(act_fn, nn.Module):
        return "silu" if act_fn is nn.functional.silu else None
    if not is_fusable(act_fn):
        return None
    if type(act_fn) is nn.GELU:
        return "gelu_tanh" if act_fn.approximate == "tanh" else "gelu_erf"
    return _FUNCTIONS.get(type(act_fn).__name__)
