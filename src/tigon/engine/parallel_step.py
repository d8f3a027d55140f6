"""The step of one rank among several. Every rank runs the same collectives, whatever its batches hold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tigon.checkpoint.load import load_model, unmaterialized_model
from tigon.checkpoint.quantize import fill_and_pack, mark_weights
from tigon.checkpoint.reader import Checkpoint
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import StepResult, T, TrainingStep
from tigon.errors import SharedError, TigonError
from tigon.finetune.lora import quantizing, whole_weights
from tigon.generate.decoder import DecodeGroup
from tigon.generate.expert_parallel import ExpertDecodeGroup
from tigon.metrics.flops import BatchCounts, Counts, Work
from tigon.models.batch import PackedBatch, Patches, Sample, pack_samples, place_patches
from tigon.models.fp8 import marked_modules
from tigon.models.head import balance_loss
from tigon.models.passes import PassContext, PassInputs
from tigon.models.patch.adapters import is_lora
from tigon.models.spec import injected_layers
from tigon.objectives.base import LossOutput
from tigon.ops.fp8 import ALIGNMENT
from tigon.ops.library import kernels
from tigon.parallel.gradients import Reducer
from tigon.parallel.layout import Layout
from tigon.parallel.mesh import Mesh
from tigon.parallel.pipeline import Pipeline
from tigon.parallel.placement import Placement
from tigon.parallel.sequence import SequenceParallel
from tigon.parallel.shards import Shard
from tigon.plan.activations import Planner, Portion
from tigon.plan.choice import Gathering
from tigon.plan.search import ROOM_WITH_EXPERTS
from tigon.runtime import heartbeat
from tigon.runtime.host_group import HostGroup


class Stored(NamedTuple):
    """A hollow model, and where its weights are."""

    model: PreTrainedModel
    source: Checkpoint


class _Agenda(NamedTuple):
    """A step as all ranks know it."""

    turns: list[Counts]  # For each round of micro-batches, the most that any rank has.
    micro_batches: int
    total: int
    work: Work


class ParallelStep(TrainingStep):
    """Each rank gives its own micro-batches, of which the ranks that share them give the same."""

    def __init__(
        self,
        stored: Stored,
        settings: StepSettings,
        mesh: Mesh,
        host_group: HostGroup,
        largest: BatchCounts | None = None,
        reference: Stored | None = None,
        accumulation: int = 1,
    ) -> None:
        self.mesh, self._host_group, self._accumulation = mesh, host_group, accumulation
        self._source, self._reference_source = stored.source, (reference or stored).source
        self._text = stored.model.config.get_text_config()
        self._filler = pack_samples([Sample(*torch.zeros(2, 2, dtype=torch.int64))] * 2, stored.model.config)
        self._blank = _blank_patches(stored.model)
        self._sends_early = False
        super().__init__(stored.model, settings, mesh.device, largest, reference and reference.model)
        torch.manual_seed(
            settings.seed + host_group.rank
        )  # The adapters have been drawn alike; dropout need not be.

    @property
    def trained(self) -> dict[str, Tensor]:
        return {held.name: held.values for held in self._trained if held.values.numel()}

    def shards(self) -> Mapping[str, Shard]:
        return self._placement.shards

    def run(
        self, batches: Sequence[PackedBatch], lr_factor: float = 1.0, *, waits_for_update: bool = True
    ) -> StepResult:
        agenda = self._agree(batches)
        sums = self._find_gradients(batches, agenda)
        shards = self._placement.shards
        counted = [gradient for name, gradient in self.gradients().items() if shards[name].is_original]
        squares = kernels.gradient_norm(counted).square() if counted else torch.zeros_like(sums.loss)
        sums, squares = self._over_ranks(sums, squares)
        norm = self.optimizer.step(lr_factor, squares.sqrt())
        if waits_for_update:
            self.wait_for_update()
        return StepResult(sums.loss, norm, sums.accuracy, sums.metrics, agenda.work)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with super().decoding(), self._placement.sharding.gathered():
            yield

    @property
    def sharing(self) -> tuple[int, int]:
        return self.mesh.index("context"), self.mesh.layout.context

    def among_sharers(self, value: T) -> list[T]:
        values = [value] * self.mesh.layout.context
        if self.mesh.context:
            dist.all_gather_object(values, value, self.mesh.context)
        return values

    def _company(self) -> DecodeGroup:
        hop = self.mesh.hop
        return ExpertDecodeGroup(hop, self.mesh.layout.expert, self._host_group) if hop else DecodeGroup()

    def _accumulate(self, batches: Sequence[PackedBatch]) -> LossOutput:
        sums = self._find_gradients(batches, self._agree(batches))
        return self._over_ranks(sums, sums.loss)[0]

    def _score(self, batches: Sequence[PackedBatch]) -> tuple[LossOutput, int]:
        agenda = self._agree(batches)
        sums = self._go_through(batches, agenda._replace(total=1))
        self._placement.sharding.release()
        return self._over_ranks(sums, sums.loss)[0], agenda.total

    @property
    def _has_accuracy(self) -> bool:
        return super()._has_accuracy and self.mesh.layout.tensor == 1

    @property
    def _suits_graphs(self) -> bool:
        mesh = self.mesh
        return not (mesh.sharing or mesh.pipeline or mesh.hop or self._placement.sharding.sizes)

    def _agree(self, batches: Sequence[PackedBatch]) -> _Agenda:
        mesh = self.mesh
        own = batches if mesh.index("pipeline", "context", "tensor") == 0 else ()
        counts = [Counts(batch.labelled, batch.sample_lengths, batch.frame_lengths) for batch in own]
        told = self._host_group.gather((counts, sum(map(self._loss.count, own)), self.count_flops.work(own)))
        lists, totals, works = zip(*told, strict=True)
        turns = []
        for turn in range(max(map(len, lists))):
            labelled, samples, frames = zip(*(each[turn] for each in lists if turn < len(each)), strict=True)
            turns.append(Counts(max(labelled), max(samples, key=sum), max(frames, key=sum)))
        work = Work(*map(sum, zip(*works, strict=True)))
        return _Agenda(turns, sum(map(len, lists)), sum(totals), work)

    def _find_gradients(self, batches: Sequence[PackedBatch], agenda: _Agenda) -> LossOutput:
        self.wait_for_update()
        if not agenda.turns:
            return LossOutput.zeros(self._device)
        sharding = self._placement.sharding
        self._reducer.begin()
        sharding.keep_whole(self.keeps_whole)
        with self._collecting():
            sums = self._go_through(batches, agenda)
        if self.keeps_whole:
            sharding.flush()
        sharding.release()
        self._reducer.finish(saw_media=any(turn.frame_lengths for turn in agenda.turns))
        return sums

    def _go_through(self, batches: Sequence[PackedBatch], agenda: _Agenda) -> LossOutput:
        """A rank that has run out of micro-batches goes on with ones that count for nothing."""
        sums, trains = LossOutput.zeros(self._device), torch.is_grad_enabled()
        balance = trains * self.settings.moe_aux_loss_coef / max(1, agenda.micro_batches)
        sharings: dict[int, SequenceParallel] = {}

        def work(stage: int, turn: int, incoming: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
            nonlocal sums
            batch, weight = (batches[turn], 1.0) if turn < len(batches) else (self._filler, 0.0)
            most = agenda.turns[turn] if turn < len(agenda.turns) else Counts()
            if turn not in sharings:
                blank = self._blank if most.frame_lengths or self._hands_on_features else None
                blank = blank if self._placement.is_first else None
                sharings[turn] = SequenceParallel(
                    batch, self.mesh, self._text.vocab_size, blank, sum(most.sample_lengths)
                )
            peers, layers = sharings[turn], self._placement.stages[stage]
            own = peers.batch if stage == 0 else replace(peers.batch, patches=None, features=None)
            with self._pass_over(own, self.plan(most), needs_load=balance != 0) as (inputs, context):
                context = context.replace(parallel=peers, runner=context.runner if trains else None)
                if self._pipeline:  # Otherwise a reference runs all of its own layers, however many.
                    context = context.replace(layers=slice(layers.start, layers.stop))
                inputs = inputs.replace(incoming=[stream[: peers.rows] for stream in incoming])
                find = partial(self._share, inputs, context, max(1, agenda.total), balance)
                outgoing, share = self._placement.sharding.run(find)
                loss = share.loss * weight
                if loss.requires_grad and not self._pipeline:
                    loss.backward()
                    self.optimizer.absorb()
            sums = sums.plus(share, weight)
            heartbeat.beat()
            return outgoing, loss

        if self._pipeline and agenda.turns:
            rows = max(self._filler.tokens, *(sum(turn.sample_lengths) for turn in agenda.turns))
            self._pipeline.run(work, len(agenda.turns), -(-rows // self.mesh.layout.sharing))
            return sums
        for turn in range(len(agenda.turns)):
            if trains and turn + 1 == len(agenda.turns):
                self._placement.sharding.keep_whole(False)
                self._sends_early = True
            work(0, turn, ())
        self._sends_early = False
        return sums

    def _share(
        self, inputs: PassInputs, context: PassContext, total: int, balance: float
    ) -> tuple[Sequence[Tensor], LossOutput]:
        (share, outputs), peers = self._loss.compute(self.model, inputs, context, total), context.parallel
        if outputs.router_loads:
            loads = peers.total(torch.stack(list(outputs.router_loads))).unbind()
            part = balance * len(loads) / (self._mixtures * peers.size)
            share = share._replace(loss=share.loss + part * balance_loss(loads, inputs.batch.tokens))
        return outputs.outgoing, share

    def _over_ranks(self, sums: LossOutput, extra: Tensor) -> tuple[LossOutput, Tensor]:
        names, zero = self.objective.metrics, torch.zeros_like(sums.loss)
        numbers = torch.stack([extra, sums.loss, sums.accuracy, *(sums.metrics.get(n, zero) for n in names)])
        dist.all_reduce(numbers)
        extra, loss, accuracy, *metrics = numbers
        return LossOutput(loss, accuracy, dict(zip(names, metrics, strict=True))), extra

    def _place(self, model: Any, source: Checkpoint) -> Placement:
        return Placement(
            model, self.mesh, self._dtype, self._has_masters, partial(fill_and_pack, source, model)
        )

    def _as_reference(self, frozen: PreTrainedModel) -> Callable[..., object]:
        sharding = self._place(frozen, self._reference_source).sharding
        return lambda **arguments: sharding.run(partial(frozen, **arguments))

    def _set_up(self, largest: BatchCounts) -> None:
        self._check_wrappers()
        if self.adapters:
            assert self.adapters.names  # They are found by address, which the cut changes.
        self._placement = placement = self._place(self.model, self._source)
        if self.settings.fp8:
            self._check_split_for_fp8()
        # Tied copies round alike only if they come first in both optimizers.
        self._trained = sorted(
            (held for held in placement.held if held.parameter.requires_grad),
            key=lambda held: not held.is_tied,
        )
        ends = self.mesh.ends() if self.model.config.tie_word_embeddings and self.mesh.pipeline else None
        self._reducer = Reducer(self._trained, torch.float32 if self._has_masters else self._dtype, ends)
        self._set_up_pipeline()
        self._fit(largest)
        layers = getattr(self.model.model, "language_model", self.model.model).layers
        self._mixtures = sum(hasattr(layer.mlp, "experts") for layer in layers)
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._before_layer, index))

    def _check_wrappers(self) -> None:
        layout = self.mesh.layout
        if self.report.skipped and max(layout.tensor, layout.expert, layout.shard) > 1:
            raise TigonError(
                f"{next(iter(self.report.skipped))} is not fused, and so needs its weights whole. Set "
                "tensor_parallel_size, expert_parallel_size and data_shard_size to 1."
            )
        if layout.tensor > 1 and is_lora(self.model.lm_head):
            raise TigonError(
                "tensor_parallel_size cannot split an adapted lm_head. Take it out of lora_target."
            )

    def _check_split_for_fp8(self) -> None:
        weights = (p for module in marked_modules(self.model) for p in module.parameters(recurse=False))
        sides = {side for p in weights if p.dim() == 2 for side in p.shape if side % ALIGNMENT}
        if odd := set().union(*self._host_group.gather(sides)):
            raise SharedError(
                f"tensor_parallel_size: {self.mesh.layout.tensor} cuts a weight's side to {min(odd)}, "
                f"but FP8 needs multiples of {ALIGNMENT}. Lower it, or use bf16."
            )

    def _set_up_pipeline(self) -> None:
        self._pipeline, self._hands_on_features = None, False
        if self.mesh.pipeline:
            depth, injected = self._text.num_hidden_layers, injected_layers(self.model.config)
            due = [max(0, injected - layers.start) for layers in self.mesh.layout.stages(depth)]
            streams = [0, *(self.objective.forward_passes * (1 + count) for count in due[1:])]
            own, width = list(self._placement.stages), self._text.hidden_size
            self._pipeline = Pipeline(self.mesh, own, streams, width, self._dtype)
            self._hands_on_features = any(due[1:])  # Messages have one shape, with images or without.

    def _fit(self, largest: BatchCounts) -> None:
        """Ranks that repeat a layer repeat its collectives, so those of a stage must plan alike."""
        placement, layout, pipeline = self._placement, self.mesh.layout, self._pipeline
        layers = [index for layers in placement.stages.values() for index in layers] if pipeline else None
        portion = Portion(
            layers,
            placement.is_first,
            placement.is_last,
            layout.sharing,
            layout.tensor,
            layout.expert,
            pipeline.in_flight if pipeline else 1,
        )
        self._planner = Planner(self.model, self.settings, self._device, portion)
        reserved = placement.sharding.working_bytes
        if pipeline:
            reserved += pipeline.buffer_bytes(
                self._accumulation, sum(largest.sample_lengths) // layout.sharing
            )

        moments = 8 if self._has_masters else 2 * self._dtype.itemsize
        state_bytes = sum(
            p.numel() * (moments + 2 * (self._has_masters and p.itemsize < 4)) for p in self.trained.values()
        )
        room = self._room() + sum(values.nbytes for values in placement.exact.values()) - reserved
        on_host = any(self._host_group.gather(self._needs_host(largest, room, state_bytes)))
        gradients = [self._reducer.buffers[name] for name in self.trained]
        self.optimizer = self._make_optimizer(on_host, placement.exact, gradients)
        placement.exact.clear()

        room = int((self._room() - reserved) * (ROOM_WITH_EXPERTS if self.mesh.hop else 1))
        told = self._host_group.gather((self.mesh.index("pipeline"), room))
        self.room = min(room for stage, room in told if stage == self.mesh.index("pipeline"))
        self._choose_gathering(largest)

    def _choose_gathering(self, largest: BatchCounts) -> None:
        sharding, size = self._placement.sharding, self._dtype.itemsize
        whole_bytes = sum(elements * size + 4 * trained for elements, trained in sharding.sizes)
        # Waiting for the experts' counts keeps the host from running ahead, so a gather's launches show.
        block_bytes = sharding.block_elements * size if self.mesh.hop else 0
        offers = whole_bytes * keeps_whole_on(self._device), block_bytes * keeps_blocks_on(self._device)
        self.gathering = self._planner.gathering(largest, self.room, *offers)
        self.keeps_whole = self.gathering == Gathering.ONCE
        if self.keeps_whole:
            self.room -= whole_bytes
            sharding.stay_gathered_for_backward()
        elif self.gathering == Gathering.BLOCKS_ONCE:
            self.room -= block_bytes
            sharding.gather_blocks_once()

    def _before_layer(self, index: int, layer: object, arguments: Sequence[Tensor]) -> None:
        captures = arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if self._sends_early and arguments[0].requires_grad and not captures:
            arguments[0].register_hook(lambda _: self._reducer.leave(index))


def parallel_step(
    weights: tuple[Checkpoint, PreTrainedConfig],
    reference: tuple[Checkpoint, PreTrainedConfig] | None,
    settings: StepSettings,
    layout: Layout,
    host_group: HostGroup,
    device: torch.device,
    largest: BatchCounts,
    accumulation: int,
) -> ParallelStep:
    """Reads only this rank's shards, and what PEFT copies, overwrites or measures when it adds adapters."""
    method, (source, config) = settings.method, weights
    lora = method if isinstance(method, Lora) else None
    if lora and lora.dora:
        model = load_model(source, config, device)
    else:
        model = unmaterialized_model(source, config, device, whole_weights(lora) if lora else ())
    mark_weights(model, *quantizing(method))
    if settings.needs_reference and not lora:
        reference = reference or weights
    compared = reference and Stored(unmaterialized_model(*reference, device), reference[0])
    mesh = Mesh(layout, getattr(config.get_text_config(), "num_experts", 0), device)
    return ParallelStep(Stored(model, source), settings, mesh, host_group, largest, compared, accumulation)


def keeps_whole_on(device: torch.device) -> bool:
    """The CPU's memory is not planned, so there sharding always saves all that it can."""
    return device.type == "cuda"


def keeps_blocks_on(device: torch.device) -> bool:
    return device.type == "cuda"


def _blank_patches(model: PreTrainedModel) -> Patches | None:
    if (vision := getattr(model.config, "vision_config", None)) is None:
        return None
    side, width = (
        vision.spatial_merge_size,
        vision.in_channels * vision.temporal_patch_size * vision.patch_size**2,
    )
    return place_patches(torch.zeros(side * side, width), torch.tensor([[1, side, side]]), vision)
