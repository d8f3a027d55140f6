"""FSDP2 around chosen parameters of chosen modules. It sums gradients, where by default it would average."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

T = TypeVar("T")
# FSDP's buffers for each element of a unit: its weights, their gradient, and a gradient in fp32. A layer
# holds all three at once, and the next one's weights too.
END_BYTES, LAYER_BYTES = 6, 10

Unit = tuple[nn.Module, ...]  # Modules that run in turn, and are gathered as one.


class _Root(nn.Module):
    """Around all that a micro-batch does on a stage, which for DPO is two passes of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _mesh_of(group: ProcessGroup, device: torch.device) -> DeviceMesh:
    """DTensor's caches keep a mesh for good, and its group must end with the job."""
    mesh = DeviceMesh.from_group(group, device.type)
    # Only torch.compile reads it. Other code finds the group by its name.
    getattr(mesh, "_pg_registry", {}).clear()
    return mesh


class Sharding:
    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.root: Any = _Root(model)
        self.sizes: list[tuple[int, int]] = []  # Each unit's elements, and those of them that train.
        self.working_bytes = 0
        self._units: list[Any] = []
        self._hooked: list[nn.Module] = []
        self._blocks: dict[Any, int] = {}  # The units that are layers of a stack, with their elements.
        self.blocks_stay = self._model_stays = False
        self._device = device
        self._policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._group: ProcessGroup | None = None

    def add(self, unit: Unit, parameters: Sequence[nn.Parameter], group: ProcessGroup | None) -> None:
        assert group
        self._group = group
        self.sizes.append(
            (sum(p.numel() for p in parameters), sum(p.numel() * p.requires_grad for p in parameters))
        )
        fully_shard(
            list(unit),
            mesh=_mesh_of(group, self._device),
            mp_policy=self._policy,
            ignored_params={p for module in unit for p in module.parameters()} - set(parameters),
        )
        first: Any = unit[0]
        is_end = isinstance(first, nn.Embedding | nn.Linear | _Root)
        self.working_bytes = max(
            self.working_bytes, self.sizes[-1][0] * (END_BYTES if is_end else LAYER_BYTES)
        )
        if parameters:
            first.set_gradient_divide_factor(1.0)
            first.set_force_sum_reduction_for_comms(True)
        self._units.append(first)
        self._hooked += unit
        if hasattr(first, "mlp"):
            self._blocks[first] = self.sizes[-1][0]

    def close(self, runs: Iterable[Sequence[Any]]) -> None:
        """Each of the `runs` lists blocks that always follow one another."""
        if self._units and self.root not in self._units:
            self.add((self.root,), [], self._group)
        # The host does not always run ahead, since it waits for the experts' counts.
        for run in runs:
            units = [module for block in run for module in block.modules() if module in self._units]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])

    def run(self, work: Callable[[], T]) -> T:
        """The backward pass must start from tensors in the result."""
        return cast(T, self.root(work))

    def begin_step(self) -> None:
        """Call this before a step's first micro-batch."""
        self._keep_gathered(self._model_stays)

    def reduce_in_next_backward(self) -> None:
        """Call this before a step's last micro-batch, whose backward pass then hides the reduce-scatters."""
        self._keep_gathered(False)

    def finish_step(self) -> None:
        """Reduces the gradients that are still unsharded, and frees the gathered weights."""
        if self._model_stays and self._units:
            self._keep_gathered(False)
            # FSDP reduces whatever it holds at the end of any backward pass, even an empty one.
            self.run(torch.zeros((), device=self._device, requires_grad=True).clone).backward()
        self.release()

    def _keep_gathered(self, keeps: bool) -> None:
        """Whether weights stay gathered, and gradients add up unreduced, from one micro-batch to the next."""
        for unit in self._units:
            stays = keeps or (self.blocks_stay and unit in self._blocks)
            unit.set_reshard_after_backward(not stays, recurse=False)
            unit.set_requires_gradient_sync(not keeps, recurse=False)

    def gather_model_once(self) -> None:
        """From now on, all weights stay gathered for a whole step, and gradients are reduced once."""
        self._model_stays = True
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)

    @property
    def block_elements(self) -> int:
        return sum(self._blocks.values())

    def gather_blocks_once(self) -> None:
        """Their weights then stay until `release`, whenever their gradients are reduced."""
        self.blocks_stay = True
        for unit in self._blocks:
            unit.set_reshard_after_forward(False, recurse=False)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, weights are whole and FSDP's hooks are off, so a pass can be captured."""
        if not self._units:
            yield
            return
        self.run(lambda: None)  # FSDP sets itself up at the first call.
        for unit in self._units:
            unit.unshard()
        tables = [table for m in self._hooked for table in (m._forward_pre_hooks, m._forward_hooks)]
        saved = [dict(table) for table in tables]
        for table in tables:
            table.clear()
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.update(hooks)
            self.release()

    def release(self) -> None:
        """What stayed gathered would miss the update."""
        for unit in self._units:
            unit.reshard()
