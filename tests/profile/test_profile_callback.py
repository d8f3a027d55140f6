"""The callback under transformers' Trainer."""

import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.modules import module as every_module
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback

import tigon
from support.chats import chat, image
from support.families import build
from support.hosts.layouts import padded
from support.profiles import causes, read_profile, trainer_for
from tigon.models import trace_ranges

LENGTHS = (24, 24, 24, 88)


def chats_for(family):
    media = [image(2, 4)] if "vl" in family else []
    return [chat(1, *media, length, seed=seed) for seed, length in enumerate(LENGTHS * 2)]


def hooks_on(model):
    tables = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
    tables += [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    return sum(map(len, tables)) + trace_ranges.shown


@pytest.mark.parametrize(
    ("family", "accelerates", "reentrant"),
    [
        ("qwen3_vl_moe", True, False),
        ("qwen3_vl_moe", False, False),
        ("qwen3_5_text", True, True),
        ("llama", False, True),
    ],
)
@pytest.mark.timed
def test_it_finds_checkpointing_and_changes_nothing(family, accelerates, reentrant, tmp_path):
    def train(*callbacks):
        model = build(family, num_hidden_layers=4 if "3_5" in family else 2)
        if accelerates:
            tigon.accelerate(model)
        checkpointing = {"use_reentrant": reentrant}
        trainer_for(
            model,
            chats_for(family),
            tmp_path,
            callbacks,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs=checkpointing,
        ).train()
        return model.state_dict(), torch.get_rng_state(), hooks_on(model)

    torch.testing.assert_close(train(tigon.ProfileCallback(tmp_path / "p", 1, 1)), train(), rtol=0, atol=0)

    profile = read_profile(tmp_path / "p")
    assert "needless checkpointing" in causes(profile)
    names = {"qwen3_vl_moe": ["vision", "experts"], "qwen3_5_text": ["delta rule", "mlp"], "llama": ["mlp"]}
    for part in (profile["parts"][name] for name in ["attention", *names[family]]):
        backward = part["seconds"] - part["forward_seconds"] - part["repeated_seconds"]
        assert min(part["forward_seconds"], part["repeated_seconds"], backward, part["limit_seconds"]) > 0
    assert profile["parts"]["loss"]["seconds"] and profile["parts"]["optimizer"]["seconds"]
    mask = padded(chats_for(family)[:4])["attention_mask"]
    assert profile["tokens_per_step"] == mask.sum()
    assert profile["batches"]["padding_share"] == pytest.approx(1 - mask.float().mean().item())
    assert not (accelerates and "padding" in causes(profile))
    assert len(profile["expert_load"]) == 2 * ("moe" in family)


class SlowLogging(TrainerCallback):
    def on_log(self, *arguments, **given):
        time.sleep(0.3)


@pytest.mark.parametrize("is_starved", [False, True])
@pytest.mark.timed
def test_only_the_wait_for_batches_is_data(is_starved, tmp_path):
    def collate(chats):
        time.sleep(0.3 * is_starved)
        return padded(chats)

    callbacks = [*[SlowLogging()] * (not is_starved), tigon.ProfileCallback(tmp_path / "p", 2, 1)]
    trainer = trainer_for(
        build("llama"), chats_for("llama") * 4, tmp_path, callbacks, max_steps=4, logging_steps=1
    )
    trainer.data_collator = collate
    trainer.train()
    profile = read_profile(tmp_path / "p")
    assert (profile["parts"]["data"]["seconds"] >= 0.3) == is_starved
    assert "starved loader" in causes(profile) or not is_starved


def test_a_model_that_tigon_does_not_know_has_times_and_no_limits(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=512, n_positions=128))
    trainer_for(model, chats_for("llama"), tmp_path, [tigon.ProfileCallback(tmp_path / "p", 1, 1)]).train()
    profile = read_profile(tmp_path / "p")
    assert profile["limit_seconds"] is None and "cannot count" in profile["notes"][0]
    assert all(profile["parts"][name]["seconds"] for name in ("attention", "mlp", "loss"))


@pytest.mark.parametrize("accelerates", [False, True])
def test_it_sees_through_peft(accelerates, tmp_path):
    adapters = LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    model = get_peft_model(build("qwen3_moe", num_hidden_layers=2), adapters)
    if accelerates:
        tigon.accelerate(model)
    callbacks = [tigon.ProfileCallback(tmp_path / "p", 1, 1)]
    trainer_for(model, chats_for("llama"), tmp_path, callbacks, max_steps=3).train()
    profile = read_profile(tmp_path / "p")
    assert all(profile["parts"][name]["forward_seconds"] for name in ("attention", "experts", "loss"))
    rows = sum(LENGTHS) + 4 if accelerates else 4 * (max(LENGTHS) + 1)
    assert [sum(load) for load in profile["expert_load"].values()] == [2 * rows] * 2


def test_a_short_run_is_told_why_it_has_no_profile(tmp_path):
    model = build("llama")
    with pytest.warns(UserWarning, match="needs 9 steps, and training ended after 5"):
        trainer_for(model, chats_for("llama"), tmp_path, [tigon.ProfileCallback(tmp_path / "p")]).train()
    assert not hooks_on(model) and not (tmp_path / "p").exists()


def test_a_failure_in_a_traced_step_leaves_nothing_behind(tmp_path):
    class Failing(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **given):
            if state.global_step == 2:
                raise KeyboardInterrupt

    model, callback = build("llama"), tigon.ProfileCallback(tmp_path / "p", 1, 1)
    with pytest.raises(KeyboardInterrupt):
        trainer_for(model, chats_for("llama"), tmp_path, [callback, Failing()]).train()
    trainer_for(model, chats_for("llama"), tmp_path, [callback]).train()
    assert not hooks_on(model) and read_profile(tmp_path / "p")["steps"]


def test_bad_arguments_are_named():
    with pytest.raises(tigon.TigonError, match="steps is 0"):
        tigon.ProfileCallback(steps=0)
