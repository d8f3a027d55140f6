"""The built-in shapes are the published ones, and need no network."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.families import make_config
from tigon.checkpoint import hub
from tigon.checkpoint.hub import model_config_named

PUBLISHED = [
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.2-1B",
    *(f"Qwen/Qwen3-VL-{size}-Instruct" for size in ("2B", "4B", "8B", "32B", "30B-A3B", "235B-A22B")),
    *(f"Qwen/Qwen3.5-{size}" for size in ("27B", "35B-A3B", "122B-A10B", "397B-A17B")),
]


def without_bookkeeping(config):
    ignored = {"_name_or_path", "architectures", "dtype", "bos_token_id", "eos_token_id", "model_type"}
    # Qwen3.5 is published with keys that transformers does not read, or reads into layer_types.
    ignored |= {
        "mtp_num_hidden_layers",
        "mtp_use_dedicated_embeddings",
        "mamba_ssm_dtype",
        "attn_output_gate",
    }
    ignored |= {"full_attention_interval"} | ({"mlp_only_layers"} if "layer_types" in config else set())
    return {
        key: without_bookkeeping(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ignored
    }


@pytest.fixture(autouse=True)
def hub_requests(monkeypatch, tmp_path):
    asked = []
    make_config("llama").save_pretrained(tmp_path / "hub")
    monkeypatch.setattr(
        hub,
        "snapshot_download",
        lambda name, allow_patterns: asked.append((name, allow_patterns)) or tmp_path / "hub",
    )
    return asked


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_built_in_architecture_is_the_published_one(shared, hub_requests, name):
    published = AutoConfig.from_pretrained(shared / "models" / name.partition("/")[2])
    ours = model_config_named(name)
    assert type(ours) is type(published) and not hub_requests
    assert without_bookkeeping(ours.to_dict()) == without_bookkeeping(published.to_dict())


@pytest.mark.parametrize(("size", "billions"), [("8B", 8.19), ("30B-A3B", 30.53), ("235B-A22B", 235.09)])
def test_qwen3_has_its_published_number_of_parameters(size, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config_named(f"Qwen/Qwen3-{size}"))
    assert round(model.num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("3.6-27B", 27, 27), ("3.6-35B-A3B", 35, 3.4), ("3.8-27B", 27, 27), ("3.8-2.4T-A95B", 2400, 95)],
)
def test_later_releases_have_the_sizes_in_their_names(hub_requests, name, total, active):
    text = model_config_named(f"Qwen/Qwen{name}").get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text)
    experts = sum(p.numel() for key, p in model.named_parameters() if ".experts." in key)
    idle = experts and experts * (1 - text.num_experts_per_tok / text.num_experts)
    sizes = (model.num_parameters() / 1e9, (model.num_parameters() - idle) / 1e9)
    assert sizes == pytest.approx((total, active), rel=0.02) and not hub_requests


@pytest.mark.parametrize("name", ["Qwen/Qwen3-VL-30B-A3B-Thinking", "qwen/qwen3-30b-a3b-instruct-2507"])
def test_variants_share_a_shape(hub_requests, name):
    assert model_config_named(name).get_text_config().num_hidden_layers == 48 and not hub_requests


@pytest.mark.parametrize("name", ["Qwen/Qwen3-VL-30B-A3B-Instruct-FP8", "someone/Qwen3-8B"])
def test_any_other_name_fetches_its_config_alone(hub_requests, name):
    assert model_config_named(name).model_type == "llama"
    assert hub_requests == [(name, ["config.json"])]


def test_a_folder_wins_over_a_built_in_name(tmp_path, monkeypatch):
    make_config("qwen3").save_pretrained(tmp_path / "Qwen/Qwen3-8B")
    monkeypatch.chdir(tmp_path)
    assert model_config_named("Qwen/Qwen3-8B").hidden_size == 64
