"""Tigon, through the step that `tigon train` runs."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from tigon.bench.results import OURS
from tigon.bench.samples import StepSamples, counts_of
from tigon.bench.systems.base import Outcome, Setting, System, Trainer, step_settings
from tigon.bench.workloads import Case
from tigon.engine.step import TrainingStep
from tigon.models.batch import pack_samples


class Tigon(System):
    name = OURS

    def describe(self, case: Case, setting: Setting) -> str:
        return "packed, checkpointing" if case.host and setting.checkpointing else "packed"

    def trainer(self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device) -> Trainer:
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

    def prepare(self, samples: StepSamples) -> Callable[[], Outcome]:
        batches = [pack_samples(micro_batch, self._step.model.config) for micro_batch in samples]
        plan = self._step.plan(batches[0])
        if str(plan) != self._last_plan:
            self._last_plan = str(plan)
            print(f"  recompute: {plan}; {plan.needed_bytes / 2**30:.1f} GiB predicted", file=sys.stderr)
        if self._device.type == "cuda":
            batches = [batch.pin_memory() for batch in batches]

        def run() -> Outcome:
            # As in `tigon train`, but an update on the host must not run on into the next step's time.
            result = self._step.run(batches, waits_for_update=self._step.offloads_optimizer)
            return Outcome(result.loss, result.grad_norm)

        return run
