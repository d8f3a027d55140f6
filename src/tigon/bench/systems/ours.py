"""Tigon, through the step that `tigon train` runs."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from tigon.bench.results import OURS
from tigon.bench.samples import StepSamples, counts_of
from tigon.bench.systems.base import Setting, System, TrainingLoop, step_settings
from tigon.bench.workloads import Case
from tigon.engine.step import TrainingStep
from tigon.models.batch import pack_samples
from tigon.profile.stock_loop import StepOutput


class Tigon(System):
    """`TrainingStep` on packed batches."""

    name = OURS

    def describe(self, case: Case, setting: Setting) -> str:
        return "packed, checkpointing" if case.outer_trainer and setting.checkpointing else "packed"

    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        batches = (counts_of(batch, model.config) for shape in case.step_shapes() for batch in shape)
        largest = max(batches, key=lambda counts: sum(counts.sample_lengths))
        step = TrainingStep(model, step_settings(case), device, largest)
        print(step.report, file=sys.stderr)
        return _PackedTrainer(step, device)


class _PackedTrainer:
    def __init__(self, step: TrainingStep, device: torch.device) -> None:
        self._step = step
        self._device = device
        self._last_plan = ""

    def prepare(self, samples: StepSamples) -> Callable[[], StepOutput]:
        batches = [pack_samples(micro_batch, self._step.model.config) for micro_batch in samples]
        plan = self._step.plan(batches[0])
        if str(plan) != self._last_plan:
            self._last_plan = str(plan)
            print(f"  recompute: {plan}; {plan.needed_bytes / 2**30:.1f} GiB predicted", file=sys.stderr)
        if self._device.type == "cuda":
            batches = [batch.pin_memory() for batch in batches]

        def run() -> StepOutput:
            # As in `tigon train`, but an update on the host must not run on into the next step's time.
            result = self._step.run(batches, waits_for_update=self._step.offloads_optimizer)
            return StepOutput(result.loss, result.grad_norm)

        return run
