"""`axolotl train`, stock and with its Liger plug-in under `tigon run`. Axolotl always installs Liger."""

import json
from functools import cache

import pytest
import yaml

from support.hosts.environments import environment
from support.hosts.hosted import assert_patched, assert_same_curve

RECIPE = {
    "processor_type": "AutoProcessor",
    "skip_prepare_dataset": True,
    "remove_unused_columns": False,
    "chat_template": "qwen2_vl",
    "sequence_len": 256,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "warmup_steps": 0,
    "seed": 42,  # Without one it shuffles differently each time.
    "optimizer": "adamw_torch",
    "gradient_checkpointing": True,
    "attn_implementation": "sdpa",
    "bf16": False,
    "dataset_num_proc": 1,
    "logging_steps": 1,
    "save_steps": 4,
    "output_dir": "out",
}
LIGER = {
    "plugins": ["axolotl.integrations.liger.LigerPlugin"],
    "liger_rope": True,
    "liger_rms_norm": True,
    "liger_glu_activation": True,
    "liger_fused_linear_cross_entropy": True,
}


def as_parts(row):
    turns = [(turn["role"], turn["content"].replace("<image>", "")) for turn in row["messages"]]
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    messages[0]["content"][:0] = [{"type": "image", "path": path} for path in row["images"]]
    return {"messages": messages}


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    """Returns a function that gives a run's output and log history. Identical runs are cached."""
    rows = tmp_path_factory.mktemp("data") / "rows.json"
    rows.write_text(json.dumps(list(map(as_parts, json.loads((inputs / "rows.json").read_text())))))
    paths = {"base_model": str(inputs / "model"), "datasets": [{"path": str(rows), "type": "chat_template"}]}

    @cache
    def run(*, tigon=False, status=0, **changes):
        folder = tmp_path_factory.mktemp("run")
        (folder / "recipe.yaml").write_text(
            yaml.safe_dump(RECIPE | paths | (LIGER if tigon else {}) | changes)
        )
        output = environment("axolotl").run(
            "axolotl", "train", "recipe.yaml", "--launcher", "python", cwd=folder, tigon=tigon, status=status
        )
        state = folder / "out/checkpoint-4/trainer_state.json"
        return output, None if status else json.loads(state.read_text())["log_history"]

    return run


def test_its_liger_plug_in_selects_tigon(train):
    output, history = train(tigon=True)
    assert_patched(output)
    assert_same_curve(history, train()[1])


def test_lora_without_its_own_kernels(train):
    lora = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_modules": r".*\.(q|v|o)_proj"}
    lora["peft_init_lora_weights"] = "pissa"  # Axolotl would draw the usual factors before it seeds.
    output, history = train(tigon=True, lora_qkv_kernel=True, **lora)
    assert_patched(output)
    assert "replaced LoRA" in output and "turns off Axolotl's lora_qkv_kernel" in output
    off = {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
    assert_same_curve(history, train(**lora, **off)[1])


def test_a_setting_that_would_have_no_effect_is_refused(train):
    output, _ = train(tigon=True, liger_use_token_scaling=True, status=1)
    assert "Tigon cannot run Axolotl's liger_use_token_scaling" in output
