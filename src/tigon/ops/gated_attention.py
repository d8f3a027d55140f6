"""Qwen3.5's causal attention: a QK-norm that scales by 1 + weight, partial RoPE, and an output gate."""

from torch import Tensor

from tigon.ops.attention import Boundaries, Rotation, attention_block
from tigon.ops.layer import Block, Layer, SavePolicy


def gated_attention_block(heads: int, kv_heads: int, rotation: Rotation, scale: float) -> Block:
    return attention_block(heads, kv_heads, rotation, scale, causal=True)._replace(name="gated_attention")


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
    layer = Layer(gated_attention_block(heads, kv_heads, rotation, scale))
    outputs = layer(
        qkv, boundaries.with_table(rotation.table), SavePolicy(memo=memo), fills_cache=keys is not None
    )
    if keys is not None and outputs.cached is not None:
        keys.append(outputs.cached)
    return outputs.y
