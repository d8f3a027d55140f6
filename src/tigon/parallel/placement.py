"""Cuts a model down to a rank's part of it, before its weights take any memory.

The model keeps all its modules. A parameter that another stage has stays hollow: one number in its shape.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tigon.models.patch.adapters import plain_name
from tigon.models.patch.modules import is_patched
from tigon.models.quantized import bits_of
from tigon.models.spec import held_dtype
from tigon.parallel.mesh import Mesh
from tigon.parallel.sharding import Sharding, Unit
from tigon.parallel.shards import Box, Shard, chunk_of, is_unmaterialized, unmaterialized_like

_LAYER = re.compile(r"\.layers\.(\d+)\.")
_BY_OUTPUT = re.compile(r"\.(self_attn|mlp)\.(q|k|v|gate|up)_proj\.(?!lora_A)|(^|\.)(embed_tokens|lm_head)\.")
_BY_INPUT = re.compile(r"\.(self_attn|mlp)\.(o|down)_proj\.(?!lora_B)")
_BLOCK = re.compile(r".*\.(layers|blocks|deepstack_merger_list)\.\d+|.*\.merger")
_UNIT_ELEMENTS = 80 * 10**6
_FEWEST_UNITS = 12


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def is_split_by_tensor(name: str) -> bool:
    return bool(_BY_OUTPUT.search(name) or _BY_INPUT.search(name))


def owner_to_gather(model: nn.Module, name: str, *, with_its_block: bool = True) -> nn.Module | None:
    """Adapters, routers, a frozen tower and other small things stay whole, and need no gathering."""
    if ".lora_" in name or ".mlp.gate." in name or ".modules_to_save." in name:
        return None
    if bits_of(model.get_parameter(name)):  # Quantised weights are held whole.
        return None
    owner = name.rpartition(".")[0]
    if with_its_block and (block := _BLOCK.match(name)):
        owner = block[0]
    module = model.get_submodule(owner)
    is_wrapped = ".base_layer" in owner and with_its_block
    is_frozen_tower = ".visual." in name and not any(
        parameter.requires_grad for own, parameter in module.named_parameters() if ".lora_" not in own
    )
    return module if is_patched(module) and not (is_wrapped or is_frozen_tower) else None


@dataclass(frozen=True)
class Held:
    """A parameter of this rank's stages."""

    name: str
    parameter: nn.Parameter
    values: Tensor  # The parameter itself, or its shard.
    twins: ProcessGroup | None  # The ranks whose gradients of the same values have yet to be added up.
    layer: int | None
    is_tied: bool  # to its copy at the pipeline's other end


@dataclass(frozen=True)
class _Cut:
    names: list[str]
    local_name: str | None  # The first of those in this rank's stages.
    original: nn.Parameter
    box: Box  # before any sharding
    unit: Unit | None  # that gathers it
    shard_over: str
    twins: tuple[str, ...]
    dtype: torch.dtype  # that the model computes with


