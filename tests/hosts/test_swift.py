"""`swift sft` and `swift rlhf`: stock, under `tigon run`, and with Tigon's plug-in."""

import json
from functools import cache
from pathlib import Path

import pytest

from support.hosts.environments import environment
from support.hosts.hosted import PATCHED, UNPATCHED, assert_patched, assert_same_curve
from support.hosts.hosted_hybrid import write_hybrid_model
from support.hosts.hosted_ranks import two_ranks, write_model_for_zero_3, write_zero_3

TEMPLATES = Path(__file__).with_name("swift_templates.py")
RECIPE = {
    "model_type": "qwen3_vl_moe",
    "template": "small_qwen3_vl",
    "tuner_type": "full",
    "freeze_vit": False,
    "freeze_aligner": False,
    "torch_dtype": "float32",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "dataset_shuffle": False,
    "train_dataloader_shuffle": False,
    "dataloader_num_workers": 0,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 4,
    "save_only_model": True,
    "logging_steps": 1,
    "report_to": "none",
    "use_cpu": True,
    "use_hf": True,
    "check_model": False,
    "add_version": False,
    "output_dir": "out",
}
CURVES = ("loss", "grad_norm", "eval_loss")
# Under reentrant checkpointing, ms-swift's default, the stock model's router loss has no gradient.
ROUTER_LOSS = {"router_aux_loss_coef": 0.5, "gradient_checkpointing_kwargs": '{"use_reentrant": false}'}
# ms-swift turns fp16 on for fp32 weights, which DeepSpeed refuses on most processors.
UNDER_ZERO = {"ranks": 2, "use_cpu": False, "fp16": False, "bf16": False}


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    """Returns a function that gives a run's output and log history. Identical runs are cached."""
    paths = {"model": inputs / "model", "dataset": inputs / "rows.json", "val_dataset": inputs / "rows.json"}

    @cache
    def run(*, command="sft", tigon=False, plugin=False, liger=False, ranks=1, status=0, **changes):
        swift, folder = environment("swift"), tmp_path_factory.mktemp("run")
        options = [
            part for name, value in (RECIPE | paths | changes).items() for part in (f"--{name}", value)
        ]
        options += ["--external_plugins", TEMPLATES]
        if plugin:
            options.append(swift.run("python", "-m", "tigon.hosts.swift", cwd=folder).strip())
        settings = two_ranks(deepspeed="deepspeed" in changes) if ranks == 2 else {}
        output = swift.run(
            "swift", command, *options, cwd=folder, tigon=tigon, liger=liger, settings=settings, status=status
        )
        state = folder / "out/checkpoint-4/trainer_state.json"
        return output, None if status else json.loads(state.read_text())["log_history"]

    return run


def assert_same_as_stock(train, keys=CURVES, **changes):
    output, history = train(tigon=True, use_liger_kernel=True, **changes)
    assert_patched(output)
    assert_same_curve(history, train(**changes)[1], keys)
    return output


@pytest.mark.parametrize("liger", [False, True], ids=["liger_absent", "liger_installed"])
@pytest.mark.parametrize("way", ["tigon", "plugin"])
def test_the_switch_selects_tigon(train, way, liger):
    output, history = train(use_liger_kernel=True, liger=liger, **{way: True})
    assert_patched(output)
    assert "Failed to patch liger_kernel" not in output
    assert_same_curve(history, train()[1], CURVES)


def test_the_plug_in_without_the_switch_is_stock_and_says_so(train):
    output, history = train(plugin=True)
    assert UNPATCHED in output and PATCHED not in output
    assert_same_curve(history, train()[1], CURVES, tolerance=0)


def test_one_sample_a_batch_keeps_logits_by_a_mask(train):
    assert "use_logits_to_keep: True" in assert_same_as_stock(train, per_device_train_batch_size=1)


def test_the_routers_loss(train):
    assert_same_as_stock(train, (*CURVES, "aux_loss"), **ROUTER_LOSS)


def test_lora_with_a_frozen_tower(train):
    # Dropout's masks would differ, since Tigon draws none for padding.
    lora = {"tuner_type": "lora", "lora_dropout": 0, "freeze_vit": True, "freeze_aligner": True}
    assert "replaced LoRA" in assert_same_as_stock(train, **lora)


@pytest.mark.parametrize("size", [1, 2])
def test_a_loss_of_its_own_gets_logits(train, size):
    changes = ROUTER_LOSS | {"enable_dft_loss": True, "per_device_train_batch_size": size}
    assert_same_as_stock(train, (*CURVES, "aux_loss", "token_acc"), **changes)


@pytest.fixture(scope="module")
def hybrid(inputs, tmp_path_factory):
    folder = write_hybrid_model(inputs, tmp_path_factory.mktemp("hybrid"))
    return {"model": folder, "model_type": "qwen3_5_moe", "template": "small_qwen3_5"}


def test_qwen3_5_whose_tower_it_calls_by_itself(train, hybrid):
    assert_same_as_stock(train, **hybrid)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_padding_free_batches_equal_padded_ones(train, hybrid, family):
    padded = hybrid if family == "qwen3_5" else {}
    packed = padded | {"template": f"small_{family}_padding_free"}
    output, history = train(tigon=True, use_liger_kernel=True, **packed)
    assert_patched(output)
    assert_same_curve(history, train(**padded)[1], CURVES)


def test_dpo(train, inputs, tmp_path):
    rows = json.loads((inputs / "rows.json").read_text())
    (pairs := tmp_path / "pairs.json").write_text(
        json.dumps([row | {"rejected_response": "red"} for row in rows[1:]])
    )
    changes = {"command": "rlhf", "rlhf_type": "dpo", "dataset": pairs, "val_dataset": pairs}
    assert_same_as_stock(train, (*CURVES, "logps/chosen", "logps/rejected"), **changes)


def test_zero_3_on_ranks_with_different_media(train, inputs, tmp_path):
    files = {"model": write_model_for_zero_3(inputs, tmp_path), "deepspeed": write_zero_3(tmp_path)}
    assert_same_as_stock(train, per_device_train_batch_size=1, **UNDER_ZERO, **files)


def test_zero_2_runs_the_tower_of_qwen3_5_once(train, hybrid):
    assert_same_as_stock(train, deepspeed="zero2", **UNDER_ZERO, **hybrid)


def test_sequence_parallelism_is_refused(train, hybrid):
    output, _ = train(
        plugin=True,
        use_liger_kernel=True,
        ranks=2,
        ddp_backend="gloo",
        sequence_parallel_size=2,
        status=1,
        **hybrid,
    )
    assert "Tigon cannot run ms-swift's sequence parallelism" in output


def test_another_task_is_refused(train, inputs, tmp_path):
    (labelled := tmp_path / "labelled.json").write_text(
        json.dumps([{"messages": [{"role": "user", "content": "red"}], "label": 1}] * 4)
    )
    task = {"task_type": "seq_cls", "num_labels": 2, "dataset": labelled, "val_dataset": labelled}
    output, _ = train(tigon=True, use_liger_kernel=True, status=1, **task)
    assert "causal_lm task, not seq_cls" in output
