"""Qwen3.5's causal attention: norms that scale by 1 + weight, a partial rotation, and a gated output."""

from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.attention import Boundaries, Rotation
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import Sinks


def gated_attention(
    qkv: Tensor,
    boundaries: Boundaries,
    *,
    heads: int,
    kv_heads: int,
    rotation: Rotation,
    scale: float,
    memo: list[Tensor] | None = None,
    keys: list[Tensor] | None = None,
) -> Tensor:
    """As `attention`, but each head of q is followed by its gates. To `keys` it adds the rotated ones."""
    boundaries.require_rows("gated_attention", qkv)
    table, q_norm, k_norm, eps = rotation
    settings = (boundaries.starts, boundaries.longest, heads, kv_heads, eps, scale)
    return cast(Tensor, _GatedAttend.call(qkv, table, settings, (memo, keys), q_norm, k_norm))


class _GatedAttend(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        table: Tensor,
        settings: tuple[Any, ...],
        lists: tuple[list[Tensor] | None, ...],
        *norms: Tensor,
    ) -> Any:
        memo, keys = lists
        y, out, log_sums, turned = kernels.gated_attention_forward(
            qkv, table, norms, *settings, memo[0] if memo else None
        )
        if memo:
            out, log_sums = memo
            memo.clear()
        elif memo is not None:
            memo += (out, log_sums)
        if keys is not None:
            keys.append(turned)
        ctx.save_for_backward(out, log_sums, qkv, table, *norms)
        ctx.settings, ctx.sinks = settings, Sinks(norms)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        out, log_sums, qkv, table, *norms = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        deterministic = torch.are_deterministic_algorithms_enabled()
        grad_qkv = kernels.gated_attention_backward(
            grad_y, out, log_sums, qkv, table, norms, *ctx.settings, deterministic, sinks, modes
        )
        return grad_qkv, None, None, None, *returned
