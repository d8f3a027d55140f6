"""Every parameter belongs to exactly one group, which is frozen or trained as a whole."""

from dataclasses import dataclass

from torch import nn

from tigon.train.settings import StepSettings


@dataclass(frozen=True)
class ParameterGroup:
    name: str
    parameters: dict[str, nn.Parameter]
    trains: bool
    learning_rate: float

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def __str__(self) -> str:
        return f"{self.name}: {self.size:,} " + (
            f"trained at {self.learning_rate:g}" if self.trains else "frozen"
        )


def group_parameters(model: nn.Module, settings: StepSettings) -> list[ParameterGroup]:
    """Also sets `requires_grad`."""

    def group(name: str, frozen: bool, rate: float | None) -> ParameterGroup:
        return ParameterGroup(name, {}, not frozen, settings.learning_rate if rate is None else rate)

    tower = group("vision tower", settings.freeze_vision_tower, settings.vision_lr)
    projector = group("projector", settings.freeze_multi_modal_projector, settings.merger_lr)
    language = group("language model", settings.freeze_language_model, None)
    mergers = ("merger", "deepstack_merger_list") if settings.deepstack_is_projector else ("merger",)
    for name, parameter in model.named_parameters():
        if name.startswith(tuple(f"model.visual.{merger}." for merger in mergers)):
            home = projector
        else:
            home = tower if name.startswith("model.visual.") else language
        parameter.requires_grad_(home.trains)
        home.parameters[name] = parameter
    return [group for group in (tower, projector, language) if group.parameters]
