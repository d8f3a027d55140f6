"""Norms and projections, fused where the modules are the stock ones.

A module that something else has wrapped is called as it is. That is decided at each call, since wrappers
such as PEFT's may come later, and no weight is remembered, since FSDP swaps them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.errors import TigonError
from tigon.ops.linear import Activation

PATCHED = "_tigon_patched"


def is_stock(module: nn.Module) -> bool:
    """Whether the module still computes what torch or transformers defined."""
    defined_there = type(module).__module__.startswith(("torch.nn.modules.", "transformers.models."))
    return defined_there and ("forward" not in vars(module) or is_patched(module))


def is_patched(module: nn.Module) -> bool:
    return PATCHED in vars(module)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_stock(module)


def weight_of(module: Any, name: str = "weight") -> Tensor:
    weight: Tensor = getattr(module, name)
    if hasattr(weight, "device_mesh"):
        raise TigonError(
            f"{type(module).__name__}.{name} is still sharded where it is used. "
            "Apply fully_shard to whole layers and to the model itself, and call the model, not its parts."
        )
    return weight


def norm_of(module: Any) -> ops.Norm | None:
    if not is_stock(module):
        return None
    if isinstance(module, nn.LayerNorm):
        return ops.Norm(weight_of(module), module.eps, centered=True, bias=module.bias)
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
    if is_linear(module):
        return ops.linear(x, [_segment(module)], before=before, residual=residual)
    y: Tensor = module(x if before == "none" else ops.activation(x, before))
    return y if residual is None else residual + y


def normalize_project(x: Tensor, norm: nn.Module, modules: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """The modules' outputs side by side, and the residual stream."""
    how = norm_of(norm)
    if how is not None and all(map(is_linear, modules)):
        return ops.norm_linear(x, how, [_segment(module) for module in modules])
    normed = normalize(x, norm)
    return torch.cat([project(normed, module) for module in modules], dim=-1), x


def _segment(module: Any) -> ops.Segment:
    return ops.Segment(weight_of(module), module.bias)
