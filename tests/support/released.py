"""Commands run in this process, in a copy of the files that the first release wrote."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from tigon.cli.export import export
from tigon.cli.generate_command import GenerateCommand
from tigon.cli.train import train
from tigon.generate.settings import read_generate_config

RELEASED = Path(__file__).parents[1] / "released/5c7d723"


def enter_copy(folder, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, folder))
    return folder


def run(out, overrides=""):
    """Returns the log's entries for the run's steps."""
    train(Path("run.yaml"), [f"output_dir={out}", "use_cpu=true", *overrides.split()])
    log = json.loads(Path(out, "trainer_state.json").read_text())["log_history"]
    return [entry for entry in log if "loss" in entry]


def losses(out, overrides=""):
    return [entry["loss"] for entry in run(out, overrides)]


def merge(model, adapters, out, *overrides):
    export(
        Path("--model_name_or_path"),
        [model, f"adapter_name_or_path={adapters}", f"export_dir={out}", *overrides],
    )
    return load_file(Path(out, "model.safetensors"))


def asking(model, *overrides):
    config = read_generate_config(model, ["use_cpu=true", "max_new_tokens=4", *overrides], has_prompt=True)
    return GenerateCommand(config, None, print)


def change_copy(model, out, part=".visual.blocks.0.attn.proj.weight"):
    """Copies a model, and changes the tensors whose names hold `part`."""
    file = shutil.copytree(model, out) / Path("model.safetensors")
    tensors = load_file(file)
    assert any(part in name for name in tensors)
    save_file(
        {name: t * 1.5 if part in name else t.clone() for name, t in tensors.items()}, file, {"format": "pt"}
    )
