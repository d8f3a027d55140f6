"""Which of a model's products run in FP8. The mark is on the module, so it outlasts wrappers and sharding."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from tigon.ops.fp8 import ALIGNMENT, Fp8

_MARK = "_tigon_fp8"
# Routers and gates are small, and decide too much.
_PROJECTIONS = ("_proj", "in_proj_qkv", "in_proj_z")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)")

_is_paused = ContextVar("is_paused", default=False)


class Coverage(NamedTuple):
    """Counts of projections and banks of experts."""

    in_fp8: int
    unaligned: int
    unfused: int

    def exceptions(self) -> str:
        reasons = [f"{self.unaligned} whose sides are no multiples of {ALIGNMENT}"] * bool(self.unaligned)
        return " or ".join(reasons + [f"{self.unfused} that are wrapped or hooked"] * bool(self.unfused))


def mark_fp8(layers: nn.Module) -> None:
    fp8 = shared_fp8(layers) or Fp8()
    for _, module, is_aligned in _candidates(layers):
        if is_aligned:
            vars(module)[_MARK] = fp8


def unmark_fp8(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)


def fp8_of(module: nn.Module) -> Fp8 | None:
    return None if _is_paused.get() else vars(module).get(_MARK)


def shared_fp8(model: nn.Module) -> Fp8 | None:
    return next((vars(module)[_MARK] for module in marked_modules(model)), None)


def marked_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _MARK in vars(module)]


def cover(layers: nn.Module, unfused: Collection[str]) -> Coverage:
    """`unfused` names the modules within `layers` that are called as they are."""
    is_aligned = {name: is_aligned for name, _, is_aligned in _candidates(layers)}
    inside = tuple(f"{name}." for name in unfused)
    reached = [aligned for name, aligned in is_aligned.items() if not f"{name}.".startswith(inside)]
    return Coverage(sum(reached), len(reached) - sum(reached), len(is_aligned) - len(reached))


@contextmanager
def without_fp8() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _candidates(layers: Any) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each with the name that it has without PEFT's wrappers, and whether its sides suit FP8."""
    for wrapped_name, module in layers.named_modules():
        name = _WRAPPERS.sub("", wrapped_name)
        if type(module) is nn.Linear and name.endswith(_PROJECTIONS):
            sides = module.in_features, module.out_features
        elif (bank := module._parameters.get("down_proj")) is not None:
            sides = getattr(bank, "ds_shape", bank.shape)[1:]  # ZeRO-3 hides the shape.
        else:
            continue
        yield name, module, all(side % ALIGNMENT == 0 for side in sides)
