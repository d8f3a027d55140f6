"""Whole runs on several processes: their logs, files and checkpoints are those of one process."""

import json
import shutil
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForImageTextToText

from support.bounds import assert_tensors_match
from support.parallel.clusters import (
    Cluster,
    blind_to,
    disk_fills,
    during_step,
    log_of,
    note_memory,
    resize_model,
    train_on,
    write_config,
)
from support.runs import assert_same_tensors, saved_steps, state_in, tensors_in
from tigon.cli.train import train

LORA = {"finetuning_type": "lora", "lora_target": "all,experts", "additional_target": "embed_tokens"}
TENSOR_PIPELINE_EXPERTS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "expert_parallel_size": 4}


def train_alone(inputs, out, **settings):
    train(write_config(inputs, out, **settings))
    return out


def assert_same_run(actual, expected, bound=1e-4):
    for ours, theirs in zip(log_of(actual), log_of(expected), strict=True):
        assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=bound)
    assert_tensors_match(tensors_in(actual), tensors_in(expected), bound)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"val_size": 5, "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True},
        {"packing": True, "cutoff_len": 128, "train_from_scratch": True},
        {"per_device_train_batch_size": 3, "max_steps": 8, **LORA},
        {"streaming": True, "buffer_size": 6, "max_steps": 8, "save_steps": 2},
    ],
    ids=["evaluated", "packed from scratch", "past a short last step", "streamed"],
)
def test_two_processes_give_one_with_twice_the_accumulation(inputs, tmp_path, settings):
    output = train_on(2, write_config(inputs, tmp_path / "two", **settings))
    assert_same_run(
        tmp_path / "two", train_alone(inputs, tmp_path / "one", gradient_accumulation_steps=2, **settings)
    )
    assert "expert_parallel_size: 2 (auto)" in output
    states = [json.loads((tmp_path / name / "trainer_state.json").read_text()) for name in ("one", "two")]
    assert states[0]["num_input_tokens_seen"] == states[1]["num_input_tokens_seen"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_checkpoint_of_eight_ranks_goes_on_under_four_and_under_one(inputs, tmp_path, settings):
    settings = {"max_steps": 6, "save_steps": 2, "gradient_accumulation_steps": 4, **settings}
    whole = train_alone(inputs, tmp_path / "whole", **settings | {"gradient_accumulation_steps": 8})
    out = tmp_path / "out"
    for size, layout in ((8, TENSOR_PIPELINE_EXPERTS), (4, {"expert_parallel_size": 2})):
        stop = partial(during_step, [size - 1], 2, partial(signal.raise_signal, signal.SIGTERM))
        ended = Cluster(size, write_config(inputs, out, **settings | layout), stop).wait()
        assert [each.status for each in ended] == [128 + signal.SIGTERM] * size, ended
    assert saved_steps(out) == [2, 4]
    assert_tensors_match(state_in(out / "checkpoint-4"), state_in(whole / "checkpoint-4"), 1e-3)

    assert_same_run(train_alone(inputs, out, **settings), whole)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [{"bf16": True}, {"pure_bf16": True}, {"lora_dropout": 0.3, **LORA}])
def test_a_resume_in_the_same_layout_is_exact(inputs, tmp_path, precision):
    settings = {"save_steps": 2, **precision}
    train_on(2, write_config(inputs, tmp_path / "whole", **settings))
    resumed = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-2"}
    train_on(2, write_config(inputs, tmp_path / "out", **settings | resumed))
    assert_same_tensors(tmp_path / "out", tmp_path / "whole")
    assert log_of(tmp_path / "out") == log_of(tmp_path / "whole")


def test_master_weights_pass_between_sharded_and_whole(inputs, tmp_path):
    settings = {"bf16": True, "save_steps": 2, "max_steps": 2}
    train_on(2, write_config(inputs, tmp_path / "two", **settings))
    resumed = {"resume_from_checkpoint": tmp_path / "two/checkpoint-2", "learning_rate": 0, "max_steps": 4}
    train_alone(inputs, tmp_path / "one", **settings | resumed)
    before, after = (state_in(tmp_path / name) for name in ("two/checkpoint-2", "one/checkpoint-4"))
    masters = [name for name in before if name.endswith("/master")]
    assert masters and all(torch.equal(before[name], after[name]) for name in masters)


@pytest.mark.parametrize("layout", [{}, {"context_parallel_size": 2}], ids=["its own rows", "shared rows"])
def test_an_image_that_one_rank_cannot_decode_is_skipped_in_step(inputs, tmp_path, layout):
    config = write_config(inputs, tmp_path / "out", per_device_train_batch_size=5, max_steps=8, **layout)
    output = train_on(2, config, partial(blind_to, "1.png", 1))
    assert "1.png is on a disk that has gone" in output and "rows skipped" in output
    assert len(log_of(tmp_path / "out")) == 8


def test_a_save_that_fails_on_one_rank_leaves_the_last_checkpoint(inputs, tmp_path):
    config = write_config(inputs, tmp_path / "out", save_steps=2, max_steps=5, save_total_limit=1)
    output = train_on(2, config, partial(disk_fills, 1, 1))
    assert "checkpoint-4 was not saved: On rank 1: [Errno 28] No space left on device" in output
    assert f"The last checkpoint is {tmp_path / 'out/checkpoint-2'}" in output
    AutoModelForImageTextToText.from_pretrained(tmp_path / "out")


def test_one_rank_writes_the_token_cache_for_all(inputs, tmp_path):
    train_on(2, write_config(inputs, tmp_path / "two", tokenized_path=tmp_path / "cache"))
    one = train_alone(
        inputs, tmp_path / "one", tokenized_path=tmp_path / "cache", gradient_accumulation_steps=2
    )
    assert_same_run(tmp_path / "two", one)


@pytest.mark.slow
def test_no_rank_holds_the_whole_model_to_load_or_save(inputs, tmp_path):
    model = shutil.copytree(inputs / "model", tmp_path / "model")
    resize_model(model, num_hidden_layers=16, moe_intermediate_size=2048)
    size = sum(tensor.nbytes for tensor in tensors_in(model).values())
    assert size > 100e6

    settings = {"model_name_or_path": model, "max_steps": 1, "save_steps": 1}
    train_on(4, write_config(inputs, tmp_path / "out", **settings), partial(note_memory, tmp_path))

    load, save = (max(map(int, (tmp_path / f"{what}.txt").read_text().split())) for what in ("load", "save"))
    assert size / 5 < load < size / 2.5
    assert save < 2 * 2**23
