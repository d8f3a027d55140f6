"""`stage: grpo` from a config: its logs, files, checkpoints and refusals."""

import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from support.data.jobs import write_rows
from support.devices import ONE_GPU_PATH
from support.parallel.clusters import (
    WORDS,
    Cluster,
    assert_same_run,
    blind_to,
    log_of,
    train_on,
    write_config,
)
from support.runs import assert_same_tensors
from tigon import TigonError
from tigon.cli.train import train
from tigon.config.load import read_config
from tigon.data.examples import RowEncoder
from tigon.train import setup

EVERYTHING = {
    "kl_loss_coef": 0.05,
    "num_mini_batches": 2,
    "rollout_is": "token",
    "replay_routing": True,
    "val_size": 3,
    "allow_eval_overlap": True,  # The rows differ mostly in their replies, so as prompts many are the same.
    "eval_strategy": "steps",
    "eval_steps": 2,
}
LORA = {"finetuning_type": "lora", "lora_target": "all,experts"}


def config_of(inputs, out, **settings):
    defaults = {
        "stage": "grpo",
        "reward_function": inputs / "reward.py",
        "global_batch_size": 4,
        "num_generations": 3,
        "max_new_tokens": 8,
        "reward_workers": 1,
    }
    return write_config(
        inputs, out, **{key: value for key, value in (defaults | settings).items() if value is not None}
    )


def run(inputs, out, **settings):
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        train(config_of(inputs, out, **settings))
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
    return out


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def verl_rows(inputs, path, count=4):
    rows = [
        {
            "data_source": "shapes",
            "prompt": [{"role": "user", "content": "<image>" * (n % 3) + WORDS}],
            "images": [{"bytes": (inputs / f"{i}.png").read_bytes(), "path": None} for i in range(n % 3)],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"split": "train", "index": n},
        }
        for n in range(count)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_a_run_logs_its_rewards_its_gap_and_some_completions(inputs, tmp_path, capsys):
    out = run(
        inputs, tmp_path / "out", logging_steps=2, plot_loss=True, load_best_model_at_end=True, **EVERYTHING
    )
    first, evaluation, *_ = log_of(out)
    assert 0 < first["reward"] < 4 and first["rollout_gap"] < 1e-5 and first["kl"] > 0
    assert 1 < first["completion_length"] < 8 and first["rewards/characters"] > 0
    assert lines_of(out / "trainer_log.jsonl")[0]["reward"] == first["reward"]
    assert evaluation.keys() >= {"eval_reward", "eval_completion_length"} and "eval_loss" not in evaluation
    completions = lines_of(out / "completions.jsonl")
    assert [each["step"] for each in completions] == [2, 2, 2, 4, 4, 4]
    assert all(
        each["reward"] == sum(map(ord, each["predict"])) % 5 and WORDS in each["prompt"]
        for each in completions
    )
    assert len(lines_of(out / "generated_predictions.jsonl")) == 3 and (out / "training_reward.png").is_file()
    output = capsys.readouterr().out
    assert (
        "4 prompts x 3 completions of up to 8 tokens, and 2 updates" in output
        and "with eval_reward" in output
    )


@ONE_GPU_PATH
@pytest.mark.parametrize(
    "settings", [EVERYTHING, LORA | {"kl_loss_coef": 0.05, "bf16": True}], ids=["full", "lora"]
)
def test_a_resumed_run_is_the_same_run(inputs, tmp_path, settings, device):
    settings = settings | {"save_steps": 2, "use_cpu": device.type == "cpu", "full_determinism": True}
    settings["cuda_graphs"] = False  # Which passes replay from a graph depends on the earlier steps.
    whole = run(inputs, tmp_path / "whole", **settings)
    log, completions = log_of(whole), (whole / "completions.jsonl").read_text()
    resumed = run(inputs, tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-2", **settings)
    assert log_of(resumed) == log
    assert_same_tensors(resumed, whole)
    run(inputs, whole, resume_from_checkpoint=whole / "checkpoint-2", **settings)
    assert (whole / "completions.jsonl").read_text() == completions


def test_the_config_that_a_run_leaves_repeats_it(inputs, tmp_path):
    first = run(
        inputs,
        tmp_path / "first",
        global_batch_size=None,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
    )
    train(first / "tigon_config.yaml", [f"output_dir={tmp_path / 'again'}"])
    assert log_of(tmp_path / "again") == log_of(first)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"context_parallel_size": 2} | LORA], ids=["experts", "context"])
