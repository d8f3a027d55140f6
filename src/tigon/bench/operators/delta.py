"""The gated delta rule with its convolution, norms and gates, forward and backward."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon import ops
from tigon.bench.operators.problem import (
    BF16_BYTES,
    Call,
    Implementation,
    Problem,
    forward_and_backward,
    normal,
)
from tigon.bench.results import OURS
from tigon.bench.workloads import SEED

_CONV_KERNEL_SIZE = 4
_EPS = 1e-6


@dataclass(frozen=True)
class Shape:
    """The lengths of the packed samples, and the numbers of key heads and value heads."""

    lengths: tuple[int, ...]
    key_heads: int
    heads: int
    size: int = 128

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def value_width(self) -> int:
        return self.heads * self.size

    @property
    def widths(self) -> list[int]:
        """The widths of the projection's parts: q, k and v together, then z, b and a."""
        return [2 * self.key_heads * self.size + self.value_width, self.value_width, self.heads, self.heads]


def _ragged(samples: int, tokens: int) -> tuple[int, ...]:
    cuts = [0, *sorted(random.Random(SEED).sample(range(1, tokens), samples - 1)), tokens]
    return tuple(cuts[index + 1] - cuts[index] for index in range(samples))


SHAPES = (
    Shape((8192,), key_heads=16, heads=32),
    Shape((1024,) * 8, key_heads=16, heads=32),
    Shape(_ragged(24, 8192), key_heads=16, heads=32),
    Shape((8192,), key_heads=16, heads=16),
    Shape((8192,), key_heads=16, heads=64),
)


def problems(device: torch.device) -> Iterator[Problem]:
    return (problem(shape, device) for shape in SHAPES)


def problem(shape: Shape, device: torch.device) -> Problem:
    samples = len(shape.lengths)
    length = f"{'about ' if len(set(shape.lengths)) > 1 else ''}{shape.tokens // samples:,}"
    input_bytes = shape.tokens * sum(shape.widths) * BF16_BYTES
    return Problem(
        "gated delta rule",
        f"{samples} x {length}, {shape.key_heads}/{shape.heads} heads of {shape.size}",
        [
            Implementation(OURS, partial(_ours, shape, device, save_states=True)),
            Implementation(
                f"{OURS}, recomputing the states", partial(_ours, shape, device, save_states=False)
            ),
            Implementation("transformers", partial(_stock, shape, device), peer=True),
        ],
        input_bytes=input_bytes,
        # Each pass reads the input, and one writes its gradient. The output and its gradient move once each.
        bytes_moved=3 * input_bytes + 2 * shape.tokens * shape.value_width * BF16_BYTES,
    )


def _inputs(shape: Shape, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """Returns the projection's output with the four weights, and the gradient of the layer's output."""
    inputs = [
        normal(shape.tokens, sum(shape.widths), device=device),
        normal(shape.widths[0], 1, _CONV_KERNEL_SIZE, device=device, std=_CONV_KERNEL_SIZE**-0.5),
        normal(shape.heads, device=device) - 2,
        normal(shape.heads, device=device),
        normal(shape.size, device=device),
    ]
    return inputs, normal(shape.tokens, shape.value_width, device=device)


def _ours(shape: Shape, device: torch.device, *, save_states: bool) -> Call:
    boundaries = ops.Boundaries.from_lengths(shape.lengths).to(device)

    def layer(projected: Tensor, conv: Tensor, a_log: Tensor, dt_bias: Tensor, norm: Tensor) -> Tensor:
        weights = ops.DeltaWeights(conv, a_log, dt_bias, norm, _EPS)
        return ops.delta_rule(
            projected,
            boundaries,
            weights,
            key_heads=shape.key_heads,
            head_k_dim=shape.size,
            save_states=save_states,
        )

    return forward_and_backward(layer, *_inputs(shape, device))


def _stock(shape: Shape, device: torch.device) -> Call:
    """Runs one sample at a time, on whichever kernels transformers finds installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

    gated_norm = stock.Qwen3_5RMSNormGated(shape.size, _EPS)

    def sample(rows: Tensor, conv: Tensor, a_log: Tensor, dt_bias: Tensor, norm: Tensor) -> Tensor:
        qkv, z, b, a = rows[None].split_with_sizes(shape.widths, -1)
        mixed = stock.causal_conv1d_fn(qkv.mT, conv[:, 0], None, activation="silu").mT
        q, k, v = mixed.unflatten(-1, (-1, shape.size)).split([shape.key_heads] * 2 + [shape.heads], 2)
        q, k = (part.repeat_interleave(shape.heads // shape.key_heads, 2) for part in (q, k))
        g = -a_log.float().exp() * F.softplus(a.float() + dt_bias)
        o, _ = stock.torch_chunk_gated_delta_rule(
            q, k, v, g=g, beta=b.sigmoid(), use_qk_l2norm_in_kernel=True
        )
        y: Tensor = torch.func.functional_call(gated_norm, {"weight": norm}, (o, z.reshape(o.shape)))
        return y.reshape(len(rows), -1)

    def layer(projected: Tensor, *weights: Tensor) -> Tensor:
        return torch.cat([sample(rows, *weights) for rows in projected.split_with_sizes(shape.lengths)])

    return forward_and_backward(layer, *_inputs(shape, device))
