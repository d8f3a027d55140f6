"""The gated delta rule within packed samples, with the convolution, norms and gates around it."""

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
    log_rate: Tensor  # A_log, [value heads]
    step_bias: Tensor  # dt_bias, [value heads]
    norm: Tensor  # [value size]
    eps: float


def delta_rule(
    projected: Tensor,
    boundaries: Boundaries,
    weights: DeltaWeights,
    *,
    key_heads: int,
    key_size: int,
    states: list[Tensor] | None = None,
    keeps_states: bool = False,
) -> Tensor:
    """Takes [q | k | v | z | b | a] as projected, and gives what the output projection takes.

    `states` gains the samples' last recurrent states, fp32 [samples, value heads, key size, value size].
    `keeps_states` lets the tensor-core kernels hold twice the input's bytes more, in place of repeating them.
    """
    if projected.dim() != 2 or len(projected) != boundaries.tokens:
        raise TigonError(
            f"delta_rule: projected has shape {list(projected.shape)}, "
            f"but needs {boundaries.tokens} tokens of q, k, v, z, b, a."
        )
    settings = (boundaries.starts, key_heads, key_size, weights.eps)
    return cast(
        Tensor,
        _DeltaRule.call(projected, settings, states, keeps_states and torch.is_grad_enabled(), *weights[:4]),
    )


def delta_step(
    projected: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    *,
    key_heads: int,
    key_size: int,
) -> Tensor:
    """One more token for each row's sample. It has no gradient, and updates both states in place.

    `conv_state` is [rows, channels, taps]: the latest inputs of the convolution, oldest first.
    """
    with torch.no_grad():
        return cast(
            Tensor,
            kernels.delta_step(projected, weights[:4], conv_state, state, key_heads, key_size, weights.eps),
        )


class _DeltaRule(Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        settings: tuple[Any, ...],
        states: list[Tensor] | None,
        keeps: bool,
        *weights: Tensor,
    ) -> Any:
        y, before_norm, last_states, kept = kernels.delta_forward(
            projected, weights, *settings, states is not None, keeps and any(ctx.needs_input_grad)
        )
        if states is not None:
            states.append(last_states)
        ctx.save_for_backward(before_norm, projected, *weights, *kept)
        ctx.settings, ctx.sinks = settings, Sinks(weights)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        before_norm, projected, *rest = ctx.saved_tensors
        weights, kept = rest[:4], rest[4:]
        sinks, modes, returned = ctx.sinks.open()
        grad = kernels.delta_backward(
            grad_y, before_norm, kept, projected, weights, *ctx.settings, sinks, modes
        )
        return grad, None, None, None, *returned
