"""How an operator benchmark is stated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

BF16_BYTES = 2


@dataclass(frozen=True)
class Contender:
    name: str
    set_up: Callable[[], Call]  # Makes one set of inputs, and returns the work to time on them.
    peer: bool = False  # Slow to start, so it runs only on request.


@dataclass(frozen=True)
class Problem:
    operator: str
    shape: str
    contenders: Sequence[Contender]
    input_bytes: int  # Tells whether the inputs would stay in the cache.
    flops: float | None = None  # The necessary work, for the rate that bounds this operator.
    bytes_moved: int | None = None


def normal(*shape: int, device: torch.device, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=std)


def forward_and_backward(
    function: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    output_gradient: torch.Tensor | None,
) -> Call:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, output_gradient)
