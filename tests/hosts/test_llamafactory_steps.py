"""One config gives the same steps in `tigon train` as in LLaMA-Factory itself."""

import json
import os
import subprocess
from itertools import pairwise

import pyarrow as pa
import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from support.hosts.environments import environment
from tigon.cli import app
from tigon.cli.train import train

STEPS = 20
CUTOFF = 128
PAIRS = {"stage": "dpo", "dataset": "dpo_en_demo", "cutoff_len": 48}
# Summing the head's ten million squares in fp32, torch's own norm is up to 1e-4 from the exact one.
RELATIVE_BOUNDS = {"learning_rate": 1e-9, "epoch": 1e-9, "loss": 2e-5, "grad_norm": 3e-4}


class Trainers:
    """Both read one file. Only the output folder is given apart."""

    def __init__(self, folder, model, data):
        self.folder, self.config = folder, folder / "run.yaml"
        self._defaults = {
            "model_name_or_path": str(model),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "full",
            "dataset": "mllm_demo,identity,alpaca_en_demo",
            "dataset_dir": str(data),
            "max_samples": 6,
            "template": "qwen3_vl_nothink",
            "cutoff_len": CUTOFF,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 1,
            "max_steps": STEPS,
            "learning_rate": 3e-3,
            "lr_scheduler_type": "cosine",
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "output_dir": str(folder / "ours"),
            "report_to": "none",
            "use_cpu": True,
        }

    def configure(self, **settings):
        self.config.write_text(yaml.safe_dump(self._defaults | settings))

    def ours(self):
        train(self.config)
        return self._steps("ours")

    def theirs(self):
        command = [environment("llamafactory").python, "-I", "-m", "llamafactory.cli", "train", self.config]
        apart = {"HF_HOME": str(self.folder / "cache"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*command, f"output_dir={self.folder / 'theirs'}"], env=os.environ | apart, check=True)
        return self._steps("theirs")

    def _steps(self, name):
        history = json.loads((self.folder / name / "trainer_state.json").read_text())["log_history"]
        return [entry for entry in history if "loss" in entry]


@pytest.fixture
def trainers(shared, write_release, tmp_path):
    model, _ = write_release("qwen3_vl", tokenizer=shared / "models/Qwen3-VL-tokenizer")
    # Images stay small, so the cutoff falls only on text. LLaMA-Factory fails where it cuts an image. The
    # limit is the processor's, since the two trainers resize differently under `image_max_pixels`.
    processor = json.loads((path := model / "preprocessor_config.json").read_text())
    processor["size"] = {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}
    path.write_text(json.dumps(processor))
    return Trainers(tmp_path, model, shared / "data/llamafactory/data")


def assert_same_steps(ours, theirs, steps=STEPS):
    assert len(ours) == len(theirs) == steps
    for key, bound in RELATIVE_BOUNDS.items():
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in theirs], rel=bound), key


def test_full_training_takes_the_same_steps(trainers):
    trainers.configure()
    theirs = trainers.theirs()
    assert_same_steps(trainers.ours(), theirs)
    assert theirs[-1]["loss"] < theirs[0]["loss"] - 1


def test_generated_chats_with_images_take_the_same_steps(inputs, tmp_path):
    """This comparison needs no file from outside the repository."""
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": str(inputs / "rows.json"), "formatting": "sharegpt", "tags": tags}
    entry["columns"] = {"messages": "messages", "images": "images"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"chats": entry}))
    trainers = Trainers(tmp_path, inputs / "model", tmp_path)
    trainers.configure(dataset="chats", learning_rate=3e-4)
    theirs = trainers.theirs()
    assert_same_steps(trainers.ours(), theirs)
    assert theirs[-1]["loss"] < theirs[0]["loss"] - 1


def test_lora_takes_the_same_steps_from_the_same_seed(trainers):
    trainers.configure(finetuning_type="lora", learning_rate=2e-2)
    theirs = trainers.theirs()
    assert_same_steps(trainers.ours(), theirs)
    assert theirs[-1]["loss"] < theirs[0]["loss"] - 1
    adapters = (
        load_file(trainers.folder / name / "adapter_model.safetensors") for name in ("ours", "theirs")
    )
    torch.testing.assert_close(*adapters, rtol=0, atol=1e-3)


def test_dpo_takes_the_same_steps(trainers):
    trainers.configure(**PAIRS, learning_rate=1e-4)
    theirs = trainers.theirs()
    ours = trainers.ours()
    assert_same_steps(ours, theirs)
    assert theirs[-1]["loss"] < theirs[0]["loss"] - 0.2
    for key in ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in theirs], abs=1e-3), key


def cached_samples(cache):
    """Ids and predicted labels, with a pair's sides in turn and a packed row's samples apart."""
    (file,) = cache.glob("train/*.arrow")
    for row in pa.ipc.open_stream(file.read_bytes()).read_all().to_pylist():
        for side in ("chosen_", "rejected_") if "chosen_input_ids" in row else ("",):
            ids = row[f"{side}input_ids"]
            labels = row.get(f"{side}labels", ids)
            starts = [index for index, position in enumerate(row.get("position_ids", [0])) if position == 0]
            for start, end in pairwise([*starts, len(ids)]):
                if end - start > 1:  # Padding has position 0 throughout.
                    yield ids[start:end], labels[start + 1 : end]


CACHES = {
    "sft": {},
    "packed": {"packing": True},
    # In rows of CUTOFF, LLaMA-Factory itself fails on a mask of the wrong size.
    "neatly_packed": {"neat_packing": True, "cutoff_len": 2 * CUTOFF},
    "dpo": PAIRS,
    "pt": {"stage": "pt", "dataset": "c4_demo"},
}


@pytest.mark.parametrize("kind", CACHES)
def test_its_token_cache_gives_the_same_samples_and_steps(trainers, kind):
    cache = trainers.folder / "tokens"
    trainers.configure(
        **CACHES[kind],
        image_max_pixels=96 * 96,
        tokenized_path=str(cache),
        max_steps=2,
        warmup_steps=0,
        learning_rate=1e-4,
    )
    theirs = trainers.theirs()

    shown = CliRunner().invoke(app, ["data", str(trainers.config), "--json"], catch_exceptions=False)
    samples = [json.loads(line) for line in shown.stdout.splitlines()]
    assert all(str(cache) in sample["origin"] for sample in samples)
    assert [(sample["input_ids"], sample["labels"][1:]) for sample in samples] == list(cached_samples(cache))
    if kind == "sft":
        assert {len(sample["input_ids"]) == CUTOFF for sample in samples} == {True, False}
    if kind not in ("dpo", "pt"):
        assert sum(bool(sample["image_grid_thw"]) for sample in samples) == 6
    ours = trainers.ours()
    if kind != "packed":  # There its samples see each other.
        assert_same_steps(ours, theirs, steps=2)
