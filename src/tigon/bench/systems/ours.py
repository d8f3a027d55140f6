"""Tigon, through the step that `tigon train` runs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from tigon.bench.planning import planned
from tigon.bench.results import OURS
from tigon.bench.samples import StepSamples, counts_of
from tigon.bench.systems.base import Setting, System, TrainingLoop, step_settings
from tigon.bench.workloads import Case, regrouped
from tigon.engine.step import TrainingStep
from tigon.models.prefixes import pack_for_training
from tigon.plan.cluster import local_cluster
from tigon.profile.stock_loop import StepOutput


class Tigon(System):
    """`TrainingStep` on packed batches, which `micro_batch_size: auto` regroups as in `tigon train`."""

    name = OURS

    def describe(self, case: Case, setting: Setting) -> str:
        return "packed, checkpointing" if case.outer_trainer and setting.checkpointing else "packed"

    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        settings, size, steps = step_settings(case), len(case.workload.micro_batch), case.step_shapes()
        if cluster := local_cluster(device, 1, 1, sum(weight.nbytes for weight in model.parameters())):
            dataset = [sample for shape in steps for micro_batch in shape for sample in micro_batch]
            resolved = planned(case, cluster, dataset)
            settings = replace(settings, prefers_host_optimizer=resolved.settings.prefers_host_optimizer)
            size = resolved.micro_batch_size
        batches = (counts_of(batch, model.config) for shape in steps for batch in regrouped(shape, size))
        largest = max(batches, key=lambda counts: sum(counts.sample_lengths))
        step = TrainingStep(model, settings, device, largest)
        print(step.report, file=sys.stderr)
        print(f"  micro-batches: {len(regrouped(steps[0], size))} of {size} samples", file=sys.stderr)
        return _PackedTrainer(step, size, device)


class _PackedTrainer:
    def __init__(self, step: TrainingStep, micro_batch_size: int, device: torch.device) -> None:
        self._step = step
        self._micro_batch_size = micro_batch_size
        self._device = device
        self._last_plan = ""

    def prepare(self, samples: StepSamples) -> Callable[[], StepOutput]:
        micro_batches = regrouped(samples, self._micro_batch_size)
        batches = [pack_for_training(micro_batch, self._step.model.config) for micro_batch in micro_batches]
        plan = self._step.plan(max(batches, key=lambda batch: batch.tokens))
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
