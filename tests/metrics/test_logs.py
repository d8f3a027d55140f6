"""A run reports to its log file and to tracking services, none of which can end it."""

import errno
import io
import json
import sys
from statistics import fmean
from unittest.mock import MagicMock

import pytest
import torch
from PIL import Image
from rich.console import Console
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from support.devices import ONE_GPU_PATH
from support.runs import trainer_state
from tigon.metrics.progress import say


def log_lines(out):
    return [json.loads(line) for line in (out / "trainer_log.jsonl").read_text().splitlines()]


@pytest.fixture
def wandb(monkeypatch):
    module = MagicMock(__spec__=MagicMock())
    module.init.return_value.disabled = False
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


@ONE_GPU_PATH
def test_a_run_leaves_llama_factorys_files_with_the_steps_metrics(runs, device):
    def add_a_metric(job, n):
        if n == 1:
            run, values = job.step.run, iter(torch.arange(5.0, device=device))
            job.step.run = lambda *a, **k: run(*a, **k)._replace(metrics={"rewards/accuracies": next(values)})

    settings = {"max_steps": 6, "logging_steps": 3, "eval_strategy": "steps", "plot_loss": True}
    out = runs.train(during=add_a_metric, evaluate=lambda job, steps: {"eval_loss": 1 / steps}, **settings)
    first, evaluation, second, _ = trainer_state(out)["log_history"]
    assert (first["rewards/accuracies"], second["rewards/accuracies"]) == (0.5, 3)
    assert evaluation == {"eval_loss": 1 / 3, "epoch": 0.6, "step": 3}

    lines = log_lines(out)
    common = {"current_steps": 3, "total_steps": 6, "epoch": 0.6, "percentage": 50}
    assert lines[0].items() > (common | {"loss": first["loss"], "lr": first["learning_rate"]}).items()
    assert lines[1].keys() - common.keys() == {
        "eval_loss",
        "elapsed_time",
        "remaining_time",
        "throughput",
        "total_tokens",
    }
    assert (lines[2]["accuracy"], lines[2]["remaining_time"]) == (3, "0:00:00")

    train, evaluated, both = (
        json.loads((out / f"{n}_results.json").read_text()) for n in ("train", "eval", "all")
    )
    assert both == train | evaluated
    assert train["train_loss"] == pytest.approx(fmean([first["loss"], second["loss"]]))
    assert train["train_samples_per_second"] * train["train_runtime"] == pytest.approx(12)
    assert train["num_input_tokens_seen"] == sum(sum(lengths) for (lengths,) in runs.batches)
    for name in ("loss", "eval_loss", "rewards_accuracies", "speed"):
        with Image.open(out / f"training_{name}.png") as plot:
            assert plot.format == "PNG"

    runs.train(max_steps=1, overwrite_output_dir=True)
    assert not [*out.glob("training_*.png"), *out.glob("eval_results.json")]


def test_tensorboard_shows_each_step_once_after_a_crash(runs):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"max_steps": 5, "logging_steps": 1, "save_steps": 2, "report_to": "tensorboard"}
    with pytest.raises(ZeroDivisionError):
        runs.train(during=lambda _, n: 1 / (4 - n), **settings)
    out = runs.train(**settings)
    (folder,) = (out / "runs").iterdir()
    shown = events.EventAccumulator(str(folder)).Reload().Scalars("train/loss")
    log = trainer_state(out)["log_history"]
    assert [(event.step, event.value) for event in shown] == [(entry["step"], entry["loss"]) for entry in log]
    assert [line["current_steps"] for line in log_lines(out)] == [1, 2, 3, 4, 5]


def test_a_resumed_run_is_the_same_run_in_wandb(runs, wandb):
    settings = {"max_steps": 4, "report_to": "wandb", "run_name": "cub"}
    runs.stop(2, **settings)
    runs.train(**settings)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["id"], first["name"], first["config"]["max_steps"]) == (second["id"], "cub", 4)
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert [entry["train/global_step"] for entry in logged if "train/loss" in entry] == [2, 4]
    assert wandb.init.return_value.finish.call_count == 2


def test_another_service_gets_the_log_through_transformers_callback_and_no_secret(runs, monkeypatch):
    class Service(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            seen.append((args.run_name, args.to_dict()["max_steps"], repr((vars(args), sys.argv))))

        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs | {"step": state.global_step})

    seen = []
    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "mlflow", Service)
    monkeypatch.setattr(sys, "argv", ["tigon", "hub_token=hf_secret"])
    out = runs.train(max_steps=3, report_to="mlflow", hub_token="hf_secret")
    (name, steps, everything), *entries = seen
    assert (name, steps, entries) == ("out", 3, trainer_state(out)["log_history"])
    assert "hf_secret" not in everything


def test_a_missing_package_or_login_is_explained_and_costs_nothing(runs, wandb, monkeypatch, capsys):
    wandb.init.side_effect = RuntimeError("No API key configured.")
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert trainer_state(runs.train(max_steps=1, report_to="tensorboard,wandb"))["global_step"] == 1
    output = capsys.readouterr().out
    assert "not reported to tensorboard" in output and "pip install 'tigon[tensorboard]'" in output
    assert "not reported to wandb: No API key configured. Run `wandb login`" in output


def test_a_log_that_cannot_be_written_is_reported_once_and_completed_later(runs, capsys):
    def block(job, n):
        log = runs.folder / "out/trainer_log.jsonl"
        if n == 2:
            log.unlink()
            log.mkdir()
        elif n == 4:
            log.rmdir()

    out = runs.train(during=block, max_steps=4, logging_steps=1)
    assert capsys.readouterr().out.count("not reported to trainer_log.jsonl") == 1
    assert [line["current_steps"] for line in log_lines(out)] == [1, 2, 3, 4]


def test_a_message_is_dropped_if_the_output_is_on_a_full_disk():
    attempts = []

    class Full(io.StringIO):
        def write(self, text):
            attempts.append(text)
            raise OSError(errno.ENOSPC, "No space left on device")

    say(Console(file=Full()), "step 1")
    assert attempts == ["step 1\n"]
