"""Saves of several ranks, on storage that allows little and under kills."""

import os
import random
import time
from functools import partial

import pytest
from transformers import AutoModelForImageTextToText

from support.object_store import in_small_files, mount
from support.parallel.clusters import Cluster, assert_same_run, log_of, train_on, write_config
from support.runs import saved_steps, state_in
from tigon.checkpoint.output_dir import checkpoint_files, checkpoints_in, read_state
from tigon.cli.train import train

KILLS = int(os.environ.get("TEST_KILLS", "1"))
LORA = {"finetuning_type": "lora", "lora_target": "all,experts"}


def test_ranks_save_resume_and_replace_a_model_on_an_object_store(inputs, tmp_path):
    (store := tmp_path / "store").mkdir()
    settings = {"save_steps": 1, "save_total_limit": 2, "lr_scheduler_type": "constant", **LORA}
    out = store / "out"
    train_on(2, write_config(inputs, out, max_steps=3, **settings), partial(mount, store))
    assert saved_steps(out) == [2, 3]
    resumed = {"resume_from_checkpoint": out / "checkpoint-2", "expert_parallel_size": 1}
    train_on(2, write_config(inputs, out, **settings | resumed), partial(mount, store))

    train(write_config(inputs, tmp_path / "one", gradient_accumulation_steps=2, **settings))
    assert_same_run(out, tmp_path / "one")
    assert len((out / "trainer_log.jsonl").read_text().splitlines()) == len(log_of(out))
    names = [{path.name for path in folder.iterdir()} for folder in (out, tmp_path / "one")]
    assert names[0] == {*names[1], "superseded-1"}
    assert_whole(out / "superseded-1/checkpoint-3")


def assert_whole(checkpoint):
    assert not checkpoint_files(checkpoint).others()  # Every file has the digest that the manifest records.
    assert read_state(checkpoint) and state_in(checkpoint)


@pytest.mark.timed
@pytest.mark.parametrize("is_object_store", [False, True], ids=["disk", "object store"])
def test_a_kill_of_any_rank_at_any_moment_leaves_a_whole_checkpoint(
    inputs, tmp_path, monkeypatch, is_object_store
):
    """TEST_KILLS sets the number of kills. Every other one waits for a save, since saves are brief."""
    (store := tmp_path / "store").mkdir()
    settings = {"max_steps": 9999, "lr_scheduler_type": "constant", "save_steps": 1, "save_total_limit": 1}
    out, moments = store / "out", random.Random(is_object_store)
    config, before = write_config(inputs, out, **settings), partial(in_small_files, is_object_store and store)
    saving = "checkpoint-*/.tigon-incomplete.json" if is_object_store else ".tigon-draft-*/*.safetensors"

    def last_step():
        return max((int(path.name.rpartition("-")[2]) for path in checkpoints_in(out)), default=0)

    for kill in range(KILLS):
        start, cluster = last_step(), Cluster(2, config, before)
        victim = moments.choice(cluster.processes)
        while (saved := last_step()) <= start and victim.is_alive():
            time.sleep(0.01)
        while kill % 2 == 0 and not any(out.glob(saving)) and victim.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.3 if kill % 2 else 0.03))
        victim.kill()
        assert sorted(each.status for each in cluster.wait()) == [-9, 1]
        assert last_step() >= saved > start
        for checkpoint in checkpoints_in(out):
            assert_whole(checkpoint)
            AutoModelForImageTextToText.from_pretrained(checkpoint)

    settings["max_steps"] = last_step() + 1
    train_on(2, write_config(inputs, out, **settings), before)
    in_small_files(patch=monkeypatch)
    train(write_config(inputs, tmp_path / "one", gradient_accumulation_steps=2, **settings))
    assert_same_run(out, tmp_path / "one")
    assert {path.name for path in out.iterdir()} == {path.name for path in (tmp_path / "one").iterdir()}
