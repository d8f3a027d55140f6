"""Published LLaMA-Factory configs run with only the model changed, and so does every kind of start."""

import json
import math
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from support.data.jobs import chat_row, write_rows
from tigon.cli.export import export
from tigon.cli.train import train
from tigon.demo.model import save_untrained_model
from tigon.errors import TigonError

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
CONFIGS = [
    *(f"users/{name}" for name in ("llama-1b-pretrain", "moe-30b-zero3", "vl-8b-zero3")),
    *(f"llamafactory/examples/train_full/{name}_full_sft" for name in ("qwen3", "qwen3vl")),
    *(
        f"llamafactory/examples/train_lora/qwen3_{n}"
        for n in ("lora_sft", "lora_sft_ds3", "lora_dpo", "lora_pretrain", "preprocess")
    ),
    *(f"llamafactory/examples/train_lora/qwen3vl_lora_{stage}" for stage in ("sft", "dpo")),
    "llamafactory/examples/extras/loraplus/llama3_lora_sft",
    "llamafactory/examples/extras/dft/qwen2_full_sft",
    *(f"llamafactory/examples/extras/fp8/llama3_fp8_{name}_sft" for name in ("deepspeed", "fsdp")),
]


@pytest.fixture
def model(tmp_path):
    save_untrained_model(tmp_path / "model", ["Say a number"], seed=0)
    return tmp_path / "model"


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [chat_row("Say <n>", "7" * count) for count in range(1, 6)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_runs(shared, model, tmp_path, monkeypatch, name):
    """Each run is cut to a few rows and one step. The one dataset that is on the hub has a stand-in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    data = shutil.copytree(
        shared / "data/llamafactory/data", tmp_path / "data", copy_function=shutil.copyfile
    )
    data.chmod(0o755)
    registry = json.loads((data / "dataset_info.json").read_text())
    registry["rlhf_v"] = {"file_name": "pairs.jsonl"} | {
        k: v for k, v in registry["rlhf_v"].items() if "hub" not in k
    }
    (data / "dataset_info.json").write_text(json.dumps(registry))
    turns = [
        {"from": "human", "value": "<image>Who?"},
        *({"from": "gpt", "value": text} for text in ("Kane", "A cat")),
    ]
    write_rows(
        data / "pairs.jsonl",
        [
            {
                "conversations": turns[:1],
                "chosen": turns[1],
                "rejected": turns[2],
                "images": ["mllm_demo_data/1.jpg"],
            }
        ],
    )

    path = shared / f"data/{name}.yaml"
    small = ["--max_samples", "2", "--max_steps", "1", "--use_cpu", "--preprocessing_num_workers=2"]
    train(path, [f"model_name_or_path={model}", *small, *(["cutoff_len=256"] if "pretrain" in name else [])])
    state = json.loads(
        (tmp_path / yaml.safe_load(path.read_text())["output_dir"] / "trainer_state.json").read_text()
    )
    assert state["global_step"] == 1 and math.isfinite(state["log_history"][0]["loss"])


def test_dpo_continues_from_an_adapter(model, rows, tigon_train, tmp_path):
    job = {"model_name_or_path": model, "finetuning_type": "lora", "max_steps": 4, "learning_rate": 3e-3}
    tigon_train(**job, dataset=rows, lora_rank=4)
    shutil.move(tmp_path / "out", tmp_path / "sft")
    pairs = write_rows(tmp_path / "pairs.jsonl", [chat_row("Say <n>", "777", rejected_response="no")] * 2)
    log = tigon_train(
        **job,
        dataset=pairs,
        stage="dpo",
        adapter_name_or_path=tmp_path / "sft",
        val_size=1,
        allow_eval_overlap=True,
        eval_strategy="steps",
    )
    steps = [entry for entry in log if "loss" in entry]
    assert steps[0]["loss"] == pytest.approx(math.log(2))
    assert steps[-1]["loss"] < steps[0]["loss"] and log[-1]["eval_rewards/accuracies"] == 1
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_pretraining_from_a_config_alone(write_release, model, tigon_train, tmp_path, model_type):
    folder, _ = write_release(model_type, tied=model_type == "llama")
    (folder / "model.safetensors").unlink()
    shutil.copyfile(model / "tokenizer.json", folder / "tokenizer.json")
    shutil.copyfile(model / "tokenizer_config.json", folder / "tokenizer_config.json")
    (tmp_path / "text.txt").write_text("one two three " * 30 + "\n")
    log = tigon_train(
        model_name_or_path=folder,
        dataset=tmp_path / "text.txt",
        stage="pt",
        train_from_scratch=True,
        resize_vocab=True,
        cutoff_len=64,
        max_steps=15,
        learning_rate=1e-2,
    )
    assert log[-1]["loss"] < log[0]["loss"] / 3
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")("one two three " * 4, return_tensors="pt").input_ids
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids, labels=ids).loss < log[0]["loss"] / 3


@pytest.mark.parametrize("method", ["full", "lora"])
def test_added_tokens_are_learned_and_saved(model, tigon_train, tmp_path, method):
    added = [f"<new{number}>" for number in range(70)]
    rows = write_rows(tmp_path / "rows.jsonl", [chat_row("Say", added[-1])])
    tigon_train(
        model_name_or_path=model,
        dataset=rows,
        finetuning_type=method,
        add_tokens=",".join(added[1:]),
        add_special_tokens=added[0],
        max_steps=15,
        learning_rate=1e-2,
    )
    folder = tmp_path / "out"
    if method == "lora":
        folder = tmp_path / "merged"
        export(
            Path("--model_name_or_path"),
            [str(model), f"adapter_name_or_path={tmp_path / 'out'}", f"export_dir={folder}"],
        )
    tokenizer, trained = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForImageTextToText.from_pretrained(folder),
    )
    prompt = tokenizer.apply_chat_template(
        chat_row("Say")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(trained(**prompt).logits[0, -1].argmax()) == added[-1]
    assert trained.lm_head.out_features % 64 == 0 and len(tokenizer) <= trained.lm_head.out_features


def test_a_base_model_learns_a_named_template_and_is_saved_to_stop_on_it(model, rows, tigon_train, tmp_path):
    (model / "chat_template.jinja").unlink()
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<|im_start|>"}))
    (model / "generation_config.json").write_text('{"eos_token_id": 99}')
    tigon_train(model_name_or_path=model, dataset=rows, template="qwen3_nothink", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    ends = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.eos_token == "<|im_end|>" and ends == [tokenizer.eos_token_id, 99]


def test_a_reference_of_another_kind_is_refused(model, write_release, tigon_train, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [chat_row("Q", "A", rejected_response="B")])
    job = {"model_name_or_path": model, "dataset": pairs, "stage": "dpo", "max_steps": 1}
    with pytest.raises(TigonError, match=r"ref_model: .* another vocabulary"):
        tigon_train(**job, ref_model=write_release("llama")[0])
    assert tigon_train(**job, ref_model=model)[0]["loss"] == pytest.approx(math.log(2))

    other = shutil.copytree(model, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((other / "config.json").read_text())
    config["vision_config"]["num_position_embeddings"] *= 4
    (other / "config.json").write_text(json.dumps(config))
    with pytest.raises(TigonError, match=r"ref_model: .* num_position_embeddings .* same patches"):
        tigon_train(**job, ref_model=other, overwrite_output_dir=True)
