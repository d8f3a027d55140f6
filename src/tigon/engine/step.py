"""One optimizer step over packed micro-batches, on any number of ranks. Nothing in it waits for the GPU."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.config.step_settings import StepSettings
from tigon.engine.communication import beside_collectives, gathers_tokens
from tigon.engine.local_model import ModelSource, adapt_model, config_of, open_model, place_model
from tigon.engine.memory import StepMemory
from tigon.engine.micro_batches import MicroBatch, MicroBatcher, StepTotals
from tigon.engine.numerics import compute_dtype, configure_numerics
from tigon.engine.optimizer import build_optimizer
from tigon.engine.reference import FrozenReference, frozen_towers, open_reference
from tigon.errors import is_out_of_memory
from tigon.finetune.param_groups import group_parameters
from tigon.generate.decoder import DecodeGroup, Decoder
from tigon.generate.expert_parallel import ExpertDecodeGroup
from tigon.metrics.flops import BatchCounts, Counts, FlopCounter, Work
from tigon.models.batch import PackedBatch
from tigon.models.families import spec_of
from tigon.models.fp8 import without_fp8
from tigon.models.fp8_gain import unmark_as_in
from tigon.models.head import balance_loss
from tigon.models.passes import PassContext, PassInputs
from tigon.models.tower_cache import TowerCache
from tigon.objectives.base import Loss, LossOutput
from tigon.objectives.log_probs import LogProbRecorder
from tigon.objectives.registry import objective_of
from tigon.ops.bundle import Bundle
from tigon.ops.execution import ExecutionMode, executing
from tigon.ops.library import kernels
from tigon.ops.sinks import without_memory
from tigon.optim.cpu_offload import OffloadedAdamW
from tigon.parallel.layout import Layout
from tigon.parallel.mesh import Mesh
from tigon.parallel.recovery import run_together
from tigon.parallel.shards import Shard
from tigon.plan.activations import ActivationPlan
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup

B = TypeVar("B", bound=Bundle)


class StepResult(NamedTuple):
    """A step's metrics over all ranks. The tensors are on the device, and may not have been computed yet."""

    loss: Tensor
    grad_norm: Tensor  # Before clipping.
    accuracy: Tensor
    metrics: Mapping[str, Tensor]  # Those of the objective, such as DPO's rewards.
    work: Work


