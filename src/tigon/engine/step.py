"""One optimizer step over packed micro-batches. Nothing in it waits for the GPU."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tigon.checkpoint.load import cast_weights
from tigon.checkpoint.quantize import require_fused
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.cuda_graphs import Graphs
from tigon.engine.fp8_cache import Fp8Memory, unused_bytes
from tigon.errors import is_out_of_memory
from tigon.finetune.lora import FrozenAdapters, add_adapters
from tigon.finetune.param_groups import group_parameters
from tigon.generate.decoder import DecodeGroup, Decoder
from tigon.metrics.flops import BatchCounts, Counts, FlopCounter, Work
from tigon.models.batch import PackedBatch
from tigon.models.fp8 import without_fp8
from tigon.models.head import balance_loss
from tigon.models.passes import PassContext, PassInputs
from tigon.models.patch.accelerate import accelerate
from tigon.models.quantized import bits_of, expanded_bytes
from tigon.models.recompute import RecomputePolicy
from tigon.objectives.base import Loss, LossOutput
from tigon.objectives.log_probs import LogProbRecorder
from tigon.objectives.registry import objective_of
from tigon.ops.bundle import Bundle
from tigon.ops.fp8 import require_fp8
from tigon.ops.sinks import GradientBuffer, without_memory
from tigon.optim.adamw import AdamW
from tigon.optim.cpu_offload import HostAdamW
from tigon.parallel.shards import Shard, whole_shards
from tigon.plan.activations import Plan, Planner, asked_offload
from tigon.plan.cluster import room_on
from tigon.plan.shapes import text_of
from tigon.runtime.offload import ActivationOffload

__all__ = ["StepResult", "StepSettings", "TrainingStep"]

T = TypeVar("T")
B = TypeVar("B", bound=Bundle)

_NOTABLE_SHARE = 0.1
_RETREAT = 0.8  # of what the model predicted, after a step has run out of memory all the same


class StepResult(NamedTuple):
    loss: Tensor
    grad_norm: Tensor  # before clipping
    accuracy: Tensor
    metrics: Mapping[str, Tensor]  # More figures to log, such as DPO's rewards.
    work: Work


class TrainingStep:
    """The `largest` micro-batch decides whether the optimizer's state can stay on the device.

    A preference or a KL is measured against `reference`, or else the model as it starts.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: StepSettings,
        device: torch.device,
        largest: BatchCounts | None = None,
        reference: PreTrainedModel | None = None,
    ) -> None:
        if settings.fp8:
            require_fp8(device)
        self.model = model.to(device)
        method = settings.method
        self.adapters = add_adapters(model, method, settings) if isinstance(method, Lora) else None
        self.report = accelerate(model.train(), precision="fp8" if settings.fp8 else "auto")
        if any(map(bits_of, model.parameters())):
            require_fused(self.report)
        self.groups = group_parameters(model, settings)
        self.count_flops, self.count_for_limit = FlopCounter(model), FlopCounter(model, limit=True)
        self.settings = settings
        self._device = device
        # By default cuBLAS may round the parts of a long sum to bf16.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if settings.deterministic:
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

        self._frozen_adapters = FrozenAdapters(model)
        self.objective = objective_of(settings)
        self._loss = self._make_loss(reference)
        self._set_up(largest := largest or Counts())
        if settings.reference_has_adapter and reference is None:
            # By now the adapter has this rank's shape and dtype, and no checkpoint has been restored into it.
            self.room -= self._frozen_adapters.capture(self._dtype)
        self.fp8_memory = Fp8Memory(
            model, self._planner.blocks, self._planner.plan(largest, self.room), self.room
        )
        self.room -= self.fp8_memory.copy_bytes
        self.offload = ActivationOffload(device)
        on_gpu = device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if on_gpu else None
        # A wrapped module's gradients go through autograd, which a replay would leave out.
        replays = on_gpu and settings.cuda_graphs and not (self.report.skipped or self.offloads_optimizer)
        self.graphs = Graphs(device) if replays and self._suits_graphs else None

    @property
    def trained(self) -> dict[str, Tensor]:
        """What the optimizer updates, by the parameters' names."""
        return {name: p for group in self.groups if group.trains for name, p in group.parameters.items()}

    def shards(self) -> Mapping[str, Shard]:
        return whole_shards(self.model)

    @property
    def offloads_optimizer(self) -> bool:
        return isinstance(self.optimizer, HostAdamW)

    def plan(self, batch: BatchCounts) -> Plan:
        return self._planner.plan(batch, self._room_beside_graphs)

    def run(
        self, batches: Sequence[PackedBatch], lr_factor: float = 1.0, *, waits_for_update: bool = True
    ) -> StepResult:
        """Unless it settles, the update may go on into the next step, so only that may touch weights."""
        while True:
            try:
                loss, accuracy, metrics = self._accumulate(batches)
                break
            except RuntimeError as error:
                if not is_out_of_memory(error) or not self._replan_after_oom(batches):
                    raise
        norm = self.optimizer.step(lr_factor, copies=() if waits_for_update else self.fp8_memory.fp8.copies)
        if waits_for_update:
            self.wait_for_update()
        return StepResult(loss, norm, accuracy, metrics, self.count_flops.work(batches))

    def wait_for_update(self) -> None:
        self.optimizer.wait_for_update()
        self.fp8_memory.fp8.expect_changes()

    def accumulate(self, batches: Sequence[PackedBatch]) -> tuple[Tensor, Tensor]:
        """Forward and backward. Returns the loss and the accuracy."""
        return self._accumulate(batches)[:2]

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Sequence[PackedBatch]]) -> dict[str, float]:
        self.wait_for_update()
        sums, count = LossOutput.zeros(self._device), 0
        self.model.eval()
        try:
            with self.fp8_memory.fp8.steady():
                for batches in steps:
                    share, counted = self._score(batches)
                    sums, count = sums.plus(share), count + counted
        finally:
            self.model.train()
        figures = {"loss": sums.loss} | (
            sums.metrics or ({"accuracy": sums.accuracy} if self._has_accuracy else {})
        )
        return {f"eval_{name}": value.item() / (count or torch.nan) for name, value in figures.items()}

    @torch.no_grad()
    def log_probs(self, batches: Sequence[PackedBatch], temperature: float) -> list[Tensor]:
        """Of each micro-batch's labels, as a training pass would give them."""
        self.wait_for_update()
        loss, scoring = self._loss, LogProbRecorder(temperature)
        self._loss = scoring
        try:
            with self.fp8_memory.fp8.steady():
                self._score(batches)
        finally:
            self._loss = loss
        return scoring.log_probs[: len(batches)]

    def decoder(self) -> Decoder:
        """On the weights that train. It must run inside `decoding`."""
        replays = self.settings.cuda_graphs and not self.report.skipped
        return Decoder(self.model, self._device, self._dtype, self._company(), self._lend_gradients, replays)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        self.wait_for_update()
        self.model.eval()
        try:
            # A few rows at a time, quantising would cost more than it saves.
            with without_fp8():
                yield
        finally:
            self.model.train()

    @property
    def sharing(self) -> tuple[int, int]:
        """This rank's place among those that share micro-batches, and their number."""
        return 0, 1

    def among_sharers(self, value: T) -> list[T]:
        return [value]

    def pinned(self, bundle: B) -> B:
        return bundle.pin_memory() if self._device.type == "cuda" else bundle

    def gradients(self) -> dict[str, Tensor]:
        """What `accumulate` has added up since the last update, unclipped."""
        pairs = zip(self.trained, self.optimizer.gradients, strict=True)
        return {name: gradient.tensor for name, gradient in pairs if gradient.written}

    @property
    def _has_accuracy(self) -> bool:
        return self.objective.reports_token_accuracy

    @property
    def _suits_graphs(self) -> bool:
        return True

    def _company(self) -> DecodeGroup:
        return DecodeGroup()

    def _lend_gradients(self) -> AbstractContextManager[None]:
        """Between updates they hold nothing. They come back elsewhere, which a graph could not follow."""
        self.graphs = None
        return without_memory(self.optimizer.gradients)

    def _score(self, batches: Sequence[PackedBatch]) -> tuple[LossOutput, int]:
        """Sums, and what they are to be divided by."""
        sums = LossOutput.zeros(self._device)
        for batch in batches:
            context = PassContext(label_smoothing=self.settings.label_smoothing)
            sums = sums.plus(
                self._loss.compute(self.model, PassInputs(self._on_device(batch)), context, 1)[0]
            )
        return sums, sum(map(self._loss.count, batches))

    def _accumulate(self, batches: Sequence[PackedBatch]) -> LossOutput:
        """The loss is a sum over labelled tokens, or over pairs, divided once by their number."""
        total = max(1, sum(map(self._loss.count, batches)))
        balance = self.settings.moe_aux_loss_coef / max(1, len(batches))
        sums = LossOutput.zeros(self._device)
        self.optimizer.wait_for_update_outside_blocks()
        with self._collecting():
            for batch, waits in zip(batches, self._which_wait(batches), strict=True):
                self.fp8_memory.fp8.waits = waits
                with self._pass_over(batch, self.plan(batch), needs_load=balance != 0) as (inputs, context):
                    share, outputs = self._loss.compute(self.model, inputs, context, total)
                    if outputs.router_loads:
                        share = share._replace(
                            loss=share.loss + balance * balance_loss(outputs.router_loads, batch.tokens)
                        )
                    self.wait_for_update()
                    # With the language model frozen, a batch of text alone reaches nothing that trains.
                    if share.loss.requires_grad:
                        share.loss.backward()
                        self.optimizer.absorb()
                sums = sums.plus(share)
        return sums

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        with self.optimizer.collecting(), self.fp8_memory.fp8.steady():
            if self.graphs:
                self.fp8_memory.fp8.refresh()
            yield

    def _which_wait(self, batches: Sequence[PackedBatch]) -> list[bool]:
        text, graphs = text_of(self.model), self.graphs
        # A replay would add to a gradient that is yet to be written.
        if not self.fp8_memory.may_wait or any(
            graphs and graphs.wants(text.layers, b.tokens) for b in batches
        ):
            return [False] * len(batches)
        pairs = [batch.tokens * text.config.num_experts_per_tok for batch in batches]
        return self.fp8_memory.which_wait(
            pairs, unused_bytes(list(map(self.plan, batches)), self._room_beside_graphs)
        )

    @property
    def _room_beside_graphs(self) -> int:
        return self.room - (self.graphs.held_bytes if self.graphs else 0)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self.settings.precision == "fp32" else torch.bfloat16

    def _make_loss(self, reference: PreTrainedModel | None) -> Loss:
        if self.adapters and not self.objective.allows_dropout:
            self.adapters.stop_dropout()
        return self.objective.build_loss(self._lender(reference))

    def _lender(self, reference: PreTrainedModel | None) -> Callable[[], AbstractContextManager[Any]] | None:
        if not self.objective.needs_reference:
            return None
        if self.adapters and reference is None:
            return (
                self._frozen_adapters.in_place
                if self.settings.reference_has_adapter
                else self.adapters.disabled
            )
        frozen = (reference or copy.deepcopy(self.model)).to(self._device).requires_grad_(False).eval()
        accelerate(frozen, precision="fp8" if self.settings.fp8 else "auto")
        return partial(nullcontext, self._as_reference(frozen))

    def _as_reference(self, frozen: PreTrainedModel) -> Callable[..., object]:
        cast_weights(frozen, self._dtype, self._has_masters)
        return frozen

    def _set_up(self, largest: BatchCounts) -> None:
        self._planner = Planner(self.model, self.settings, self._device)
        # Masters start from the weights as loaded, which may be finer than bf16.
        exact = {p: p.data for p in self.trained.values() if self._has_masters and p.dtype != self._dtype}
        cast_weights(self.model, self._dtype, self._has_masters)
        exact = {p: values for p, values in exact.items() if p.dtype != values.dtype}
        # A gradient, two moments and perhaps the rest of a master.
        each = 14 if self._has_masters else 3 * self._dtype.itemsize
        state_bytes = each * sum(p.numel() for p in self.trained.values())
        room = self._room() + sum(values.nbytes for values in exact.values())
        self.optimizer = self._make_optimizer(self._needs_host(largest, room, state_bytes), exact)
        exact.clear()
        self.room = self._room()

    def _room(self) -> int:
        return room_on(self._device) - expanded_bytes(text_of(self.model).layers, self._dtype)

    @property
    def _has_masters(self) -> bool:
        return self.settings.precision == "bf16"

    def _needs_host(self, largest: BatchCounts, room: int, state_bytes: int) -> bool:
        if (asked := asked_offload(self.settings.offload, "optimizer")) is not None:
            return asked
        if self.settings.prefers_host_optimizer:
            return True
        room -= state_bytes
        # Moving a small state would free too little to be worth its cost.
        return not self._planner.plan(largest, room).fits and state_bytes > _NOTABLE_SHARE * max(0, room)

    def _make_optimizer(
        self, on_host: bool, exact: Mapping[Tensor, Tensor], gradients: Sequence[GradientBuffer] | None = None
    ) -> AdamW:
        settings = self.settings
        rates = {name: group.learning_rate for group in self.groups for name in group.parameters}
        entries = [
            (p, rates[name], settings.weight_decay if p.dim() > 1 else 0.0)
            for name, p in self.trained.items()
        ]
        options: dict[str, Any] = {
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "epsilon": settings.adam_epsilon,
            "max_grad_norm": settings.max_grad_norm,
            "seed": settings.seed,
            "exact": exact,
            "gradients": gradients,
        }
        if on_host and entries:
            return HostAdamW(entries, self._has_masters, blocks=self._planner.blocks, **options)
        return AdamW(entries, self._has_masters, **options)

    @contextmanager
    def _pass_over(
        self, batch: PackedBatch, plan: Plan, needs_load: bool
    ) -> Iterator[tuple[PassInputs, PassContext]]:
        context = PassContext(
            needs_router_loads=needs_load,
            label_smoothing=self.settings.label_smoothing,
            recompute=RecomputePolicy(
                plan.levels, partial(self._around_block, plan.offloads), plan.keeps_states
            ),
            runner=None if plan.levels or plan.offloads else self.graphs,
        )
        try:
            yield PassInputs(self._on_device(batch)), context
        finally:
            if plan.offloads:
                self.offload.finish()

    def _around_block(self, offloads: bool, block: nn.Module) -> Any:
        self.optimizer.wait_for_update(block)
        return self.offload.block() if offloads else nullcontext()

    def _replan_after_oom(self, batches: Sequence[PackedBatch]) -> bool:
        """Plans for less memory from now on, if that changes anything."""
        if self.fp8_memory.copy_bytes or self.fp8_memory.may_wait:
            self.room += self.fp8_memory.copy_bytes
            self.fp8_memory.give_up()
            self.graphs = None  # They read the copies.
        else:
            before = list(map(self.plan, batches))
            self.room = int(_RETREAT * min(self.room, max(plan.needed_bytes for plan in before)))
            if list(map(str, before)) == [str(self.plan(batch)) for batch in batches]:
                return False
        warnings.warn(
            "The step ran out of memory, so it starts again and keeps less from now on.", stacklevel=1
        )
        self.optimizer.discard_gradients()
        return True

    def _on_device(self, batch: PackedBatch) -> PackedBatch:
        """The host runs ahead, so on a stream of its own the copy overlaps the micro-batch before."""
        if self._copy_stream is None:
            return batch.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            moved = batch.to(self._device)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_stream(self._copy_stream)
        moved.record_stream(compute)
        return moved
