"""The planner's predictions against what an H100 measured, as bench/results/planner.json records it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.measured import choice_as_measured
from tigon.bench.planning import planned
from tigon.bench.predictions import FITTED, HELD_OUT
from tigon.plan import shapes
from tigon.plan.cluster import GIB, hypothetical_cluster
from tigon.runtime.gpus import find_gpu

H100 = hypothetical_cluster(find_gpu("h100"), 1)
RUNS = json.loads((Path(__file__).parents[2] / "bench/results/planner.json").read_text())
# A later run of a setting replaces an earlier one.
MEASURED = {
    result["setting"] + " fp8" * result["fp8"]: result | {"commit": run["commit"]}
    for run in RUNS
    if run["hardware"].startswith("H100")
    for result in run["results"]
}

MAX_MEMORY_ERROR = 0.05
MAX_TIME_ERROR = 0.10
WIDER_TIME_ERRORS = {"vl-2b-tiny fp8": 0.21, "moe-235b fp8": 0.12}


@pytest.fixture
def as_measured(name, request, monkeypatch):
    """One run had FP8 in every part of every layer, so the planner is asked about such a model."""
    if MEASURED[name]["commit"] == "4d77ab2":
        request.getfixturevalue("fp8_at_any_size")
        text_shape = shapes._text_shape
        monkeypatch.setattr(
            shapes, "_text_shape", lambda *given: text_shape(*given)._replace(last_mlp_in_bf16=False)
        )


def case_of(name):
    return replace((FITTED | HELD_OUT)[MEASURED[name]["setting"]], fp8=MEASURED[name]["fp8"])


def test_every_setting_has_been_measured_in_both_precisions():
    assert set(MEASURED) == {name + suffix for name in FITTED | HELD_OUT for suffix in ("", " fp8")}


@pytest.mark.usefixtures("as_measured")
@pytest.mark.parametrize("name", MEASURED)
def test_the_errors_in_memory_and_time_are_bounded(name):
    case, measured = case_of(name), MEASURED[name]
    choice = choice_as_measured(case, H100)
    assert abs(choice.peak_bytes / GIB / measured["measured_gib"] - 1) < MAX_MEMORY_ERROR
    max_error = WIDER_TIME_ERRORS.get(name, MAX_TIME_ERROR)
    assert abs(choice.step_seconds / measured["measured_seconds"] - 1) < max_error


# Where another size was faster, a better planner may choose that one.
@pytest.mark.usefixtures("as_measured")
@pytest.mark.parametrize("name", [name for name, each in MEASURED.items() if each["auto_over_best"] <= 1])
def test_auto_keeps_the_micro_batch_that_was_measured_to_be_fastest(name):
    assert planned(case_of(name), H100).micro_batch_size == MEASURED[name]["auto_micro_batch_size"]