class TrainingStep:
    """Trains the model in `source`: forward, backward, the reduction of gradients, and the update.

    Every rank of `host_group` makes one, and they divide the work as `layout` says. The defaults are a single
    process, which is a mesh of size 1 with no process group. Memory is planned for micro-batches as large as
    `largest`. An objective that needs a reference model uses `reference`, or else the model as it starts.
    """

    def __init__(
        self,
        source: ModelSource,
        settings: StepSettings,
        device: torch.device,
        largest: BatchCounts | None = None,
        reference: ModelSource | None = None,
        *,
        layout: Layout | None = None,
        host_group: HostGroup = SINGLE_PROCESS,
    ) -> None:
        configure_numerics(settings, device)
        self.settings, self.objective, self._device = settings, objective_of(settings), device
        spec = spec_of(config := config_of(source))
        dims, layout = spec.dims(config), layout or Layout()
        gathers = gathers_tokens(layout, dims.top_k, settings, device)
        self.mesh = mesh = Mesh(layout, dims.experts, device, host_group, gathers_tokens=gathers)

        # Adapters, kernels and parameter groups are the same on every rank, so they go on the whole model.
        opened = open_model(source, settings, mesh)
        opened_reference = None if reference is None else open_reference(reference, mesh)
        self.model = model = opened.module.to(device)
        self.adapters, self.report = adapt_model(model, settings, mesh)
        self.groups = group_parameters(model, settings)
        self.count_flops, self.count_for_limit = FlopCounter(model), FlopCounter(model, limit=True)
        self._moe_layers = sum(spec.experts_of(layer) is not None for layer in spec.layers_of(model))
        frozen = None
        if self.objective.needs_reference:
            frozen = FrozenReference(opened_reference, opened, self.adapters, settings, mesh)
        self._loss = self.objective.build_loss(frozen.borrow if frozen else None)

        # From here on, the model has only this rank's weights.
        self._local = local = place_model(opened, self.groups, settings, mesh)
        self.trained, shards = local.trained, local.shards()
        # A sharded tower's blocks run collectives, which a rank with cached frames would leave out.
        repeats_frames = self.objective.rolls_out or self.objective.needs_reference
        caches = repeats_frames and settings.share_prefixes and mesh.layout.shard == 1
        self.tower_cache = TowerCache(frozen_towers(model, frozen) if caches else ())
        self._batcher = MicroBatcher(model.config, mesh, list(local.stages), self.count_flops)
        self._pipeline = self._batcher.build_pipeline(self.objective.forward_passes, compute_dtype(settings))

        # The optimizer takes its memory first, and activations are fitted into what it leaves.
        largest = largest or Counts()
        self.memory = StepMemory(model, local, settings, mesh, self._pipeline, largest)
        offloads = self.memory.should_offload_optimizer()
        self.optimizer = build_optimizer(local, self.groups, settings, self.memory.blocks, offloads=offloads)
        self.memory.divide_remainder()
        self.memory.budget -= frozen.snapshot_adapters() if frozen else 0
        if not self.offloads_optimizer:
            self.memory.use_idle_host_link()
        self.memory.add_caches(allows_graphs=self._allows_graphs and not self.offloads_optimizer)
        self._batcher.max_graph_rows = self.memory.max_graph_rows
        self.report = self.report.with_slower_in_fp8(self.memory.slower_in_fp8, sum(largest.sample_lengths))
        if frozen and frozen.separate and self.memory.slower_in_fp8:
            unmark_as_in(frozen.separate, model)

        # Of the ranks that hold the same values, only one counts their gradient towards the norm.
        pairs = zip(self.trained, self.optimizer.gradients, strict=True)
        self._counted_gradients = [gradient for name, gradient in pairs if shards[name].is_primary]
        if mesh.is_distributed:  # The ranks have drawn the same adapters, but their dropout should differ.
            torch.manual_seed(settings.seed + host_group.rank)

    def run(
        self, batches: Sequence[PackedBatch], lr_factor: float = 1.0, *, waits_for_update: bool = True
    ) -> StepResult:
        """Trains on this rank's micro-batches.

        Unless it `waits_for_update`, the update may run on into the next step, and nothing but that step may
        touch the weights before `wait_for_update`.
        """
        totals = self._batcher.totals(batches, self._loss.count)
        self.memory.begin_step()
        while True:
            try:
                sums = run_together(partial(self._compute_gradients, batches, totals), self.mesh)
                break
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.memory.replan_after_oom(totals.largest)):
                    raise
                self._local.sharding.abandon_step()
                self.optimizer.discard_gradients()

        gradients = [gradient.tensor for gradient in self._counted_gradients if gradient.written]
        norm = kernels.gradient_norm(gradients) if gradients else torch.zeros_like(sums.loss)
        sums, norm = self._reduce_over_ranks(sums, norm)
        # If nothing else may write the weights before the next step, the update refreshes their FP8 copies.
        self.optimizer.step(lr_factor, norm, () if waits_for_update else self.memory.fp8_cache.fp8.copies)
        if waits_for_update:
            self.wait_for_update()
        return StepResult(sums.loss, norm, sums.accuracy, sums.metrics, totals.work)

    def wait_for_update(self) -> None:
        """Makes the current stream wait for the last update. Afterwards it may read and write the weights."""
        self.optimizer.wait_for_update()
        self.memory.fp8_cache.fp8.expect_changes()

    def _compute_gradients(self, batches: Sequence[PackedBatch], totals: StepTotals) -> LossOutput:
        """Adds up the gradients of all ranks' micro-batches, and returns this rank's share of the loss."""
        if not totals.micro_batches:
            return LossOutput.zeros(self._device)
        sharding, reducer, fp8 = self._local.sharding, self._local.reducer, self.memory.fp8_cache.fp8
        # An offloaded update runs block by block, just ahead of the first forward pass. FSDP, though, gathers
        # a block's weights before its turn.
        if sharding.sizes:
            self.optimizer.wait_for_update()
        else:
            self.optimizer.wait_for_update_outside_blocks()
        reducer.begin_step()
        sharding.begin_step()
        with self.optimizer.collecting(), fp8.caching_weights(), self.tower_cache.keeping():
            if self.memory.graphs:
                fp8.refresh()
            sums = self._run_micro_batches(self._loss, batches, totals)
        sharding.finish_step()
        reducer.finish_step(saw_media=totals.has_media)
        return sums

    def _run_micro_batches(
        self, loss: Loss, batches: Sequence[PackedBatch], totals: StepTotals
    ) -> LossOutput:
        """Runs each micro-batch forward, and backward too if gradients are enabled."""
        sums, trains = LossOutput.zeros(self._device), torch.is_grad_enabled()
        balance_weight = trains * self.settings.moe_aux_loss_coef / max(1, totals.micro_batches)
        micro_batch_at = cache(partial(self._batcher.micro_batch, batches, totals))

        def run_stage(stage: int, index: int, incoming: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
            nonlocal sums
            micro_batch = micro_batch_at(index)
            inputs = self._batcher.inputs(micro_batch, stage, incoming)
            with (
                executing(self._execution_mode),
                self._pass_context(micro_batch, stage, needs_router_loads=balance_weight != 0) as context,
            ):
                forward = partial(self._forward, loss, inputs, context, totals.loss_count, balance_weight)
                outgoing, share = self._local.sharding.run(forward)
                value = share.loss * 0.0 if micro_batch.is_dummy else share.loss
                self.optimizer.wait_for_update()  # The last update still reads the gradient buffers.
                # A pipeline's schedule starts the backward passes itself. With the language model frozen, a
                # batch of text alone reaches nothing that trains.
                if value.requires_grad and not self._pipeline:
                    value.backward()
                    self.optimizer.absorb()
            sums = sums.plus(share, 0.0 if micro_batch.is_dummy else 1.0)
            heartbeat.beat()
            return outgoing, value

        count = len(totals.largest)
        if self._pipeline and count:
            with beside_collectives(self.mesh, reduces_gradients=False):
                self._pipeline.run(run_stage, [micro_batch_at(index).parallel.rows for index in range(count)])
            return sums
        defers_wgrad = self.memory.deferred_wgrads(totals.largest) if trains else [False] * count
        for index in range(count):
            self.memory.fp8_cache.fp8.wgrads.is_open = defers_wgrad[index]
            if is_last := trains and index == count - 1:  # Its backward pass hides the gradients' reduction.
                self._local.sharding.reduce_in_next_backward()
                # A replay runs no hooks, and all ranks must start their collectives in the same order.
                if not self._batcher.may_replay(totals.largest[index]):
                    self._local.reducer.reduce_in_next_backward()
            # The GEMMs' order of sums depends on their SMs, which a graph fixes for all micro-batches.
            with beside_collectives(self.mesh, reduces_gradients=is_last and not self.settings.deterministic):
                run_stage(0, index, ())
        return sums

    @property
    def _execution_mode(self) -> ExecutionMode:
        # The passes before a capture must set up the libraries that it calls. A deterministic run must give
        # the same bits with graphs and without.
        return "replayed" if self.memory.graphs or self.settings.deterministic else "eager"

    @contextmanager
    def _pass_context(
        self, micro_batch: MicroBatch, stage: int, *, needs_router_loads: bool
    ) -> Iterator[PassContext]:
        """Says how a micro-batch runs on a stage. A backward pass that follows at once belongs inside."""
        layers = self._local.stages[stage]
        context = PassContext(
            parallel=micro_batch.parallel,
            # Without a pipeline, a reference model runs all of its own layers, however many it has.
            layers=slice(layers.start, layers.stop) if self._pipeline else slice(None),
            label_smoothing=self.settings.label_smoothing,
            needs_router_loads=needs_router_loads,
            drops_unread_rows=self.settings.drops_unread_rows,
            tower_cache=self.tower_cache,
        )
        if not torch.is_grad_enabled():
            yield context
            return
        before_block = self.optimizer.wait_for_update
        with self.memory.applying_plan(micro_batch.largest, before_block) as (policy, graphs):
            yield context.replace(recompute=policy, runner=graphs)

    def _forward(
        self, loss: Loss, inputs: PassInputs, context: PassContext, loss_count: int, balance_weight: float
    ) -> tuple[Sequence[Tensor], LossOutput]:
        """Returns the tensors for the next pipeline stage, and this rank's share of the step's loss."""
        share, outputs = loss.compute(self.model, inputs, context, max(1, loss_count))
        if outputs.router_loads:
            loads = context.parallel.total(torch.stack(list(outputs.router_loads))).unbind()
            # The balance loss is a mean over all MoE layers, and each rank with these rows takes a share.
            weight = balance_weight * len(loads) / (self._moe_layers * context.parallel.size)
            share = share._replace(loss=share.loss + weight * balance_loss(loads, inputs.batch.tokens))
        return outputs.outgoing, share

    def _reduce_over_ranks(self, sums: LossOutput, norm: Tensor) -> tuple[LossOutput, Tensor]:
        """Adds up the ranks' shares of the loss and of the gradient norm, in one all-reduce."""
        if not self.mesh.is_distributed:
            return sums, norm
        names, zero = self.objective.metrics, torch.zeros_like(sums.loss)
        metrics = [sums.metrics.get(name, zero) for name in names]
        numbers = torch.stack([norm.square(), sums.loss, sums.accuracy, *metrics])
        dist.all_reduce(numbers)
        squares, loss, accuracy, *metrics = numbers
        return LossOutput(loss, accuracy, dict(zip(names, metrics, strict=True))), squares.sqrt()

    # Passes that do not update the weights.

    def accumulate(self, batches: Sequence[PackedBatch]) -> tuple[Tensor, Tensor]:
        """Adds the batches' gradients to `gradients`, and returns the loss and the accuracy."""
        sums = self._compute_gradients(batches, self._batcher.totals(batches, self._loss.count))
        return self._reduce_over_ranks(sums, sums.loss)[0][:2]

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Sequence[PackedBatch]]) -> dict[str, float]:
        """The mean loss and metrics of the batches, under names that start with `eval_`."""
        sums, count = LossOutput.zeros(self._device), 0
        with self._eval_mode(), self.memory.fp8_cache.fp8.caching_weights():
            for batches in steps:
                step_sums, step_count = self._score(self._loss, batches)
                sums, count = sums.plus(step_sums), count + step_count
        metrics = {"loss": sums.loss, **sums.metrics}
        # No rank of a split vocabulary sees the largest logit.
        if not sums.metrics and self.objective.reports_token_accuracy and self.mesh.layout.tensor == 1:
            metrics["accuracy"] = sums.accuracy
        return {f"eval_{name}": value.item() / (count or torch.nan) for name, value in metrics.items()}

    @torch.no_grad()
    def log_probs(self, batches: Sequence[PackedBatch], temperature: float) -> list[Tensor]:
        """The log-probabilities of each micro-batch's labels, as a training pass would give them."""
        self.wait_for_update()
        recorder = LogProbRecorder(temperature)
        with self.memory.fp8_cache.fp8.caching_weights():
            self._score(recorder, batches)
        return recorder.log_probs[: len(batches)]

    def _score(self, loss: Loss, batches: Sequence[PackedBatch]) -> tuple[LossOutput, int]:
        """Returns the sums over all ranks' batches, and the count to divide them by."""
        totals = self._batcher.totals(batches, loss.count)
        with self.tower_cache.keeping():
            sums = self._run_micro_batches(loss, batches, totals._replace(loss_count=1))
        self._local.sharding.release()
        return self._reduce_over_ranks(sums, sums.loss)[0], totals.loss_count

    def decoder(self) -> Decoder:
        """A decoder on the weights that train. It must run inside `decoding`."""
        mesh, dtype, group = self.mesh, compute_dtype(self.settings), DecodeGroup()
        if mesh.dispatch:
            group = ExpertDecodeGroup(mesh.dispatch, mesh.layout.expert, mesh.host_group)
        return Decoder(
            self.model,
            self._device,
            dtype,
            group,
            self._free_gradients,
            self._allows_graphs,
            self.tower_cache,
        )

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Inside, the model is ready to generate: in eval mode, with its weights gathered."""
        # With a few rows at a time, quantising to FP8 would cost more than it saves.
        with self._eval_mode(), without_fp8(), self._local.sharding.gathered():
            yield

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        self.wait_for_update()
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    def _free_gradients(self) -> AbstractContextManager[None]:
        """Lends the gradient buffers' memory to the KV cache, since they hold nothing between updates."""
        self.memory.graphs = None  # The buffers come back at other addresses, which a graph cannot follow.
        return without_memory(self.optimizer.gradients)

    # What the trainer and the tools ask of a step.

    def shards(self) -> Mapping[str, Shard]:
        """This rank's part of every parameter, by name."""
        return self._local.shards()

    def gradients(self) -> dict[str, Tensor]:
        """What `accumulate` has added up since the last update, unclipped."""
        pairs = zip(self.trained, self.optimizer.gradients, strict=True)
        return {name: gradient.tensor for name, gradient in pairs if gradient.written}

    def plan(self, batch: BatchCounts) -> ActivationPlan:
        """What a micro-batch of this size recomputes or offloads."""
        return self.memory.plan(batch)

    @property
    def offloads_optimizer(self) -> bool:
        return isinstance(self.optimizer, OffloadedAdamW)

    def pinned(self, bundle: B) -> B:
        """The tensors in pinned host memory, if they are bound for a GPU."""
        return bundle.pin_memory() if self._device.type == "cuda" else bundle

    @property
    def _allows_graphs(self) -> bool:
        # An unfused module's gradients go through autograd, which a replay would leave out.
        return self.settings.cuda_graphs and not self.report.skipped
