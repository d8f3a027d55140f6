"""Weights with their biases and adapters, and the flat form in which operators take them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8.state import Fp8

TENSORS_PER_SEGMENT = 5  # csrc/ops/linear/segments.h
QUANTIZED_BLOCK = 64  # csrc/kernels/quantize/quantize.h


class Adapter(NamedTuple):
    """LoRA: adds scale * dropout(x) @ a.T @ b.T.

    For E experts the factors are as PEFT stores them: `a` is [E x rank, inputs], `b` is [outputs, rank x E].
    """

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0


class Segment(NamedTuple):
    """Some of a projection's output columns. A convolution's weight counts as [outputs, everything else]."""

    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None
    fp8: Fp8 | None = None  # With it, the weight's products run in FP8.


def flatten(segments: Sequence[Segment]) -> tuple[list[Tensor | None], list[float]]:
    """An operator's `parameters` and `lora`. It draws the seeds of this call's dropout."""
    tensors: list[Tensor | None] = []
    numbers: list[float] = []
    for weight, bias, adapter, _ in segments:
        if adapter is None:
            tensors += (weight, bias, None, None, None)
            numbers += (0.0, 0.0)
            continue
        # Drawn on the device, so that a replayed graph draws anew and a recomputed layer draws the same.
        seed = (
            torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=weight.device)
            if adapter.dropout
            else None
        )
        tensors += (weight, bias, adapter.a, adapter.b, seed)
        numbers += (adapter.scale, adapter.dropout)
    return tensors, numbers
