"""The gated delta rule over packed sequences, with the convolution, norms and gates around it."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.attention import Boundaries
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import Sinks


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels of q, k and v, 1, taps]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [head_v_dim]
    eps: float


def delta_rule(
    projected: Tensor,
    boundaries: Boundaries,
    weights: DeltaWeights,
    *,
    key_heads: int,
    head_k_dim: int,
    states: list[Tensor] | None = None,
    save_states: bool = False,
) -> Tensor:
    """Maps the projected [q | k | v | z | b | a] to the input of the layer's output projection.

    If `states` is a list, the final recurrent states are appended to it, as one fp32 tensor of
    [sequences, value heads, head_k_dim, head_v_dim].
    With `save_states`, the tensor-core kernels save their intermediate results instead of recomputing them in
    the backward pass. That takes extra memory of twice the input's size.
    """
    if projected.dim() != 2 or len(projected) != boundaries.tokens:
        raise TigonError(
            f"delta_rule: projected has shape {list(projected.shape)}, "
            f"but needs {boundaries.tokens} tokens of q, k, v, z, b, a."
        )
    settings = (boundaries.cu_seqlens, key_heads, head_k_dim, weights.eps)
    return cast(
        Tensor,
        _DeltaRule.call(projected, settings, states, save_states and torch.is_grad_enabled(), *weights[:4]),
    )


def delta_step(
    projected: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    *,
    key_heads: int,
    head_k_dim: int,
) -> Tensor:
    """Decodes one token of each row's sequence, and updates both states in place. It has no gradient.

    `conv_state` is [rows, channels, taps]: the latest inputs of the convolution, oldest first.
    """
    with torch.no_grad():
        return cast(
            Tensor,
            kernels.delta_step(projected, weights[:4], conv_state, state, key_heads, head_k_dim, weights.eps),
        )


class _DeltaRule(Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        settings: tuple[Any, ...],
        states: list[Tensor] | None,
        save_states: bool,
        *weights: Tensor,
    ) -> Any:
        y, o, final_states, saved = kernels.delta_forward(
            projected, weights, *settings, states is not None, save_states and any(ctx.needs_input_grad)
        )
        if states is not None:
            states.append(final_states)
        ctx.save_for_backward(o, projected, *weights, *saved)
        ctx.settings, ctx.sinks = settings, Sinks(weights)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        o, projected, *rest = ctx.saved_tensors
        weights, saved = rest[:4], rest[4:]
        sinks, modes, returned = ctx.sinks.open()
        grad = kernels.delta_backward(grad_y, o, saved, projected, weights, *ctx.settings, sinks, modes)
        return grad, None, None, None, *returned
