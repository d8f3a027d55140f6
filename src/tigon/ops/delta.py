"""The gated delta rule over packed sequences, with the convolution, norms and gates around it."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.attention import Boundaries
from tigon.ops.layer import Block, Layer, SavePolicy
from tigon.ops.library import kernels


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels of q, k and v, 1, taps]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [head_v_dim]
    eps: float


def delta_block(weights: DeltaWeights, key_heads: int, head_k_dim: int) -> Block:
    spec = {"key_heads": key_heads, "head_k_dim": head_k_dim, "eps": float(weights.eps)}
    return Block("delta_rule", spec, weights[:4])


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
    if projected.dim() != 2 or len(projected) != boundaries.rows:
        raise TigonError(
            f"delta_rule: projected has shape {list(projected.shape)}, "
            f"but needs {boundaries.rows} tokens of q, k, v, z, b, a."
        )
    layer, saves = Layer(delta_block(weights, key_heads, head_k_dim)), SavePolicy(states=save_states)
    outputs = layer(projected, boundaries.with_table(None), saves, fills_cache=states is not None)
    if states is not None and outputs.cached is not None:
        states.append(outputs.cached)
    return outputs.y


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
