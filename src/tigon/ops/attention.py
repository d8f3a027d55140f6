"""Variable-length attention over packed sequences, with the QK-norm and RoPE that precede it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.bundle import Bundle
from tigon.ops.forest import Forest
from tigon.ops.layer import Block, Layer, LayerBatch, SavePolicy
from tigon.ops.library import kernels


@dataclass(frozen=True)
class Boundaries(Bundle):
    """Where each sequence of a packed batch starts and ends."""

    cu_seqlens: Tensor  # int32 [sequences + 1]
    tokens: int
    max_seqlen: int
    forest: Forest | None = None  # Without one, each token has a row of its own.

    @staticmethod
    def from_lengths(lengths: Sequence[int]) -> "Boundaries":
        if min(lengths, default=0) < 0:
            raise TigonError(f"A sample cannot have {min(lengths)} tokens.")
        cu_seqlens = [0, *accumulate(lengths)]
        return Boundaries(
            torch.tensor(cu_seqlens, dtype=torch.int32, device="cpu"), cu_seqlens[-1], max(lengths, default=0)
        )

    @property
    def rows(self) -> int:
        return self.tokens if self.forest is None else len(self.forest.first_tokens.index)

    def with_table(self, table: Tensor | None, *optional: Tensor | None) -> LayerBatch:
        """`optional` are LayerBatch's fields after `cu_seqlens`."""
        batch = LayerBatch(self.max_seqlen, table, self.cu_seqlens, *optional)  # type: ignore[arg-type]
        return batch if self.forest is None else self.forest.added_to(batch)

    def require_rows(self, operator: str, qkv: Tensor) -> None:
        if qkv.dim() != 2 or len(qkv) != self.rows or not qkv.shape[1]:
            raise TigonError(
                f"{operator}: qkv has shape {list(qkv.shape)}, but needs {self.rows} tokens of q, k, v."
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


def attention_block(heads: int, kv_heads: int, rotation: Rotation, scale: float, causal: bool) -> Block:
    """The block takes only the QK-norm from `rotation`. The table comes with each batch."""
    spec = {"heads": heads, "kv_heads": kv_heads, "eps": float(rotation.eps), "scale": float(scale)}
    return Block("attention", spec | {"causal": causal}, (rotation.q_norm, rotation.k_norm))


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
    rotation = rotation or Rotation(None)
    scale = ((heads + 2 * kv_heads) / qkv.shape[1]) ** 0.5 if scale is None else scale
    layer = Layer(attention_block(heads, kv_heads, rotation, scale, causal))
    return layer(qkv, boundaries.with_table(rotation.table), SavePolicy(memo=memo)).y
