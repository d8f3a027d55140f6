"""Differentiable collectives over rows.

Each backward pass is its forward pass's transpose, so the gradient is that of the sum of all ranks' losses.
Ranks that compute the same loss must therefore each take a share of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.function import Function, Gradients

_Map = Callable[[Tensor], Tensor]


def all_gather(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    return rows if group is None else _apply(rows, partial(_gathered, group), partial(_scattered, group))


def reduce_scatter(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    return rows if group is None else _apply(rows, partial(_scattered, group), partial(_gathered, group))


def all_reduce(values: Tensor, group: ProcessGroup | None) -> Tensor:
    return values if group is None else _apply(values, partial(_summed, group), partial(_summed, group))


def all_to_all(rows: Tensor, group: ProcessGroup, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """The counts are of rows, for each rank."""
    return _apply(rows, partial(_swapped, group, sent, received), partial(_swapped, group, received, sent))


def _gathered(group: ProcessGroup, rows: Tensor) -> Tensor:
    result = rows.new_empty(len(rows) * group.size(), *rows.shape[1:])
    dist.all_gather_into_tensor(result, rows, group)
    return result


def _scattered(group: ProcessGroup, rows: Tensor) -> Tensor:
    result = rows.new_empty(len(rows) // group.size(), *rows.shape[1:])
    dist.reduce_scatter_tensor(result, rows, group=group)
    return result


def _summed(group: ProcessGroup, values: Tensor) -> Tensor:
    result = values.clone()
    dist.all_reduce(result, group=group)
    return result


def _swapped(group: ProcessGroup, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, list(received), list(sent), group)
    return result


def _apply(x: Tensor, forward: _Map, transpose: _Map) -> Tensor:
    return cast(Tensor, _Linear.call(x, forward, transpose))


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, transpose: _Map) -> Any:
        ctx.transpose = transpose
        return forward(x.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return ctx.transpose(grad.detach().contiguous()), None, None
