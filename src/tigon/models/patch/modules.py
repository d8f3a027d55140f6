"""Tells whether a module is still the stock one, and gives it a new forward pass."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.models.quantized import as_operand

_equivalents: set[str] = set()
PATCHED = "_tigon_patched"
_STOCK = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
# Where the Hub's `kernels` package is installed, it wraps the forward passes that it could replace.
_STOCK_DECORATORS = ("torch.", "transformers.", "kernels.", "huggingface_hub.", "typing_extensions.")
_FRAMEWORKS = (
    "transformers.",
    "torch.distributed.",
    "torch.utils.",
    "deepspeed.",
    "tigon.models.",
    "tigon.profile.",
)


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
    kind = type(module)
    if not kind.__module__.startswith(_STOCK) or not _is_stock_class_forward(kind.forward):
        return False
    return "forward" not in vars(module) or (is_patched(module) and not is_wrapped_since(module))


def accept_as_stock(*names: str) -> None:
    """Declares that a trainer's forward passes, given by dotted name, compute what the stock ones do.

    A name that ends in a dot stands for all those of a package.
    """
    _equivalents.update(names)


def has_stock_forward(module: nn.Module) -> bool:
    """Like is_stock, but allows subclasses that inherit `forward`, and the accelerate package's hooks."""
    if is_patched(module):
        return True
    forward = vars(module).get("_old_forward") or module.forward
    if isinstance(forward, MethodType):
        return is_stock_function(forward.__func__)
    return _is_named_equivalent(forward)


def is_stock_function(function: Callable[..., Any]) -> bool:
    """Whether the function is torch's or transformers', or has been accepted as computing the same."""
    if _is_from_stock_package(function) or _is_named_equivalent(function):
        return True
    accepted = tuple(name for name in _equivalents if name.endswith("."))
    return any(package.startswith(accepted) for package in packages_of(function))


def _is_from_stock_package(function: Callable[..., Any]) -> bool:
    home, author = packages_of(function)
    return home.startswith(_STOCK) and author.startswith(_STOCK_DECORATORS)


def _is_stock_class_forward(forward: Callable[..., Any]) -> bool:
    return _is_cached_as_stock(forward) or is_stock_function(forward)


# Every step asks this about every projection. Only the functions of classes are cached, because an
# instance's may hold on to its model.
_is_cached_as_stock = cache(_is_from_stock_package)


def _is_named_equivalent(function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and packages_of(function)[1] + code.co_qualname in _equivalents


def packages_of(function: Callable[..., Any]) -> tuple[str, str]:
    """The Python module that a function claims and the one that wrote it, each with a final dot.

    They differ for a wrapper that has copied the names of what it wraps.
    """
    home = home_of(function)
    return f"{home}.", f"{getattr(function, '__globals__', {}).get('__name__', home)}."


def overridden_method(module: nn.Module, *names: str) -> str | None:
    """The first of these methods that the module has in a version that is not the stock one."""
    for name in names:
        method = getattr(module, name, None)
        if method is not None and not is_stock_function(getattr(method, "__func__", method)):
            return name
    return None


def is_patched(module: nn.Module) -> bool:
    return PATCHED in vars(module)


def has_own_hooks(module: nn.Module) -> bool:
    """Whether the module has hooks that may change its result. Frameworks' hooks never do."""
    tables = _hook_tables(module)
    return any(tables) and _has_own_hook(*tables)


def _hook_tables(module: nn.Module) -> tuple[Mapping[int, Callable[..., Any]], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def has_global_hooks() -> bool:
    """Whether there are hooks on all modules that may change a result."""
    registry = nn.modules.module
    return _has_own_hook(
        registry._global_forward_pre_hooks,
        registry._global_forward_hooks,
        registry._global_backward_pre_hooks,
        registry._global_backward_hooks,
    )


def _has_own_hook(*tables: Mapping[int, Callable[..., Any]]) -> bool:
    return not all(home_of(hook).startswith(_FRAMEWORKS) for table in tables for hook in table.values())


def home_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def has_zero_hooks(module: nn.Module) -> bool:
    """Whether DeepSpeed ZeRO-3 gathers the module's weights when it is called."""
    return "ds_id" in vars(module)


def is_fusable(module: nn.Module) -> bool:
    """Whether a kernel may read the module's weights instead of calling it."""
    return is_stock(module) and not has_own_hooks(module) and not has_zero_hooks(module)


def needs_call(module: nn.Module) -> bool:
    """Whether anything runs around a patched module's forward pass, as FSDP does to gather its weights."""
    return any(_hook_tables(module)) or "_old_forward" in vars(module) or is_wrapped_since(module)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_fusable(module)


def patch(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives this instance a new forward pass, unless it already has one of Tigon's."""
    if is_patched(module):
        return
    setattr(module, _forward_name(module), Bound(forward, module))
    setattr(module, PATCHED, forward)


def is_wrapped_since(module: nn.Module) -> bool:
    """Whether something has wrapped the module's forward pass since it was patched."""
    forward = getattr(module, _forward_name(module))
    return not isinstance(forward, Bound) and getattr(forward, "__func__", None) is not vars(module)[PATCHED]


def is_wrapped_by_user(module: nn.Module) -> bool:
    """Like is_wrapped_since, but passes over the trainers' wrappers that have been accepted as stock."""
    forward = getattr(module, _forward_name(module))
    return is_wrapped_since(module) and not is_stock_function(getattr(forward, "__func__", forward))


def unpatch(module: nn.Module) -> None:
    delattr(module, PATCHED)
    if (name := _forward_name(module)) == "forward":
        del module.forward
    else:
        setattr(module, name, MethodType(type(module).forward, module))


def _forward_name(module: nn.Module) -> str:
    """The attribute that holds the real forward pass, which the accelerate package's hooks move."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def weight_of(module: Any, name: str = "weight") -> Tensor:
    """A module's weight as operators take it. Raises if FSDP has not gathered it."""
    weight: Tensor = getattr(module, name)
    if hasattr(weight, "device_mesh"):
        raise TigonError(
            f"{type(module).__name__}.{name} is still sharded where it is used. "
            "Apply fully_shard to whole layers and to the model itself, and call the model, not its parts."
        )
    return as_operand(weight)


def shaped_output(fresh: Tensor, *shape: int) -> Tensor:
    """Reshapes without making an autograd view, because FSDP2 loses its hook on one changed in place."""
    output: Tensor = torch.ops.aten._unsafe_view(fresh, shape)
    return output
