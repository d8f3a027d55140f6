"""A run survives kills, full disks, slow disks and divergence without losing a checkpoint."""

import errno
import itertools
import os
import random
import shutil
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.devices import ONE_GPU_PATH
from support.runs import (
    LORA,
    assert_same_tensors,
    measure_saves,
    saved_steps,
    start_process,
    tensors_in,
    train_and_tell,
    trainer_state,
)
from tigon.checkpoint import writer
from tigon.checkpoint.writer import entry_of, write_files
from tigon.data.batching.feed import DataFeed
from tigon.errors import TigonError


def step_starts(pipe):
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def run_to_the_end(config):
    """Returns the seconds that each step took, with its save."""
    process, pipe = start_process(train_and_tell, config)
    seconds = [after - before for before, after in itertools.pairwise(step_starts(pipe))]
    process.join()
    assert process.exitcode == 0
    return seconds


@pytest.mark.timed
def test_kills_at_random_moments_all_resume_to_the_unbroken_runs_weights(runs, tmp_path):
    count = int(os.environ.get("TEST_KILLS", "6"))
    settings = LORA | {
        "additional_target": "lm_head",
        "max_steps": 12,
        "save_steps": 1,
        "save_total_limit": 2,
    }
    seconds = median(run_to_the_end(runs.config("unbroken", **settings)))
    config, out, unbroken = runs.config(**settings), tmp_path / "out", tmp_path / "unbroken"
    moments = random.Random(0)
    kills = kills_in_saves = 0

    def check_and_clear():
        assert_same_tensors(out, unbroken)
        assert trainer_state(out) == trainer_state(unbroken)
        assert {path.name for path in out.iterdir()} == {path.name for path in unbroken.iterdir()}
        shutil.rmtree(out)

    while kills < count:
        process, pipe = start_process(train_and_tell, config)
        list(itertools.islice(step_starts(pipe), moments.randint(1, 3)))
        time.sleep(moments.uniform(0, seconds))
        # Saves are brief, so every other kill waits for one.
        while kills % 2 and not any(out.glob(".tigon-draft-*")) and process.is_alive():
            time.sleep(0.001)
        process.kill()
        process.join()
        if (out / "all_results.json").exists() and not (out / ".unfinished").exists():
            check_and_clear()
        else:
            assert process.exitcode == -signal.SIGKILL
            kills += 1
            kills_in_saves += any(out.glob(".tigon-draft-*"))
    run_to_the_end(config)
    check_and_clear()
    assert kills_in_saves >= count // 4


def test_a_second_run_is_kept_out_and_a_second_ctrl_c_ends_even_a_stuck_one(runs):
    process, pipe = start_process(train_and_tell, runs.config(), True)
    try:
        pipe.recv()
        with pytest.raises(TigonError, match="another Tigon command is writing in"):
            runs.train(overwrite_output_dir=True)
        os.kill(process.pid, signal.SIGINT)
        for _ in range(2):
            pipe.send("still there?")
            assert pipe.recv() == "still there?"
        os.kill(process.pid, signal.SIGINT)
        process.join(30)
        assert process.exitcode == -signal.SIGINT
    finally:
        process.kill()


