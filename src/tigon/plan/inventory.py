"""Counts a model's parameters by where they lie and by how a layout treats them."""

from collections import Counter
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from tigon.models.families import spec_of
from tigon.models.locations import Location, Role, locate
from tigon.models.quantized import bits_of
from tigon.parallel.placement import fsdp_owner


class ModelPart(Enum):
    """The parts of a model that a pipeline places, and that FSDP gathers, separately."""

    TOWER = auto()
    MERGERS = auto()
    EMBEDDING = auto()
    HEAD = auto()  # With the final norm.
    LAYER = auto()


class ParameterKind(Enum):
    """Which GEMMs read a parameter. None reads a `VECTOR`, whatever its shape."""

    VECTOR = auto()
    MATRIX = auto()
    EXPERTS = auto()
    ADAPTER = auto()
    EXPERT_ADAPTER = auto()


class ParameterGroup(NamedTuple):
    """Parameters that lie in one part and are treated alike. csrc/plan/job.h explains the fields."""

    part: ModelPart
    layer: int
    kind: ParameterKind
    trains: bool
    is_split: bool
    is_sharded: bool
    is_tied: bool
    is_reference: bool
    bits: int
    elements: int = 0
    adapted_width: int = 0


def count_parameters(
    model: Any, *, as_reference: bool = False, layers: int | None = None
) -> list[ParameterGroup]:
    """Returns all the model's parameters, in groups.

    A reference model is frozen. If it is deeper than the `layers` that train, the last layer holds the rest.
    """
    spec = spec_of(model)
    dims = spec.dims(model.config)
    named: list[tuple[str, nn.Parameter]] = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(parameter for _, parameter in named)
    elements: Counter[ParameterGroup] = Counter()
    widths: Counter[ParameterGroup] = Counter()
    for name, parameter in named:
        location, is_tied = locate(spec, name), uses[parameter] > 1
        group = ParameterGroup(
            part=_part_of(location),
            layer=min(location.layer or 0, (layers or dims.layers) - 1),
            kind=_kind_of(name, location, parameter),
            trains=parameter.requires_grad and not as_reference,
            is_split=location.tp_axis is not None,
            is_sharded=parameter.dim() > 1 and (is_tied or fsdp_owner(model, name) is not None),
            is_tied=is_tied,
            is_reference=as_reference,
            bits=bits_of(parameter),
        )
        elements[group] += parameter.numel()
        if group.kind in (ParameterKind.ADAPTER, ParameterKind.EXPERT_ADAPTER):
            width = parameter.shape[0 if ".lora_B." in name else 1]
            widths[group] += width * (dims.experts if group.kind is ParameterKind.EXPERT_ADAPTER else 1)
    return [group._replace(elements=count, adapted_width=widths[group]) for group, count in elements.items()]


def _part_of(location: Location) -> ModelPart:
    if location.layer is not None:
        return ModelPart.LAYER
    if location.is_vision:
        return ModelPart.MERGERS if location.is_merger else ModelPart.TOWER
    return ModelPart.EMBEDDING if location.role is Role.EMBEDDING else ModelPart.HEAD


def _kind_of(name: str, location: Location, parameter: nn.Parameter) -> ParameterKind:
    # PEFT keeps the original of a module whose copy it trains, and never runs it.
    if parameter.dim() == 1 or ".original_module." in name or location.role is Role.POSITION_TABLE:
        return ParameterKind.VECTOR
    if location.role is Role.EXPERTS:
        return ParameterKind.EXPERT_ADAPTER if ".lora_" in name else ParameterKind.EXPERTS
    return ParameterKind.ADAPTER if ".lora_" in name else ParameterKind.MATRIX
