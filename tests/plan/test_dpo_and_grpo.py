"""The plans of DPO and GRPO, with their reference models and rollouts."""

import pytest

from support.plans import LLAMA_1B, MOE_30B, VL_8B, ask, best

GIB = 2**30
GRPO = {
    "stage": "grpo",
    "reward_function": "format",
    "cutoff_len": 1024,
    "num_generations": 5,
    "global_batch_size": 16,
}


@pytest.mark.parametrize(
    ("plain", "compared"),
    [({"stage": "dpo", "pref_loss": "simpo"}, {"pref_loss": "sigmoid"}), (GRPO, {"kl_loss_coef": 0.01})],
    ids=["dpo", "grpo"],
)
def test_a_reference_costs_its_weights_and_a_forward_pass(plain, compared):
    alone, beside = (best(LLAMA_1B, micro_batch_size=1, **keys) for keys in (plain, plain | compared))
    assert beside.bytes["weights"] == pytest.approx(2 * alone.bytes["weights"])
    assert beside.seconds["attention"] == pytest.approx(4 / 3 * alone.seconds["attention"])


def test_rollouts_take_longer_with_more_tokens_and_with_fewer_rows():
    usual, longer, narrow = (
        best(LLAMA_1B, **GRPO | keys).seconds["rollouts"]
        for keys in ({}, {"max_new_tokens": 1024}, {"rollout_batch_size": 8})
    )
    assert 2 * usual < 1.1 * longer and 3 * usual < narrow
    assert best(LLAMA_1B).seconds["rollouts"] == 0


def test_every_update_is_counted():
    once, often = (
        best(LLAMA_1B, micro_batch_size=5, **GRPO | keys).seconds
        for keys in ({}, {"num_mini_batches": 2, "num_iterations": 3})
    )
    assert (
        often["optimizer"] == pytest.approx(6 * once["optimizer"]) and often["rollouts"] == once["rollouts"]
    )
    assert often["attention"] > 3 * once["attention"]


def test_the_whole_30b_with_its_reference_fits_eight_gpus_by_spreading_experts():
    options = ask(
        MOE_30B, 8, top=8, **GRPO | {"global_batch_size": 512, "max_new_tokens": 2048, "kl_loss_coef": 0.01}
    ).options
    assert all(each.choice.fits and each.layout.pipeline == each.layout.tensor == 1 for each in options)
    assert options[0].layout.expert == 8 and options[0].choice.bytes["cache"] > 10 * GIB


def test_a_model_that_trains_sharded_but_cannot_be_gathered_does_not_fit():
    keys = {"gpus": 64, "gpu": "rtx-4090", "cutoff_len": 1024, "global_batch_size": 64}
    assert best("Qwen/Qwen3-VL-32B", **keys).fits
    assert not best("Qwen/Qwen3-VL-32B", **GRPO | keys).fits
    assert best(VL_8B, **GRPO | keys).fits


def test_long_rollouts_do_not_make_the_update_recompute():
    choice = best(
        MOE_30B, **GRPO | {"cutoff_len": 320, "finetuning_type": "lora", "lora_target": "q_proj,v_proj"}
    )
    assert choice.fits and not choice.offloads_activations
    assert choice.seconds["recompute"] < 0.1 * (choice.step_seconds - choice.seconds["rollouts"])
