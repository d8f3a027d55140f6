"""A case for LoRA's dropout, whose reference builds each mask from its definition."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.linear import Activation
from tigon.ops.segments import TENSORS_PER_SEGMENT, flatten
from tigon.reference import plain
from tigon.reference.cases.dense import linear_case
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import EPS, LORA_SCALE, normal

_WORD = 2**32 - 1


def _hash(bits: Tensor) -> Tensor:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
    return bits ^ bits >> 16


def _dropout(x: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    """Applies the mask that csrc/kernels/dropout/mask.h defines."""
    if seed is None:
        return x
    rows, cols = (torch.arange(size, device=x.device) for size in x.shape)
    row_keys = _hash(_hash(seed.long()) + _hash(rows) & _WORD) | 1
    bits = cols * 0x9E3779B9 & _WORD
    products = row_keys[:, None] * (bits ^ bits >> 16 | 1) & _WORD
    draws = (products * (products + 1) & _WORD) >> 8
    return x * (draws >= int(torch.tensor(rate, dtype=torch.float32) * 2**24)) / (1 - rate)


@contextmanager
def _same_seeds(device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), torch.cuda.device(device if on_gpu else -1):
        (torch.cuda if on_gpu else torch.default_generator).manual_seed(0)
        yield


def dropout_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    in_features: int,
    widths: Sequence[int],
    ranks: Sequence[int],
    rates: Sequence[float],
    before: Activation = "none",
    *,
    normalizes: bool = False,
) -> Case:
    """Builds a projection whose every segment has an adapter, with its own rate of dropout.

    If it `normalizes`, the projection follows an RMSNorm that scales by one plus its weight.
    """

    def segments_of(parameters: Tensors) -> list[ops.Segment]:
        return [
            ops.Segment(
                parameters[f"weight{i}"],
                adapter=ops.Adapter(parameters[f"a{i}"], parameters[f"b{i}"], LORA_SCALE, rate),
            )
            for i, rate in enumerate(rates)
        ]

    def ours(x: Tensor, **parameters: Tensor) -> Tensors:
        with _same_seeds(device):
            if normalizes:
                norm = ops.Norm(parameters["weight"], EPS, "rms_from_one")
                return {"y": ops.norm_linear(x, norm, segments_of(parameters))[0]}
            return {"y": ops.linear(x, segments_of(parameters), before=before)}

    def reference(x: Tensor, **parameters: Tensor) -> Tensors:
        with _same_seeds(device):
            seeds = flatten(segments_of(parameters))[0][TENSORS_PER_SEGMENT - 1 :: TENSORS_PER_SEGMENT]
        x = (
            plain.rms_norm_from_one(x, parameters["weight"], EPS)
            if normalizes
            else plain.activation(x, before)
        )
        parts = []
        for i, (rate, seed) in enumerate(zip(rates, seeds, strict=True)):
            term = plain.gemm(plain.gemm(_dropout(x, rate, seed), parameters[f"a{i}"]), parameters[f"b{i}"])
            parts.append(plain.gemm(x, parameters[f"weight{i}"]) + term * LORA_SCALE)
        return {"y": torch.cat(parts, -1)}

    case = linear_case(device, dtype, rows, in_features, widths, before=before, ranks=ranks)
    norm = {"weight": normal(device, dtype, in_features, scale=0.3)} if normalizes else {}
    return Case(ours, reference, case.inputs | norm, (*case.parameters, *norm))
