"""A program that tries the installed Tigon under its environment's torch, transformers and PEFT.

It takes the folder of `write_inputs`, and writes outcomes.json: for each check, its traceback or null.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, GPT2Config, GPT2LMHeadModel

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.adapted import EXPERT_TARGETS, with_lora
from support.bounds import assert_matches, assert_tensors_match
from support.chats import chat, image, mixed_chats
from support.families import MULTIMODAL, build
from support.hosts.layouts import padded, without
from support.reference import run_stock
from support.trace import OperatorTrace
from tigon.cli import app
from tigon.models.families import SPECS
from tigon.versions import release_of

TRANSFORMERS = release_of(transformers.__version__)


def _chats(family):
    # transformers 5.3 cannot place a video of several frames.
    if family in MULTIMODAL and TRANSFORMERS < (5, 4):
        return [*mixed_chats(family)[:2], chat(2, image(4, 4), 1, image(6, 6), 9)]
    return mixed_chats(family)


def _refusal(action):
    try:
        action()
    except tigon.TigonError as error:
        return str(error)
    raise AssertionError("It was not refused.")


def step(family):
    reference = run_stock(model := build(family), _chats(family))
    with OperatorTrace() as trace:
        assert_matches(*loss_and_gradients(accelerated(model), padded(_chats(family))), reference)
    assert trace.calls["tigon::cross_entropy_forward"] == 1


def generate(family):
    stock, inputs = build(family).eval(), without(padded(_chats(family)[:2], "left"), "labels")
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with OperatorTrace() as trace:
        ours = accelerated(copy.deepcopy(stock)).generate(**inputs, **options).logits
    assert_tensors_match(dict(enumerate(ours)), dict(enumerate(stock.generate(**inputs, **options).logits)))
    assert trace.calls["tigon::find_samples"] == 1, "the prompt did not run on Tigon"


def continued_prompt():
    model, whole = build("qwen3_5_text").eval(), chat(12)
    expected, ids = run_stock(model, [whole]).logits[0][-1], whole.input_ids[None]
    with torch.no_grad():
        cache = accelerated(model)(ids[:, :-1], use_cache=True).past_key_values
        logits = model(ids[:, -1:], past_key_values=cache).logits[0, 0]
    assert_tensors_match({"logits": logits}, {"logits": expected})


def wrapped_router():
    model = with_lora(
        build("qwen3_moe"), target_modules=[], target_parameters=["mlp.gate.weight", *EXPERT_TARGETS]
    )
    reference = run_stock(model, chats := mixed_chats("qwen3_moe"))
    assert_matches(*loss_and_gradients(accelerated(model), padded(chats)), reference)


def unsupported_model():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2))
    assert "does not support gpt2" in _refusal(lambda: tigon.accelerate(model))


def bad_input():
    model, ids = accelerated(build("llama")), chat(5).input_ids[None]
    assert "Label 777" in _refusal(lambda: model(ids, labels=torch.full_like(ids, 777)))


def registries():
    from tigon.hosts.registries import NAME

    family = "qwen3_vl_moe"
    reference = run_stock(model := build(family), _chats(family))
    model.set_attn_implementation(NAME)
    if TRANSFORMERS >= (5, 7):
        model.set_experts_implementation(NAME)
    with OperatorTrace() as trace:
        assert_matches(*loss_and_gradients(model, padded(_chats(family))), reference)
    assert trace.blocks["attention"]


def _command(name, processes=1, **settings):
    Path("settings.yaml").write_text(json.dumps({"model_name_or_path": _input("model")} | settings))
    if processes == 1:
        app([name, "settings.yaml"], standalone_mode=False)
        return
    variables = os.environ | {"NPROC_PER_NODE": str(processes)}
    done = subprocess.run(["tigon", name, "settings.yaml"], env=variables, capture_output=True, text=True)
    assert not done.returncode and "Warning" not in done.stderr, done.stdout + done.stderr


def _input(name):
    return str(Path(sys.argv[1], name))


def _train(output, **settings):
    """Each step takes all the rows, so its loss must fall."""
    usual = {"max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "use_cpu": True}
    _command("train", dataset=_input("rows.json"), output_dir=output, **usual | settings)
    history = json.loads(Path(output, "trainer_state.json").read_text())["log_history"]
    steps = [log for log in history if "loss" in log]
    losses = [log["loss"] for log in steps]
    assert len(losses) == 3 and losses == sorted(set(losses), reverse=True), losses
    return steps


def _load(folder):
    model, found = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def train_full():
    _train("full", finetuning_type="full", freeze_vision_tower=False, freeze_multi_modal_projector=False)
    before, after = (_load(folder).state_dict() for folder in (_input("model"), "full"))
    assert not [name for name in before if torch.equal(before[name], after[name])]
    assert all((before[name] - after[name]).abs().max() < 0.02 for name in before)


def train_lora(targets="all"):
    _train(adapter := f"lora-{targets}", lora_target=targets)
    assert all(factor.any() for factor in load_file(f"{adapter}/adapter_model.safetensors").values())
    _command("export", adapter_name_or_path=adapter, export_dir=f"merged-{targets}")
    expected = peft.PeftModel.from_pretrained(_load(_input("model")), adapter).merge_and_unload()
    assert_tensors_match(_load(f"merged-{targets}").state_dict(), expected.state_dict())


def train_expert_lora():
    if release_of(peft.__version__) >= (0, 19, 1):
        train_lora("experts")
    else:
        assert f"needs PEFT 0.19.1 or later, but {peft.__version__}" in _refusal(
            lambda: train_lora("experts")
        )


def train_in_layouts():
    """FSDP2, DTensor and the pipeline's schedules are the parts of torch that change most."""
    folder = shutil.copytree(_input("model"), "more-heads")
    config = AutoConfig.from_pretrained(folder)
    config.text_config.update({"num_attention_heads": 4, "num_key_value_heads": 2})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    full = {"model_name_or_path": folder, "finetuning_type": "full", "per_device_train_batch_size": 2}
    full |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    expected = _train("alone", gradient_accumulation_steps=4, **full)
    for name, layout in {
        "stages": {"pipeline_parallel_size": 2, "data_shard_size": 2, "gradient_accumulation_steps": 2},
        "tokens": {"tensor_parallel_size": 2, "context_parallel_size": 2, "gradient_accumulation_steps": 4},
    }.items():
        steps = _train(name, processes=4, expert_parallel_size=2, **full | layout)
        for key in ("loss", "grad_norm"):
            ours, theirs = ([log[key] for log in each] for each in (steps, expected))
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


_OTHERS = (
    continued_prompt,
    wrapped_router,
    unsupported_model,
    bad_input,
    registries,
    train_full,
    train_lora,
    train_expert_lora,
    train_in_layouts,
)
CHECKS = {
    f"{check.__name__}-{family}": partial(check, family) for check in (step, generate) for family in SPECS
} | {check.__name__: check for check in _OTHERS}

if __name__ == "__main__":
    outcomes = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check()
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path("outcomes.json").write_text(json.dumps(outcomes))
