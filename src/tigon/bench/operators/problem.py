"""The types in which an operator benchmark is stated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

BF16_BYTES = 2


@dataclass(frozen=True)
class Implementation:
    """One way to compute a problem: Tigon's, a baseline's, or a lower bound such as its bare GEMMs."""

    name: str
    set_up: Callable[[], Call]  # It makes one set of inputs, and returns the work to time on them.
    peer: bool = False  # A peer is slow to start, so it runs only with --peers.


@dataclass(frozen=True)
class Problem:
    """One operator on one shape, with the implementations to compare."""

    operator: str
    shape: str
    implementations: Sequence[Implementation]
    input_bytes: int  # This decides how many copies of the inputs overflow the L2 cache.
    flops: float | None = None  # A problem gives its necessary FLOPs or bytes, whichever bounds it.
    bytes_moved: int | None = None


def normal(*shape: int, device: torch.device, std: float = 1.0) -> torch.Tensor:
    """Returns a bf16 tensor of normal random numbers."""
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=std)


def forward_and_backward(
    function: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    output_gradient: torch.Tensor | None,
) -> Call:
    """Returns a call that runs `function` and computes the gradients of all its inputs."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, output_gradient)
