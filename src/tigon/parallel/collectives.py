"""Differentiable collectives over the rows of a tensor. With no group, each is the identity.

Each backward pass is the transpose of its forward pass, so the gradient is that of the sum of all ranks'
losses. Ranks that compute the same loss must therefore each take a share of it.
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
    """Concatenates all ranks' rows, in the order of the ranks."""
    return (
        rows if group is None else _apply(rows, partial(_all_gather, group), partial(_reduce_scatter, group))
    )


def reduce_scatter(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sums over the ranks, and gives each an equal run of the rows."""
    return (
        rows if group is None else _apply(rows, partial(_reduce_scatter, group), partial(_all_gather, group))
    )


def all_reduce(values: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sums over the ranks."""
    return (
        values if group is None else _apply(values, partial(_all_reduce, group), partial(_all_reduce, group))
    )


def all_to_all(rows: Tensor, group: ProcessGroup, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Sends the next `sent[r]` rows to each rank r, and receives `received[r]` rows from it."""
    return _apply(
        rows, partial(_all_to_all, group, sent, received), partial(_all_to_all, group, received, sent)
    )


def _all_gather(group: ProcessGroup, rows: Tensor) -> Tensor:
    result = rows.new_empty(len(rows) * group.size(), *rows.shape[1:])
    dist.all_gather_into_tensor(result, rows, group)
    return result


def _reduce_scatter(group: ProcessGroup, rows: Tensor) -> Tensor:
    result = rows.new_empty(len(rows) // group.size(), *rows.shape[1:])
    dist.reduce_scatter_tensor(result, rows, group=group)
    return result


def _all_reduce(group: ProcessGroup, values: Tensor) -> Tensor:
    result = values.clone()
    dist.all_reduce(result, group=group)
    return result


def _all_to_all(group: ProcessGroup, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, list(received), list(sent), group)
    return result


def _apply(x: Tensor, forward: _Map, transpose: _Map) -> Tensor:
    return cast(Tensor, _LinearMap.call(x, forward, transpose))


class _LinearMap(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, transpose: _Map) -> Any:
        ctx.transpose = transpose
        return forward(x.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return ctx.transpose(grad.detach().contiguous()), None, None
