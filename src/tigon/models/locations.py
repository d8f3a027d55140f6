"""Where in a model a parameter or a module lies, judged from its name and the family's spec."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.models.spec import EXPERT_WEIGHTS, Axis, MixerKind, ModelSpec, Projection, Tower

# The path segments that PEFT and torch insert when they wrap a module.
_WRAPPERS = re.compile(
    r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+"
    r"|_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)(?=\.|$)"
)


class Role(Enum):
    """The part of a model that a name belongs to."""

    EMBEDDING = auto()
    ATTENTION = auto()
    LINEAR_ATTENTION = auto()
    MLP = auto()
    ROUTER = auto()
    EXPERTS = auto()  # the routed ones
    SHARED_EXPERT = auto()  # with its gate
    HEAD = auto()
    POSITION_TABLE = auto()  # the tower's
    TOWER = auto()  # the patch embedding and the blocks
    MERGER = auto()
    DEEPSTACK_MERGER = auto()
    OTHER = auto()  # the text stack's own norms, and containers


class Location(NamedTuple):
    """What `locate` finds out about a name. A LoRA factor lies where the weight that it adapts does."""

    role: Role
    layer: int | None = None  # the index of the text layer
    block: str | None = None  # the name of the text layer, vision block or merger, each fused as a whole
    tp_axis: Axis | None = None  # None if tensor parallelism replicates the parameter
    low_precision: bool = False  # whether it is a projection or a weight that FP8 and quantisation serve

    @property
    def is_merger(self) -> bool:
        return self.role in (Role.MERGER, Role.DEEPSTACK_MERGER)

    @property
    def is_vision(self) -> bool:
        return self.is_merger or self.role in (Role.TOWER, Role.POSITION_TABLE)


def locate(spec: ModelSpec, name: str) -> Location:
    """Takes the full name of a parameter or a module, with or without the segments that wrappers add."""
    path = f".{name}."
    if spec.tower and (found := re.search(rf"\.{spec.tower.name}(?=\.)", path)):
        return _in_tower(spec.tower, path, found.end())
    if found := re.search(rf"\.{spec.layers}\.(\d+)(?=\.)", path):
        inner = without_wrappers(path[found.end() :])
        role, projection = _in_layer(spec, inner)
        axis = projection.axis if projection else None
        # A split leaves whole the LoRA factor that lacks the split dimension.
        if axis is not None and (".lora_A." if axis is Axis.OUTPUT else ".lora_B.") in path:
            axis = None
        low_precision = (
            projection is not None
            and projection.low_precision
            and inner.removesuffix("weight.").endswith(f".{projection.name}.")
        )
        return Location(role, int(found[1]), path[1 : found.end()], axis, low_precision)
    for role, module in ((Role.EMBEDDING, spec.embedding), (Role.HEAD, spec.head)):
        if f".{module}." in path:
            return Location(role, tp_axis=Axis.OUTPUT)
    return Location(Role.OTHER)


def without_wrappers(name: str) -> str:
    """The name that a module or a parameter had before PEFT or torch wrapped anything."""
    return _WRAPPERS.sub("", name)


def storage_dtype(
    spec: ModelSpec, name: str, parameter: Tensor, dtype: torch.dtype, has_masters: bool
) -> torch.dtype:
    """The dtype in which a run that computes in `dtype` holds this parameter.

    Qwen3.5 stores its decay rates in fp32 among bf16 weights. Rounding would move them by up to 2%.
    """
    is_fp32_vector = parameter.dim() == 1 and parameter.dtype == torch.float32
    stays_fp32 = has_masters and is_fp32_vector and locate(spec, name).role is Role.LINEAR_ATTENTION
    return torch.float32 if stays_fp32 else dtype


def _in_tower(tower: Tower, path: str, start: int) -> Location:
    inner = path[start:]
    blocks = {
        rf"\.{tower.blocks}\.\d+": Role.TOWER,
        rf"\.{tower.merger}": Role.MERGER,
        rf"\.{tower.deepstack_mergers}(\.\d+)?": Role.DEEPSTACK_MERGER,
    }
    for pattern, role in blocks.items():
        if found := re.search(rf"{pattern}(?=\.)", inner):
            return Location(role, block=path[1 : start + found.end()])
    return Location(Role.POSITION_TABLE if f".{tower.position_table}." in inner else Role.TOWER)


def _in_layer(spec: ModelSpec, inner: str) -> tuple[Role, Projection | None]:
    matches = (entry for prefix, entry in _layer_table(spec).items() if inner.startswith(prefix))
    return next(matches, (Role.OTHER, None))


@cache
def _layer_table(spec: ModelSpec) -> dict[str, tuple[Role, Projection | None]]:
    """What lies under each prefix of a name within a text layer. Longer prefixes come first."""
    table: dict[str, tuple[Role, Projection | None]] = {}

    def add(path: str, role: Role, *projections: Projection) -> None:
        table.update({f".{path}.{each.name}.": (role, each) for each in projections})
        table[f".{path}."] = role, None

    for mixer in spec.mixers:
        role = Role.LINEAR_ATTENTION if mixer.kind is MixerKind.DELTA_RULE else Role.ATTENTION
        add(mixer.name, role, *mixer.inputs, mixer.output)
    mlp, projections = spec.mlp.name, (spec.mlp.gate, spec.mlp.up, spec.mlp.down)
    if experts := spec.experts:
        add(f"{mlp}.{experts.router}", Role.ROUTER)
        add(f"{mlp}.{experts.name}", Role.EXPERTS, *map(Projection, EXPERT_WEIGHTS))
        if experts.shared:
            add(f"{mlp}.{experts.shared}", Role.SHARED_EXPERT, *(Projection(p.name) for p in projections))
            add(f"{mlp}.{experts.shared_gate}", Role.SHARED_EXPERT)
    add(mlp, Role.MLP, *projections)
    return table
