"""Norms and projections, fused where the modules are the stock ones or PEFT's LoRA around them.

A module that something else has wrapped is called as it is. That is decided at each call, since wrappers
may come later, and no weight is remembered, since FSDP swaps them.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.adapters import active_copy, segment_of
from tigon.models.families import NORMS_FROM_ONE
from tigon.models.host_wrappers import without_checkpoint
from tigon.models.modules import is_fusable, weight_of
from tigon.ops.linear import Activation


def norm_of(module: Any) -> ops.Norm | None:
    module = active_copy(without_checkpoint(module))
    if not is_fusable(module):
        return None
    if isinstance(module, nn.LayerNorm):
        return ops.Norm(weight_of(module), module.eps, kind="layer", bias=module.bias)
    if type(module).__name__ in NORMS_FROM_ONE:
        return ops.Norm(weight_of(module), module.eps, kind="rms_from_one")
    return (
        ops.Norm(weight_of(module), module.variance_epsilon) if hasattr(module, "variance_epsilon") else None
    )


def normalize(x: Tensor, module: nn.Module) -> Tensor:
    how = norm_of(module)
    return module(x) if how is None else ops.norm(x, how)


def add_normalize(x: Tensor, delta: Tensor, module: nn.Module) -> tuple[Tensor, Tensor]:
    """norm(x + delta), and x + delta."""
    if (how := norm_of(module)) is not None:
        return ops.add_norm(x, delta, how)
    total = x + delta
    return module(total), total


def project(
    x: Tensor, module: nn.Module, *, before: Activation = "none", residual: Tensor | None = None
) -> Tensor:
    if segments := _segments([module]):
        return ops.linear(x, segments, before=before, residual=residual)
    y: Tensor = module(x if before == "none" else ops.activation(x, before))
    return y if residual is None else residual + y


def normalize_project(x: Tensor, norm: nn.Module, modules: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """The modules' outputs side by side, and the residual stream."""
    if (how := norm_of(norm)) is not None and (segments := _segments(modules)):
        return ops.norm_linear(x, how, segments)
    return project_all(normalize(x, norm), modules), x


def project_all(x: Tensor, modules: Sequence[nn.Module]) -> Tensor:
    if segments := _segments(modules):
        return ops.linear(x, segments)
    runs = [list(run) for _, run in groupby(modules, _is_fp8)]
    parts = [project_all(x, run) for run in runs] if len(runs) > 1 else [project(x, each) for each in modules]
    return torch.cat(parts, dim=-1)


def feed_forward(
    x: Tensor, norm: nn.Module, up: Sequence[nn.Module], kind: Activation, down: nn.Module, keep: ops.Keep
) -> Tensor:
    """x + down(activation(up(norm(x))))."""
    if (how := norm_of(norm)) is not None and (segments := _segments([*up, down])):
        return ops.mlp(x, how, segments[:-1], kind, segments[-1], keep)
    wide, stream = normalize_project(x, norm, up)
    return project(wide, down, before=kind, residual=stream)


def _segments(modules: Sequence[nn.Module]) -> list[ops.Segment]:
    """One for each, all of one precision, or none at all."""
    found = [segment for module in modules if (segment := segment_of(module)) is not None]
    is_whole = len(found) == len(modules) and len({segment.fp8 is None for segment in found}) == 1
    return found if is_whole else []


def _is_fp8(module: nn.Module) -> bool:
    return (segment := segment_of(module)) is not None and segment.fp8 is not None