@ONE_GPU_PATH
def test_a_full_disk_spares_the_last_checkpoint_and_training_continues(runs, monkeypatch, capsys, device):
    settings = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1}
    unbroken, out = runs.train("unbroken", **settings), runs.folder / "out"
    write_tensors = writer.write_tensors

    def filling(file, *arguments):
        if (out / "checkpoint-2").exists():
            file.write(bytes(200_000))
            raise OSError(errno.ENOSPC, "No space left on device")
        write_tensors(file, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_tensors", filling)
        with pytest.raises(TigonError, match=r"No space left.*resume_from_checkpoint=.*checkpoint-2"):
            runs.train(**settings)
    output = capsys.readouterr().out
    assert all(f"checkpoint-{n} was not saved: [Errno 28] No space left" in output for n in (4, 6, 8))
    left = {path.name for path in out.iterdir()}
    assert left == {
        ".tigon-train.json",
        ".unfinished",
        "checkpoint-2",
        "tigon_config.yaml",
        "trainer_log.jsonl",
    }
    assert_same_tensors(runs.train(**settings), unbroken)
    assert len(runs.batches) == 8 + 8 + 6


def test_an_overwritten_runs_checkpoints_are_removed_early_on_a_full_disk(runs, monkeypatch, capsys):
    out = runs.train(max_steps=1)
    model_bytes, usage = (out / "model.safetensors").stat().st_size, shutil.disk_usage(out)

    def disk_usage(path):
        return usage._replace(free=model_bytes) if any(out.glob("**/checkpoint-1")) else usage

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert saved_steps(runs.train(max_steps=2, overwrite_output_dir=True)) == [2]
    assert "Saves may fail" in capsys.readouterr().out


@ONE_GPU_PATH
def test_training_continues_during_a_save_and_cannot_corrupt_it(runs, monkeypatch, device):
    settings = {"max_steps": 3, "save_steps": 1, "bf16": True}
    expected = runs.stop(1, "stopped", **settings)
    second_step, second_update, waits = threading.Event(), threading.Event(), []
    write_tensors, fsync = writer.write_tensors, os.fsync

    def slow_write(*arguments):
        if not waits:
            waits.append(second_step.wait(60))
            time.sleep(0.3)  # This is long enough for an update that failed to wait.
        write_tensors(*arguments)

    def slow_flush(descriptor):
        if len(waits) == 1:
            waits.append(second_update.wait(60))
        fsync(descriptor)

    def note_progress(job, n):
        if n == 2:
            second_step.set()
            update = job.step.optimizer.step
            job.step.optimizer.step = lambda *args, **keys: (update(*args, **keys), second_update.set())[0]

    monkeypatch.setattr(writer, "write_tensors", slow_write)
    monkeypatch.setattr(os, "fsync", slow_flush)
    out = runs.train(during=note_progress, **settings)
    assert waits == [True, True]
    for part in ("checkpoint-1", "checkpoint-1/training_state"):
        assert_same_tensors(out / part, expected / part)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory use from /proc")
def test_saving_a_100_mb_model_and_its_state_takes_under_16_mb(runs, tmp_path):
    model = shutil.copytree(runs.inputs / "model", tmp_path / "large")
    config = AutoConfig.from_pretrained(model)
    config.text_config.moe_intermediate_size = 16384  # Each stacked expert weight is 16 or 32 MiB.
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    assert (model / "model.safetensors").stat().st_size > 100e6
    process, pipe = start_process(measure_saves, runs.config(model_name_or_path=model, max_steps=1))
    rises = [pipe.recv(), pipe.recv()]
    process.join()
    assert process.exitcode == 0
    assert max(rises) < 16e6
    shutil.rmtree(tmp_path)


@ONE_GPU_PATH
def test_tensors_of_any_layout_and_dtype_pass_through_a_small_buffer(tmp_path, monkeypatch, device):
    monkeypatch.setattr(writer, "BUFFER_BYTES", 64)
    tensors = {
        "odd": torch.randn(3, device=device).bfloat16(),
        "transposed": torch.randn(3, 7, 41, device=device).mT,
        "count": torch.tensor(7, dtype=torch.int32, device=device),
        "none": torch.empty(0, 4, device=device),
        "wide": torch.randn(5, 9, device=device, dtype=torch.float64),
    }
    entries = {name: entry_of(t, trains=name == "wide") for name, t in tensors.items()}
    write_files(tmp_path, {"a.safetensors": entries | {"cast": entry_of(tensors["transposed"], torch.half)}})
    expected = {name: t.cpu() for name, t in tensors.items()} | {"cast": tensors["transposed"].half().cpu()}
    torch.testing.assert_close(tensors_in(tmp_path), expected, rtol=0, atol=0)


def nan_gradients_at(steps):
    def spoil(job, n):
        if n in steps:
            parameter = job.step.optimizer.parameters[0]
            parameter.grad = torch.full_like(parameter, torch.nan)

    return spoil


@ONE_GPU_PATH
def test_only_consecutive_skipped_steps_stop_training_and_they_displace_no_checkpoint(runs, device):
    settings = {"save_steps": 2, "save_total_limit": 1, "max_skipped_steps": 3}
    with pytest.raises(TigonError, match=r"3 steps in a row, up to step 8, .* is .*checkpoint-5\."):
        runs.train(during=nan_gradients_at({1, 3, 4, 6, 7, 8}), **settings)
    assert saved_steps(runs.folder / "out") == [5]


def test_weights_that_are_not_finite_never_replace_a_sound_checkpoint(runs, capsys):
    def ruin_an_unused_row(job, n):
        if n == 2:
            while not (runs.folder / "out/checkpoint-1").exists():
                time.sleep(0.01)
            job.step.model.get_input_embeddings().weight.data[-1] = torch.inf

    with pytest.raises(TigonError, match="not finite"):
        runs.train(during=ruin_an_unused_row, max_steps=2, save_steps=1, save_total_limit=1)
    assert "checkpoint-2 was not saved: model.language_model.embed_tokens" in capsys.readouterr().out
    assert saved_steps(runs.folder / "out") == [1]


def test_a_failure_of_the_data_saves_first(runs, monkeypatch):
    def break_the_feed(job, n):
        if n == 3:
            raise_next.append(TigonError("a file is gone"))

    def steps(feed, *arguments, **options):
        for loaded in real_steps(feed, *arguments, **options):
            if raise_next:
                raise raise_next.pop()
            yield loaded

    raise_next, real_steps = [], DataFeed.steps
    monkeypatch.setattr(DataFeed, "steps", steps)
    with pytest.raises(TigonError, match="a file is gone"):
        runs.train(during=break_the_feed, max_steps=5)
    assert saved_steps(runs.folder / "out") == [3]
    assert_same_tensors(runs.train(max_steps=5), runs.train("unbroken", max_steps=5))
