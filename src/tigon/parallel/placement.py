"""Cuts a model down to this rank's shards, before its weights take any memory.

The model keeps all its modules. A parameter of another pipeline stage stays unmaterialized: it has its shape,
but only one element of storage.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tigon.models.families import spec_of
from tigon.models.locations import Location, Role, locate, storage_dtype
from tigon.models.patch.adapters import plain_name
from tigon.models.patch.modules import is_patched
from tigon.models.quantized import bits_of
from tigon.parallel.mesh import Mesh
from tigon.parallel.sharding import FsdpUnit, Sharding
from tigon.parallel.shards import Region, Shard, chunk_of, is_unmaterialized, unmaterialized_like

# Small layers are joined into FSDP units of up to so many elements, as long as so many units remain.
_MAX_JOINED_ELEMENTS = 80 * 10**6
_MIN_UNITS = 12


def fsdp_owner(model: nn.Module, name: str, *, with_its_block: bool = True) -> nn.Module | None:
    """The module before whose forward pass FSDP gathers this parameter, or None if it is never sharded.

    Adapters, routers, quantised weights and a frozen tower are small enough to stay whole on every rank.
    """
    location = locate(spec_of(model), name)
    if ".lora_" in name or ".modules_to_save." in name or location.role is Role.ROUTER:
        return None
    if bits_of(model.get_parameter(name)):
        return None
    owner = location.block if with_its_block and location.block else name.rpartition(".")[0]
    module = model.get_submodule(owner)
    is_wrapped = ".base_layer" in owner and with_its_block
    is_frozen_tower = location.is_vision and not any(
        parameter.requires_grad for own, parameter in module.named_parameters() if ".lora_" not in own
    )
    return module if is_patched(module) and not (is_wrapped or is_frozen_tower) else None


@dataclass(frozen=True)
class LocalParameter:
    """A parameter of this rank's pipeline stages."""

    name: str
    location: Location
    parameter: nn.Parameter
    values: Tensor  # The parameter itself, or its FSDP shard.
    grad_reduce_group: ProcessGroup | None  # The ranks that hold the same values.
    is_tied: bool  # Whether it has a copy at the pipeline's other end.


@dataclass(frozen=True)
class _Split:
    """How one parameter is divided among the ranks."""

    names: list[str]  # A tied parameter has several.
    local_name: str | None  # The first of those that lies in this rank's stages.
    original: nn.Parameter
    box: Region  # This rank's region under tensor and expert parallelism, before FSDP shards it.
    unit: FsdpUnit | None  # The FSDP unit that gathers it, if it is sharded.
    shard_dimension: str  # The mesh dimension that FSDP shards it over.
    replica_dimensions: tuple[str, ...]  # The mesh dimensions along which ranks hold the same values.
    dtype: torch.dtype  # The dtype that the model computes with.


