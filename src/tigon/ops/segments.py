"""Weights with their biases and adapters, and the flat form in which operators take them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8.state import Fp8State

TENSORS_PER_SEGMENT = 5  # csrc/layers/linear/segments.h
LORA_RANK_STEP = 8  # The low-rank activations pad each rank to a multiple of this.
QUANTIZED_BLOCK = 64  # csrc/kernels/quantize/quantize.h


class Adapter(NamedTuple):
    """A LoRA adapter, which adds scale * dropout(x) @ a.T @ b.T.

    For E experts the factors are as PEFT stores them: `a` is [E x rank, inputs], `b` is [outputs, rank x E].
    """

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0


class Segment(NamedTuple):
    """The parameters of one range of a projection's output columns, such as q within a fused q, k and v.

    A convolution's weight is flattened to [out_features, in_features].
    """

    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None
    fp8: Fp8State | None = None  # If this is set, the weight's GEMMs run in FP8.


def flatten(segments: Sequence[Segment]) -> tuple[list[Tensor | None], list[float]]:
    """Returns an operator's `parameters` and `lora` arguments, with new dropout seeds for this call."""
    tensors: list[Tensor | None] = []
    numbers: list[float] = []
    for weight, bias, adapter, _ in segments:
        if adapter is None:
            tensors += (weight, bias, None, None, None)
            numbers += (0.0, 0.0)
            continue
        # The seed is sampled on the device, so that each replay of a CUDA graph gets a new one, and a
        # recomputed layer gets the same one.
        seed = (
            torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=weight.device)
            if adapter.dropout
            else None
        )
        tensors += (weight, bias, adapter.a, adapter.b, seed)
        numbers += (adapter.scale, adapter.dropout)
    return tensors, numbers
