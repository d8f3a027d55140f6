"""Variable-length attention over packed sequences, with the QK-norm and RoPE that precede it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.bundle import Bundle
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import Sinks


@dataclass(frozen=True)
class Boundaries(Bundle):
    """Where each sequence of a packed batch starts and ends."""

    cu_seqlens: Tensor  # int32 [sequences + 1]
    tokens: int
    max_seqlen: int

    @staticmethod
    def from_lengths(lengths: Sequence[int]) -> "Boundaries":
        if min(lengths, default=0) < 0:
            raise TigonError(f"A sample cannot have {min(lengths)} tokens.")
        cu_seqlens = [0, *accumulate(lengths)]
        return Boundaries(
            torch.tensor(cu_seqlens, dtype=torch.int32, device="cpu"), cu_seqlens[-1], max(lengths, default=0)
        )

    def require_rows(self, operator: str, qkv: Tensor) -> None:
        if qkv.dim() != 2 or len(qkv) != self.tokens or not qkv.shape[1]:
            raise TigonError(
                f"{operator}: qkv has shape {list(qkv.shape)}, but needs {self.tokens} tokens of q, k, v."
            )


class Rotation(NamedTuple):
    """The RoPE table, and the weights of the optional QK-norm that is fused with it."""

    table: Tensor | None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


def rotary_table(positions: Tensor, frequencies: Tensor, axis: Tensor, scale: float = 1.0) -> Tensor:
    """Returns the fp32 [cos | sin] of each token. Frequency i follows positions[axis[i]]."""
    return cast(Tensor, kernels.rotary_table(positions, frequencies, axis, scale))


def rotate(qkv: Tensor, rotation: Rotation, *, heads: int, kv_heads: int) -> Tensor:
    """Returns [q | k] after the QK-norm and RoPE, for filling a KV cache. The result has no gradient."""
    table, q_norm, k_norm, eps = rotation
    with torch.no_grad():
        return cast(Tensor, kernels.rotate(qkv, table, [q_norm, k_norm], heads, kv_heads, eps))


def attention(
    qkv: Tensor,
    boundaries: Boundaries,
    *,
    heads: int,
    kv_heads: int,
    causal: bool,
    rotation: Rotation | None = None,
    scale: float | None = None,
    memo: list[Tensor] | None = None,
) -> Tensor:
    """Runs attention on the projected [q | k | v]. The softmax scale defaults to 1 / sqrt(head_dim).

    An empty `memo` list receives the output and the lse. When activation checkpointing repeats the call with
    that list, attention is not computed again.
    """
    boundaries.require_rows("attention", qkv)
    table, q_norm, k_norm, eps = rotation or Rotation(None)
    scale = ((heads + 2 * kv_heads) / qkv.shape[1]) ** 0.5 if scale is None else scale
    settings = (boundaries.cu_seqlens, boundaries.max_seqlen, heads, kv_heads, eps, scale, causal)
    return cast(Tensor, _Attention.call(qkv, table, settings, memo, q_norm, k_norm))


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        table: Tensor | None,
        settings: tuple[Any, ...],
        memo: list[Tensor] | None,
        *norms: Tensor | None,
    ) -> Any:
        if memo:
            out, lse = memo
            memo.clear()
            # Without a QK-norm, the backward pass expects q and k with RoPE already applied.
            if table is not None and norms[0] is None:
                rotated_qk = kernels.rotate(qkv, table, norms, *settings[2:5])
                qkv = torch.cat([rotated_qk, qkv[:, rotated_qk.shape[1] :]], 1)
        else:
            out, lse, rotated = kernels.attention_forward(qkv, table, norms, *settings)
            qkv = rotated if rotated.dim() == 2 else qkv
            if memo is not None:
                memo += (out.detach(), lse)
        ctx.save_for_backward(out, lse, qkv, table, *norms)
        ctx.settings, ctx.sinks = settings, Sinks(norms)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        out, lse, qkv, table, *norms = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        deterministic = torch.are_deterministic_algorithms_enabled()
        grad_qkv = kernels.attention_backward(
            grad_out, out, lse, qkv, table, norms, *ctx.settings, deterministic, sinks, modes
        )
        return grad_qkv, None, None, None, *returned
