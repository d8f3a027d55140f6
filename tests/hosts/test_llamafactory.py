"""`llamafactory-cli train`, with and without `tigon run`."""

import json
from functools import cache

import pytest
import yaml

from support.hosts.environments import environment
from support.hosts.hosted import PATCHED, UNPATCHED, assert_patched, assert_same_curve
from support.hosts.hosted_hybrid import write_hybrid_model
from support.hosts.hosted_ranks import two_ranks, write_model_for_zero_3, write_zero_3

RECIPE = {
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "dataset": "chats",
    "template": "qwen3_vl_nothink",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "disable_shuffling": True,  # The third batch then holds only text, and gets the dummy image.
    "eval_dataset": "chats",
    "eval_strategy": "steps",
    "eval_steps": 2,
    "per_device_eval_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "output_dir": "out",
}
CURVES = ("loss", "grad_norm", "eval_loss")


def write_datasets(inputs, folder):
    rows = json.loads((inputs / "rows.json").read_text())
    pairs = [
        row
        | {"messages": row["messages"][:1], "chosen": row["messages"][1], "rejected": other["messages"][1]}
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
    ]
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entries = {}
    for name, data in (("chats", rows), ("pairs", pairs)):
        (folder / f"{name}.json").write_text(json.dumps(data))
        entries[name] = {
            "file_name": f"{name}.json",
            "formatting": "sharegpt",
            "ranking": name == "pairs",
            "columns": {column: column for column in data[0]},
            "tags": tags,
        }
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    return folder


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    """Returns a function that gives a run's output and log history. Identical runs are cached."""
    data = write_datasets(inputs, tmp_path_factory.mktemp("data"))
    paths = {"model_name_or_path": str(inputs / "model"), "dataset_dir": str(data)}

    @cache
    def run(*, tigon=False, liger=False, **changes):
        folder = tmp_path_factory.mktemp("run")
        (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | paths | changes))
        launcher = two_ranks(deepspeed=True) | {"FORCE_TORCHRUN": "1"} if "deepspeed" in changes else {}
        output = environment("llamafactory").run(
            "llamafactory-cli",
            "train",
            "recipe.yaml",
            cwd=folder,
            tigon=tigon,
            liger=liger,
            settings=launcher,
        )
        return output, json.loads((folder / "out/trainer_state.json").read_text())["log_history"]

    return run


def assert_same_as_stock(train, switch="enable_liger_kernel", liger=False, keys=CURVES, **changes):
    output, history = train(tigon=True, liger=liger, **{switch: True}, **changes)
    assert_patched(output)
    assert_same_curve(history, train(**changes)[1], keys)
    return output


@pytest.mark.parametrize("liger", [False, True], ids=["liger_absent", "liger_installed"])
@pytest.mark.parametrize("switch", ["enable_liger_kernel", "use_liger_kernel"])
def test_either_switch_selects_tigon(train, switch, liger):
    assert "does not support liger" not in assert_same_as_stock(train, switch, liger)


def test_without_a_switch_the_job_is_stock_and_says_so(train):
    output, history = train(tigon=True)
    assert UNPATCHED in output and PATCHED not in output
    assert_same_curve(history, train()[1], CURVES, tolerance=0)


def test_lora_with_a_frozen_tower_and_accuracy(train):
    frozen = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}
    output = assert_same_as_stock(
        train, keys=(*CURVES, "eval_accuracy"), finetuning_type="lora", compute_accuracy=True, **frozen
    )
    assert "replaced LoRA" in output


@pytest.mark.parametrize("kind", ["packing", "neat_packing"])
def test_packing(train, kind):
    assert_same_as_stock(train, cutoff_len=128, per_device_train_batch_size=1, **{kind: True})


def test_a_loss_of_its_own(train):
    assert_same_as_stock(train, use_dft_loss=True)


def test_zero_3_on_ranks_with_different_media(train, inputs, tmp_path):
    files = {
        "model_name_or_path": write_model_for_zero_3(inputs, tmp_path),
        "deepspeed": write_zero_3(tmp_path),
    }
    assert_same_as_stock(train, use_cpu=False, per_device_train_batch_size=1, **files)


PAIRS = {"dataset": "pairs", "eval_dataset": "pairs"}


def test_dpo(train):
    assert_same_as_stock(train, keys=(*CURVES, "logps/chosen", "logps/rejected"), stage="dpo", **PAIRS)


def test_a_reward_model(train):
    assert_same_as_stock(train, stage="rm", finetuning_type="lora", **PAIRS)


@pytest.fixture(scope="module")
def hybrid(inputs, tmp_path_factory):
    folder = write_hybrid_model(inputs, tmp_path_factory.mktemp("hybrid"))
    return {"model_name_or_path": str(folder), "template": "qwen3_5_nothink"}


@pytest.mark.parametrize("switch", ["enable_liger_kernel", "use_liger_kernel"])
def test_tigon_replaces_its_own_qwen3_5_layers(train, hybrid, switch):
    output, history = train(tigon=True, flash_attn="fa2", **{switch: True}, **hybrid)
    assert_patched(output)
    assert "Patched Qwen3.5 decoder forward" in output
    # Those layers need a GPU, so the stock run goes without them.
    assert_same_curve(history, train(**hybrid)[1], CURVES)


def test_context_parallelism_of_its_v1_trainer_is_refused(inputs, tmp_path):
    # That trainer offers Liger only on a GPU, so this makes its two calls.
    script = f"""
from liger_kernel.transformers import apply_liger_kernel_to_qwen3_vl_moe
from llamafactory.v1.plugins.model_plugins.parallelization import sequence_parallel
from transformers import AutoModelForImageTextToText

model = AutoModelForImageTextToText.from_pretrained("{inputs / "model"}")
apply_liger_kernel_to_qwen3_vl_moe(model=model)
sequence_parallel.SequenceParallelModelPlugin("ulysses")(model, dict(cp_size=2))
"""
    output = environment("llamafactory").run("python", "-c", script, cwd=tmp_path, tigon=True, status=1)
    assert "Tigon cannot run LLaMA-Factory's context parallelism" in output
