"""Differentiable gathers of rows by index."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.bundle import Bundle
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import Sinks, accumulates


@dataclass(frozen=True)
class Selection(Bundle):
    """An index that uses no row twice, so that its gradient is a gather too. -1 stands for no row."""

    index: Tensor  # int32: for each row of the result, the source's row
    inverse: Tensor  # int32: for each row of the source, the result's row

    @staticmethod
    def of(index: Tensor, sources: int) -> "Selection":
        """Works out the inverse of an index on the CPU, for a source with that many rows."""
        inverse, (rows,) = index.new_full((sources,), -1), (index >= 0).nonzero(as_tuple=True)
        inverse[index[rows]] = rows.int()
        return Selection(index, inverse)

    def reversed(self) -> "Selection":
        return Selection(self.inverse, self.index)


def select_rows(source: Tensor, selection: Selection, base: Tensor | None = None) -> Tensor:
    """Returns base + source[selection.index], in the base's dtype if there is a base."""
    return cast(Tensor, _Select.call(source, base, selection))


def gather_rows(
    table: Tensor,
    index: Tensor,
    *,
    weights: Tensor | None = None,
    base: Tensor | None = None,
    frozen_row: int | None = None,
) -> Tensor:
    """Returns base + sum_k weights[r, k] * table[index[r, k]].

    The weights and the table's `frozen_row` get no gradient.
    """
    return cast(Tensor, _Gather.call(table, base, index, weights, frozen_row))


def _result_dtype(source: Tensor, base: Tensor | None) -> torch.dtype:
    return source.dtype if base is None else base.dtype


class _Select(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, base: Tensor | None, selection: Selection) -> Any:
        ctx.inverse, ctx.dtype, ctx.shape = selection.inverse, source.dtype, source.shape
        return kernels.gather_rows(source, selection.index, None, base, _result_dtype(source, base))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        needs_source, needs_base = ctx.needs_input_grad[:2]
        grad_source = (
            kernels.gather_rows(grad, ctx.inverse, None, None, ctx.dtype).view(ctx.shape)
            if needs_source
            else None
        )
        return grad_source, grad if needs_base else None, None


class _Gather(Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        base: Tensor | None,
        index: Tensor,
        weights: Tensor | None,
        frozen_row: int | None,
    ) -> Any:
        ctx.save_for_backward(index, weights)
        ctx.frozen_row, ctx.sinks = frozen_row, Sinks([table])
        return kernels.gather_rows(table, index, weights, base, _result_dtype(table, base))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        index, weights = ctx.saved_tensors
        sinks, (mode,), (returned,) = ctx.sinks.open()
        if sinks:
            if ctx.frozen_row is not None:
                index = index.masked_fill(index == ctx.frozen_row, -1)
            ascending, order = index.flatten().sort(stable=True)
            kernels.scatter_rows(grad, ascending, order, weights, sinks[0], accumulates(mode))
        return returned, grad if ctx.needs_input_grad[1] else None, None, None, None
