"""Norms and projections, fused where the modules are the stock ones or PEFT's LoRA around them.

A module that anything else has wrapped is simply called. The `bind_` functions return a block for a whole
layer, or None if one of its modules has to be called. The others run the parts of a layer that is not whole.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.families import NORMS
from tigon.models.patch.activations import fused_activation
from tigon.models.patch.adapters import active_copy, segment_of
from tigon.models.patch.modules import is_fusable, weight_of
from tigon.models.patch.padding import call
from tigon.models.patch.wrappers import without_checkpoint
from tigon.models.spec import Mlp
from tigon.ops.layer import SavePolicy
from tigon.ops.linear import Activation, linear_block
from tigon.ops.mlp import mlp_block
from tigon.ops.norm import norm_linear_block


def norm_of(module: Any) -> ops.Norm | None:
    """What a norm module computes, or None if it has to be called."""
    module = active_copy(without_checkpoint(module))
    if not is_fusable(module):
        return None
    name = type(module).__name__
    # Qwen3.5's norm computes through its method `_norm`, which a user may have replaced.
    if (declared := NORMS.get(name)) and "_norm" not in vars(module):
        return ops.Norm(weight_of(module), getattr(module, declared.eps), kind=declared.kind)
    if name == "LayerNorm" and module.bias is not None and len(module.normalized_shape) == 1:
        return ops.Norm(weight_of(module), module.eps, kind="layer", bias=module.bias)
    return None


def bind_norm_linear(norm: nn.Module, modules: Sequence[nn.Module]) -> ops.Block | None:
    fused, segments = norm_of(norm), _segments(modules)
    return norm_linear_block(fused, segments) if fused and segments else None


def bind_linear(module: nn.Module) -> ops.Block | None:
    return linear_block(segments) if (segments := _segments([module])) else None


def bind_mlp(norm: nn.Module, up: Sequence[nn.Module], act_fn: Any, down: nn.Module) -> ops.Block | None:
    """With two projections in `up`, the first is a gate."""
    kind = fused_activation(act_fn, is_gated=len(up) == 2)
    fused, segments = norm_of(norm), _segments([*up, down])
    return mlp_block(fused, segments[:-1], kind, segments[-1]) if kind and fused and segments else None


def joined(*blocks: ops.Block | None) -> ops.Layer | None:
    """The blocks as one call, if all of them are bound."""
    bound = [block for block in blocks if block is not None]
    return ops.Layer(*bound) if len(bound) == len(blocks) else None


def normalize(x: Tensor, module: nn.Module) -> Tensor:
    """Returns module(x) for a norm module."""
    fused = norm_of(module)
    return call(module, x) if fused is None else ops.norm(x, fused)


def normalize_residual(x: Tensor, delta: Tensor | None, module: nn.Module) -> tuple[Tensor, Tensor]:
    """Returns norm(x + delta), and x + delta. Without a delta, that is x."""
    if (fused := norm_of(module)) is not None:
        return ops.add_norm(x, delta, fused)
    total = x if delta is None else x + delta
    return call(module, total), total


def project(
    x: Tensor, module: nn.Module, *, before: Activation = "none", residual: Tensor | None = None
) -> Tensor:
    """Returns residual + module(before(x))."""
    if segments := _segments([module]):
        return ops.linear(x, segments, before=before, residual=residual)
    y = call(module, x if before == "none" else ops.activation(x, before))
    return y if residual is None else residual + y


def activate_project(
    wide: Tensor, act_fn: Any, module: nn.Module, *, is_gated: bool, residual: Tensor | None = None
) -> Tensor:
    """Returns module(act_fn(wide)), or module(act_fn(gate) * up) if `wide` is a gated MLP's [gate | up]."""
    if (kind := fused_activation(act_fn, is_gated=is_gated)) is not None:
        return project(wide, module, before=kind, residual=residual)
    gate, *up = wide.chunk(1 + is_gated, -1)
    activated = call(act_fn, gate.clone())  # The activation may work in place.
    return project(activated * up[0] if up else activated, module, residual=residual)


def normalize_project(x: Tensor, norm: nn.Module, modules: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """Returns the modules' concatenated outputs for norm(x), and x as the residual."""
    if (fused := norm_of(norm)) is not None and (segments := _segments(modules)):
        return ops.norm_linear(x, fused, segments)
    return project_all(normalize(x, norm), modules), x


def project_all(x: Tensor, modules: Sequence[nn.Module]) -> Tensor:
    """Returns the modules' concatenated outputs, in as few GEMMs as their precisions allow."""
    if segments := _segments(modules):
        parts = [ops.linear(x, list(run)) for _, run in groupby(segments, lambda segment: segment.fp8)]
    else:
        parts = [project(x, module) for module in modules]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def feed_forward(
    x: Tensor, norm: nn.Module, up: Sequence[nn.Module], act_fn: Any, down: nn.Module, saves: SavePolicy
) -> Tensor:
    """Returns x + down(act_fn(up(norm(x)))). With two projections in `up`, the first is a gate."""
    if mlp := joined(bind_mlp(norm, up, act_fn, down)):
        return mlp(x, saves=saves._replace(memo=None)).y
    wide, residual = normalize_project(x, norm, up)
    return activate_project(wide, act_fn, down, is_gated=len(up) == 2, residual=residual)


def _segments(modules: Sequence[nn.Module]) -> list[ops.Segment]:
    """A segment for each module if all can be fused, and otherwise none."""
    found = [segment for module in modules if (segment := segment_of(module)) is not None]
    return found if len(found) == len(modules) else []


def mlp_projections(names: Mlp, mlp: Any) -> tuple[tuple[Any, Any], Any]:
    """An MLP's gate and up projections, and its down projection."""
    return (getattr(mlp, names.gate.name), getattr(mlp, names.up.name)), getattr(mlp, names.down.name)
