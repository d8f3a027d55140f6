"""Qwen3.5's causal attention: a QK-norm that scales by 1 + weight, partial RoPE, and an output gate."""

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
    """Works like `attention`, except that each head of q is followed by its gates.

    If `keys` is a list, the keys after the QK-norm and RoPE are appended to it.
    """
    boundaries.require_rows("gated_attention", qkv)
    table, q_norm, k_norm, eps = rotation
    settings = (boundaries.cu_seqlens, boundaries.max_seqlen, heads, kv_heads, eps, scale)
    return cast(Tensor, _GatedAttention.call(qkv, table, settings, (memo, keys), q_norm, k_norm))


class _GatedAttention(Function):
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
        y, out, lse, rotated_keys = kernels.gated_attention_forward(
            qkv, table, norms, *settings, memo[0] if memo else None
        )
        if memo:
            out, lse = memo
            memo.clear()
        elif memo is not None:
            memo += (out, lse)
        if keys is not None:
            keys.append(rotated_keys)
        ctx.save_for_backward(out, lse, qkv, table, *norms)
        ctx.settings, ctx.sinks = settings, Sinks(norms)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        out, lse, qkv, table, *norms = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        deterministic = torch.are_deterministic_algorithms_enabled()
        grad_qkv = kernels.gated_attention_backward(
            grad_y, out, lse, qkv, table, norms, *ctx.settings, deterministic, sinks, modes
        )
        return grad_qkv, None, None, None, *returned
