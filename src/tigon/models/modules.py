"""Whether a module is still the stock one, and how it gets a new forward pass."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from tigon.errors import TigonError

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
