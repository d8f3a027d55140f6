"""Shards chosen parameters of chosen modules with FSDP2, which here sums gradients and does not average."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from tigon.parallel import transfers

T = TypeVar("T")
# The bytes of FSDP's buffers for each element of a unit. An embedding or a head needs its weights or their
# gradient, and an fp32 gradient. A layer holds all three at once, and the next layer's weights too.
END_BYTES, LAYER_BYTES = 6, 10

FsdpUnit = tuple[nn.Module, ...]  # Modules that run one after another, and are gathered together.


class _Root(nn.Module):
    """FSDP's root module. It encloses all that a micro-batch does on a stage, such as DPO's two passes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class _LoggedAllGather(DefaultAllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> Any:
        transfers.announce("all-gather", group, input_tensor)
        return super().__call__(output_tensor, input_tensor, group, async_op)


class _LoggedReduceScatter(DefaultReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        transfers.announce("reduce-scatter", group, input_tensor)
        return super().__call__(output_tensor, input_tensor, group, op, async_op)


def _device_mesh_of(group: ProcessGroup, device: torch.device) -> DeviceMesh:
    """Makes a mesh that does not keep the group alive, because DTensor's caches keep a mesh for ever."""
    mesh = DeviceMesh.from_group(group, device.type)
    # Only torch.compile reads this registry. Other code finds the group by its name.
    getattr(mesh, "_pg_registry", {}).clear()
    return mesh


class Sharding:
    """The FSDP units of one model. With none, all that it does is to call the work that it is given."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.root: Any = _Root(model)
        self.sizes: list[tuple[int, int]] = []  # Each unit's elements, and those of them that train.
        self.working_bytes = 0  # The most that FSDP's buffers take at one time.
        self._units: list[Any] = []
        self._hooked: list[nn.Module] = []
        self._blocks: dict[Any, int] = {}  # The units that are layers of a stack, with their elements.
        self._blocks_stay = self._model_stays = False
        self._device = device
        self._policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._group: ProcessGroup | None = None

    def add(
        self,
        unit: FsdpUnit,
        parameters: Sequence[nn.Parameter],
        group: ProcessGroup | None,
        *,
        is_block: bool = False,
    ) -> None:
        """Shards these parameters of a unit over the group. A block is a layer of the text or the tower."""
        assert group
        self._group = group
        self.sizes.append(
            (sum(p.numel() for p in parameters), sum(p.numel() * p.requires_grad for p in parameters))
        )
        fully_shard(
            list(unit),
            mesh=_device_mesh_of(group, self._device),
            mp_policy=self._policy,
            ignored_params={p for module in unit for p in module.parameters()} - set(parameters),
        )
        first: Any = unit[0]
        is_embedding_or_head = isinstance(first, nn.Embedding | nn.Linear | _Root)
        self.working_bytes = max(
            self.working_bytes, self.sizes[-1][0] * (END_BYTES if is_embedding_or_head else LAYER_BYTES)
        )
        if parameters:
            first.set_gradient_divide_factor(1.0)
            first.set_force_sum_reduction_for_comms(True)
            first.set_custom_all_gather(_LoggedAllGather())
            first.set_custom_reduce_scatter(_LoggedReduceScatter())
        self._units.append(first)
        self._hooked += unit
        if is_block:
            self._blocks[first] = self.sizes[-1][0]

    def close(self, stacks: Iterable[Sequence[Any]]) -> None:
        """Adds the root unit, and sets up prefetching within the `stacks` of consecutive blocks."""
        if self._units and self.root not in self._units:
            self.add((self.root,), [], self._group)
        # FSDP's implicit prefetch needs the host to run ahead, which an all-to-all's token counts prevent.
        for stack in stacks:
            units = [module for block in stack for module in block.modules() if module in self._units]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])

    def run(self, work: Callable[[], T]) -> T:
        """Runs forward passes under the root unit. The backward pass must start from the returned tensors."""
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

    def abandon_step(self) -> None:
        """Forgets a step that an error has ended. None of its collectives may still be running.

        FSDP has no call for this, so it resets what FSDP itself does at the end of a backward pass.
        """
        for unit in self._units:
            state = unit._get_fsdp_state()
            state._training_state = TrainingState.IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
            state._comm_ctx.all_gather_state = None
            if group := state._fsdp_param_group:
                group._training_state = TrainingState.IDLE
                group.finalize_backward()
                group.comm_ctx.post_forward_order = []
                for parameter in group.fsdp_params:
                    parameter.unsharded_accumulated_grad = None
                    if hasattr(parameter, "_unsharded_param"):
                        parameter.unsharded_param.grad = None
        self.release()

    def _keep_gathered(self, keeps: bool) -> None:
        """Sets whether weights stay gathered, and gradients unreduced, after a backward pass."""
        for unit in self._units:
            stays = keeps or (self._blocks_stay and unit in self._blocks)
            unit.set_reshard_after_backward(not stays, recurse=False)
            unit.set_requires_gradient_sync(not keeps, recurse=False)

    def gather_model_once(self) -> None:
        """From now on, all weights stay gathered for a whole step, and gradients are reduced once."""
        self._model_stays = True
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
        # FSDP cannot hold back the gradients of a unit that it has never gathered, and a first micro-batch
        # without images skips the tower.
        with self.gathered():
            pass

    @property
    def block_elements(self) -> int:
        """The elements of all units that are blocks."""
        return sum(self._blocks.values())

    def gather_blocks_once(self) -> None:
        """From now on, the blocks' weights stay gathered for a whole step. Their gradients do not."""
        self._blocks_stay = True
        for unit in self._blocks:
            unit.set_reshard_after_forward(False, recurse=False)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, weights are whole and FSDP's hooks are off, so a CUDA graph can capture a pass."""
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
        """Frees all gathered weights, which would otherwise miss the next update."""
        for unit in self._units:
            unit.reshard()
