"""Weights with their biases and adapters, and the flat form in which operators take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.fp8.state import Fp8State, require_fp8
from tigon.ops.library import require_checked_for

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
    tensors, numbers = flatten_unseeded(segments)
    return draw_seeds(tensors, seed_slots(segments)), numbers


def flatten_unseeded(segments: Sequence[Segment]) -> tuple[list[Tensor | None], list[float]]:
    tensors: list[Tensor | None] = []
    numbers: list[float] = []
    for weight, bias, adapter, _ in segments:
        a, b, scale, dropout = adapter or (None, None, 0.0, 0.0)
        tensors += (weight, bias, a, b, None)
        numbers += (scale, dropout)
    return tensors, numbers


def seed_slots(segments: Sequence[Segment], first: int = 0) -> list[int]:
    """Where dropout seeds belong among the flat tensors, if those begin at index `first`."""
    ends = enumerate(segments, 1)
    return [
        first + end * TENSORS_PER_SEGMENT - 1 for end, each in ends if each.adapter and each.adapter.dropout
    ]


def draw_seeds(tensors: list[Any], slots: Sequence[int]) -> list[Tensor | None]:
    """Returns the flat tensors with a new seed in each of `slots`.

    The seeds are sampled on the device, so that each replay of a CUDA graph gets new ones.
    """
    if not slots:
        return tensors
    seeds = torch.randint(2**31 - 1, (len(slots), 1), dtype=torch.int32, device=tensors[0].device)
    seeded = tensors.copy()
    for slot, seed in zip(slots, seeds.unbind(), strict=True):
        seeded[slot] = seed
    return seeded


def fp8_of_segments(segments: Sequence[Segment]) -> Fp8State | None:
    """The FP8 state of weights that one GEMM reads together, after checking that it can run."""
    if len({segment.fp8 and segment.fp8.recipe for segment in segments}) > 1:
        raise TigonError("The weights of one operator must all be in FP8, or none, and in one recipe.")
    if not segments or (fp8 := segments[0].fp8) is None:
        return None
    require_fp8(segments[0].weight.device)
    require_checked_for(segments[0].weight, fp8.recipe)
    return fp8
