"""Every parameter belongs to exactly one group, which is frozen or trained as a whole."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.errors import TigonError


class Part(NamedTuple):
    name: str
    frozen: bool
    learning_rate: float


@dataclass
class ParameterGroup:
    name: str
    parameters: dict[str, nn.Parameter]
    trains: bool
    learning_rate: float
    size: int = 0  # of the whole parameters, which may later be cut down to a rank's parts

    def __str__(self) -> str:
        return f"{self.name}: {self.size:,} " + (
            f"trained at {self.learning_rate:g}" if self.trains else "frozen"
        )


def part_of(name: str, settings: StepSettings) -> Part:
    """For a parameter's or a module's name."""
    mergers = ("merger", "deepstack_merger_list") if settings.deepstack_is_projector else ("merger",)
    if name.startswith(tuple(f"model.visual.{merger}." for merger in mergers)):
        part = ("projector", settings.freeze_multi_modal_projector, settings.merger_lr)
    elif name.startswith("model.visual."):
        part = ("vision tower", settings.freeze_vision_tower, settings.vision_lr)
    else:
        part = ("language model", settings.freeze_language_model, None)
    return Part(*part[:2], settings.learning_rate if part[2] is None else part[2])


def idle_parts(groups: Sequence[ParameterGroup], settings: StepSettings) -> list[str]:
    """Those that were unfrozen in vain."""
    parts = [(part_of(next(iter(group.parameters)), settings), group.trains) for group in groups]
    idle = {part.name for part, _ in parts if not part.frozen} - {
        part.name for part, trains in parts if trains
    }
    return [
        f"the {name} is not frozen, but no target lies in it, so nothing there trains"
        for name in sorted(idle)
    ]


def is_within(name: str, module: str) -> bool:
    """Whether those words of a dotted name occur in it."""
    return f".{module}." in f".{name}."


def require_known(key: str, wanted: Iterable[str], names: Iterable[str]) -> None:
    """`names` are those of parameters."""
    names = list(names)
    for module in wanted:
        if not any(is_within(name, module) for name in names):
            words = {word for name in names for word in name.split(".")[:-1] if not word.isdigit()}
            raise TigonError(f"{key}: there is no {module}. Choose from {', '.join(sorted(words))}.")


def group_parameters(model: nn.Module, settings: StepSettings) -> list[ParameterGroup]:
    """Also sets `requires_grad`."""
    choose = _chooser(model, settings)
    groups: dict[str, ParameterGroup] = {}
    for name, parameter in model.named_parameters():
        part = part_of(name, settings)
        label, factor = choose(name, part)
        group = ParameterGroup(
            part.name + label, {}, factor is not None, part.learning_rate * (factor or 0.0)
        )
        group = groups.setdefault(group.name, group)
        group.parameters[name] = parameter
        group.size += parameter.numel()
        parameter.requires_grad_(group.trains)
    if not any(group.trains for group in groups.values()):
        raise TigonError(
            "Every parameter is frozen, so there is nothing to train. Unfreeze a part of the model."
        )
    return list(groups.values())


# What to add to the part's name, and the factor on its learning rate if the parameter trains.
_Choice = tuple[str, float | None]
_FROZEN: _Choice = ("", None)


def _chooser(model: nn.Module, settings: StepSettings) -> Callable[[str, Part], _Choice]:
    method = settings.method
    if isinstance(method, Lora):
        return lambda name, _: _choose_for_lora(name, method)
    if isinstance(method, LastLayers):
        return _layer_chooser(model, method)
    return lambda _, part: _FROZEN if part.frozen else ("", 1.0)


def _choose_for_lora(name: str, lora: Lora) -> _Choice:
    if is_within(name, "modules_to_save"):
        return ", whole modules", 1.0
    if is_within(name, "lora_B") and lora.b_rate_factor != 1:
        return ", LoRA's B", lora.b_rate_factor
    return (", LoRA", 1.0) if ".lora_" in name else _FROZEN


def _layer_chooser(model: nn.Module, method: LastLayers) -> Callable[[str, Part], _Choice]:
    # A tied weight answers to each of its names.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layer_of = {
        name: int(found[1]) for name in parameters if (found := re.search(r"\.layers\.(\d+)\.", name))
    }
    every = range(max(layer_of.values()) + 1)
    layers = every[-method.count :] if method.count > 0 else every[: -method.count]
    modules = [module for module in method.modules if module != "all"]
    require_known("freeze_trainable_modules", modules, layer_of)
    require_known("freeze_extra_modules", method.extra_modules, parameters)
    extra = {id(p) for name, p in parameters.items() if any(is_within(name, m) for m in method.extra_modules)}

    def choose(name: str, part: Part) -> _Choice:
        is_chosen = "all" in method.modules or any(is_within(name, module) for module in modules)
        if not part.frozen and is_chosen and layer_of.get(name, -1) in layers:
            return f", layers {layers[0]} to {layers[-1]}", 1.0
        if id(parameters[name]) not in extra:
            return ("", 1.0) if part.name == "projector" and not part.frozen else _FROZEN
        if part.frozen:
            raise TigonError(f"freeze_extra_modules: {name} is in the frozen {part.name}. Unfreeze that.")
        return ", extra modules", 1.0

    return choose
