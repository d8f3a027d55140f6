"""`tigon export`: a run's folder alone, the pipeline that writes it, FP8, and adapters for servers."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

from support.adapted import EXPERT_TARGETS, MLP, TEXT, everywhere, with_lora
from support.devices import ONE_GPU_PATH
from support.exports import exported, fp8_sizes, save_release
from support.folders import contents, put
from support.object_store import mount
from support.runs import LORA, tensors_in
from tigon import TigonError
from tigon.checkpoint import block_fp8, merge
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.serving.separate_experts import SeparateExperts

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(merge, "_CHUNK_ELEMENTS", 1000)


def adapt(folder, model, name="adapter", **options):
    """Saves an adapter for the model in `folder / "base"`, and returns it."""
    model.name_or_path = str(folder / "base")
    (adapted := with_lora(model, **options)).save_pretrained(folder / name)
    return adapted


def weights_of(folder):
    return load_model(Checkpoint(folder), read_model_config(folder), torch.device("cpu")).state_dict()


def test_a_runs_folder_is_enough_even_when_moved_and_needs_no_transformers(runs, tmp_path_factory):
    base = shutil.copytree(runs.inputs / "model", runs.folder / "base")
    options = {"default_system": "Be brief", "add_tokens": ",".join(f"<{n}>" for n in range(70))}
    runs.train(model_name_or_path=base, max_steps=2, **LORA, **options)
    moved = runs.folder.rename(tmp_path_factory.mktemp("elsewhere") / "moved")
    script = (
        "import sys, tigon.cli\ntry: tigon.cli.main()\n"
        "finally: print({'transformers', 'peft'} & sys.modules.keys())"
    )
    arguments = [sys.executable, "-c", script, "export", "."]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    ended = subprocess.run(arguments, cwd=moved / "out", env=environment, capture_output=True, text=True)
    assert ended.returncode == 0 and ended.stdout.endswith("set()\n"), ended.stderr
    assert f"vllm serve {moved / 'out-merged'}\n" in ended.stdout

    # Without its record, the adapter's side files are rebuilt from the base model's, through transformers.
    (moved / "out/tigon_base.json").unlink()
    with pytest.raises(TigonError, match=r"which is gone\. Give its new place as model_name_or_path"):
        exported(moved / "out", "merged", f"export_dir={moved / 'rebuilt'}")
    exported(
        moved / "out", "merged", f"export_dir={moved / 'rebuilt'}", f"model_name_or_path={moved / 'base'}"
    )
    fast, rebuilt = (contents(moved / name, "[a-z]*") for name in ("out-merged", "rebuilt"))
    for name in (
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "generation_config.json",
    ):
        assert fast[name] == rebuilt[name], name
    assert fast.keys() == {*rebuilt, "loss.png"} and b"Be brief" in fast["chat_template.jinja"]
    vocabularies = [read_model_config(moved / name).text_config.vocab_size for name in ("base", "out-merged")]
    assert vocabularies[0] < vocabularies[1] == len(weights_of(moved / "out-merged")["lm_head.weight"])


def test_a_folder_with_nothing_to_export_is_refused_with_what_to_name(runs):
    out = runs.stop(1, **LORA)
    with pytest.raises(TigonError, match=r"has not finished\. Name a folder in it, such as .*checkpoint-1"):
        exported(out)
    with pytest.raises(TigonError, match="is already the adapter_name_or_path"):
        exported(out / "checkpoint-1", "merged", "adapter_name_or_path=other")
    with pytest.raises(TigonError, match=r"is a whole model\. Serve it as it is: vllm serve"):
        exported(runs.inputs / "model", "vllm", f"export_dir={out / 'new'}")
    assert (exported(out / "checkpoint-1") / "model.safetensors").is_file()


@ONE_GPU_PATH
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_moe", "qwen3_5_moe"])
def test_fp8_rounds_each_block_of_the_merged_projections_and_keeps_the_rest(tmp_path, family, device):
    model = save_release(tmp_path / "base", family, torch.bfloat16, **fp8_sizes(family))
    expected = adapt(tmp_path, model.float(), **everywhere(family)).merge_and_unload().state_dict()
    options = ["export_size=0.001", f"export_device={'cpu' if device.type == 'cpu' else 'auto'}"]
    merged, fp8 = (exported(tmp_path / "adapter", form, *options) for form in ("merged", "fp8"))
    assert len(list(fp8.glob("*.safetensors"))) > 2
    # A sum that lies near a tie may round either way.
    torch.testing.assert_close(weights_of(merged), expected, check_dtype=False, rtol=2**-8, atol=1e-6)

    plain, stored = tensors_in(merged), tensors_in(fp8)
    if family == "qwen3_5_moe":
        separate = SeparateExperts(Checkpoint(merged))
        plain = {name: separate.read(name) for name in separate.tensors}
    if family != "qwen3_vl_moe":
        theirs = type(model).from_pretrained(
            fp8, dtype=torch.bfloat16, quantization_config=FineGrainedFP8Config(dequantize=True)
        )
        torch.testing.assert_close(theirs.state_dict(), weights_of(fp8), rtol=0, atol=0)
        for name, tensor in weights_of(fp8).items():
            assert (tensor - expected[name]).norm() < 0.04 * expected[name].norm()
    kept = json.loads((fp8 / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    for name, tensor in plain.items():
        leaf = name.removesuffix(".weight").rpartition(".")[2]
        if leaf not in (*TEXT, *MLP, "gate_up_proj", "in_proj_qkv", "in_proj_z", "out_proj"):
            assert torch.equal(stored.pop(name), tensor)
            assert tensor.dim() == 1 or name.removesuffix(".weight") in kept
            continue
        data, scales = stored.pop(name), stored.pop(f"{name}_scale_inv")
        assert (data.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        amax = torch.nn.functional.max_pool2d(tensor.double().abs()[None], 128)[0]
        torch.testing.assert_close(scales, (amax / 448).float(), rtol=2**-23, atol=0)
        spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
        assert torch.equal(data.float(), (tensor.float() / spread).to(data.dtype).float())
    assert not stored and weights_of(fp8).keys() == expected.keys()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_an_adapter_that_names_each_expert_merges_into_either_layout(tmp_path, family):
    """PEFT saved these under transformers 4, where each expert was a module."""
    expected, tensors = save_release(tmp_path / "base", family).state_dict(), {}
    experts = next(name for name in expected if name.endswith("experts.down_proj")).rpartition(".")[0]
    for index, part in [(0, "gate"), (0, "up"), (3, "up"), (5, "down")]:
        stacked = expected[f"{experts}.{'down_proj' if part == 'down' else 'gate_up_proj'}"][index]
        matrix = stacked if part == "down" else stacked.chunk(2)[part == "up"]
        a, b = torch.randn(2, matrix.shape[1]), torch.randn(len(matrix), 2)
        matrix += 3 * b @ a
        key = f"base_model.model.{experts}.{index}.{part}_proj"
        tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(tmp_path / "base")}
    put(tmp_path / "old/adapter_config.json", json.dumps(config | {"target_modules": MLP}))
    save_file(tensors, tmp_path / "old/adapter_model.safetensors")
    for adapter in (tmp_path / "old", exported(tmp_path / "old", "vllm")):
        torch.testing.assert_close(weights_of(exported(adapter)), expected)


def test_an_export_to_a_mounted_object_store_has_the_same_files(runs, monkeypatch):
    adapter = runs.train(max_steps=1, **LORA)
    expected = contents(exported(adapter, "merged", "export_size=0.001"), "[a-z]*.safetensors*")
    (bucket := runs.folder / "bucket").mkdir()
    mount(bucket, patch=monkeypatch, cache_seconds=0)
    exported(adapter, "merged", "export_size=0.001", f"export_dir={bucket / 'model'}")
    assert len(expected) > 2 and contents(bucket / "model", "[a-z]*.safetensors*") == expected


def test_a_block_of_zeros_or_of_tiny_values_stays_finite():
    values = torch.cat([torch.zeros(128, 128), torch.full((128, 128), 1e-38)]).bfloat16()
    data, scales = block_fp8.quantize(values)
    assert not data.float().any() and scales.tolist() == [[1], [1]]


def test_fp8_is_refused_where_it_would_be_misread_or_would_lose_the_adapter(tmp_path):
    save_release(tmp_path / "narrow", "qwen3")
    with pytest.raises(TigonError, match="sides are multiples of 128"):
        exported(tmp_path / "narrow", "fp8")
    adapt(tmp_path, save_release(tmp_path / "base", "qwen3", wide=True), target_modules=["q_proj"])
    with pytest.raises(TigonError, match="would undo most of the adapter"):
        exported(tmp_path / "adapter", "fp8", f"model_name_or_path={exported(tmp_path / 'base', 'fp8')}")


@pytest.mark.parametrize("form", ["merged", "vllm"])
def test_a_value_that_is_not_finite_stops_every_writer_and_leaves_nothing(tmp_path, form):
    adapted = adapt(tmp_path, save_release(tmp_path / "base", "qwen3"), target_modules=TEXT)
    adapted.model.model.layers[2].self_attn.v_proj.lora_B.default.weight.data[-1] = torch.nan
    adapted.save_pretrained(tmp_path / "adapter")
    threads = torch.get_num_threads()
    with pytest.raises(TigonError, match=r"layers\.2\.self_attn\.v_proj.* is not finite"):
        exported(tmp_path / "adapter", form, "export_size=0.00005")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("family", "form"), [("qwen3_vl_moe", "vllm"), ("qwen3_moe", "sglang")])
def test_a_stack_of_adapters_becomes_one_of_scale_one_with_every_fused_projection(tmp_path, family, form):
    """tests/hosts/test_servers.py gives these forms to the servers themselves."""
    model = save_release(tmp_path / "base", family)
    first = {"target_modules": ["v_proj"], "target_parameters": EXPERT_TARGETS[:1], "use_rslora": True}
    model = adapt(tmp_path, model, "a", **first).merge_and_unload()
    model = adapt(tmp_path, model, "b", target_modules=["v_proj", "o_proj"], rank_pattern={"o_proj": 2})
    expected = model.merge_and_unload().state_dict()
    stack = f"adapter_name_or_path={tmp_path / 'a'},{tmp_path / 'b'}"
    exported(tmp_path / "base", form, stack, f"export_dir={(out := tmp_path / 'out')}")

    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (8, 8) and set(TEXT) <= set(config["target_modules"])
    is_stacked = form == "vllm"
    keys = load_file(out / "adapter_model.safetensors").keys()
    assert any(".experts.7.down_proj.lora_A" in key for key in keys) != is_stacked
    assert any(".experts.lora_A" in key for key in keys) == is_stacked
    assert (out / "config.json").exists() == (form == "sglang")
    torch.testing.assert_close(weights_of(exported(out)), expected)
    if is_stacked:
        reloaded = peft.PeftModel.from_pretrained(save_release(tmp_path / "again", family), out)
        torch.testing.assert_close(reloaded.merge_and_unload().state_dict(), expected)


@pytest.mark.parametrize(
    ("family", "form", "options", "reason"),
    [
        ("llama", "vllm", {"use_dora": True}, "does not support DoRA"),
        ("llama", "sglang", {"modules_to_save": ["norm"]}, "does not load whole weights, such as model"),
        ("llama", "vllm", {"r": 513}, "takes no rank above 512"),
        ("qwen3_vl", "sglang", {"target_modules": ["qkv"]}, "does not apply an adapter on model.visual"),
        ("qwen3_vl", "vllm", {"target_modules": ["patch_embed.proj"]}, "adapter on model.visual.patch"),
        ("qwen3_vl_moe", "vllm", {"target_modules": ["qkv"]}, "adapter on model.visual.*qkv"),
        ("qwen3_5_text", "sglang", {}, "text-only Qwen3.5"),
        ("qwen3_5", "sglang", {"target_modules": ["in_proj_a"]}, "adapter on .*in_proj_a"),
        ("qwen3_5_moe", "sglang", {"target_modules": ["shared_expert_gate"]}, "on .*shared_expert_gate"),
    ],
)
def test_an_adapter_that_a_server_would_misread_is_refused_with_the_merge_command(
    tmp_path, family, form, options, reason
):
    model = save_release(tmp_path / "base", family)
    adapted = adapt(tmp_path, model, "my adapter", **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(TigonError, match=reason) as refused:
        exported(tmp_path / "my adapter", form)
    assert str(refused.value).endswith(f"Merge it instead: tigon export '{tmp_path / 'my adapter'}'")
    merged = weights_of(exported(tmp_path / "my adapter"))
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict())


def test_a_head_that_peft_stored_whole_is_served_only_while_it_is_the_base_models(tmp_path):
    adapt(tmp_path, save_release(tmp_path / "base", "llama"), target_modules=["lm_head"])
    served = exported(tmp_path / "adapter", "vllm")
    assert "--enable-lora-embedding-modules" in (served / "README.md").read_text()
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"] = (
        tensors["base_model.model.lm_head.base_layer.weight"] + 1
    )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    with pytest.raises(TigonError, match=r"does not load whole weights, such as lm_head\.weight"):
        exported(tmp_path / "adapter", "sglang")
