"""Runs an operator and its plain form, and judges every result and every gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from support.bounds import LOW_PRECISION_RATIO

from .poison import poisoned_memory

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
EVERY_DTYPE = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=["fp32", "bf16", "fp16"])
SHORT_DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])

FP32_BOUND = 1e-5
# The worst of thousands of rows lies several deviations out. A row that is wrong is off by about 1.
FP32_ROW_BOUND = 1e-4


@dataclass
class Case:
    """Both functions take `inputs` by name, and return a dict of results."""

    ours: Callable
    plain: Callable
    inputs: dict
    parameters: tuple = ()  # The inputs whose gradients go through a sink.

    @property
    def device(self):
        return next(iter(self.inputs.values())).device


def leaves(case, frozen=(), dtype=None):
    return {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_(name not in frozen)
        for name, tensor in case.inputs.items()
    }


def backward(results):
    """Sends the same gradients back in every precision: all three formats hold bf16 values of this size."""
    outputs = [result for result in results.values() if result.requires_grad]
    generator = torch.Generator().manual_seed(1)
    gradients = [torch.randn(t.shape, generator=generator) for t in outputs]
    # A loss gets a fixed factor, since a small one drawn by chance would underflow in fp16.
    gradients = [g.bfloat16() if g.dim() else g.fill_(0.75) for g in gradients]
    torch.autograd.backward(outputs, [g.to(t) for g, t in zip(gradients, outputs, strict=True)])


def differentiate(function, inputs, autocast=None):
    """The function's results, and the gradient of each input that got one."""
    kind = next(iter(inputs.values())).device.type
    with torch.autocast(kind, autocast, enabled=autocast is not None):
        results = function(**inputs)
    backward(results)
    gradients = {f"grad_{name}": tensor.grad for name, tensor in inputs.items() if tensor.grad is not None}
    return {name: result.detach() for name, result in results.items()} | gradients


def errors(actual, exact):
    """The relative error of the whole, and of the worst row. Small rows are judged as typical ones."""
    rows = (-1, exact.shape[-1]) if exact.dim() > 1 else (-1, 1)
    gaps, sizes = (t.reshape(rows).norm(dim=1) for t in (exact - actual, exact))
    if not gaps.any():
        return 0.0, 0.0
    worst = (gaps / sizes.clamp(min=sizes.square().mean().sqrt())).max()
    return tuple(torch.stack([gaps.norm() / sizes.norm(), worst]).nan_to_num(torch.inf, torch.inf).tolist())


def _bounds(plain, exact, dtype):
    if dtype == FP32:
        return FP32_BOUND, FP32_ROW_BOUND
    whole, row = (LOW_PRECISION_RATIO * error + FP32_BOUND for error in errors(plain, exact))
    assert whole < torch.inf, "the plain form overflowed, so it bounds nothing"
    # The plain form may round luckily, by up to one step of the format. Over n values luck shrinks as
    # sqrt(n), but the worst row remains a single draw.
    step = torch.finfo(dtype).eps
    return whole + step / max(exact.numel(), 1) ** 0.5, row + step


def assert_accurate(ours, plain, exact, dtype):
    """Each maps names to tensors. `plain` was computed in `dtype`, and `exact` in fp64."""
    assert ours.keys() == exact.keys()
    faults = []
    for name, expected in exact.items():
        assert ours[name].shape == expected.shape, name
        if not expected.is_floating_point():
            assert torch.equal(ours[name], expected), name
            continue
        found, bounds = errors(ours[name], expected), _bounds(plain[name], expected, dtype)
        for what, error, bound in zip(("error", "worst row's error"), found, bounds, strict=True):
            if error > bound:
                faults.append(f"{name}: the {what} is {error:.3g}, and {bound:.3g} is allowed")
    assert not faults, "\n".join(faults)


def assert_matches_plain(case, frozen=(), autocast=None):
    """Returns our results, for further checks."""
    with poisoned_memory():
        ours = differentiate(case.ours, leaves(case, frozen), autocast)
    exact = differentiate(case.plain, leaves(case, frozen, torch.float64))
    dtype = autocast or min((t.dtype for t in case.inputs.values()), key=lambda d: d.itemsize)
    plain = exact if dtype == FP32 else differentiate(case.plain, leaves(case, frozen), autocast)
    assert_accurate(ours, plain, exact, dtype)
    return ours
