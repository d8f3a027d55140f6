"""Whether a module is still the stock one, and how it gets a new forward pass."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.models.quantized import as_operand

_equivalents: set[str] = set()
PATCHED = "_tigon_patched"
_STOCK = ("torch.nn.modules.", "transformers.models.")
_FRAMEWORKS = ("transformers.", "torch.distributed.", "torch.utils.", "deepspeed.", "tigon.models.")


class Bound(partial[Any]):
    """A bound method that survives pickling. Trainers wrap its `__func__`, and bind that again."""

    @property
    def __func__(self) -> Callable[..., Any]:
        return partial(self.func, **self.keywords) if self.keywords else self.func

    @property
    def __self__(self) -> Any:
        return self.args[0]


def is_stock(module: nn.Module) -> bool:
    """Whether the module still computes what torch or transformers defined."""
    defined_there = type(module).__module__.startswith(_STOCK)
    return defined_there and ("forward" not in vars(module) or is_patched(module))


def accept_as_stock(*names: str) -> None:
    """Takes the dotted names of a trainer's forward passes that compute what the stock ones do.

    A name that ends in a dot stands for a whole package's.
    """
    _equivalents.update(names)


def has_stock_forward(module: nn.Module) -> bool:
    """Unlike is_stock, allows subclasses that inherit it, and the accelerate package's device hooks."""
    forward = vars(module).get("_old_forward") or module.forward
    home = getattr(forward, "__module__", None) or ""
    # A wrapper put on the instance may carry the stock one's names, but its globals say who wrote it.
    author = getattr(forward, "__globals__", {}).get("__name__", "")
    if hasattr(forward, "__code__") and f"{author}.{forward.__code__.co_qualname}" in _equivalents:
        return True
    if forward is vars(module).get("forward") and not author.startswith(("transformers.", *_STOCK)):
        home = author
    homes = _STOCK + tuple(name for name in _equivalents if name.endswith("."))
    return is_patched(module) or (isinstance(forward, MethodType) and f"{home}.".startswith(homes))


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
        home_of(hook).startswith(_FRAMEWORKS) for table in tables for hook in table.values()
    )


def home_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def has_zero_hooks(module: nn.Module) -> bool:
    """Whether DeepSpeed ZeRO-3 gathers its weights when it is called."""
    return "ds_id" in vars(module)


def is_fusable(module: nn.Module) -> bool:
    """Whether its weights may be used without calling it."""
    return is_stock(module) and not has_own_hooks(module) and not has_zero_hooks(module)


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
    setattr(module, _forward_name(module), Bound(forward, module))
    setattr(module, PATCHED, forward)


def is_wrapped_since(module: nn.Module) -> bool:
    """Whether something has been put around its patched forward pass, and so would go on calling it."""
    forward = getattr(module, _forward_name(module))
    return not isinstance(forward, Bound) and getattr(forward, "__func__", None) is not vars(module)[PATCHED]


def unpatch(module: nn.Module) -> None:
    delattr(module, PATCHED)
    if (name := _forward_name(module)) == "forward":
        del module.forward
    else:
        setattr(module, name, MethodType(type(module).forward, module))


def _forward_name(module: nn.Module) -> str:
    """Hooks from the accelerate package keep the real one under another."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def weight_of(module: Any, name: str = "weight") -> Tensor:
    weight: Tensor = getattr(module, name)
    if hasattr(weight, "device_mesh"):
        raise TigonError(
            f"{type(module).__name__}.{name} is still sharded where it is used. "
            "Apply fully_shard to whole layers and to the model itself, and call the model, not its parts."
        )
    return as_operand(weight)


def shaped_output(fresh: Tensor, *shape: int) -> Tensor:
    """A view that does not count as one, since FSDP2 loses its hook on a view that is changed in place."""
    output: Tensor = torch.ops.aten._unsafe_view(fresh, shape)
    return output
