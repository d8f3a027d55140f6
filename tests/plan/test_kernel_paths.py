"""The planner's predictions for each kernel path, against what an H100 measured on it."""

import json
from pathlib import Path

import pytest

from support.measured import choice_as_measured
from tigon.bench.planning import planned
from tigon.bench.predictions import FITTED
from tigon.bench.workloads import count_tokens
from tigon.plan.cluster import GIB, hypothetical_cluster
from tigon.runtime.gpus import find_gpu

RUNS = json.loads((Path(__file__).parents[2] / "bench/results/training.json").read_text())
# A later run replaces an earlier one.
MEASURED = {
    (result["workload"], result["kernel_path"]): result
    for run in RUNS
    for result in run["results"]
    if result["workload"] in FITTED and result.get("kernel_path") in ("library", "portable")
    if not result.get("fp8") and not result.get("fresh_shapes") and result.get("precision") != "bf16"
}


def choice_on(gpu, workload, regroups=False):
    case, cluster = FITTED[workload], hypothetical_cluster(gpu, 1)
    return planned(case, cluster).choice if regroups else choice_as_measured(case, cluster)


@pytest.mark.parametrize(("workload", "path"), MEASURED)
def test_the_errors_in_memory_and_time_are_bounded_on_every_path(workload, path):
    measured = MEASURED[workload, path]
    # A result names its micro-batch size only if `auto` did not choose it.
    regroups = "micro_batch_size" not in measured
    choice = choice_on(find_gpu("h100").model_copy(update={"kernel_path": path}), workload, regroups)
    speed = count_tokens(FITTED[workload].step_shapes()[0]) / choice.step_seconds
    assert speed == pytest.approx(measured["tokens_per_second"], rel=0.10)
    assert choice.peak_bytes / GIB == pytest.approx(measured["peak_memory_gib"], rel=0.05)


def test_a_b200_is_predicted_to_beat_an_h100_and_that_an_a100():
    b200, h100, a100 = (
        choice_on(find_gpu(name), "moe-full").step_seconds for name in ("b200", "h100", "a100")
    )
    assert b200 < h100 < a100
