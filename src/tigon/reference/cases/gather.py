"""Lookups and selections of rows: random inputs, the call to Tigon and the plain call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tigon import ops
from tigon.reference import plain
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import normal


def gather_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    height: int,
    width: int,
    *,
    fan_in: int | None = None,
    adds: bool = False,
) -> Case:
    index = torch.randint(-1, height, (rows, fan_in) if fan_in else (rows,), dtype=torch.int32).to(device)
    weights = torch.rand(index.shape).to(device) if fan_in else None

    def call(gather_rows: Callable[..., Tensor], table: Tensor, base: Tensor | None = None) -> Tensors:
        return {"y": gather_rows(table, index, weights=weights, base=base)}

    inputs = {"table": normal(device, dtype, height, width)}
    if adds:
        inputs["base"] = normal(device, dtype, rows, width)
    return Case(partial(call, ops.gather_rows), partial(call, plain.gather_rows), inputs, ("table",))


def select_case(
    device: torch.device, dtype: torch.dtype, rows: int, height: int, width: int, *, adds: bool = False
) -> Case:
    count = min(rows, height) * 3 // 4 + min(rows, height, 1)
    targets, sources = torch.randperm(rows)[:count], torch.randperm(height)[:count]
    index = torch.full((rows,), -1).index_put((targets,), sources).int().to(device)
    inverse = torch.full((height,), -1).index_put((sources,), targets).int().to(device)
    inputs = {"source": normal(device, dtype, height, width)}
    if adds:
        inputs["base"] = normal(device, dtype, rows, width)
    return Case(
        lambda source, base=None: {"y": ops.select_rows(source, ops.Selection(index, inverse), base)},
        lambda source, base=None: {"y": plain.gather_rows(source, index, base=base)},
        inputs,
    )
