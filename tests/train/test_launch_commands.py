"""Other trainers' launch commands, run whole on a small model."""

import re
from pathlib import Path

import pytest
import torch

from support.hosts.hosted import write_inputs
from support.launch_commands import arguments_of
from support.runs import tensors_in
from tigon.cli.train import train

TOWER = {"patch_embed", "pos_embed", "blocks"}
MERGERS = {"merger", "deepstack_merger_list"}
TEXT = {"embed_tokens", "layers", "norm", "lm_head"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def parts(names):
    return {re.search(r"(?:visual\.|language_model\.|^(?=lm_head))(\w+)", name)[1] for name in names}


@pytest.mark.parametrize(
    ("name", "adapted", "trained"),
    [
        ("swift", {"layers"}, set()),
        ("megatron", {"layers"}, set()),
        ("qwen", set(), TEXT | {"merger"}),
        ("series_lora", {"layers"}, TOWER | MERGERS),
        ("series_merger", {"layers"}, MERGERS),
        ("series_vision_lora", {"layers", "blocks", *MERGERS}, set()),
    ],
)
def test_a_command_trains_what_its_own_trainer_would(
    inputs, tmp_path, monkeypatch, capsys, name, adapted, trained
):
    monkeypatch.chdir(tmp_path)
    first, *rest = arguments_of(name, inputs / "model", inputs / "rows.json")
    # Rates that bf16 weights show after two steps.
    rates = ["learning_rate=0.01", "vision_lr=0.01", "merger_lr=0.01", "warmup_ratio=0"]
    train(Path(first), [*rest, *rates, "max_steps=2", "use_cpu=true"])
    assert "Translated from" in capsys.readouterr().out

    before = tensors_in(inputs / "model")
    after = {key.removeprefix("base_model.model."): t for key, t in tensors_in(tmp_path / "out").items()}
    assert parts(key for key, tensor in after.items() if "lora_B" in key and tensor.any()) == adapted
    assert any(".experts." in key and "lora" in key for key in after) == (name == "megatron")
    changed = (
        key
        for key, tensor in after.items()
        if "lora_" not in key and not torch.equal(tensor.bfloat16(), before[key].bfloat16())
    )
    assert parts(changed) == trained
