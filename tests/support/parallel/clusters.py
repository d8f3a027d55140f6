"""`tigon train` on several processes, each started as torchrun would start it."""

import errno
import itertools
import json
import os
import socket
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from support.bounds import assert_tensors_match
from support.parallel.ranks import fork_context, has_gloo_threads, no_hidden_gathers
from support.runs import tensors_in
from tigon.checkpoint import hub, model_files, writer
from tigon.cli import main
from tigon.data.examples import RowEncoder
from tigon.demo.model import save_untrained_model
from tigon.engine import local_model
from tigon.engine.step import TrainingStep
from tigon.models import layers
from tigon.parallel.launch import shared_gpu_environment
from tigon.runtime import publishing
from tigon.train import async_save

WORDS = "Say a number"


def write_inputs(folder, rows=40):
    """Writes a model, and rows of text, images and video."""
    save_untrained_model(folder / "model", [WORDS], seed=0)
    resize_model(folder / "model", num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=3)
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(256, size=(64, 64 + 32 * n, 3), dtype=np.uint8)) for n in range(3)]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")

    def row(n):
        media = [{}, {"images": [f"{n % 3}.png"]}, {}, {"videos": [["0.png"] * 4]}, {}][n % 5]
        prompt = "".join(f"<{kind[:-1]}>" for kind in media) + WORDS
        turns = {"user": prompt, "assistant": str(n) * (1 + n % 9)}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()], **media}

    (folder / "rows.json").write_text(json.dumps([row(n) for n in range(rows)]))
    return folder


def resize_model(folder, **sizes):
    config = AutoConfig.from_pretrained(folder)
    config.text_config.update(sizes)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def write_config(inputs, out, **settings):
    usual = {
        "model_name_or_path": inputs / "model",
        "dataset": inputs / "rows.json",
        "media_dir": inputs,
        "finetuning_type": "full",
        "freeze_vision_tower": False,
        "freeze_multi_modal_projector": False,
        "per_device_train_batch_size": 1,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,
        "max_steps": 4,
        "logging_steps": 1,
        "use_cpu": True,
        "output_dir": out,
    }
    path = out.with_suffix(".yaml")
    path.write_text(yaml.safe_dump({key: str(value) for key, value in (usual | settings).items()}))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Ended:
    status: int
    output: str


class Cluster:
    """`before(rank)` runs first in each process. The ranks in `absent` are never started."""

    def __init__(self, size, config, before=None, absent=(), shares_gpu=False):
        def variables(rank):
            return shared | (shared_gpu_environment(rank, size) if shares_gpu else {}) | {"RANK": rank}

        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self._logs = [config.with_suffix(f".{rank}.log") for rank in range(size) if rank not in absent]
        self.processes = [
            fork_context().Process(target=_rank, args=(variables(rank), config, log, before), daemon=True)
            for rank, log in zip((r for r in range(size) if r not in absent), self._logs, strict=True)
        ]
        for process in self.processes:
            process.start()

    def wait(self, but=(), seconds=240):
        """The ranks in `but` are killed once the others have ended."""
        deadline = time.monotonic() + seconds
        for rank, process in enumerate(self.processes):
            process.join(0 if rank in but else max(0, deadline - time.monotonic()))
        hanging = [rank for rank, p in enumerate(self.processes) if p.is_alive() and rank not in but]
        for process in self.processes:
            process.kill()
            process.join()
        ended = [
            Ended(p.exitcode, log.read_text()) for p, log in zip(self.processes, self._logs, strict=True)
        ]
        assert not hanging, ended
        return ended


def work_in(folder, rank):
    """Changes a rank's working directory. It is here because a rank cannot import a test's module."""
    os.chdir(folder)


def train_on(size, config, before=None, shares_gpu=False):
    """Trains on `size` processes, and returns what rank 0 printed."""
    ended = Cluster(size, config, before, shares_gpu=shares_gpu).wait()
    assert not any(each.status for each in ended), "".join(f"{e.output}status {e.status}\n" for e in ended)
    return ended[0].output


