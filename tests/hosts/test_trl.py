"""The newest TRL trains to the same losses with and without Tigon. It computes the head itself."""

import json
import math
from functools import cache

import pytest

from support.hosts.environments import environment
from support.hosts.hosted import PATCHED, UNPATCHED, assert_patched
from support.hosts.trl_runs import assert_all_on_tigon, assert_same_training, train

EACH_TRAINER = ("sft", "dpo", "grpo")
TRAININGS = (
    *EACH_TRAINER,
    *(
        "sft_padding_free",
        "sft_packing",
        "sft_dft",
        "sft_aux_loss",
        "sft_lora",
        "sft_logits",
        "sft_selective",
    ),
    *("dpo_aux_loss", "dpo_lora", "dpo_precomputed", "grpo_fp32_head", "grpo_lora"),
)
# The script's mode, its trainings, and how it is started.
WAYS = {
    "stock": ("stock", TRAININGS, {}),
    "switch": ("switch", (*TRAININGS, "dpo_autocast"), {"tigon": True}),
    "switch beside Liger": ("switch", EACH_TRAINER, {"tigon": True, "liger": True}),
    "by hand": ("hand", (*EACH_TRAINER, "sft_lora", "sft_logits"), {}),
    "switch off": ("stock", ("dpo",), {"tigon": True}),
}
RUNS = [
    (way, name)
    for way, (mode, names, _) in WAYS.items()
    for name in names
    if mode != "stock" and name in TRAININGS
]


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    @cache
    def run(way):
        mode, names, options = WAYS[way]
        return train(environment("trl"), tmp_path_factory.mktemp("trl"), inputs, mode, names, **options)

    return run


@pytest.mark.parametrize(("way", "name"), RUNS)
def test_every_pass_runs_on_tigon_to_the_same_losses(run, way, name):
    (results, output), stock = run(way), run("stock")[0][name]
    assert_patched(output)
    assert_all_on_tigon(results[name], stock)
    assert_same_training(results[name], stock)


def test_reference_models_and_rollouts_are_among_the_passes(run):
    results, _ = run("switch")
    assert set(results["dpo"]["passes"]) == {"policy on Tigon", "reference on Tigon"}
    assert set(results["grpo"]["passes"]) == {"policy on Tigon", "reference on Tigon", "prompt on Tigon"}


def test_in_bf16_the_policy_starts_equal_to_its_reference(run):
    first = run("switch")[0]["dpo_autocast"]["logs"][0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0
    assert first["loss"] == pytest.approx(math.log(2))


def test_with_the_switch_off_nothing_changes_and_the_job_is_told(run):
    results, output = run("switch off")
    assert UNPATCHED in output and PATCHED not in output
    assert results["dpo"]["passes"] == run("stock")[0]["dpo"]["passes"]


def test_trls_own_command_trains_on_tigon(inputs, tmp_path):
    (tmp_path / "data").mkdir()
    rows = json.loads((inputs / "rows.json").read_text())
    (tmp_path / "data/train.json").write_text(json.dumps([{"messages": row["messages"]} for row in rows]))
    output = environment("trl").run(
        *("trl", "sft", "--model_name_or_path", inputs / "model", "--dataset_name", "data"),
        *("--output_dir", "output", "--use_liger_kernel", "--use_cpu", "--max_steps", 2),
        cwd=tmp_path,
        tigon=True,
    )
    assert_patched(output)
    assert (tmp_path / "output/model.safetensors").exists()
