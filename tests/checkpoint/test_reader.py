"""Checkpoints load exactly in each released layout, and are saved in the layout that they came in."""

import errno
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tigon.checkpoint import writer
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.model_files import SHARD_BYTES, ModelFiles, check_disk_space
from tigon.checkpoint.reader import Checkpoint
from tigon.errors import TigonError
from tigon.parallel.shards import whole_shards


def load(folder):
    return load_model(Checkpoint(folder), read_model_config(folder), torch.device("cpu"))


def save(model, source, out, documents, shard_bytes=SHARD_BYTES):
    ModelFiles(whole_shards(model), Checkpoint(source), shard_bytes=shard_bytes).save(out, documents)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in stored(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"tied": True, "dtype": torch.bfloat16}),
        ("qwen3", {}),
        ("qwen3_moe", {}),
        ("qwen3_vl", {"tied": True}),
        ("qwen3_vl_moe", {"expert_width": 24, "dtype": torch.bfloat16}),
        ("qwen3_vl_moe", {"expert_width": 32}),  # gate_up_proj is square.
        ("qwen3_vl_moe", {"expert_width": 64}),  # down_proj is square.
    ],
)
def test_a_release_loads_exactly_and_is_saved_as_it_came(write_release, tmp_path, model_type, options):
    folder, original = write_release(model_type, **options)
    model = load(folder)
    assert_identical(model.state_dict(), original.state_dict())
    assert_identical(model.named_buffers(), original.named_buffers())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == options.get("tied", False)
    misread = Checkpoint(folder).misread_by_transformers(model.state_dict())
    assert misread == (options.get("expert_width") in (32, 64))

    save(model, folder, tmp_path / "out", {}, shard_bytes=100_000)
    assert_identical(stored(tmp_path / "out"), stored(folder))
    assert_identical(load(tmp_path / "out").state_dict(), original.state_dict())
    reloaded = type(original).from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(reloaded[name], held) for name, held in original.state_dict().items()) != misread


@pytest.mark.parametrize("expert_width", [24, 32, 64])
def test_experts_in_transformers_own_layout_stay_in_it(write_release, tmp_path, expert_width):
    folder, original = write_release("qwen3_vl_moe", expert_width=expert_width)
    rewrite(folder, lambda tensors: tensors.update(original.state_dict()))
    model = load(folder)
    save(model, folder, tmp_path / "out", {})
    assert_identical(model.state_dict(), original.state_dict())
    assert_identical(stored(tmp_path / "out"), original.state_dict())


def test_trained_weights_are_saved_and_all_others_pass_through_unrounded(write_release, tmp_path):
    folder, _ = write_release("qwen3_moe")
    rewrite(folder, lambda tensors: tensors.update({"mtp.weight": torch.randn(3)}))
    model = load(folder).bfloat16().requires_grad_(False)
    gate_up = model.model.layers[1].mlp.experts.gate_up_proj
    gate_up.fill_(2).requires_grad_()
    save(model, folder, tmp_path / "out", {})

    names = [
        f"model.layers.1.mlp.experts.{e}.{half}_proj.weight" for e in range(4) for half in ("gate", "up")
    ]
    assert_identical(
        stored(tmp_path / "out"), stored(folder) | dict.fromkeys(names, torch.full((24, 64), 2.0))
    )


def test_a_tied_head_may_be_stored_too_but_must_agree(write_release, tmp_path):
    folder, original = write_release("qwen3", tied=True)
    rewrite(folder, lambda tensors: tensors.update({"lm_head.weight": original.lm_head.weight.detach()}))
    save(load(folder), folder, tmp_path / "out", {})
    assert_identical(stored(tmp_path / "out"), stored(folder))

    rewrite(folder, lambda tensors: tensors["lm_head.weight"].add_(1))
    with pytest.raises(TigonError, match="tie_word_embeddings"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "lacks 1 .* lm_head.weight"),
        (lambda t: t.pop("model.layers.0.mlp.experts.3.up_proj.weight"), "lacks 1 .*experts.gate_up_proj"),
        (lambda t: t.update({"model.norm.weight": torch.ones(1)}), r"stored as \[1\], but .* \[64\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "as I8"),
    ],
)
def test_a_missing_or_mismatched_weight_is_fatal(write_release, change, message):
    folder, _ = write_release("qwen3_moe")
    rewrite(folder, change)
    with pytest.raises(TigonError, match=message):
        load(folder)


def test_a_half_downloaded_checkpoint_is_named(write_release):
    folder, _ = write_release("llama")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(TigonError, match="Download the file again"):
        load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(TigonError, match="Only safetensors"):
        load(folder)


def test_overwriting_removes_the_old_model_and_nothing_else(write_release, tmp_path):
    folder, original = write_release("llama")
    out = tmp_path / "out"
    save(load(folder), folder, out, {})
    (out / "notes.txt").write_text("mine")
    save(load(folder), folder, out, {}, shard_bytes=100_000)
    assert (out / "notes.txt").exists()
    assert not (out / "model.safetensors").exists()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert_identical(AutoModelForCausalLM.from_pretrained(out).state_dict(), original.state_dict())


def test_a_failed_save_leaves_the_earlier_model_whole(write_release, tmp_path, monkeypatch):
    folder, _ = write_release("llama")
    out = tmp_path / "out"
    save(load(folder), folder, out, {"trainer_state.json": {"global_step": 1}})
    before = {file.name: file.read_bytes() for file in out.iterdir()}

    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "write_tensors", full_disk)
    with pytest.raises(TigonError, match="No space left"):
        save(load(folder), folder, out, {"trainer_state.json": {"global_step": 2}})
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


def test_a_full_disk_is_found_before_training(write_release, tmp_path, monkeypatch):
    folder, _ = write_release("llama")
    with pytest.raises(TigonError, match="is the model being trained"):
        check_disk_space(folder, Checkpoint(folder), 0)
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(TigonError, match="Free some space"):
        check_disk_space(tmp_path / "new/out", Checkpoint(folder), Checkpoint(folder).nbytes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "not_a_model"}, "not_a_model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
    ],
)
def test_an_unsupported_model_is_named(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TigonError, match=message):
        read_model_config(tmp_path)
