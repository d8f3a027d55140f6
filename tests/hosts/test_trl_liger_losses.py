"""A release of TRL that hands its head to Liger's losses trains on Tigon's, to the same values."""

from functools import cache

import pytest

from support.hosts.environments import environment
from support.hosts.hosted import assert_patched
from support.hosts.trl_runs import assert_all_on_tigon, assert_same_training, train

pytestmark = pytest.mark.timeout(1200)

EACH_TRAINER = ("sft", "dpo", "grpo")
TRAININGS = (
    *EACH_TRAINER,
    *("sft_padding_free", "sft_packing", "sft_dft", "sft_aux_loss", "sft_lora"),
    *("dpo_text", "dpo_lora", "kto", "grpo_text", "grpo_lora"),
)
# One rank is enough for ZeRO-3 to release the head between the loss and its backward pass.
ZERO3 = {
    "launcher": (
        "torchrun",
        "--nproc-per-node=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
}
# The script's mode, its trainings, and how it is started.
WAYS = {
    "stock": ("stock", TRAININGS, {}),
    "switch": ("switch", TRAININGS, {"tigon": True}),
    "switch beside Liger": ("switch", EACH_TRAINER, {"tigon": True, "liger": True}),
    "by hand": ("hand", EACH_TRAINER, {}),
    # Under ZeRO-3 this release's GRPO cannot train the head, not even with Liger's own loss.
    "ZeRO-3": ("switch", ("dpo_text", "grpo_lora"), {"tigon": True, **ZERO3}),
}
RUNS = [(way, name) for way, (mode, names, _) in WAYS.items() for name in names if mode != "stock"]


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    @cache
    def run(way):
        (mode, names, options), trl = WAYS[way], environment("trl-liger-losses")
        return train(trl, tmp_path_factory.mktemp("trl"), inputs, mode, names, **options)

    return run


@pytest.mark.parametrize(("way", "name"), RUNS)
def test_every_pass_runs_on_tigon_to_the_same_losses(run, way, name):
    (results, output), stock = run(way), run("stock")[0][name]
    assert_patched(output)
    assert_all_on_tigon(results[name], stock)
    assert_same_training(results[name], stock)
