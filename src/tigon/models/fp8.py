"""Which of a model's GEMMs run in FP8. The mark is on the module, so it survives wrappers and sharding."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tigon.models.locations import locate, without_wrappers
from tigon.models.spec import EXPERT_WEIGHTS, ModelSpec
from tigon.ops.fp8.recipes import ALIGNMENT, Recipe, leaves_experts_in_bf16
from tigon.ops.fp8.state import Fp8State

_MARK = "_tigon_fp8"

_is_paused = ContextVar("is_paused", default=False)


class Coverage(NamedTuple):
    """How many projections and expert modules run in FP8, and how many do not, for each reason."""

    recipe: Recipe
    in_fp8: int
    unaligned: int
    unfused: int
    experts_in_bf16: int

    def exceptions(self) -> str:
        reasons = {
            f"whose sides are no multiples of {ALIGNMENT[self.recipe]}": self.unaligned,
            "that are wrapped or hooked": self.unfused,
            "expert modules, for which torch has no such GEMM on this GPU": self.experts_in_bf16,
        }
        return " or ".join(f"{count} {reason}" for reason, count in reasons.items() if count)


def mark_fp8(model: nn.Module, spec: ModelSpec, recipe: Recipe) -> None:
    """Makes the text layers' projections and experts run in FP8, where their sizes allow it."""
    if not (fp8 := shared_fp8(model)) or fp8.recipe != recipe:
        unmark_fp8(model)
        fp8 = Fp8State(recipe)
    for _, module, is_aligned in _candidates(model, spec, recipe):
        if is_aligned:
            vars(module)[_MARK] = fp8


def unmark_fp8(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)


def is_fp8_paused() -> bool:
    return _is_paused.get()


def fp8_of(module: nn.Module) -> Fp8State | None:
    """The FP8 state of a module that runs in FP8 now, or None."""
    return None if _is_paused.get() else vars(module).get(_MARK)


def fp8_of_experts(module: nn.Module, device: torch.device) -> Fp8State | None:
    """The same for experts. Their device decides too, and a model may move after it has been marked."""
    fp8 = fp8_of(module)
    return None if fp8 is None or leaves_experts_in_bf16(fp8.recipe, device) else fp8


def weights_in_fp8(model: nn.Module) -> Iterator[Tensor]:
    """The weights whose GEMMs run in FP8 on the device where they are now."""
    for module in marked_modules(model):
        for weight in module.parameters(recurse=False):
            if weight.dim() == 2 or (weight.dim() == 3 and fp8_of_experts(module, weight.device)):
                yield weight


def shared_fp8(model: nn.Module) -> Fp8State | None:
    """The FP8 state that all of a model's marked modules share, or None if it has none."""
    return next((vars(module)[_MARK] for module in marked_modules(model)), None)


def marked_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _MARK in vars(module)]


def count_coverage(
    model: nn.Module, spec: ModelSpec, recipe: Recipe, device: torch.device, unfused: Collection[str]
) -> Coverage:
    """Counts what FP8 serves. `unfused` names the modules within the text layers that cannot be fused."""
    # A module and PEFT's copy of it have one name, and count once.
    candidates = {name: (module, aligned) for name, module, aligned in _candidates(model, spec, recipe)}
    inside = tuple(f"{without_wrappers(name)}." for name in unfused)
    reached = [each for name, each in candidates.items() if not f"{name}.".startswith(inside)]
    aligned = [module for module, is_aligned in reached if is_aligned]
    experts = sum(type(module) is not nn.Linear for module in aligned)
    in_bf16 = experts if leaves_experts_in_bf16(recipe, device) else 0
    return Coverage(
        recipe, len(aligned) - in_bf16, len(reached) - len(aligned), len(candidates) - len(reached), in_bf16
    )


@contextmanager
def without_fp8() -> Iterator[None]:
    """Runs marked modules in the model's own dtype."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _candidates(model: nn.Module, spec: ModelSpec, recipe: Recipe) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module that FP8 may serve, with its name within the layers and whether its sizes suit FP8.

    The last layer's MLP is not among them. Its weights' rounding errors, times the part of its input that all
    tokens share, would shift every token's logits alike, and such a shift does not average out of a gradient.
    """
    layers = spec.layers_of(model)
    last_mlp = f"{len(layers) - 1}.{spec.mlp.name}."
    for name, module in layers.named_modules():
        if without_wrappers(name).startswith(last_mlp):
            continue
        if type(module) is nn.Linear and locate(spec, f"{spec.layers_path}.{name}").low_precision:
            sizes = module.in_features, module.out_features
        elif (weight := module._parameters.get(EXPERT_WEIGHTS[1])) is not None:
            sizes = getattr(weight, "ds_shape", weight.shape)[1:]  # ZeRO-3 hides the shape.
        else:
            continue
        yield without_wrappers(name), module, all(size % ALIGNMENT[recipe] == 0 for size in sizes)
