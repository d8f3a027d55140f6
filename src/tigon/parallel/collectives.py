"""Differentiable collectives over the rows of a tensor.

Each backward pass is the transpose of its forward pass, so the gradient is that of the sum of all ranks'
losses. Ranks that compute the same loss must therefore each take a share of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.function import Function, Gradients
from tigon.parallel import transfers
from tigon.parallel.transfers import Transfer

_Collective = Callable[[Tensor], Transfer]


class Exchange:
    """A collective that starts at construction, and overlaps whatever is computed before `wait`.

    Autograd visits the two points in the opposite order, so the transpose overlaps that work's backward pass.
    """

    def __init__(self, x: Tensor, collective: _Collective, transpose: _Collective) -> None:
        self._link = _Link(collective, transpose)
        self._token = _Start.call(x, self._link)

    def wait(self) -> Tensor:
        return cast(Tensor, _Wait.call(self._token, self._link))


def all_gather(rows: Tensor, group: ProcessGroup) -> Exchange:
    """Concatenates all ranks' rows, in the order of the ranks."""
    return Exchange(rows, partial(transfers.all_gather, group), partial(transfers.reduce_scatter, group))


def reduce_scatter(rows: Tensor, group: ProcessGroup) -> Exchange:
    """Sums over the ranks, and gives each an equal run of the rows."""
    return Exchange(rows, partial(transfers.reduce_scatter, group), partial(transfers.all_gather, group))


def all_reduce(values: Tensor, group: ProcessGroup) -> Exchange:
    """Sums over the ranks."""

    def summed(values: Tensor) -> Transfer:
        return transfers.all_reduce(group, values.clone())

    return Exchange(values, summed, summed)


def all_to_all(rows: Tensor, group: ProcessGroup, sent: Sequence[int], received: Sequence[int]) -> Exchange:
    """Sends the next `sent[r]` rows to each rank r, and receives `received[r]` rows from it."""
    collective = partial(transfers.all_to_all, group)
    return Exchange(rows, partial(collective, sent, received), partial(collective, received, sent))


@dataclass
class _Link:
    """What an exchange's two autograd nodes share. An empty tensor between them gives them their order."""

    collective: _Collective
    transpose: _Collective
    in_flight: Transfer = field(init=False)


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: _Link) -> Any:
        ctx.link, link.in_flight = link, link.collective(x.detach().contiguous())
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        return ctx.link.in_flight.wait(), None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, link: _Link) -> Any:
        ctx.link = link
        return link.in_flight.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        ctx.link.in_flight = ctx.link.transpose(grad.detach().contiguous())
        return grad.new_empty(0), None
