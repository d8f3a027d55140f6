"""Divides a rank's device memory between the optimizer, gathered weights, caches and activations."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import nn
from transformers import PreTrainedModel

from tigon.config.step_settings import StepSettings
from tigon.engine.cuda_graphs import CudaGraphRunner, max_graph_rows
from tigon.engine.fp8_cache import Fp8Cache, spare_bytes
from tigon.engine.local_model import LocalModel
from tigon.engine.numerics import compute_dtype, has_master_weights
from tigon.errors import TigonError
from tigon.metrics.flops import BatchCounts, rows_in
from tigon.models.families import spec_of
from tigon.models.fp8_gain import unmark_slower
from tigon.models.locations import Role
from tigon.models.quantized import expanded_bytes
from tigon.models.recompute import RecomputePolicy
from tigon.ops.fp8.recipes import gemm_kernels
from tigon.ops.library import kernels
from tigon.optim.state_size import state_size
from tigon.parallel.mesh import Mesh
from tigon.parallel.pipeline import Pipeline
from tigon.plan.activations import ActivationPlan, ActivationPlanner, HostLink, RankShard, requested_offload
from tigon.plan.choice import GatherPolicy
from tigon.plan.cluster import PINNED_SHARE, available_memory, local_gpu
from tigon.plan.search import EXPERT_BUDGET_SHARE
from tigon.runtime.offload import ActivationOffload, free_host_bytes, host_link_bandwidth

# An optimizer state below this share of the free memory would free too little to be worth offloading.
_MIN_OFFLOADED_SHARE = 0.1
# After a step has run out of memory, the budget becomes this share of what it was predicted to need.
_BUDGET_AFTER_OOM = 0.8
# The share of the host link's measured bandwidth that a plan counts on.
_LINK_SHARE = 0.9


class StepMemory:
    """Plans a step's memory for its `largest` micro-batch.

    First `should_offload_optimizer` decides where the optimizer's state goes. Once that is allocated,
    `divide_remainder` sets the `budget` for activations, and `plan` fits each micro-batch into it.
    """

    budget: int  # The bytes left for activations and CUDA graphs.
    gather_policy: GatherPolicy
    fp8_cache: Fp8Cache
    slower_in_fp8: Counter[Role]  # how many layers leave each of their parts in bf16, for speed
    graphs: CudaGraphRunner | None
    # Under expert parallelism, the most rows for which any rank may use graphs. It is the same on all ranks.
    max_graph_rows = 0.0
    _agreed_graph_bytes = 0

    def __init__(
        self,
        model: PreTrainedModel,
        local: LocalModel,
        settings: StepSettings,
        mesh: Mesh,
        pipeline: Pipeline | None,
        largest: BatchCounts,
    ) -> None:
        self._model, self._local, self._settings, self._mesh = model, local, settings, mesh
        spec = spec_of(model)
        self._largest, self._layers, self._top_k = (
            largest,
            spec.layers_of(model),
            spec.dims(model.config).top_k,
        )
        self._offload = ActivationOffload(mesh.device)
        layout = mesh.layout
        portion = RankShard(
            [index for layers in local.stages.values() for index in layers] if pipeline else None,
            0 in local.stages,
            layout.pipeline * layout.virtual - 1 in local.stages,
            layout.sequence_ranks,
            layout.tensor,
            layout.expert,
            pipeline.in_flight if pipeline else 1,
            mesh.gathers_tokens,
        )
        self._planner = ActivationPlanner(model, settings, mesh.device, portion)
        # These buffers come and go within a step, so the allocator does not show them now.
        self._transient_bytes = local.sharding.working_bytes
        self._transient_bytes += expanded_bytes(self._layers, compute_dtype(settings))
        if pipeline:
            rows = sum(largest.sample_lengths) // layout.sequence_ranks
            self._transient_bytes += pipeline.buffer_bytes(rows)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The tower's blocks and the text layers that this rank runs, in their order."""
        return self._planner.blocks

    def should_offload_optimizer(self) -> bool:
        """Whether the optimizer's state goes to host memory, as it does on all ranks if one needs that."""
        return any(self._mesh.host_group.gather(self._needs_offloaded_optimizer()))

    def divide_remainder(self) -> None:
        """Measures the memory that the optimizer has left, and keeps weights gathered in what is spare."""
        mesh = self._mesh
        budget = int(self._available_bytes() * (EXPERT_BUDGET_SHARE if mesh.dispatch else 1))
        # Recomputing a layer repeats its collectives, so all ranks of a pipeline stage must plan alike.
        budgets = mesh.host_group.gather((mesh.index("pipeline"), budget))
        self.budget = min(each for stage, each in budgets if stage == mesh.index("pipeline"))
        self._choose_gathering()

    def use_idle_host_link(self) -> None:
        """Lets the first layers offload in place of recomputing, as far as the link to the host keeps up."""
        device, is_auto = self._mesh.device, self._settings.recompute == self._settings.offload == "auto"
        # The GPUs of a node share their links with each other, and with collectives.
        if device.type != "cuda" or self._mesh.is_distributed or not is_auto:
            return
        if self._planner.plan(self._largest, self.budget).levels:
            with suppress(TigonError):  # The host has no memory to pin.
                flops_per_byte = local_gpu(device).sustained_flops / (
                    _LINK_SHARE * host_link_bandwidth(device)
                )
                self._planner.use_host_link(HostLink(flops_per_byte, PINNED_SHARE * free_host_bytes()))

    def add_caches(self, *, allows_graphs: bool) -> None:
        """Gives memory that the largest micro-batch leaves to FP8 weight copies, and enables CUDA graphs."""
        mesh, layout = self._mesh, self._mesh.layout
        self._plan_fp8()
        self.budget -= self.fp8_cache.copy_bytes
        sizes = layout.pipeline, layout.tensor, layout.context, layout.expert, layout.shard
        suits = mesh.device.type == "cuda" and kernels.cuda_graphs_suit_layout(*sizes, mesh.gathers_tokens)
        self.graphs = CudaGraphRunner(self._model, mesh.device) if allows_graphs and suits else None
        if self.graphs and mesh.dispatch:
            self.max_graph_rows = max_graph_rows(self._model, self._layers)

    def begin_step(self) -> None:
        """Ranks capture graphs at different times, but must plan alike if their layers run collectives."""
        if self.max_graph_rows:
            held = self.graphs.held_bytes if self.graphs else 0
            self._agreed_graph_bytes = max(self._mesh.host_group.gather(held))

    def _plan_fp8(self) -> None:
        """Budgets FP8's caches, and leaves in bf16 what FP8 would slow down, unless it is emulated."""
        model, layout, settings, device = self._model, self._mesh.layout, self._settings, self._mesh.device
        self.fp8_cache, self.slower_in_fp8 = self._new_fp8_cache(), Counter()
        tokens = sum(self._largest.sample_lengths)
        if not settings.fp8 or not tokens or gemm_kernels(settings.fp8_recipe, device) == "emulated":
            return
        # The experts go first, because without them the projections' copies may fit.
        for experts, share in ((True, layout.expert / layout.sequence_ranks), (False, 1 / layout.context)):
            # A resumed run may have less memory for copies, and under full determinism must round as before.
            has_copies = self.fp8_cache.copy_bytes > 0 and not settings.deterministic
            self.slower_in_fp8 += unmark_slower(
                model, spec_of(model), tokens * share, has_copies=has_copies, experts=experts
            )
            self._planner.read_model()
            self.fp8_cache = self._new_fp8_cache()

    def _new_fp8_cache(self) -> Fp8Cache:
        return Fp8Cache(self._model, self.blocks, self._planner.plan(self._largest, self.budget), self.budget)

    def plan(self, batch: BatchCounts) -> ActivationPlan:
        """What a micro-batch must recompute or offload to fit."""
        return self._planner.plan(batch, self._budget_beside_graphs)

    @contextmanager
    def applying_plan(
        self, batch: BatchCounts, before_block: Callable[[nn.Module], None]
    ) -> Iterator[tuple[RecomputePolicy, CudaGraphRunner | None]]:
        """Yields what carries out a micro-batch's plan, for the forward and backward pass inside."""
        plan = self.plan(batch)
        try:
            self._offload.reserve(plan.early_offload.host_bytes)
        except TigonError:  # The host's memory has been taken since, and recomputing needs none.
            self._planner.use_host_link(HostLink())
            self._offload, plan = ActivationOffload(self._mesh.device), self.plan(batch)
        windows = self._planner.offload_windows(plan)

        def around_block(block: nn.Module) -> AbstractContextManager[None]:
            before_block(block)
            return self._offload.block(windows[block]) if block in windows else nullcontext()

        graphs = None if plan.saves_memory else self.graphs
        try:
            yield RecomputePolicy(plan.levels, around_block, plan.saves_states, plan.saves_inputs), graphs
        finally:
            if windows:
                self._offload.finish()

    def deferred_wgrads(self, batches: Sequence[BatchCounts]) -> list[bool]:
        """For each micro-batch, whether its experts leave their FP8 wgrad GEMMs to the next one."""
        graphs, tokens = self.graphs, list(map(rows_in, batches))
        # FSDP and pipelines take gradients a micro-batch at a time, and expert parallelism makes their
        # operands' size unknown. Deferring also changes FP8's scales, so no distributed layout does it,
        # and nor does a run whose results must not depend on its spare memory.
        may_defer = self.fp8_cache.may_defer_wgrads and not (
            self._mesh.is_distributed or self._settings.deterministic
        )
        # A graph's replay would add to a gradient that is yet to be written.
        if not may_defer or (graphs and any(graphs.wants(self._layers, count) for count in tokens)):
            return [False] * len(batches)
        spare = spare_bytes(list(map(self.plan, batches)), self._budget_beside_graphs)
        return self.fp8_cache.deferred_wgrads([count * self._top_k for count in tokens], spare)

    def replan_after_oom(self, batches: Sequence[BatchCounts]) -> bool:
        """Plans for less memory from now on. Returns whether that changes anything for these batches.

        All ranks must call this with the same batches, so that they go on planning alike.
        """
        gather = self._mesh.host_group.gather
        if any(gather(bool(self.fp8_cache.copy_bytes or self.fp8_cache.may_defer_wgrads))):
            self.budget += self.fp8_cache.copy_bytes
            self.fp8_cache.release()
            self.graphs = None  # They read the FP8 copies.
        else:
            before = [self.plan(batch).needed_bytes for batch in batches]
            self.budget = int(_BUDGET_AFTER_OOM * min(self.budget, max(before)))
            if not any(gather(before != [self.plan(batch).needed_bytes for batch in batches])):
                return False
        if self._mesh.host_group.is_rank0:
            warnings.warn(
                "The step ran out of memory, so it starts again and keeps less from now on.", stacklevel=1
            )
        return True

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """Inside, every kernel is launched by itself, under the same plans as outside."""
        graphs, budget = self.graphs, self.budget
        self.graphs, self.budget = None, self._budget_beside_graphs
        try:
            yield
        finally:
            self.graphs, self.budget = graphs, budget

    @property
    def _budget_beside_graphs(self) -> int:
        if self.max_graph_rows:
            return self.budget - self._agreed_graph_bytes
        return self.budget - (self.graphs.held_bytes if self.graphs else 0)

    def _available_bytes(self) -> int:
        return available_memory(self._mesh.device) - self._transient_bytes

    def _needs_offloaded_optimizer(self) -> bool:
        settings, local = self._settings, self._local
        if (asked := requested_offload(settings.offload, "optimizer")) is not None:
            return asked
        if settings.prefers_host_optimizer:
            return True
        sizes = [
            (p.numel(), state_size(p.dtype, has_master_weights(settings))) for p in local.trained.values()
        ]
        gradient_bytes = sum(count * size.gradient for count, size in sizes)
        state_bytes = sum(count * size.on_device for count, size in sizes)
        # The optimizer will free the initial masters, and allocate the gradients unless the reducer has.
        budget = self._available_bytes() + sum(values.nbytes for values in local.initial_masters.values())
        budget -= state_bytes + (gradient_bytes if local.gradients is None else 0)
        is_worthwhile = state_bytes + gradient_bytes > _MIN_OFFLOADED_SHARE * max(0, budget)
        return is_worthwhile and not self._planner.plan(self._largest, budget).fits

    def _choose_gathering(self) -> None:
        sharding, device = self._local.sharding, self._mesh.device
        itemsize = compute_dtype(self._settings).itemsize
        # A model that stays gathered also accumulates its gradients unsharded, in fp32.
        model_bytes = sum(elements * itemsize + 4 * trained for elements, trained in sharding.sizes)
        # Under expert parallelism the blocks are small, and the links are busy with tokens.
        block_bytes = sharding.block_elements * itemsize if self._mesh.dispatch else 0
        offers = model_bytes * may_keep_model_gathered(device), block_bytes * may_keep_blocks_gathered(device)
        self.gather_policy = self._planner.gather_policy(self._largest, self.budget, *offers)
        if self.gather_policy == GatherPolicy.ONCE:
            self.budget -= model_bytes
            sharding.gather_model_once()
        elif self.gather_policy == GatherPolicy.BLOCKS_ONCE:
            self.budget -= block_bytes
            sharding.gather_blocks_once()


def may_keep_model_gathered(device: torch.device) -> bool:
    """Whether all FSDP units may stay gathered for a step. The CPU's memory is not planned, so not there."""
    return device.type == "cuda"


def may_keep_blocks_gathered(device: torch.device) -> bool:
    """Whether the blocks' FSDP units may stay gathered for a step."""
    return device.type == "cuda"
