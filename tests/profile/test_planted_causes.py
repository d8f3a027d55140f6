"""Each run differs from a healthy one in one way, and the profile names that and nothing else."""

import pytest

from support.profiles import EXPERTS, LAYERS, TOP_K, UNLABELLED, causes

pytestmark = pytest.mark.timed


def test_a_healthy_run_has_no_finding(tigon_profile):
    profile = tigon_profile()
    parts = profile["parts"]
    assert causes(profile) == []
    assert profile["step_seconds"] == pytest.approx(sum(profile["steps"]) / 3)
    for name in ("vision", "attention", "experts", "loss", "optimizer"):
        assert parts[name]["seconds"] > 0 and parts[name]["limit_seconds"] > 0
    # The tower is frozen, so only its merger has a backward pass.
    assert all(
        parts[name]["seconds"] > 1.5 * parts[name]["forward_seconds"] for name in ("attention", "experts")
    )
    assert parts["mlp"]["seconds"] == 0 == sum(part["repeated_seconds"] for part in parts.values())
    memory = profile["memory"]["parts"]
    assert memory["optimizer state"] == pytest.approx(2 * memory["gradients"], rel=0.01)
    assert memory["weights"] > memory["gradients"] and memory["in use by experts"] > 0
    # All three steps were traced.
    rows = (LAYERS - 1) * [profile["tokens_per_step"]] + [profile["tokens_per_step"] - 4 * UNLABELLED]
    assert [(len(load), sum(load)) for load in profile["expert_load"].values()] == [
        (EXPERTS, pytest.approx(3 * TOP_K * each)) for each in rows
    ]


def test_a_starved_loader(tigon_profile, inputs):
    profile = tigon_profile(dataset=inputs / "huge.jsonl", steps=2)
    assert causes(profile) == ["starved loader"]
    assert "dataloader_num_workers" in profile["findings"][0]["change"]


@pytest.mark.parametrize(
    ("setting", "change"),
    [
        ({"gradient_checkpointing": True}, "Set gradient_checkpointing: false."),
        ({"recompute": "layer"}, "Set recompute: auto."),
    ],
)
def test_needless_checkpointing(tigon_profile, setting, change):
    profile = tigon_profile(**setting)
    assert causes(profile) == ["needless checkpointing"]
    (finding,) = profile["findings"]
    assert (finding["title"], finding["change"]) == ("Checkpointing is on and not needed", change)
    assert 1.03 < finding["estimated_speedup"] < 2


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_tiny_batch(tigon_profile, inputs, accumulation):
    profile = tigon_profile(
        dataset=inputs / "short.jsonl",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
    )
    assert causes(profile) == ["tiny batch"]
    assert profile["batches"]["tokens"] < 32 and profile["findings"][0]["estimated_speedup"] > 1
    assert "per_device_train_batch_size" in profile["findings"][0]["change"]


def test_skewed_routing(tigon_profile, inputs):
    profile = tigon_profile(model_name_or_path=inputs / "collapsed")
    assert causes(profile) == ["skewed routing"]
    assert f"in effect {TOP_K:.1f} of its {EXPERTS} experts" in profile["findings"][0]["evidence"]
    assert profile["findings"][0]["estimated_speedup"] == 1, "one device has all the experts"
