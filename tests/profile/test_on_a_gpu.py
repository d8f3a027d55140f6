"""Attribution through a real GPU's trace. A failure prints all the profile."""

import pytest
import torch

import tigon
from support.chats import chat
from support.devices import TUNED
from support.families import build
from support.profiles import causes, read_profile, trainer_for

pytestmark = pytest.mark.parametrize("device", [TUNED], indirect=True)
ON_GPU = {"use_cpu": False, "pure_bf16": True, "freeze_vision_tower": False}


def assert_attributed(parts, names):
    for name in names:
        part = parts[name]
        backward = part["seconds"] - part["forward_seconds"] - part["repeated_seconds"]
        assert min(part["forward_seconds"], backward, part["limit_seconds"]) > 0, name
    assert parts["optimizer"]["seconds"] > 0
    assert parts["other"]["seconds"] < sum(parts[name]["seconds"] for name in names)


def test_replayed_steps_are_attributed_and_compared(device, tigon_profile):
    profile = tigon_profile(compare=True, **ON_GPU)
    print(profile)
    on, off = profile["comparison"].values()
    for side in (on, off):
        assert_attributed(side["parts"], ["vision", "attention", "experts", "loss"])
    assert off["loss"] == pytest.approx(on["loss"], rel=0.02)
    assert "CUDA graphs" in profile["notes"][0] and profile["batches"]["padding_share"] > 0
    assert {"weights", "gradients", "optimizer state", "in use by experts"} <= profile["memory"][
        "parts"
    ].keys()
    assert len(profile["expert_load"]) == 2


def test_forced_recomputation_and_a_starved_loader_are_named(device, tigon_profile, inputs):
    profile = tigon_profile(recompute="layer", dataset=inputs / "huge.jsonl", steps=2, **ON_GPU)
    print(profile)
    assert causes(profile)[0] == "starved loader" and "needless checkpointing" in causes(profile)
    assert profile["parts"]["idle"]["seconds"] > 0


@pytest.mark.parametrize("accelerates", [False, True])
def test_the_callback(device, accelerates, tmp_path):
    if torch.cuda.device_count() > 1:
        pytest.skip("Trainer would use DataParallel")
    model = build("qwen3", wide=True).to(device)
    if accelerates:
        tigon.accelerate(model)
    chats = [chat(100 + 50 * seed, seed=seed) for seed in range(4)]
    callbacks = [tigon.ProfileCallback(tmp_path / "p", 2, 2)]
    trainer_for(
        model, chats, tmp_path, callbacks, use_cpu=False, bf16=True, gradient_checkpointing=True
    ).train()
    profile = read_profile(tmp_path / "p")
    print(profile)
    assert_attributed(profile["parts"], ["attention", "mlp", "loss"])
    assert "needless checkpointing" in causes(profile)
