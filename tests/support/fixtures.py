"""Fixtures that make small models and train them, for the tests of every package."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.runs import Runs, write_inputs
from tigon import TigonError
from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config, read_tokenizer
from tigon.checkpoint.serving import model_card
from tigon.cli.train import train
from tigon.models.batch import Sample, pack_samples


def _small_config(model_type, expert_width, vocabulary, tied):
    text = {
        "vocab_size": vocabulary,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.1,
    }
    if "moe" in model_type:
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": expert_width}
    if "vl" not in model_type:
        return AutoConfig.for_model(model_type, tie_word_embeddings=tied, **text)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 64,
        "out_hidden_size": 64,
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0],
    }
    return AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied)


@pytest.fixture
def write_release(tmp_path):
    """Saves a small random model the way its family is released; returns the folder and the model."""

    def write(model_type, *, expert_width=24, tied=False, dtype=torch.float32, tokenizer=None):
        config = _small_config(model_type, expert_width, 151_936 if tokenizer else 128, tied)
        auto_class = AutoModelForImageTextToText if "vl" in model_type else AutoModelForCausalLM
        torch.manual_seed(0)
        model, folder = auto_class.from_config(config, dtype=dtype), tmp_path / "release"
        model.save_pretrained(folder)
        if model_type == "qwen3_vl_moe":
            held = model.state_dict()
            stored = load_file(folder / "model.safetensors")
            stored |= {name: held[name].mT.contiguous() for name in stored if ".experts." in name}
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
        for file in tokenizer.iterdir() if tokenizer else ():
            shutil.copyfile(file, folder / file.name)
        return folder, model

    return write


@pytest.fixture
def tigon_train(tmp_path):
    """Runs the command with these settings, saving in tmp_path/"out"; returns its log_history."""

    def run(**settings):
        defaults = {
            "finetuning_type": "full",
            "output_dir": tmp_path / "out",
            "logging_steps": 1,
            "use_cpu": True,
        }
        written = {key: str(value) for key, value in (defaults | settings).items()}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(written))
        train(tmp_path / "run.yaml")
        return json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]

    return run


@pytest.fixture(scope="session")
def run_inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def runs(run_inputs, tmp_path, monkeypatch, request):
    """On the test's `device`, if it has one."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    # The card's plot takes longer than such a run does. test_model_card.py has it drawn.
    monkeypatch.setattr(model_card, "draw_curve", lambda *_: None)
    return Runs(run_inputs, tmp_path, monkeypatch, device)


@pytest.fixture
def pretrained_on_text(shared):
    """Gives a small pretrained model's folder and config, and a batch of so many texts from C4."""
    try:
        folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", (*SIDE_FILES, *WEIGHT_FILES))
    except TigonError as error:
        pytest.skip(str(error))
    config, tokenizer = read_model_config(folder), read_tokenizer(folder)

    def with_texts(count):
        lines = (shared / "data/llamafactory/data/c4_demo.jsonl").read_text().splitlines()[:count]
        texts = [torch.tensor(tokenizer.encode(json.loads(line)["text"])[:256]) for line in lines]
        return folder, config, pack_samples([Sample(ids, ids) for ids in texts], config)

    return with_texts


@pytest.fixture
def fp8_at_any_size(monkeypatch):
    """The tests' models are so small that a run on a GPU would leave all their layers in bf16."""
    monkeypatch.setattr("tigon.models.fp8_gain.seconds_saved", lambda *_: 1.0)


@pytest.fixture
def shares_any_prefix(monkeypatch):
    """The tests' samples are so short that sharing their prefixes would not pay."""
    monkeypatch.setattr("tigon.models.prefixes._MIN_SHARED_ROWS", 0)
    monkeypatch.setattr("tigon.models.prefixes._MIN_SHARE", 0)
