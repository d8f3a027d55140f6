"""Which of a model's GEMMs run in FP8. The mark is on the module, so it survives wrappers and sharding."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import nn

from tigon.models.locations import locate, without_wrappers
from tigon.models.spec import EXPERT_WEIGHTS, ModelSpec
from tigon.ops.fp8.state import ALIGNMENT, Fp8State

_MARK = "_tigon_fp8"

_is_paused = ContextVar("is_paused", default=False)


class Coverage(NamedTuple):
    """How many projections and expert modules run in FP8, and how many cannot, for either reason."""

    in_fp8: int
    unaligned: int
    unfused: int

    def exceptions(self) -> str:
        reasons = [f"{self.unaligned} whose sides are no multiples of {ALIGNMENT}"] * bool(self.unaligned)
        return " or ".join(reasons + [f"{self.unfused} that are wrapped or hooked"] * bool(self.unfused))


def mark_fp8(model: nn.Module, spec: ModelSpec) -> None:
    """Makes the text layers' projections and experts run in FP8, where their sizes allow it."""
    fp8 = shared_fp8(model) or Fp8State()
    for _, module, is_aligned in _candidates(model, spec):
        if is_aligned:
            vars(module)[_MARK] = fp8


def unmark_fp8(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)


def fp8_of(module: nn.Module) -> Fp8State | None:
    """The FP8 state of a module that runs in FP8 now, or None."""
    return None if _is_paused.get() else vars(module).get(_MARK)


def shared_fp8(model: nn.Module) -> Fp8State | None:
    """The FP8 state that all of a model's marked modules share, or None if it has none."""
    return next((vars(module)[_MARK] for module in marked_modules(model)), None)


def marked_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _MARK in vars(module)]


def count_coverage(model: nn.Module, spec: ModelSpec, unfused: Collection[str]) -> Coverage:
    """Counts what FP8 serves. `unfused` names the modules within the text layers that cannot be fused."""
    is_aligned = {name: is_aligned for name, _, is_aligned in _candidates(model, spec)}
    inside = tuple(f"{without_wrappers(name)}." for name in unfused)
    reached = [aligned for name, aligned in is_aligned.items() if not f"{name}.".startswith(inside)]
    return Coverage(sum(reached), len(reached) - sum(reached), len(is_aligned) - len(reached))


@contextmanager
def without_fp8() -> Iterator[None]:
    """Runs marked modules in the model's own dtype."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _candidates(model: nn.Module, spec: ModelSpec) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module that FP8 may serve, with its name within the layers and whether its sizes suit FP8."""
    for name, module in spec.layers_of(model).named_modules():
        if type(module) is nn.Linear and locate(spec, f"{spec.layers_path}.{name}").low_precision:
            sizes = module.in_features, module.out_features
        elif (weight := module._parameters.get(EXPERT_WEIGHTS[1])) is not None:
            sizes = getattr(weight, "ds_shape", weight.shape)[1:]  # ZeRO-3 hides the shape.
        else:
            continue
        yield without_wrappers(name), module, all(size % ALIGNMENT == 0 for size in sizes)
