"""Runs an operator and its plain reference, and compares every result and every gradient."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Our error in a 16-bit dtype may be this multiple of the plain reference's error in that dtype.
LOW_PRECISION_RATIO = 1.5
FP32_BOUND = 1e-5
# The worst of thousands of rows lies several standard deviations out, while a wrong row is off by about 1.
FP32_ROW_BOUND = 1e-4

Tensors = dict[str, Tensor]


@dataclass
class Case:
    """An operator and its reference. Both take `inputs` by name, and return a dict of results."""

    ours: Callable[..., Tensors]
    plain: Callable[..., Tensors]
    inputs: Tensors
    parameters: tuple[str, ...] = ()  # The inputs whose gradients go through a sink.
    # If the operator quantizes its own results to FP8, the slightest error can move a value by a whole step.
    requantizes: bool = False

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device


class MeasuredError(NamedTuple):
    """The measured error of one result, and the bound that it must stay within."""

    result: str
    measure: str
    error: float
    bound: float

    def __str__(self) -> str:
        return f"{self.result}: the {self.measure} is {self.error:.3g}, and {self.bound:.3g} is allowed"


def leaves(case: Case, frozen: Collection[str] = (), dtype: torch.dtype | None = None) -> Tensors:
    return {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_(name not in frozen)
        for name, tensor in case.inputs.items()
    }


def backward(results: Tensors) -> None:
    """Backpropagates the same gradients in every dtype. fp32, bf16 and fp16 all hold these values."""
    outputs = [result for result in results.values() if result.requires_grad]
    if not outputs:
        return
    generator = torch.Generator().manual_seed(1)
    gradients = [torch.randn(t.shape, generator=generator) for t in outputs]
    # A loss gets a fixed factor, since a small one drawn by chance would underflow in fp16.
    gradients = [g.bfloat16() if g.dim() else g.fill_(0.75) for g in gradients]
    torch.autograd.backward(outputs, [g.to(t) for g, t in zip(gradients, outputs, strict=True)])


def differentiate(
    function: Callable[..., Tensors], inputs: Tensors, autocast: torch.dtype | None = None
) -> Tensors:
    """Returns the function's results, and the gradient of each input that got one."""
    kind = next(iter(inputs.values())).device.type
    with torch.autocast(kind, autocast, enabled=autocast is not None):
        results = function(**inputs)
    backward(results)
    gradients = {f"grad_{name}": tensor.grad for name, tensor in inputs.items() if tensor.grad is not None}
    return {name: result.detach() for name, result in results.items()} | gradients


def errors(actual: Tensor, exact: Tensor) -> tuple[float, ...]:
    """Returns the relative error of the whole tensor, and that of the worst row.

    A row whose norm is below the typical one is measured against the typical norm.
    """
    rows = (-1, exact.shape[-1]) if exact.dim() > 1 else (-1, 1)
    distances, norms = (t.reshape(rows).norm(dim=1) for t in (exact - actual, exact))
    if not distances.any():
        return 0.0, 0.0
    worst = (distances / norms.clamp(min=norms.square().mean().sqrt())).max()
    return tuple(
        torch.stack([distances.norm() / norms.norm(), worst]).nan_to_num(torch.inf, torch.inf).tolist()
    )


def count_wrong(name: str, actual: Tensor, expected: Tensor) -> MeasuredError:
    if actual.shape != expected.shape:
        return MeasuredError(name, "count of wrong shapes", 1, 0)
    return MeasuredError(name, "count of wrong values", int((actual != expected.to(actual.device)).sum()), 0)


def _bounds(plain: Tensor, exact: Tensor, dtype: torch.dtype, coarsest: torch.dtype) -> tuple[float, float]:
    if dtype == torch.float32:
        return FP32_BOUND, FP32_ROW_BOUND
    whole, row = (LOW_PRECISION_RATIO * error + FP32_BOUND for error in errors(plain, exact))
    if whole == torch.inf:
        raise ArithmeticError("the plain reference overflowed, so it bounds nothing")
    # The reference may round luckily, by up to one step of the format. Over n values that luck shrinks as
    # sqrt(n), but the worst row remains a single sample.
    step = torch.finfo(coarsest).eps
    return whole + step / max(exact.numel(), 1) ** 0.5, row + step


def compare_results(
    ours: Tensors, plain: Tensors, exact: Tensors, dtype: torch.dtype, coarsest: torch.dtype | None = None
) -> list[MeasuredError]:
    """Compares `ours` with `exact`, which is in fp64. The error of `plain`, in `dtype`, sets the bounds."""
    measured = [
        MeasuredError(name, "count of missing or stray results", 1, 0) for name in ours.keys() ^ exact.keys()
    ]
    for name, expected in exact.items():
        if name not in ours:
            continue
        if ours[name].shape != expected.shape or not expected.is_floating_point():
            measured.append(count_wrong(name, ours[name], expected))
        else:
            found, bounds = (
                errors(ours[name], expected),
                _bounds(plain[name], expected, dtype, coarsest or dtype),
            )
            measures = zip(("error", "worst row's error"), found, bounds, strict=True)
            measured += [MeasuredError(name, *measure) for measure in measures]
    return measured


def compare_with_plain(
    case: Case, ours: Tensors, frozen: Collection[str] = (), autocast: torch.dtype | None = None
) -> list[MeasuredError]:
    exact = differentiate(case.plain, leaves(case, frozen, torch.float64))
    dtype = autocast or min((t.dtype for t in case.inputs.values()), key=lambda d: d.itemsize)
    plain = exact if dtype == torch.float32 else differentiate(case.plain, leaves(case, frozen), autocast)
    return compare_results(ours, plain, exact, dtype, torch.float8_e4m3fn if case.requantizes else None)


def faults_among(measured: Iterable[MeasuredError]) -> list[str]:
    return [str(each) for each in measured if not each.error <= each.bound]
