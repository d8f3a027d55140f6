"""Norms and projections, fused where the modules are the stock ones.

A module that something else has wrapped is called as it is. That is decided at each call, since wrappers
such as PEFT's may come later, and no weight is remembered, since FSDP swaps them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.errors import TigonError
from tigon.ops.linear import Activation

PATCHED = "_tigon_patched"
_STOCK = ("torch.nn.modules.", "transformers.models.")
_FRAMEWORKS = ("transformers.", "torch.distributed.", "torch.utils.", "deepspeed.")


def is_stock(module: nn.Module) -> bool:
    """Whether the module still computes what torch or transformers defined."""
    defined_there = type(module).__module__.startswith(_STOCK)
    return defined_there and ("forward" not in vars(module) or is_patched(module))


def has_stock_forward(module: nn.Module) -> bool:
    """Unlike is_stock, allows subclasses that inherit it, and the accelerate package's device hooks."""
    forward = vars(module).get("_old_forward") or module.forward
    home = getattr(forward, "__module__", None) or ""
    return is_patched(module) or (isinstance(forward, MethodType) and home.startswith(_STOCK))


def is_patched(module: nn.Module) -> bool:
    return PATCHED in vars(module)


def has_own_hooks(module: nn.Module) -> bool:
    """Whether it has hooks that may change its result. The frameworks' only observe or move things."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(tables) and not all(
        (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_FRAMEWORKS)
        for table in tables
        for hook in table.values()
    )


def is_fusable(module: nn.Module) -> bool:
    """Whether its weights may be used without calling it."""
    return is_stock(module) and not has_own_hooks(module)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_fusable(module)


def require_no_hooks(layer: nn.Module, *blocks: str) -> None:
    for name in blocks:
        if has_own_hooks(getattr(layer, name)):
            raise TigonError(
                f"{type(layer).__name__}.{name} has a hook, which would not run, because Tigon fuses across "
                "that block. Put the hook on the layer or on a projection."
            )


def patch(module: nn.Module, forward: Callable[..., Any]) -> None:
    if is_patched(module):
        return
    # Hooks from the accelerate package keep the real forward under this name.
    name = "_old_forward" if "_old_forward" in vars(module) else "forward"
    # Unlike a bound method, a partial survives pickling.
    setattr(module, name, partial(forward, module))
    setattr(module, PATCHED, True)


def weight_of(module: Any, name: str = "weight") -> Tensor:
    weight: Tensor = getattr(module, name)
    if hasattr(weight, "device_mesh"):
        raise TigonError(
            f"{type(module).__name__}.{name} is still sharded where it is used. "
            "Apply fully_shard to whole layers and to the model itself, and call the model, not its parts."
        )
    return weight


def norm_of(module: Any) -> ops.Norm | None:
    if not is_fusable(module):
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


def feed_forward(
    x: Tensor, norm: nn.Module, up: Sequence[nn.Module], kind: Activation, down: nn.Module
) -> Tensor:
    """x + down(activation(up(norm(x))))."""
    how = norm_of(norm)
    if how is not None and all(map(is_linear, (*up, down))):
        return ops.mlp(x, how, [_segment(module) for module in up], kind, _segment(down))
    wide, stream = normalize_project(x, norm, up)
    return project(wide, down, before=kind, residual=stream)


def _segment(module: Any) -> ops.Segment:
    return ops.Segment(weight_of(module), module.bias)
