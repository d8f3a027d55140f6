"""`tigon train` and `tigon export` on Qwen3.5, stored as it is released."""

import json

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.families import build, make_config
from support.parallel.clusters import log_of, train_on, write_config, write_inputs
from support.runs import tensors_in
from tigon import TigonError
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.random_init import RandomInit
from tigon.checkpoint.reader import Checkpoint
from tigon.cli.export import export

CPU = torch.device("cpu")
UNUSED_TENSORS = {
    "mtp.fc.weight": torch.randn(4, 8).bfloat16(),
    "mtp.layers.0.input_layernorm.weight": torch.randn(8).bfloat16(),
}


def release(folder, family, text_only=False, **options):
    """Writes a model as released: stacked bf16 experts, fp32 decay rates, and an unused MTP head."""
    job = {"dataset": write_inputs(folder, rows=10) / "rows.json", "media_dir": folder, "max_steps": 2}
    folder, model = folder / "model", build(family, **options)
    markers = {
        key: value
        for key, value in AutoConfig.from_pretrained(folder).to_dict().items()
        if key.endswith("token_id")
    }
    model.config.update(markers)
    model.config.text_config.tie_word_embeddings = model.config.tie_word_embeddings
    (model.config.text_config if text_only else model.config).save_pretrained(folder)
    tensors = {
        name: values.detach() if name.endswith("A_log") else values.detach().bfloat16()
        for name, values in model.named_parameters()
        if not (text_only and ".visual." in name)
    }
    save_file(tensors | UNUSED_TENSORS, folder / "model.safetensors", {"format": "pt"})
    if text_only:
        rows = [row for row in json.loads(job["dataset"].read_text()) if list(row) == ["messages"]]
        job["dataset"].write_text(json.dumps(rows))
    return job | {"model_name_or_path": folder, "per_device_train_batch_size": 3, "learning_rate": 1e-2}


def layout_of(tensors):
    return {name: (values.shape, values.dtype) for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("family", "text_only"), [("qwen3_5_moe", False), ("qwen3_5_moe", True), ("qwen3_5", False)]
)
def test_full_tuning_saves_the_sources_names_and_passes_the_rest_through(
    family, text_only, tigon_train, tmp_path, capsys
):
    job = release(tmp_path, family, text_only)
    log = tigon_train(**job, bf16=True, packing=True, cutoff_len=128)
    source, saved = tensors_in(job["model_name_or_path"]), tensors_in(tmp_path / "out")
    assert layout_of(saved) == layout_of(source)
    unchanged = {name for name in source if torch.equal(saved[name], source[name]) and ".visual." not in name}
    assert unchanged == UNUSED_TENSORS.keys()
    assert log[1]["loss"] < log[0]["loss"]
    output = capsys.readouterr().out
    assert "2 stored tensors are not in the model" in output and "gated delta rule" in output


@pytest.mark.parametrize(("family", "text_only"), [("qwen3_5_moe", False), ("qwen3_5", True)])
def test_an_export_is_the_adapted_model_with_the_rest_unchanged(family, text_only, tigon_train, tmp_path):
    job = release(tmp_path, family, text_only, tied=text_only)
    targets = "all,lm_head" if text_only else "all,experts"
    tigon_train(**job, finetuning_type="lora", lora_target=targets)
    folders = {"model_name_or_path": "model", "adapter_name_or_path": "out", "export_dir": "merged"}
    (tmp_path / "export.yaml").write_text(
        yaml.safe_dump({key: str(tmp_path / f) for key, f in folders.items()})
    )
    export(tmp_path / "export.yaml", [])

    source, merged = tensors_in(tmp_path / "model"), tensors_in(tmp_path / "merged")
    assert layout_of(merged).items() >= layout_of(source).items()
    assert all(
        torch.equal(merged[name], source[name]) for name in source if "mtp." in name or "A_log" in name
    )
    auto_class = AutoModelForCausalLM if text_only else AutoModelForImageTextToText
    base, ours = (auto_class.from_pretrained(tmp_path / f, dtype=torch.float32) for f in ("model", "merged"))
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    expected = PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload().state_dict()
    for name, values in ours.state_dict().items():
        torch.testing.assert_close(
            values.bfloat16(), expected[name].bfloat16(), rtol=2**-7, atol=1e-6, msg=name
        )
    changed = {name.split(".")[-2] for name in source if not torch.equal(merged[name], source[name])}
    assert changed >= {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj", "q_proj", "up_proj"}


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {"data_shard_size": 2})])
def test_decay_rates_are_saved_with_only_what_they_learned(ranks, layout, tmp_path):
    job = release(tmp_path, "qwen3_5") | {"learning_rate": 1e-5, "bf16": True}
    train_on(ranks, write_config(tmp_path, tmp_path / "out", **job, **layout))
    source, saved = tensors_in(tmp_path / "model"), tensors_in(tmp_path / "out")
    moves = [(saved[name] - source[name]).abs().max() for name in source if "A_log" in name]
    assert 0 < min(moves) <= max(moves) < 3e-5


def test_a_text_model_with_whole_copies_loads_on_two_ranks(tmp_path):
    job = release(tmp_path, "qwen3_5_moe", text_only=True)
    job |= {"finetuning_type": "lora", "additional_target": "embed_tokens,norm"}
    for ranks in (1, 2):
        train_on(
            ranks,
            write_config(tmp_path, tmp_path / f"{ranks}", **job, gradient_accumulation_steps=2 // ranks),
        )
    assert log_of(tmp_path / "2")[1]["loss"] == pytest.approx(log_of(tmp_path / "1")[1]["loss"], rel=1e-5)


def test_lora_says_what_it_leaves_out_and_refuses_bare_parameters(tigon_train, tmp_path, capsys):
    job = release(tmp_path, "qwen3_5", text_only=True) | {"finetuning_type": "lora", "lora_target": "q_proj"}
    with pytest.raises(TigonError, match="additional_target: there is no A_log"):
        tigon_train(**job, additional_target="A_log")
    tigon_train(**job)
    assert "the linear attention layers have no adapters" in capsys.readouterr().out


def test_decay_rates_load_unrounded(tmp_path):
    folder = release(tmp_path, "qwen3_5", text_only=True)["model_name_or_path"]
    block = load_model(Checkpoint(folder), read_model_config(folder), CPU).model.layers[0].linear_attn
    stored = load_file(folder / "model.safetensors")["model.language_model.layers.0.linear_attn.A_log"]
    assert torch.equal(block.A_log, stored) and block.dt_bias.dtype == torch.bfloat16


def test_a_model_from_scratch_starts_as_transformers_starts_it(tmp_path):
    config = make_config("qwen3_5_moe")
    random_init, stock = (
        RandomInit(config, tmp_path, torch.float32, CPU, 0),
        AutoModelForImageTextToText.from_config(config),
    )
    for name, expected in stock.named_parameters():
        if name.endswith("A_log"):
            rates = random_init.read(name).exp()
            assert 0 < rates.min() < rates.max() <= 16
        elif expected.dim() == 1:
            assert torch.equal(random_init.read(name), expected), name
