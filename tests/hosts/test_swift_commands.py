"""ms-swift's commands give its own losses under `tigon train`, and none of its arguments is unknown."""

import json
import shutil
from pathlib import Path

import pytest

from support.hosts.environments import environment
from support.hosts.hosted import assert_same_curve
from support.hosts.hosted_hybrid import write_hybrid_model
from tigon.config.dialects.megatron_swift import MEGATRON_SWIFT
from tigon.config.dialects.swift import SWIFT
from tigon.config.schema import TrainConfig

HERE = Path(__file__).parent
# All else is left to ms-swift's defaults, among them the order of the rows and the size of a step.
COMMAND = "--torch_dtype float32 --max_steps 20 --save_steps 10 --logging_steps 1 --warmup_ratio 0.1"
# ms-swift's evaluation loss is a mean over batches, and Tigon's over tokens, so they agree for one batch.
ONE_BATCH = "--per_device_eval_batch_size 16"
# These only let ms-swift run on the CPU and without a network.
LOCAL = (
    "--use_cpu true --use_hf true --check_model false --add_version false --report_to none --output_dir out"
)
VARIABLES = {"IMAGE_MAX_TOKEN_NUM": "6"}


def test_every_argument_is_known(tmp_path):
    output = environment("swift").run("python", HERE / "scripts/swift_arguments.py", cwd=tmp_path)
    for dialect, names in zip((SWIFT, MEGATRON_SWIFT), json.loads(output.splitlines()[-1]), strict=True):
        assert len(names) > 300
        assert not set(names) - dialect.arguments - TrainConfig.model_fields.keys()


@pytest.fixture(scope="module")
def rows(inputs):
    """Two datasets of distinct rows, with images that the variables shrink and enlarge."""
    first = json.loads((inputs / "rows.json").read_text())
    for name, count in (("a", 40), ("b", 13)):
        lines = []
        for number in range(count):
            row = first[number % len(first)]
            question, answer = row["messages"]
            question = question | {"content": f"{question['content']} {name}{number}"}
            turns = [question, answer, *[{"role": "user", "content": "red"}, answer] * (name == "b")]
            lines.append(json.dumps(row | {"messages": turns}))
        (inputs / f"{name}.jsonl").write_text("\n".join(lines))
    return inputs / "a.jsonl", inputs / "b.jsonl"


def assert_same_losses(folder, command, model_type, keys=("loss", "grad_norm", "eval_loss")):
    arguments = [*command.split(), *COMMAND.split(), *ONE_BATCH.split(), *LOCAL.split()]
    family = model_type.removesuffix("_moe")
    templates = ["--template", f"small_{family}", "--external_plugins", HERE / "swift_templates.py"]
    histories = []
    for program in (["swift"], ["tigon", "train"]):
        (cwd := folder / program[0]).mkdir()
        own = [*templates, "--model_type", model_type] if program == ["swift"] else []
        environment("swift").run(*program, *arguments, *own, cwd=cwd, settings=VARIABLES)
        state = cwd / "out/checkpoint-20/trainer_state.json"
        histories.append(json.loads(state.read_text())["log_history"])
    assert_same_curve(*reversed(histories), keys)


def test_full_fine_tuning(inputs, rows, tmp_path):
    data = f"--dataset {rows[0]}#30 {rows[1]}#20 --split_dataset_ratio 0.1"
    method = "--tuner_type full --learning_rate 1e-3 --freeze_aligner false --aligner_lr 3e-3 --system red"
    assert_same_losses(tmp_path, f"sft --model {inputs}/model {data} {method}", "qwen3_vl_moe")


def test_lora(inputs, rows, tmp_path):
    data = f"--dataset {rows[0]} --val_dataset {rows[1]} --loss_scale last_round"
    method = "--lora_dropout 0 --learning_rate 1e-3 --gradient_accumulation_steps 4"
    assert_same_losses(tmp_path, f"sft --model {inputs}/model {data} {method}", "qwen3_vl_moe")


def test_qwen3_5_with_empty_thoughts_and_boxes(shared, inputs, rows, tmp_path):
    model = write_hybrid_model(inputs, tmp_path / "model")
    shutil.copy(shared / "models/chat_templates/qwen3_5_think.jinja", model / "chat_template.jinja")
    row = {"query": "<image>Find <ref-object>", "response": "<bbox>", "images": [f"{inputs}/image-2-0.png"]}
    objects = {"ref": ["red"], "bbox": [[12, 24, 48, 90]]}
    (boxes := tmp_path / "boxes.jsonl").write_text(json.dumps(row | {"objects": objects}))
    data = f"--dataset {rows[0]} {boxes}#4 --gradient_accumulation_steps 2"
    command = f"sft --model {model} {data} --tuner_type full --learning_rate 1e-4"
    assert_same_losses(tmp_path, command, "qwen3_5_moe", ("loss", "grad_norm"))


def test_dpo(inputs, rows, tmp_path):
    pairs = (
        json.loads(line) | {"rejected_response": "above it"} for line in rows[0].read_text().splitlines()
    )
    (file := tmp_path / "pairs.json").write_text(json.dumps(list(pairs)))
    method = "--lora_dropout 0 --learning_rate 1e-3 --gradient_accumulation_steps 2 --beta 0.3"
    command = f"rlhf --model {inputs}/model --dataset {file} {method}"
    assert_same_losses(tmp_path, command, "qwen3_vl_moe", ("loss", "grad_norm"))