class Placement:
    """Allocates this rank's shards of `model`, and has `load` fill those whose values the model lacks.

    `load` gets the shards under their names in the stock model.
    """

    def __init__(
        self,
        model: Any,
        mesh: Mesh,
        dtype: torch.dtype,
        has_masters: bool,
        load: Callable[[Mapping[str, Shard]], None],
    ) -> None:
        self._model, self._mesh, self._spec = model, mesh, spec_of(model)
        self._layers = self._spec.layers_of(model)
        stages = mesh.layout.stages(len(self._layers))
        self.stages = {s: stages[s] for s in range(mesh.index("pipeline"), len(stages), mesh.layout.pipeline)}
        self._is_first, self._is_last = 0 in self.stages, len(stages) - 1 in self.stages
        self.sharding = Sharding(model, dtype, mesh.device)
        self._layer_units = {layer: unit for unit in self._join_layers() for layer in unit}
        self.shards: dict[str, Shard] = {}
        self.parameters: list[LocalParameter] = []
        self.initial_masters: dict[Tensor, Tensor] = {}  # The loaded values, where finer than the weights.

        aliases: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(parameter, []).append(name)
        splits = [
            self._split(p, names, storage_dtype(self._spec, names[0], p, dtype, has_masters))
            for p, names in aliases.items()
        ]
        del aliases
        given = {s.names[0]: s.original.detach() for s in splits if not is_unmaterialized(s.original)}
        shapes = {split.names[0]: split.original.shape for split in splits}
        self._allocate(splits, has_masters)
        for split in splits:
            self._record(split, shapes[split.names[0]])

        for name, whole in given.items():
            if (values := self.shards[name].values) is not None:
                values.copy_(self.shards[name].box.of(whole))
        load({plain_name(name): shard for name, shard in self.shards.items() if shard.name not in given})
        self._cast_unsharded()
        self._shift_padding_index()

    def _join_layers(self) -> Iterator[FsdpUnit]:
        """An FSDP unit costs the host about a millisecond a pass, which is much beside a small layer."""
        layers = self._layers
        size = sum(p.numel() for p in layers[0].parameters())
        if self._mesh.layout.expert > 1 and (experts := self._spec.experts_of(layers[0])) is not None:
            size -= sum(p.numel() for p in experts.parameters())  # They form units of their own.
        count = max(1, min(_MAX_JOINED_ELEMENTS // size, len(layers) // _MIN_UNITS))
        for stage in self.stages.values():
            yield from (
                tuple(layers[index] for index in stage[at : at + count]) for at in range(0, len(stage), count)
            )

    def _is_local(self, name: str) -> bool:
        """Whether the parameter of this name lies in one of this rank's pipeline stages."""
        location = locate(self._spec, name)
        if location.layer is not None:
            return any(location.layer in layers for layers in self.stages.values())
        return self._is_first if location.is_vision or location.role is Role.EMBEDDING else self._is_last

    def _split(self, parameter: nn.Parameter, names: list[str], dtype: torch.dtype) -> _Split:
        mesh, layout, name = self._mesh, self._mesh.layout, names[0]
        location, box, shape = locate(self._spec, name), Region.whole(parameter.shape), parameter.shape
        replica_dimensions, shard_dimension = ["replica", "shard", "tensor"], "shard"
        if location.role is Role.EXPERTS and layout.expert > 1:
            replica_dimensions, shard_dimension = ["expert replica", "expert shard"], "expert shard"
            part = (mesh.index("expert node", "expert rank"), layout.expert)
            if ".lora_B." in name:  # PEFT stores B as [outputs, rank x experts], with the expert innermost.
                experts = self._spec.dims(self._model.config).experts
                box = Region.whole((shape[0], shape[1] // experts, experts)).split(2, *part)
            else:
                box = box.split(0, *part)
        elif mesh.tensor and location.tp_axis is not None:
            box = box.split(location.tp_axis, mesh.index("tensor"), layout.tensor)
            replica_dimensions.remove("tensor")
        local_name = next(filter(self._is_local, names), None)
        # Both ends of a pipeline must hold a tied weight alike, or they would ask for different groups.
        units = {n: self._unit_of(n, len(names) > 1, shard_dimension) for n in names if parameter.dim() > 1}
        unit = None
        if units and None not in units.values() and mesh.group(shard_dimension):
            unit = units[local_name or name]
            replica_dimensions.remove(shard_dimension)
        return _Split(
            names, local_name, parameter, box, unit, shard_dimension, tuple(replica_dimensions), dtype
        )

    def _unit_of(self, name: str, is_tied: bool, shard_dimension: str) -> FsdpUnit | None:
        if is_tied and self._mesh.layout.pipeline == 1:
            return (self.sharding.root,)
        module = fsdp_owner(self._model, name, with_its_block=shard_dimension == "shard")
        return None if module is None else self._layer_units.get(module, (module,))

    def _allocate(self, splits: list[_Split], has_masters: bool) -> None:
        """Allocates and shards one FSDP unit at a time, so that no more than one is ever whole."""
        device, stacks = self._mesh.device, list(self._stacks_of_blocks())
        blocks = {block for stack in stacks for block in stack}
        for unit, members in self._by_unit(splits):
            for split in members:
                self._allocate_parameter(split, has_masters)
            if unit is not None:
                group = self._mesh.group(members[0].shard_dimension)
                self.sharding.add(unit, [s.original for s in members], group, is_block=unit[0] in blocks)
                for split in members:
                    split.original.data = unmaterialized_like(split.original, device)
        for split in splits:
            if split.local_name is None:
                split.original.data = unmaterialized_like(split.original, device)
        self.sharding.close(stacks)

    def _allocate_parameter(self, split: _Split, has_masters: bool) -> None:
        parameter, dtype, device = split.original, split.dtype, self._mesh.device
        if has_masters and parameter.requires_grad:
            # An FSDP shard is its own fp32 master, and is rounded as it is gathered. Any other weight is
            # loaded as it is stored, so that its master can start from that.
            dtype = parameter.dtype if split.unit is None else torch.float32
        for name in split.names:
            if not self._is_local(name):  # This unties the copy that belongs to the pipeline's other end.
                owner, _, attribute = name.rpartition(".")
                placeholder = nn.Parameter(unmaterialized_like(parameter, device), parameter.requires_grad)
                setattr(self._model.get_submodule(owner), attribute, placeholder)
        rows, *rest = split.box.shape
        shape = (rows, *rest) if len(rest) < parameter.dim() else (rows, rest[0] * rest[1])
        stored = () if bits_of(parameter) else shape  # A quantised weight gets its storage as it is packed.
        parameter.data = torch.empty(stored, dtype=dtype, device=device).expand(shape)

    def _by_unit(self, splits: list[_Split]) -> list[tuple[FsdpUnit | None, list[_Split]]]:
        """Groups the local parameters by unit, in the order that FSDP requires: inner units first."""
        members: dict[FsdpUnit | None, list[_Split]] = {}
        for split in splits:
            if split.local_name:
                members.setdefault(split.unit, []).append(split)
        root = (self.sharding.root,)
        return sorted(
            members.items(), key=lambda item: (item[0] == root, item[1][0].shard_dimension == "shard")
        )

    def _stacks_of_blocks(self) -> Iterator[list[nn.Module]]:
        for layers in self.stages.values():
            yield [self._layers[index] for index in layers]
        yield list(self._spec.vision_blocks_of(self._model))

    def _record(self, split: _Split, shape: torch.Size) -> None:
        mesh, name, box, values = self._mesh, split.names[0], split.box, None
        group = mesh.grad_reduce_group(*split.replica_dimensions)
        if split.local_name:
            parameter: Any = self._model.get_parameter(split.local_name)
            own = parameter
            if split.unit is not None:
                own = parameter._local_tensor.detach()
                box = box.split(0, mesh.index(split.shard_dimension), parameter.device_mesh.size())
            is_tied = not all(map(self._is_local, split.names))
            location = locate(self._spec, name)
            self.parameters.append(LocalParameter(name, location, parameter, own, group, is_tied))
            values = own.detach().view(box.shape) if own.numel() else None
        is_primary = split.local_name == name and mesh.index(*split.replica_dimensions) == 0
        shard = Shard(name, shape, split.dtype, split.original.requires_grad, box, values, is_primary)
        self.shards |= dict.fromkeys(split.names, shard)

    def _cast_unsharded(self) -> None:
        """Rounds the unsharded weights to their dtype, and keeps the loaded values for their masters."""
        for local in self.parameters:
            old = self.shards[local.name]
            if local.values is local.parameter and local.values.dtype != old.dtype:
                self.initial_masters[local.values] = local.values.data
                local.values.data = local.values.data.to(old.dtype)
                new = replace(old, values=local.values.detach().view(old.box.shape))
                self.shards |= {name: new for name, shard in self.shards.items() if shard is old}

    def _shift_padding_index(self) -> None:
        """The padding token's row gets no gradient, on whichever tensor-parallel rank holds it."""
        for module in self._spec.embedding_of(self._model).modules():
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                own = chunk_of(module.num_embeddings, self._mesh.index("tensor"), self._mesh.layout.tensor)
                module.padding_idx = module.padding_idx - own.start if module.padding_idx in own else None
