"""A checkpoint with adapters merged in loads as the model that PEFT's merge gives."""

import pytest
import torch

from support.adapted import EXPERT_TARGETS, with_lora
from support.families import build
from tigon.checkpoint import merge
from tigon.checkpoint.adapter_stack import checked_stack
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.merge import merged
from tigon.checkpoint.reader import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("qwen3_moe", False, {"target_modules": ["q_proj"], "target_parameters": EXPERT_TARGETS}),
        ("qwen3_vl", True, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", False, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
        ("llama", True, {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
        (
            "qwen3",
            False,
            {
                "target_modules": r".*\.[01]\..*_proj",
                "alpha_pattern": {r"1\.mlp\..*": 1},
                "rank_pattern": {"v_proj": 2},
                "use_rslora": True,
            },
        ),
        (
            "qwen3_5_moe_text",
            False,
            {"target_modules": ["in_proj_a"], "target_parameters": [EXPERT_TARGETS[0], "mlp.gate.weight"]},
        ),
    ],
    ids=[
        "separate experts",
        "tied head",
        "dora",
        "dora on a tied embedding",
        "patterns",
        "router and one expert weight",
    ],
)
@torch.no_grad()
def test_two_adapters_give_pefts_model_each_time_they_are_read(tmp_path, monkeypatch, family, tied, options):
    monkeypatch.setattr(merge, "_CHUNK_ELEMENTS", 1000)
    (model := build(family, tied=tied)).save_pretrained(tmp_path / "base")
    for name, each in {"a": options, "b": {"target_modules": ["q_proj", "o_proj"]}}.items():
        (adapted := with_lora(model, **each)).save_pretrained(tmp_path / name)
        if "embed_tokens" in each["target_modules"]:  # PEFT would merge into the tied head too.
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model = adapted.merge_and_unload()
    stack = checked_stack(str(tmp_path / "base"), [str(tmp_path / name) for name in "ab"], tmp_path, False)
    config = read_model_config(tmp_path / "base")
    source = merged(Checkpoint(tmp_path / "base"), config, stack.adapters)
    for _ in range(2):
        loaded = load_model(source, config, torch.device("cpu"))
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())
