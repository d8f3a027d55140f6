"""Tigon's benchmark runs the micro-batches that `tigon train` would."""

from dataclasses import replace

import pytest
import torch

from tigon.bench.planning import planned
from tigon.bench.steps.measure import measure
from tigon.bench.systems import SYSTEMS, ours
from tigon.bench.workloads import Case, count_tokens
from tigon.engine.step import TrainingStep
from tigon.plan.cluster import hypothetical_cluster
from tigon.runtime.gpus import find_gpu

CPU = torch.device("cpu")


def test_auto_regroups_the_samples_and_takes_the_same_step(small_workloads, monkeypatch):
    case = Case(replace(small_workloads["moe-full"], micro_batches_per_step=4), steps=1)
    as_defined = measure(SYSTEMS["tigon"], case, CPU)

    h100, run, seen = hypothetical_cluster(find_gpu("h100"), 1), TrainingStep.run, []

    def watch(step, batches, **options):
        seen.append(batches)
        return run(step, batches, **options)

    monkeypatch.setattr(ours, "local_cluster", lambda *_: h100)
    monkeypatch.setattr(TrainingStep, "run", watch)
    result = measure(SYSTEMS["tigon"], case, CPU)

    size = planned(case, h100).micro_batch_size
    assert size != len(case.workload.micro_batch)
    assert {len(batch.sample_lengths) for batches in seen for batch in batches} == {size}
    assert sum(batch.tokens for batch in seen[0]) == count_tokens(case.step_shapes()[0])
    assert result.loss == pytest.approx(as_defined.loss, rel=1e-5)
    assert result.grad_norm == pytest.approx(as_defined.grad_norm, rel=2**-6)
