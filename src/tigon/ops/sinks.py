"""Where parameters' gradients go: nowhere, back to autograd, or straight into a buffer that adds them up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

_SKIP, _WRITE, _ACCUMULATE = range(3)
_ATTRIBUTE = "_tigon_gradient"
_ALIGNMENT = 128  # elements


@dataclass
class GradientBuffer:
    tensor: Tensor
    # The first gradient of a step overwrites the last step's, so nothing is ever zeroed.
    written: bool = False

    def absorb(self, parameter: Tensor) -> None:
        """Takes whatever autograd has left in `.grad`."""
        if parameter.grad is not None:
            (self.tensor.add_ if self.written else self.tensor.copy_)(parameter.grad)
            self.written, parameter.grad = True, None


def side_by_side(parameters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """One storage of zeros, and a place in it for each parameter, so that one product can fill q, k and v."""
    return _lay_out([p.shape for p in parameters], partial(parameters[0].new_zeros, dtype=dtype))


def _lay_out(shapes: Sequence[torch.Size], allocate: Callable[[int], Tensor]) -> tuple[Tensor, list[Tensor]]:
    sizes = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
    flat = allocate(sum(sizes))
    return flat, [
        place[: shape.numel()].view(shape) for place, shape in zip(flat.split(sizes), shapes, strict=True)
    ]


@contextmanager
def collecting(pairs: Sequence[tuple[Tensor, GradientBuffer]]) -> Iterator[None]:
    """Forward passes made inside send each parameter's gradient to its buffer, and leave `.grad` alone."""
    for parameter, buffer in pairs:
        setattr(parameter, _ATTRIBUTE, buffer)
    try:
        yield
    finally:
        for parameter, _ in pairs:
            delattr(parameter, _ATTRIBUTE)


@contextmanager
def without_memory(buffers: Iterable[GradientBuffer]) -> Iterator[None]:
    """Frees them inside. They keep their views, and come back as zeros."""
    storages = {each.data_ptr(): each for each in (buffer.tensor.untyped_storage() for buffer in buffers)}
    sizes = [(storage, storage.nbytes()) for storage in storages.values()]
    for storage, _ in sizes:
        storage.resize_(0)
    try:
        yield
    finally:
        for storage, size in sizes:
            storage.resize_(size)
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()


def buffers_of(parameters: Iterable[Tensor]) -> list[GradientBuffer]:
    """Those that are collecting now."""
    return [getattr(parameter, _ATTRIBUTE) for parameter in parameters if hasattr(parameter, _ATTRIBUTE)]


class Sinks:
    """Made in the forward pass, which sees the parameters themselves, and opened in the backward pass."""

    def __init__(self, parameters: Iterable[Tensor | None]) -> None:
        self._wanted = [
            (getattr(p, _ATTRIBUTE, None), p.shape, p.dtype, p.device)
            if p is not None and p.requires_grad
            else None
            for p in parameters
        ]

    def open(self) -> tuple[list[Tensor], list[int], list[Tensor | None]]:
        """A backward operator's `sinks` and `modes`, and the gradients to return to autograd."""
        tensors: list[Tensor] = []
        modes = [_SKIP] * len(self._wanted)
        returned = self._for_autograd()
        for index, (wanted, fresh) in enumerate(zip(self._wanted, returned, strict=True)):
            if wanted is None:
                continue
            buffer: Any = wanted[0] if fresh is None else GradientBuffer(fresh)
            tensors.append(buffer.tensor)
            modes[index] = _ACCUMULATE if buffer.written else _WRITE
            buffer.written = True
        return tensors, modes, returned

    def _for_autograd(self) -> list[Tensor | None]:
        """Matrices of one width lie side by side here too."""
        fresh: list[Tensor | None] = [None] * len(self._wanted)
        alike: dict[tuple[object, torch.dtype, torch.device], dict[int, torch.Size]] = {}
        for index, wanted in enumerate(self._wanted):
            if wanted is not None and wanted[0] is None:
                _, shape, dtype, device = wanted
                alike.setdefault((shape[1:] or index, dtype, device), {})[index] = shape
        for (_, dtype, device), members in alike.items():
            empty, shapes = partial(torch.empty, dtype=dtype, device=device), list(members.values())
            places = _lay_out(shapes, empty)[1] if len(shapes) > 1 else [empty(shapes[0])]
            for index, place in zip(members, places, strict=True):
                fresh[index] = place
        return fresh


def accumulates(mode: int) -> bool:
    return mode == _ACCUMULATE


def accumulating(modes: Sequence[int]) -> list[int]:
    """For a second pass into the same sinks."""
    return [_SKIP if mode == _SKIP else _ACCUMULATE for mode in modes]


def skipping(modes: Sequence[int]) -> list[int]:
    return [_SKIP] * len(modes)
