"""Gradient sinks: a parameter's gradient is skipped, returned to autograd, or accumulated in a buffer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

_SKIP, _WRITE, _ACCUMULATE = range(3)
_ATTRIBUTE = "_tigon_gradient"
_ALIGNMENT = 128  # elements


@dataclass
class GradientBuffer:
    tensor: Tensor
    # The first gradient of a step overwrites the previous step's, so the buffer never needs zeroing.
    written: bool = False

    def absorb(self, parameter: Tensor) -> None:
        """Moves whatever autograd has left in the parameter's `.grad` into the buffer."""
        if parameter.grad is not None:
            (self.tensor.add_ if self.written else self.tensor.copy_)(parameter.grad)
            self.written, parameter.grad = True, None


def flat_zeros_like(parameters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Allocates one flat tensor of zeros, and returns it with a view of it for each parameter.

    The views are adjacent, so that one wgrad GEMM can write the gradients of q, k and v.
    """
    return _allocate_views([p.shape for p in parameters], partial(parameters[0].new_zeros, dtype=dtype))


def _allocate_views(
    shapes: Sequence[torch.Size], allocate: Callable[[int], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    sizes = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
    flat = allocate(sum(sizes))
    return flat, [
        view[: shape.numel()].view(shape) for view, shape in zip(flat.split(sizes), shapes, strict=True)
    ]


@contextmanager
def collecting(pairs: Sequence[tuple[Tensor, GradientBuffer]]) -> Iterator[None]:
    """Makes forward passes inside the block send each parameter's gradient to its buffer, and not `.grad`."""
    for parameter, buffer in pairs:
        setattr(parameter, _ATTRIBUTE, buffer)
    try:
        yield
    finally:
        for parameter, _ in pairs:
            delattr(parameter, _ATTRIBUTE)


@contextmanager
def without_memory(buffers: Iterable[GradientBuffer]) -> Iterator[None]:
    """Frees the buffers' storage inside the block. Their views stay valid, and hold zeros afterwards."""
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
    """Returns the buffers of those parameters that are inside a `collecting` block."""
    return [getattr(parameter, _ATTRIBUTE) for parameter in parameters if hasattr(parameter, _ATTRIBUTE)]


class Sinks:
    """The sinks of an operator's parameters.

    Create this in the forward pass, which sees the parameters themselves, and open it in the backward pass.
    """

    def __init__(self, parameters: Sequence[Tensor | None]) -> None:
        self.trains = [p is not None and p.requires_grad for p in parameters]
        trained: list[Any] = list(compress(parameters, self.trains))
        self._indices = list(compress(count(), self.trains))
        self._buffers: list[GradientBuffer | None] = [getattr(p, _ATTRIBUTE, None) for p in trained]
        self._for_autograd = {
            index: (p.shape, p.dtype, p.device)
            for index, p, buffer in zip(self._indices, trained, self._buffers, strict=True)
            if buffer is None
        }

    @property
    def are_all_buffers(self) -> bool:
        """Whether there are gradients, and autograd receives none of them."""
        return bool(self._indices) and not self._for_autograd

    def open(self) -> tuple[list[Tensor], list[int], list[Tensor | None]]:
        """Returns a backward operator's `sinks` and `modes`, and the gradients to hand to autograd."""
        tensors: list[Tensor] = []
        modes = [_SKIP] * len(self.trains)
        returned: list[Any] = self._allocate_for_autograd()
        for index, buffer in zip(self._indices, self._buffers, strict=True):
            buffer = buffer or GradientBuffer(returned[index])
            tensors.append(buffer.tensor)
            modes[index] = _ACCUMULATE if buffer.written else _WRITE
            buffer.written = True
        return tensors, modes, returned

    def _allocate_for_autograd(self) -> list[Tensor | None]:
        """Allocates the gradients that have no buffer. Matrices of equal width share one flat tensor."""
        allocated: list[Tensor | None] = [None] * len(self.trains)
        groups: dict[tuple[object, torch.dtype, torch.device], dict[int, torch.Size]] = {}
        for index, (shape, dtype, device) in self._for_autograd.items():
            groups.setdefault((shape[1:] or index, dtype, device), {})[index] = shape
        for (_, dtype, device), members in groups.items():
            empty, shapes = partial(torch.empty, dtype=dtype, device=device), list(members.values())
            views = _allocate_views(shapes, empty)[1] if len(shapes) > 1 else [empty(shapes[0])]
            for index, view in zip(members, views, strict=True):
                allocated[index] = view
        return allocated


def accumulates(mode: int) -> bool:
    return mode == _ACCUMULATE


def accumulating(modes: Sequence[int]) -> list[int]:
    """Returns the modes for a second pass into the same sinks, which must add to the first."""
    return [_SKIP if mode == _SKIP else _ACCUMULATE for mode in modes]
