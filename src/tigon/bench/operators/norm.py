"""The norms, forward and backward separately, as a rate of the bytes that each must move."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F

from tigon import ops
from tigon.bench import liger
from tigon.bench.operators.problem import BF16_BYTES, Call, Implementation, Problem, normal
from tigon.bench.results import OURS

_EPS = 1e-6

# (*activations, *weights, eps) -> as many outputs as activations
Norm = Callable[..., Any]


@dataclass(frozen=True)
class NormVariant:
    """A norm's numbers of inputs, and its implementations in Tigon, torch and Liger."""

    name: str
    activations: int
    weights: int
    ours: Norm
    plain: Norm
    liger_function: str
    liger_options: dict[str, bool]

    def passes(self, backward: bool) -> int:
        """Returns how many [rows, width] tensors are read or written.

        The backward pass reads each output's gradient and the normalised input, and writes one gradient,
        which the two terms of a sum share.
        """
        return self.activations + 2 if backward else 2 * self.activations


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _add_rms_norm(
    x: torch.Tensor, delta: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + delta
    return _rms_norm(total, weight, eps), total


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


# By default Liger overwrites the output's gradient, which the next timed call needs again.
_KEEP_GRADIENT = {"in_place": False}

RMS_NORM = NormVariant("RMSNorm", 1, 1, ops.rms_norm, _rms_norm, "liger_rms_norm", _KEEP_GRADIENT)
ADD_RMS_NORM = NormVariant(
    "add + RMSNorm", 2, 1, ops.add_rms_norm, _add_rms_norm, "liger_fused_add_rms_norm", _KEEP_GRADIENT
)
LAYER_NORM = NormVariant("LayerNorm", 1, 2, ops.layer_norm, _layer_norm, "liger_layer_norm", {})


def problems(device: torch.device) -> Iterator[Problem]:
    for variant, widths in ((RMS_NORM, [2048]), (ADD_RMS_NORM, [2048]), (LAYER_NORM, [1024, 1152, 2048])):
        for width in widths:
            for rows in (8192, 32768):
                yield problem(variant, rows, width, backward=False, device=device)
                yield problem(variant, rows, width, backward=True, device=device)


def problem(variant: NormVariant, rows: int, width: int, backward: bool, device: torch.device) -> Problem:
    def set_up(norm: Norm) -> Call:
        inputs = [normal(rows, width, device=device).requires_grad_() for _ in range(variant.activations)]
        inputs += [normal(width, device=device).requires_grad_() for _ in range(variant.weights)]
        outputs = norm(*inputs, _EPS)
        if not backward:
            return partial(norm, *inputs, _EPS)
        gradients = [normal(rows, width, device=device) for _ in range(variant.activations)]
        return partial(torch.autograd.grad, outputs, inputs, gradients, retain_graph=True)

    def by_liger() -> Call:
        function = getattr(liger.load("transformers.functional"), variant.liger_function)
        return set_up(partial(function, **variant.liger_options))

    def compiled() -> Call:
        # A compiled backward that reuses its saved tensors' memory can run only once.
        with torch._functorch.config.patch(donated_buffer=False):
            return set_up(torch.compile(variant.plain, dynamic=False))

    def copy() -> Call:
        return normal(variant.passes(backward) * rows // 2, width, device=device).clone

    tensor_bytes = rows * width * BF16_BYTES
    return Problem(
        f"{variant.name} {'backward' if backward else 'forward'}",
        f"{rows:,} x {width:,}",
        [
            Implementation(OURS, partial(set_up, variant.ours)),
            Implementation("a copy of as many bytes", copy),
            Implementation("torch", partial(set_up, variant.plain)),
            Implementation("liger", by_liger, peer=True),
            Implementation("torch.compile", compiled, peer=True),
        ],
        input_bytes=variant.activations * tensor_bytes,
        bytes_moved=variant.passes(backward) * tensor_bytes,
    )
