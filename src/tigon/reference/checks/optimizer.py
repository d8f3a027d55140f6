"""Checks gradient clipping and AdamW against their formulas in fp64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tigon.optim.adamw import AdamW
from tigon.optim.master_weights import SplitMaster
from tigon.reference.compare import FP32_BOUND, MeasuredError, errors
from tigon.reference.inputs import normal

_SIZES = (7, 2145, 70_001)  # These sizes leave ragged ends for any vector width and chunk size.
_RATE, _DECAY, _BETAS, _EPSILON = 1e-2, 0.1, (0.8, 0.95), 1e-4
# The norms lie on both sides of the clipping threshold, since Adam would hide a constant clipping factor.
_GRADIENT_SCALES = (1.0, 1e-3, 10.0)
# An update is a tenth of its weight, so the weight's rounding error is ten times larger relative to it.
_UPDATE_BOUND = 2e-5
_STOCHASTIC_BOUND = 2**-7  # This bounds the weights, which are rounded at each of the three steps.


def _plain_adamw(weights: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    first, second = torch.zeros_like(weights), torch.zeros_like(weights)
    for step, gradient in enumerate(gradients, 1):
        clipped = gradient * (1 / (gradient.norm() + 1e-6)).clamp(max=1)
        first, second = clipped.lerp(first, _BETAS[0]), clipped.square().lerp(second, _BETAS[1])
        denominator = (second / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
        weights = weights * (1 - _RATE * _DECAY) - _RATE * first / (1 - _BETAS[0] ** step) / denominator
    return weights


def check_adamw(device: torch.device, dtype: torch.dtype, *, master_weights: bool) -> list[MeasuredError]:
    start = normal(device, dtype, sum(_SIZES), scale=0.1)
    gradients = [normal(device, dtype, sum(_SIZES), scale=scale) for scale in _GRADIENT_SCALES]
    parameters = [part.clone() for part in start.split(_SIZES)]
    optimizer = AdamW([(p, _RATE, _DECAY) for p in parameters], master_weights, _BETAS, _EPSILON)
    norms = []
    for gradient in gradients:
        for parameter, part in zip(parameters, gradient.split(_SIZES), strict=True):
            parameter.grad = part.clone()
        norms.append(optimizer.step())

    exact = _plain_adamw(start.double(), [gradient.double() for gradient in gradients])
    exact_norms = torch.stack([gradient.double().norm() for gradient in gradients])
    norm_error = errors(torch.stack(norms) / exact_norms, torch.ones_like(exact_norms))[1]
    measured, weights = [MeasuredError("norm", "error", norm_error, FP32_BOUND)], torch.cat(parameters)
    if dtype != torch.float32:
        measured.append(MeasuredError("weights", "error", errors(weights, exact)[0], _STOCHASTIC_BOUND))
        if not master_weights:
            return measured
        masters = (part for state in optimizer.state().values() for part in state.values["master"])
        weights = torch.cat([part.read() for part in masters if isinstance(part, SplitMaster)])
    updates = (end.double() - start.double() for end in (weights, exact))
    return [*measured, MeasuredError("updates", "error", errors(*updates)[0], _UPDATE_BOUND)]
