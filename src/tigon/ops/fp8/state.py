"""What a model's FP8 products share within a step: copies of the weights, and gradients that wait."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.library import kernels

ALIGNMENT = 16  # csrc/kernels/fp8/fp8.h
_FIRST_WITH_FP8 = (8, 9)


@cache
def has_fp8(device: torch.device) -> bool:
    """The CPU emulates it."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        raise TigonError(
            f"The {torch.cuda.get_device_name(device)} has no FP8, which came with Ada and Hopper. "
            "Use bf16 on this GPU."
        )


def copy_bytes(weights: Sequence[Tensor]) -> int:
    """Two layouts, and a peak for each expert."""
    return 2 * sum(weight.numel() for weight in weights) + 4 * weights[0].shape[:-2].numel()


@dataclass
class WeightCopy:
    weights: Sequence[Tensor]
    codes: Tensor
    is_stale: bool = True
    has_followed: bool = False  # The optimizer wrote it with the weights, which nothing has touched since.

    def fresh(self) -> Tensor:
        if self.is_stale:
            kernels.fp8_weights([weight.detach() for weight in self.weights], self.codes)
            self.is_stale = False
        return self.codes


@dataclass
class BankGradient:
    """Backward passes of a bank of experts, whose products are yet to be added to its sink."""

    sink: Tensor
    accumulates: bool
    by_size: Tensor
    passes: list[Tensor] = field(default_factory=list)

    def finish(self) -> None:
        kernels.fp8_bank_gradient(self.passes, self.by_size, self.sink, self.accumulates)


class Fp8:
    """Outside `steady`, operators quantise weights at each use, so no trainer can leave a copy stale."""

    def __init__(self) -> None:
        self.room = 0  # in bytes, for copies
        self.waits = False  # Experts leave their gradients to a later backward pass into the same sinks.
        self.waiting: dict[int, BankGradient] = {}
        self._copies: dict[tuple[int, ...], WeightCopy] = {}
        self._is_steady = False

    def __reduce__(self) -> tuple[type["Fp8"], tuple[()]]:
        """A copy of the model starts afresh."""
        return Fp8, ()

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Inside, no weight changes once it has been used. Frozen ones never do."""
        for copy in self._copies.values():
            trains = any(weight.requires_grad for weight in copy.weights)
            copy.is_stale = not copy.has_followed and (copy.is_stale or trains)
        self.expect_changes()
        self._is_steady = True
        try:
            yield
            self.finish_gradients()
        finally:
            self._is_steady = self.waits = False
            self.waiting.clear()

    @property
    def copies(self) -> list[WeightCopy]:
        return list(self._copies.values())

    def expect_changes(self) -> None:
        """Others than the optimizer may write to the weights from now on."""
        for copy in self._copies.values():
            copy.has_followed = False

    def refresh(self) -> None:
        """For graphs, whose replays read the copies without asking."""
        for copy in self._copies.values():
            copy.fresh()

    def forget_copies(self) -> None:
        self._copies.clear()
        self.room = 0

    def copy_of(self, weights: Sequence[Tensor]) -> Tensor | None:
        if not self._is_steady or not all(weight.is_floating_point() for weight in weights):
            return None
        key = tuple(map(id, weights))
        if key not in self._copies:
            if (size := copy_bytes(weights)) > self.room:
                return None
            self._copies[key] = WeightCopy(weights, weights[0].new_empty(size, dtype=torch.uint8))
            self.room -= size
        return self._copies[key].fresh()

    def finish_gradients(self) -> None:
        while self.waiting:
            self.waiting.popitem()[1].finish()