def test_two_processes_give_the_run_of_one_which_can_resume_it(inputs, tmp_path, layout):
    settings = EVERYTHING | {"save_steps": 2} | {key: layout[key] for key in LORA if layout}
    assert "expert_parallel_size: 2" in train_on(2, config_of(inputs, tmp_path / "two", **settings | layout))
    assert_same_run(tmp_path / "two", run(inputs, tmp_path / "one", **settings))
    resumed = run(
        inputs, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "two/checkpoint-2", **settings
    )
    assert_same_run(resumed, tmp_path / "one")


def test_a_reward_that_fails_is_reported_with_its_row_on_any_rank_and_the_run_goes_on(inputs, tmp_path):
    rows = verl_rows(inputs, tmp_path / "train.parquet")
    output = train_on(
        2, config_of(inputs, tmp_path / "out", dataset=rows, reward_function=inputs / "reward.py:fragile")
    )
    assert f"no reward for {rows}, row 2: {inputs}/reward.py:fragile raised KeyError at line 7" in output
    assert f"no reward for {rows}, row 3: {inputs}/reward.py:fragile returned nan" in output
    assert [(entry["reward_failures"], entry["grad_norm"] > 0) for entry in log_of(tmp_path / "out")] == [
        (0.5, True)
    ] * 4


