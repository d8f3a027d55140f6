"""When a run saves and evaluates, and which checkpoint it calls the best."""

import json
import math
import signal

import pytest
import torch

from support.devices import ONE_GPU_PATH
from support.runs import LORA, assert_same_tensors, saved_steps, trainer_state
from tigon.errors import TigonError

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}


def scripted(*losses):
    return lambda job, steps: {"eval_loss": losses[steps - 1], "eval_accuracy": losses[steps - 1] / 10}


def evaluated_steps(out):
    return [entry["step"] for entry in trainer_state(out)["log_history"] if "eval_loss" in entry]


@pytest.mark.parametrize(
    ("settings", "saved", "evaluated"),
    [
        ({"save_strategy": "epoch", "eval_strategy": "epoch"}, [5, 10, 11], [5, 10, 11]),
        ({"save_steps": 0.3, "eval_strategy": "steps", "logging_steps": 6}, [4, 8, 11], [6, 11]),
        ({"save_steps": 2, "save_total_limit": 2, "do_eval": True}, [10, 11], []),
        ({"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 11}, [], [11]),
    ],
)
def test_saves_and_evaluations_come_when_they_are_due(runs, settings, saved, evaluated):
    out = runs.train(max_steps=11, evaluate=scripted(*range(1, 12)), **settings)
    assert (saved_steps(out), evaluated_steps(out)) == (saved, evaluated)
    assert json.loads((out / "eval_results.json").read_text())["eval_loss"] == 11


@ONE_GPU_PATH
def test_evaluating_does_not_change_what_is_learned(runs, device):
    def uses_the_rng(job, steps):
        return {"eval_loss": torch.rand((), device=device).item()}

    evaluated = runs.train("evaluated", max_steps=3, eval_strategy="steps", evaluate=uses_the_rng, **LORA)
    assert_same_tensors(evaluated, runs.train(max_steps=3, **LORA))


@ONE_GPU_PATH
@pytest.mark.parametrize("method", [{"bf16": True}, LORA], ids=["full", "lora"])
def test_the_best_checkpoint_outlives_the_limit_and_a_stop_and_becomes_the_model(runs, device, method):
    settings = BEST | method | {"max_steps": 6, "save_steps": 4, "save_total_limit": 1}
    evaluate = scripted(5, math.nan, 1, 2, 1, 4)
    out = runs.stop(3, evaluate=evaluate, **settings)
    assert evaluated_steps(out / "checkpoint-3") == [1, 2]  # The stop did not wait for the third.
    runs.stop(2, evaluate=evaluate, **settings)
    runs.train(evaluate=evaluate, **settings)
    assert (saved_steps(out), evaluated_steps(out)) == ([3, 6], [1, 2, 3, 4, 5, 6])
    assert_same_tensors(out, out / "checkpoint-3")
    state = trainer_state(out)
    assert (state["best_metric"], state["best_model_checkpoint"]) == (1, str(out / "checkpoint-3"))


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 1),
        ({"metric_for_best_model": "accuracy"}, 2),
        ({"metric_for_best_model": "eval_accuracy", "greater_is_better": False}, 1),
    ],
)
def test_the_metric_and_its_direction_choose_the_best_model_and_its_results(runs, settings, best):
    def evaluate(job, steps):
        return scripted(1, 3, 2)(job, steps) | {"eval_weight": job.step.model.lm_head.weight[0, 0].item()}

    out = runs.train(max_steps=3, evaluate=evaluate, **BEST | settings)
    assert trainer_state(out)["best_global_step"] == best
    weights = [entry["eval_weight"] for entry in trainer_state(out)["log_history"] if "eval_loss" in entry]
    assert weights.index(json.loads((out / "all_results.json").read_text())["eval_weight"]) == best - 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_eval": True}, "do_eval: true needs data"),
        ({"eval_on_start": True}, "eval_on_start: true needs data"),
        ({"early_stopping_patience": 1}, "counts evaluations, but eval_strategy is no"),
        (BEST, "eval_strategy: steps needs data"),
        (BEST | {"eval_strategy": "no"}, "but eval_strategy is no"),
        (BEST | {"save_strategy": "no"}, "but save_strategy is no"),
    ],
)
def test_an_evaluation_that_cannot_happen_is_refused_before_the_first_step(runs, settings, message):
    with pytest.raises(TigonError, match=message):
        runs.train(**settings)
    assert not runs.batches and not (runs.folder / "out").exists()


def test_an_evaluation_that_fails_costs_no_step(runs):
    settings = BEST | {"max_steps": 3, "eval_steps": 2, "evaluate": scripted(3, 2, 1)}
    with pytest.raises(TigonError, match=r"no eval_f1\. Choose from .*eval_accuracy"):
        runs.train(metric_for_best_model="f1", **settings)
    assert evaluated_steps(runs.train(**settings)) == [2, 3]
    assert len(runs.batches) == 3


def test_a_signal_during_an_evaluation_still_ends_in_a_checkpoint_that_resumes(runs):
    def interrupted(job, steps):
        signal.raise_signal(signal.SIGTERM)
        return {"eval_loss": 1.0}

    with pytest.raises(SystemExit):
        runs.train(evaluate=interrupted, save_only_model=True, **BEST)
    assert [path.parent.name for path in runs.folder.glob("out/*/training_state")] == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({}, 6),
        ({"early_stopping_threshold": 0.5}, 4),
        ({"metric_for_best_model": "accuracy"}, 3),
    ],
)
def test_early_stopping_counts_evaluations_across_a_resume(runs, settings, last):
    settings = (
        BEST | {"early_stopping_patience": 2, "evaluate": scripted(5, 3, 4, 2.9, math.nan, 2.9, 0)} | settings
    )
    runs.stop(2, **settings)
    out = runs.train(**settings)
    assert evaluated_steps(out) == list(range(1, last + 1)) and saved_steps(out)[-1] == last
    assert_same_tensors(out, out / f"checkpoint-{1 if 'metric_for_best_model' in settings else 4}")


def test_the_evaluation_at_the_start_is_logged_once_and_is_never_the_best(runs):
    settings = BEST | {"eval_on_start": True, "max_steps": 2, "evaluate": scripted(3, 2, 1)}
    runs.stop(1, **settings)
    out = runs.train(**settings)
    assert (evaluated_steps(out), trainer_state(out)["best_global_step"]) == ([0, 1, 2], 2)
    assert json.loads((out / "trainer_log.jsonl").read_text().splitlines()[0])["eval_loss"] == 1
