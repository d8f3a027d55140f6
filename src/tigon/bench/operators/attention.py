"""Attention over packed samples, forward and backward."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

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


@dataclass(frozen=True)
class Shape:
    """A batch of `samples` sequences whose mean length is `length`, and its heads."""

    samples: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    ragged: bool = False

    @property
    def lengths(self) -> list[int]:
        """The samples' lengths. Ragged ones are spread evenly from near 0 to twice the mean, and shuffled."""
        if not self.ragged:
            return [self.length] * self.samples
        lengths = [self.length * (2 * index + 1) // self.samples + index % 7 for index in range(self.samples)]
        return random.Random(SEED).sample(lengths, len(lengths))

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.kv_heads


SHAPES = (
    Shape(1, 8192, heads=32, kv_heads=4, head_dim=128),
    Shape(8, 1024, heads=32, kv_heads=4, head_dim=128),
    Shape(4, 4000, heads=32, kv_heads=8, head_dim=64),
    Shape(1, 8192, heads=16, kv_heads=2, head_dim=256),
    Shape(4, 4096, heads=16, kv_heads=16, head_dim=64, causal=False),
    Shape(4, 4096, heads=16, kv_heads=16, head_dim=72, causal=False),
    Shape(8, 1024, heads=32, kv_heads=4, head_dim=128, ragged=True),
    Shape(8, 2048, heads=32, kv_heads=8, head_dim=64, ragged=True),
    Shape(8, 2048, heads=16, kv_heads=16, head_dim=72, causal=False, ragged=True),
)


def problems(device: torch.device) -> Iterator[Problem]:
    return (problem(shape, device) for shape in SHAPES)


def problem(shape: Shape, device: torch.device) -> Problem:
    pairs = sum(length**2 for length in shape.lengths) / (2 if shape.causal else 1)
    cudnn = Implementation("cuDNN", partial(batched, shape, device, SDPBackend.CUDNN_ATTENTION))
    length = f"about {shape.length:,}" if shape.ragged else f"{shape.length:,}"
    return Problem(
        "causal attention" if shape.causal else "vision attention",
        f"{shape.samples} x {length}, {shape.heads}/{shape.kv_heads} heads of {shape.head_dim}",
        [
            Implementation(OURS, partial(_ours, shape, device)),
            *([] if shape.ragged else [cudnn]),
            Implementation("varlen_attn", partial(_varlen, shape, device)),
        ],
        input_bytes=shape.tokens * sum(shape.qkv_heads) * shape.head_dim * BF16_BYTES,
        flops=6 * 2 * pairs * shape.heads * shape.head_dim,
    )


def _ours(shape: Shape, device: torch.device) -> Call:
    boundaries = ops.Boundaries.from_lengths(shape.lengths).to(device)
    return forward_and_backward(
        lambda qkv: ops.attention(
            qkv, boundaries, heads=shape.heads, kv_heads=shape.kv_heads, causal=shape.causal
        ),
        [normal(shape.tokens, sum(shape.qkv_heads) * shape.head_dim, device=device)],
        normal(shape.tokens, shape.heads * shape.head_dim, device=device),
    )


def batched(shape: Shape, device: torch.device, backend: SDPBackend) -> Call:
    """Returns SDPA's forward and backward pass on a batch of equal lengths."""

    def heads_first(heads: int) -> torch.Tensor:
        return normal(shape.samples, shape.length, heads, shape.head_dim, device=device).transpose(1, 2)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=shape.causal, enable_gqa=True)

    return forward_and_backward(attend, [heads_first(n) for n in shape.qkv_heads], heads_first(shape.heads))


def _varlen(shape: Shape, device: torch.device) -> Call:
    from torch.nn.attention.varlen import varlen_attn

    cu_seqlens = torch.tensor([0, *accumulate(shape.lengths)], dtype=torch.int32, device=device)
    max_seqlen = max(shape.lengths)
    window = (-1, 0) if shape.causal else (-1, -1)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        output = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=window)
        assert isinstance(output, torch.Tensor)
        return output

    def packed(heads: int) -> torch.Tensor:
        return normal(shape.tokens, heads, shape.head_dim, device=device)

    return forward_and_backward(attend, [packed(n) for n in shape.qkv_heads], packed(shape.heads))