def test_with_no_reward_at_all_nothing_is_learned_and_the_run_fails(inputs, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(TigonError, match="100% of the completions got no reward"):
        run(inputs, out, reward_function=inputs / "reward.py:broken", rollout_is="sequence")
    assert [(entry["reward"], entry["reward_failures"]) for entry in log_of(out)] == [(None, 1)] * 4
    assert_same_tensors(out, inputs / "model")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reward_that_keeps_failing_saves_and_stops_without_showing_its_key(inputs, tmp_path, ranks):
    out = tmp_path / "out"
    config = config_of(
        inputs, out, reward_function=inputs / "reward.py:dies", max_steps=9, max_skipped_steps=2
    )
    config.write_text(config.read_text() + "reward_kwargs: {api_key: sk-SECRET}")
    ended = Cluster(ranks, config).wait()
    output = "".join(each.output for each in ended)
    assert all(each.status for each in ended), output
    assert "In 2 steps in a row, up to step 3" in output and "the judge refuses <hidden>" in output
    assert [entry["reward_failures"] for entry in log_of(out / "checkpoint-3")] == [0, 1, 1]
    assert "sk-SECRET" not in output
    assert not [path for path in out.rglob("*") if path.is_file() and b"sk-SECRET" in path.read_bytes()]


@pytest.mark.parametrize("place", ["file", "override"])
def test_reward_kwargs_keep_their_types(inputs, tmp_path, place):
    text = '{a: "007", b: 1.0, c: "true", d: [1, {e: null}], f: 1e-4, g: True, h: 010}'
    config = config_of(inputs, tmp_path / "out")
    config.write_text(config.read_text() + f"\nreward_kwargs: {text}" * (place == "file"))
    found = read_config(config, [f"reward_kwargs={text}"] * (place == "override"))[0].reward_kwargs
    expected = {"a": "007", "b": 1.0, "c": "true", "d": [1, {"e": None}], "f": 1e-4, "g": True, "h": "010"}
    assert repr(found) == repr(expected)


def test_a_run_replaces_the_completions_of_the_one_that_it_overwrites(inputs, tmp_path):
    out = run(inputs, tmp_path / "out", max_steps=2)
    run(inputs, out, overwrite_output_dir=True, logging_steps=3, max_steps=3)
    assert {each["step"] for each in lines_of(out / "completions.jsonl")} == {3}
    (out / "generated_predictions.jsonl").write_text("mine")
    train(write_config(inputs, out, overwrite_output_dir=True, max_steps=1))
    assert not (out / "completions.jsonl").exists()
    assert (out / "generated_predictions.jsonl").read_text() == "mine"


def test_a_run_never_replaces_or_removes_its_own_data(inputs, tmp_path):
    out = run(inputs, tmp_path / "out", max_steps=1)
    rows = write_rows(out / "completions.jsonl", [{"prompt": WORDS, "response": "7"}] * 4)
    text, settings = rows.read_text(), {"dataset": rows, "overwrite_output_dir": True, "max_steps": 1}
    with pytest.raises(TigonError, match="which is also its data"):
        run(inputs, out, **settings)
    train(write_config(inputs, out, **settings))
    assert rows.read_text() == text


def test_a_prompt_whose_image_one_rank_cannot_read_is_skipped_by_all(inputs, tmp_path, monkeypatch):
    rows = [{"prompt": f"<image>{WORDS}", "images": [f"{n}.png"]} for n in range(3)]
    settings = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "global_batch_size": 3, "max_steps": 2}
    config = config_of(inputs, tmp_path / "two", context_parallel_size=2, **settings)
    assert "rows.jsonl, row 2" in train_on(2, config, partial(blind_to, "1.png", 1))
    monkeypatch.setattr(RowEncoder, "sample", RowEncoder.sample)  # This restores it after the test.
    blind_to("1.png", 0, 0)
    assert_same_run(tmp_path / "two", run(inputs, tmp_path / "one", **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_function": "[]"}, "is unknown"),
        ({"reward_function": ","}, "stage: grpo needs reward_function"),
        ({"reward_function": "missing.py:score"}, "there is no file"),
        ({"reward_function": "format,exact_match", "reward_weights": 1}, "a value for each of the 2 rewards"),
        ({"num_generations": 1}, "Use 2 or more"),
        ({"temperature": 0}, "would be alike"),
        ({"num_mini_batches": 5}, "above the 4 prompts of a step"),
        ({"rollout_ratio_bounds": "1.2,1.6"}, "one number below 1 and one above"),
        ({"tensor_parallel_size": 2}, "decodes on whole layers"),
        ({"tokenized_path": "cache"}, "does not store"),
        ({"cutoff_len": 5}, "above cutoff_len=5"),
        ({"stage": "dpo", "predict_with_generate": True}, "needs stage sft"),
        ({"stage": "sft", "predict_with_generate": True}, "needs data to evaluate on"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_weights_load(
    inputs, tmp_path, settings, message, monkeypatch
):
    monkeypatch.setattr(setup, "TrainingStep", None)
    with pytest.raises(TigonError, match=message):
        run(inputs, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_built_in_reward_needs_answers(inputs, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": WORDS}] * 4)
    with pytest.raises(TigonError, match=r"boxed_math compares with a row's answer.*rows.jsonl, row 1"):
        run(inputs, tmp_path / "out", dataset=rows, reward_function="boxed_math")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_fine_tuning_can_evaluate_by_generating_and_learns_the_same(inputs, tmp_path, ranks):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": WORDS, "response": "7"}] * 12)
    settings = {
        "dataset": rows,
        "val_size": 3,
        "allow_eval_overlap": True,
        "eval_strategy": "steps",
        "eval_steps": 15,
        "max_steps": 30,
        "learning_rate": 1e-2,
    }
    start = (lambda config: train_on(2, config)) if ranks == 2 else train
    start(write_config(inputs, tmp_path / "plain", **settings))
    start(write_config(inputs, tmp_path / "out", predict_with_generate=True, max_new_tokens=4, **settings))
    assert_same_tensors(tmp_path / "out", tmp_path / "plain")
    results = json.loads((tmp_path / "out/eval_results.json").read_text())
    assert results["eval_reward"] == 1 and results["eval_loss"] == log_of(tmp_path / "plain")[-1]["eval_loss"]
    predictions = lines_of(tmp_path / "out/generated_predictions.jsonl")
    assert [(each["predict"], each["label"]) for each in predictions] == [("7", "7")] * 3