class Placement:
    """`fill` copies stored weights into shards, which it gets under their names in the stock model."""

    def __init__(
        self,
        model: Any,
        mesh: Mesh,
        dtype: torch.dtype,
        has_masters: bool,
        fill: Callable[[Mapping[str, Shard]], None],
    ) -> None:
        self._model, self._mesh = model, mesh
        self._text = getattr(model.model, "language_model", model.model)
        stages = mesh.layout.stages(len(self._text.layers))
        self.stages = {s: stages[s] for s in range(mesh.index("pipeline"), len(stages), mesh.layout.pipeline)}
        self.is_first, self.is_last = 0 in self.stages, len(stages) - 1 in self.stages
        self.sharding = Sharding(model, dtype, mesh.device)
        self._layer_units = {layer: unit for unit in self._join_layers() for layer in unit}
        self.shards: dict[str, Shard] = {}
        self.held: list[Held] = []
        self.exact: dict[Tensor, Tensor] = {}  # Masters' first values, where they are finer than the weights.

        aliases: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(parameter, []).append(name)
        cuts = [
            self._cut(p, names, held_dtype(names[0], p, dtype, has_masters)) for p, names in aliases.items()
        ]
        del aliases
        given = {cut.names[0]: cut.original.detach() for cut in cuts if not is_unmaterialized(cut.original)}
        shapes = {cut.names[0]: cut.original.shape for cut in cuts}
        self._allocate(cuts, has_masters)
        for cut in cuts:
            self._record(cut, shapes[cut.names[0]])

        for name, whole in given.items():
            if (values := self.shards[name].values) is not None:
                values.copy_(self.shards[name].box.of(whole))
        fill({plain_name(name): shard for name, shard in self.shards.items() if shard.name not in given})
        self._round()
        self._freeze_padding_row()

    def _join_layers(self) -> Iterator[Unit]:
        """A unit costs the host about a millisecond a pass, which is much beside a small layer."""
        layers, apart = self._text.layers, self._mesh.layout.expert > 1
        size = sum(
            p.numel() for name, p in layers[0].named_parameters() if not (apart and ".experts." in name)
        )
        count = max(1, min(_UNIT_ELEMENTS // size, len(layers) // _FEWEST_UNITS))
        for stage in self.stages.values():
            yield from (
                tuple(layers[index] for index in stage[at : at + count]) for at in range(0, len(stage), count)
            )

    def _holds(self, name: str) -> bool:
        if (layer := layer_of(name)) is not None:
            return any(layer in layers for layers in self.stages.values())
        return self.is_first if ".visual." in name or ".embed_tokens." in name else self.is_last

    def _cut(self, parameter: nn.Parameter, names: list[str], dtype: torch.dtype) -> _Cut:
        mesh, layout, name = self._mesh, self._mesh.layout, names[0]
        box, shape = Box.whole(parameter.shape), parameter.shape
        twins, shard_over = ["replica", "shard", "tensor"], "shard"
        if ".experts." in name and layout.expert > 1:
            twins, shard_over = ["bank replica", "bank shard"], "bank shard"
            part = (mesh.index("expert node", "expert rank"), layout.expert)
            # In PEFT's B, the expert varies fastest.
            experts = self._text.config.num_experts
            is_b = ".lora_B." in name
            box = (
                Box.whole((shape[0], shape[1] // experts, experts)).split(2, *part)
                if is_b
                else box.split(0, *part)
            )
        elif mesh.tensor and is_split_by_tensor(name):
            box = box.split(0 if _BY_OUTPUT.search(name) else 1, mesh.index("tensor"), layout.tensor)
            twins.remove("tensor")
        local_name = next(filter(self._holds, names), None)
        # Both ends of a pipeline must hold a tied weight alike, or they would ask for different groups.
        units = {each: self._unit(each, len(names) > 1, shard_over) for each in names if parameter.dim() > 1}
        unit = None
        if units and None not in units.values() and mesh.group(shard_over):
            unit = units[local_name or name]
            twins.remove(shard_over)
        return _Cut(names, local_name, parameter, box, unit, shard_over, tuple(twins), dtype)

    def _unit(self, name: str, is_tied: bool, shard_over: str) -> Unit | None:
        if is_tied and self._mesh.layout.pipeline == 1:
            return (self.sharding.root,)
        module = owner_to_gather(self._model, name, with_its_block=shard_over == "shard")
        return None if module is None else self._layer_units.get(module, (module,))

    def _allocate(self, cuts: list[_Cut], has_masters: bool) -> None:
        """A unit at a time, so that no more than one is ever whole."""
        device = self._mesh.device
        for unit, members in self._by_unit(cuts):
            for cut in members:
                parameter, is_exact = cut.original, has_masters and cut.original.requires_grad
                # A sharded weight is its own master, and is rounded as it is gathered.
                held_as = (parameter.dtype if unit is None else torch.float32) if is_exact else cut.dtype
                for name in cut.names:
                    if not self._holds(name):
                        owner, _, attribute = name.rpartition(".")
                        hollow = nn.Parameter(unmaterialized_like(parameter, device), parameter.requires_grad)
                        setattr(self._model.get_submodule(owner), attribute, hollow)
                rows, *rest = cut.box.shape
                shape = (rows, *rest) if len(rest) < parameter.dim() else (rows, rest[0] * rest[1])
                stored = () if bits_of(parameter) else shape
                parameter.data = torch.empty(stored, dtype=held_as, device=device).expand(shape)
            if unit is not None:
                group = self._mesh.group(members[0].shard_over)
                self.sharding.add(unit, [cut.original for cut in members], group)
                for cut in members:
                    cut.original.data = unmaterialized_like(cut.original, device)
        for cut in cuts:
            if cut.local_name is None:
                cut.original.data = unmaterialized_like(cut.original, device)
        self.sharding.close(self._runs_of_blocks())

    def _by_unit(self, cuts: list[_Cut]) -> list[tuple[Unit | None, list[_Cut]]]:
        """FSDP wants a unit's inner ones first."""
        members: dict[Unit | None, list[_Cut]] = {}
        for cut in cuts:
            if cut.local_name:
                members.setdefault(cut.unit, []).append(cut)
        return sorted(
            members.items(), key=lambda item: (item[0] == (self.sharding.root,), item[1][0].shard_over)
        )

    def _runs_of_blocks(self) -> Iterator[list[nn.Module]]:
        for layers in self.stages.values():
            yield [self._text.layers[index] for index in layers]
        if tower := getattr(self._model.model, "visual", None):
            yield list(tower.blocks)

    def _record(self, cut: _Cut, shape: torch.Size) -> None:
        mesh, name, box, values = self._mesh, cut.names[0], cut.box, None
        twins = mesh.twins(*cut.twins)
        if cut.local_name:
            parameter: Any = self._model.get_parameter(cut.local_name)
            own = parameter
            if cut.unit is not None:
                own = parameter._local_tensor.detach()
                box = box.split(0, mesh.index(cut.shard_over), parameter.device_mesh.size())
            is_tied = not all(map(self._holds, cut.names))
            self.held.append(Held(name, parameter, own, twins, layer_of(name), is_tied))
            values = own.detach().view(box.shape) if own.numel() else None
        is_original = cut.local_name == name and mesh.index(*cut.twins) == 0
        shard = Shard(name, shape, cut.dtype, cut.original.requires_grad, box, values, is_original)
        self.shards |= dict.fromkeys(cut.names, shard)

    def _round(self) -> None:
        for held in self.held:
            dtype = self.shards[held.name].dtype
            if held.values is held.parameter and held.values.dtype != dtype:
                self.exact[held.values] = held.values.data
                held.values.data = held.values.data.to(dtype)
                old = self.shards[held.name]
                new = replace(old, values=held.values.detach().view(old.box.shape))
                self.shards |= {name: new for name, shard in self.shards.items() if shard is old}

    def _freeze_padding_row(self) -> None:
        for module in self._text.modules():
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                own = chunk_of(module.num_embeddings, self._mesh.index("tensor"), self._mesh.layout.tensor)
                module.padding_idx = module.padding_idx - own.start if module.padding_idx in own else None
