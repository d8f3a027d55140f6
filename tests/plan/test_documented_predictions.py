"""The predictions in docs/planning.md are those that the planner makes."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from support.plans import config_for
from tigon.bench.predictions import FITTED, HELD_OUT, planned
from tigon.plan.cluster import GIB, imagined_cluster
from tigon.plan.what_if import answer
from tigon.runtime.gpus import find_gpu

SIZES = {
    "TP": "tensor_parallel_size",
    "CP": "context_parallel_size",
    "PP": "pipeline_parallel_size",
    "VP": "virtual_pipeline_size",
    "EP": "expert_parallel_size",
    "shard": "data_shard_size",
    "micro": "micro_batch_size",
    "global": "global_batch_size",
}


def table(first_heading):
    text = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    (found,) = (block for block in text.split("\n\n") if block.startswith(f"| {first_heading} |"))
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in found.splitlines()[2:]]


def number(text):
    return float(text.replace(",", "").rstrip("%"))


def published_prediction(model, hardware, layout, is_tuned=False):
    gpus, name, precision = hardware.lower().replace(",", "").split()
    keys = {key: 1 for key in SIZES.values() if key.endswith("parallel_size") or "virtual" in key}
    keys |= {SIZES[word]: size for word, size in re.findall(r"(\w+) (\d+)", layout)}
    keys |= {"dataset": "mock", "force_router_balance": "-A" in model, "precision": precision}
    gpu = find_gpu(name).model_copy(update={"is_hopper": True} if is_tuned else {})
    choice = (
        answer(config_for(f"Qwen/{model}", **keys), imagined_cluster(gpu, int(gpus)), 1).options[0].choice
    )
    assert choice.fits
    return choice.tokens_per_second_per_gpu


@pytest.mark.parametrize("row", table("Model"), ids=lambda row: f"{row[0]} {row[2]}")
def test_predictions_beside_published_speeds(row):
    model, _, hardware, layout, published, predicted, error, tuned = row
    rate = published_prediction(model, hardware, layout)
    assert number(predicted) == pytest.approx(rate, rel=5e-3)
    assert number(error) == pytest.approx(100 * (rate / number(published) - 1), rel=5e-3, abs=1)
    if tuned:
        rate = published_prediction(model, hardware, layout, is_tuned=True)
        assert number(tuned.split()[0]) == pytest.approx(rate, rel=5e-3)


def checked_errors(row, fp8):
    """In memory and in time."""
    case = replace((FITTED | HELD_OUT)[row[0]], fp8=fp8)
    gib, gib_error, seconds, error = map(number, row[2:6])
    cluster = imagined_cluster(find_gpu("h100"), 1)
    choice = planned(case, cluster, micro_batch_size=len(case.workload.micro_batch)).choice
    assert 100 * (choice.peak_bytes / GIB / gib - 1) == pytest.approx(gib_error, abs=0.2)
    assert 100 * (choice.step_seconds / seconds - 1) == pytest.approx(error, abs=0.3)
    assert planned(case, cluster).micro_batch_size == int(row[6])
    return abs(gib_error), abs(error)


@pytest.mark.parametrize("row", table("Setting"), ids=lambda row: row[0])
def test_predictions_are_within_their_bounds_of_what_an_h100_measured(row):
    gib_error, error = checked_errors(row, fp8=False)
    assert gib_error < 5 and error < 10


def test_in_fp8_they_are_too_but_for_the_times_that_the_page_names():
    errors = {row[0]: checked_errors(row, fp8=True) for row in table("In FP8")}
    assert max(gib_error for gib_error, _ in errors.values()) < 5
    assert {name for name, (_, error) in errors.items() if error >= 10} == {"vl-2b-tiny", "moe-235b"}
