"""Sorts a model's parameters into groups, each of which is frozen or trained at one learning rate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.errors import TigonError
from tigon.models.families import spec_of
from tigon.models.locations import Role, locate
from tigon.models.spec import ModelSpec

LANGUAGE_MODEL, VISION_TOWER, PROJECTOR = "language model", "vision tower", "projector"


class Component(NamedTuple):
    """The language model, the vision tower or the projector, each of which has its own `freeze_*` key."""

    name: str
    frozen: bool
    learning_rate: float


@dataclass
class ParameterGroup:
    """Parameters of one component that are all frozen, or all trained at the same learning rate."""

    name: str
    component: Component
    parameters: dict[str, nn.Parameter]
    trains: bool
    learning_rate: float
    size: int = 0  # This counts the elements before sharding.

    def __str__(self) -> str:
        status = f"trained at {self.learning_rate:g}" if self.trains else "frozen"
        return f"{self.name}: {self.size:,} {status}"


def component_of(spec: ModelSpec, name: str, settings: StepSettings) -> Component:
    """Returns the component that a parameter or a module belongs to."""

    def component(label: str, frozen: bool, learning_rate: float | None = None) -> Component:
        return Component(label, frozen, settings.learning_rate if learning_rate is None else learning_rate)

    location = locate(spec, name)
    if location.role is Role.MERGER or (location.is_merger and settings.deepstack_is_projector):
        return component(PROJECTOR, settings.freeze_multi_modal_projector, settings.merger_lr)
    if location.is_vision:
        return component(VISION_TOWER, settings.freeze_vision_tower, settings.vision_lr)
    return component(LANGUAGE_MODEL, settings.freeze_language_model)


def untrained_component_notes(groups: Sequence[ParameterGroup]) -> list[str]:
    """Returns a note for each component that is not frozen, but in which nothing trains."""
    unfrozen = {group.component.name for group in groups if not group.component.frozen}
    trained = {group.component.name for group in groups if group.trains}
    return [
        f"the {name} is not frozen, but no target lies in it, so nothing there trains"
        for name in sorted(unfrozen - trained)
    ]


def is_within(name: str, module: str) -> bool:
    """Returns whether the dotted name `module` occurs in `name` as whole segments."""
    return f".{module}." in f".{name}."


def require_known(key: str, modules: Iterable[str], parameter_names: Iterable[str]) -> None:
    """Refuses a module in the setting `key` that none of the parameters lies within."""
    names = list(parameter_names)
    for module in modules:
        if not any(is_within(name, module) for name in names):
            known = {segment for name in names for segment in name.split(".")[:-1] if not segment.isdigit()}
            raise TigonError(f"{key}: there is no {module}. Choose from {', '.join(sorted(known))}.")


def group_parameters(model: nn.Module, settings: StepSettings) -> list[ParameterGroup]:
    """Puts every parameter into exactly one group, and sets its `requires_grad` to match."""
    spec, choose = spec_of(model), _chooser(model, settings)
    groups: dict[str, ParameterGroup] = {}
    for name, parameter in model.named_parameters():
        component = component_of(spec, name, settings)
        suffix, factor = choose(name, component)
        if (label := component.name + suffix) not in groups:
            learning_rate = component.learning_rate * (factor or 0.0)
            groups[label] = ParameterGroup(label, component, {}, factor is not None, learning_rate)
        group = groups[label]
        group.parameters[name] = parameter
        group.size += parameter.numel()
        parameter.requires_grad_(group.trains)
    if not any(group.trains for group in groups.values()):
        raise TigonError(
            "Every parameter is frozen, so there is nothing to train. Unfreeze a part of the model."
        )
    return list(groups.values())


# A choice is a suffix for the group's name, and the factor on its learning rate, which is None if frozen.
_Choice = tuple[str, float | None]
_FROZEN: _Choice = ("", None)


def _chooser(model: nn.Module, settings: StepSettings) -> Callable[[str, Component], _Choice]:
    method = settings.method
    if isinstance(method, Lora):
        return lambda name, _: _choose_for_lora(name, method)
    if isinstance(method, LastLayers):
        return _layer_chooser(model, method)
    return lambda _, component: _FROZEN if component.frozen else ("", 1.0)


def _choose_for_lora(name: str, lora: Lora) -> _Choice:
    if is_within(name, "modules_to_save"):
        return ", whole modules", 1.0
    if is_within(name, "lora_B") and lora.b_rate_factor != 1:
        return ", LoRA's B", lora.b_rate_factor
    return (", LoRA", 1.0) if ".lora_" in name else _FROZEN


def _layer_chooser(model: nn.Module, method: LastLayers) -> Callable[[str, Component], _Choice]:
    spec = spec_of(model)
    # Duplicates are kept, so that either name of a tied weight selects it.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layer_of = {name: layer for name in parameters if (layer := locate(spec, name).layer) is not None}
    all_layers = range(max(layer_of.values()) + 1)
    layers = all_layers[-method.count :] if method.count > 0 else all_layers[: -method.count]
    modules = [module for module in method.modules if module != "all"]
    require_known("freeze_trainable_modules", modules, layer_of)
    require_known("freeze_extra_modules", method.extra_modules, parameters)
    extra = {id(p) for name, p in parameters.items() if any(is_within(name, m) for m in method.extra_modules)}

    def choose(name: str, component: Component) -> _Choice:
        is_chosen = "all" in method.modules or any(is_within(name, module) for module in modules)
        if not component.frozen and is_chosen and layer_of.get(name, -1) in layers:
            return f", layers {layers[0]} to {layers[-1]}", 1.0
        if id(parameters[name]) not in extra:
            return ("", 1.0) if component.name == PROJECTOR and not component.frozen else _FROZEN
        if component.frozen:
            raise TigonError(
                f"freeze_extra_modules: {name} is in the frozen {component.name}. Unfreeze that."
            )
        return ", extra modules", 1.0

    return choose
