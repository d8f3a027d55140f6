"""Small training runs that a test can interrupt, in this process or in one of their own."""

import json
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from support.parallel.ranks import fork_context
from tigon.checkpoint import model_files
from tigon.checkpoint.stored_state import StoredTensors
from tigon.cli.train import train
from tigon.demo.model import save_untrained_model
from tigon.train import async_save
from tigon.train import run as run_module
from tigon.train.setup import prepare

LORA = {"finetuning_type": "lora", "lora_dropout": 0.3, "lora_target": "all,experts"}


def write_inputs(folder):
    """A model, and ten rows of different lengths."""
    save_untrained_model(folder / "model", ["Say a number"], seed=0)
    rows = [{"instruction": "Say a number", "output": str(n) * (n + 1)} for n in range(10)]
    (folder / "rows.json").write_text(json.dumps(rows))
    return folder


class Runs:
    """Five steps an epoch, for three epochs. Each run has a name, which is its folder's."""

    def __init__(self, inputs, folder, monkeypatch, device=None):
        self.inputs, self.folder, self._monkeypatch = inputs, folder, monkeypatch
        self.batches = []  # The samples' lengths at each step of every run so far.
        self.defaults = {
            "model_name_or_path": inputs / "model",
            "dataset": inputs / "rows.json",
            "finetuning_type": "full",
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-2,
            "logging_steps": 2,
            "use_cpu": True,
        }
        if device and device.type == "cuda":
            self.defaults |= {"use_cpu": False, "full_determinism": True, "cuda_graphs": False}

    def config(self, name="out", **settings):
        written = self.defaults | {"output_dir": self.folder / name} | settings
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump({key: str(value) for key, value in written.items()}))
        return path

    def train(self, name="out", *, during=None, evaluate=None, **settings):
        """Runs `tigon train`, and returns its output folder.

        `during(job, n)` is called before this call's nth step. `evaluate(job, steps)` replaces the
        evaluation.
        """

        def prepare_and_watch(*arguments):
            job = prepare(*arguments)
            run_step, first = job.step.run, len(self.batches)

            def watched(batches, *rest, **options):
                self.batches.append([list(batch.sample_lengths) for batch in batches])
                if during:
                    during(job, len(self.batches) - first)
                return run_step(batches, *rest, **options)

            job.step.run = watched
            return replace(job, evaluate=lambda: evaluate(job, len(self.batches))) if evaluate else job

        if evaluate:  # A run refuses to evaluate without data, even if the evaluation is then replaced.
            (held_out := self.folder / "held_out.jsonl").write_text('{"prompt": "Q", "response": "1"}')
            settings = {"eval_dataset": held_out} | settings
        self._monkeypatch.setattr(run_module, "prepare", prepare_and_watch)
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        try:
            train(self.config(name, **settings))
        finally:
            torch.use_deterministic_algorithms(was_deterministic)
        return self.folder / name

    def stop(self, steps, name="out", number=signal.SIGTERM, **settings):
        """Sends a signal during this call's step of that number."""
        with pytest.raises(SystemExit) as stopped:
            self.train(name, during=lambda _, n: n == steps and signal.raise_signal(number), **settings)
        assert stopped.value.code == 128 + number
        return self.folder / name


def tensors_in(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def state_in(checkpoint):
    """The whole tensors of a checkpoint's training state, flattened, without the random generators."""
    stored = StoredTensors(checkpoint)
    return {
        name: stored.read(name).flatten() for name in stored.state_names if not name.startswith("random/")
    }


def assert_same_tensors(actual, expected):
    assert tensors_in(expected)
    torch.testing.assert_close(tensors_in(actual), tensors_in(expected), rtol=0, atol=0)


def trainer_state(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def saved_steps(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


def start_process(target, *arguments):
    context = fork_context()
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def train_and_tell(pipe, config, hangs=False):
    """Tells when each step starts. If it `hangs`, its first step only echoes what it is sent."""

    def prepare_and_tell(*arguments):
        job = prepare(*arguments)
        run_step = job.step.run

        def telling(*arguments, **options):
            pipe.send(time.monotonic())
            while hangs:
                pipe.send(pipe.recv())
            return run_step(*arguments, **options)

        job.step.run = telling
        return job

    torch.set_num_threads(1)
    run_module.prepare = prepare_and_tell
    train(config)


def measure_saves(pipe, config):
    """Tells how far resident memory rose while each checkpoint, and then the model, was written."""

    def resident(kind):
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status[kind].split()[0]) * 1024

    def measured(*arguments):
        highest = before = resident("VmRSS")
        done = threading.Event()
        thread = threading.Thread(target=lambda: (write(*arguments), done.set()))
        thread.start()
        while thread.is_alive():
            highest = max(highest, resident("VmRSS"))
        assert done.is_set()
        pipe.send(highest - before)

    write = model_files.write_on_all_ranks
    async_save.write_on_all_ranks = model_files.write_on_all_ranks = measured
    train(config)