def log_of(out):
    return json.loads(Path(out, "trainer_state.json").read_text())["log_history"]


def assert_same_run(actual, expected):
    for ours, theirs in zip(log_of(actual), log_of(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    assert_tensors_match(tensors_in(actual), tensors_in(expected), 1e-4)


def profile_as_a_rank(variables, arguments):
    _become_rank(variables)
    sys.argv = ["tigon", "profile", *map(str, arguments)]
    _run_command()


def _become_rank(variables):
    os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)


def _rank(variables, config, log, before):
    _become_rank(variables)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if before:
        before(variables["RANK"])
    sys.argv = ["tigon", "train", str(config)]
    with no_hidden_gathers():
        _run_command()


def _run_command():
    """A gloo thread that is left could ask for the GIL while Python exits, which aborts the process."""
    try:
        main()
    finally:
        deadline = time.monotonic() + 10  # A thread is listed for a moment after it has been joined.
        while has_gloo_threads():
            assert time.monotonic() < deadline, "A process group has outlived the job."
            time.sleep(0.1)


def during_step(ranks, number, act, rank):
    """For `before`: those ranks act at the start of that step of this run."""
    run, steps = TrainingStep.run, itertools.count(1)

    def run_and_act(*arguments, **options):
        if next(steps) == number and rank in ranks:
            act()
        return run(*arguments, **options)

    TrainingStep.run = run_and_act


def in_a_layer(act):
    """Makes this rank act inside a layer, between two of a micro-batch's collectives."""
    layers._layer_batch = lambda *_: act()


def blind_to(name, blind_rank, rank):
    """For `before`: the image passes every check, and then cannot be decoded on one rank."""
    sample = RowEncoder.sample

    def sample_or_fail(encoder, example):
        if rank == blind_rank and any(str(image).endswith(name) for image in example.images):
            raise OSError(f"{name} is on a disk that has gone")
        return sample(encoder, example)

    RowEncoder.sample = sample_or_fail


def disk_fills(full_rank, saves_first, rank):
    """For `before`: after that many saves, one rank's writes fail."""
    write_files, saves = writer.write_files, itertools.count()

    def write_or_fail(*arguments):
        if next(saves) == saves_first and rank == full_rank:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_files(*arguments)

    writer.write_files = write_or_fail


def publishing_fails(rank=None):
    """From here on, no draft can be flushed to disk."""

    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    publishing.sync = fail


def slow_hub(model, seconds, chunk_bytes, rank):
    """For `before`: any name on the hub is that model. The last rank takes that long to get its weights."""

    def download(name, allow_patterns):
        if rank == int(os.environ["WORLD_SIZE"]) - 1 and hub.WEIGHT_FILES[0] in allow_patterns:
            with tempfile.TemporaryFile(buffering=0) as file:
                for _ in range(4 * seconds):
                    file.write(bytes(chunk_bytes))
                    time.sleep(0.25)
        return model

    hub.snapshot_download = download


def note_memory(folder, rank):
    """For `before`: notes the most private memory above the start, while loading and while saving."""

    def private():
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["RssAnon"].split()[0]) * 1024

    def noting(what, function):
        def noted(*arguments):
            seen, done = [private()], threading.Event()

            def sample():
                while not done.wait(0.001):
                    seen.append(private())

            threading.Thread(target=sample).start()
            try:
                return function(*arguments)
            finally:
                done.set()
                with (folder / f"{what}.txt").open("a") as file:
                    print(max(seen) - seen[0], file=file)

        return noted

    local_model.shard_and_load = noting("load", local_model.shard_and_load)
    saving = noting("save", model_files.write_on_all_ranks)
    async_save.write_on_all_ranks = model_files.write_on_all_ranks = saving
