"""Replaying a step's blocks from CUDA graphs changes nothing but its speed."""

import copy

import pytest
import torch

from support.accelerated import pack
from support.adapted import stir
from support.bounds import assert_tensors_match
from support.chats import chat, image, mixed_chats
from support.families import FAMILIES, MOE, build
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.cuda_graphs import padded_rows
from tigon.engine.step import TrainingStep


def with_and_without_graphs(model, device, **settings):
    """Returns two steps. Their learning rate is 0, so that no rounding builds up between them."""
    defaults = {
        "precision": "fp32",
        "freeze_vision_tower": False,
        "freeze_multi_modal_projector": False,
        "learning_rate": 0.0,
    }
    steps = []
    for graphs in (True, False):
        torch.manual_seed(0)
        steps.append(
            TrainingStep(
                copy.deepcopy(model), StepSettings(**defaults | settings, cuda_graphs=graphs), device
            )
        )
        stir(steps[-1].model)
    return steps


def loss_and_gradients(step, micro_batches):
    loss, _ = step.accumulate([pack(chats, step.model.config) for chats in micro_batches])
    results = {name: gradient.clone() for name, gradient in step.gradients().items()} | {"loss": loss}
    step.run([])
    return results


def test_few_capacities_cover_every_length_with_little_waste():
    capacities = {rows: padded_rows(rows) for rows in range(1, 4097)}
    assert len(set(capacities.values())) == 16
    assert all(rows <= capacity <= max(rows + 127, rows * 1.25) for rows, capacity in capacities.items())


def assert_same_over_changing_batches(family, device, **settings):
    replayed, eager = with_and_without_graphs(build(family), device, **settings)
    for seed in range(4):
        chats = mixed_chats(family, seed)
        micro_batches = [[*chats[seed % 2 :], chat(3 + seed)], [chat(140 + seed)], chats[: 1 + seed % 2]]
        micro_batches = micro_batches[seed % 3 :] + micro_batches[: seed % 3]
        assert_tensors_match(*(loss_and_gradients(step, micro_batches) for step in (replayed, eager)))
    assert 2 <= replayed.memory.graphs.captured <= 7


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_follow_changing_lengths(family, gpu_device):
    assert_same_over_changing_batches(family, gpu_device, moe_aux_loss_coef=0.1 if family in MOE else 0.0)


def test_graphs_with_adapters(gpu_device):
    assert_same_over_changing_batches(
        "qwen3_vl_moe",
        gpu_device,
        method=Lora(("all", "experts", "lm_head"), rank=4, whole_modules=("q_norm", "gate", "norm1")),
    )


def test_each_replay_draws_its_own_dropout(gpu_device):
    step, _ = with_and_without_graphs(build("llama"), gpu_device, method=Lora(dropout=0.5))
    losses = {loss_and_gradients(step, [[chat(40)]])["loss"].item() for _ in range(5)}
    assert step.memory.graphs.captured == 1 and len(losses) == 5


@pytest.mark.parametrize(
    "frozen", [["vision_tower"], ["vision_tower", "multi_modal_projector"], ["language_model"]], ids="+".join
)
def test_graphs_pass_gradients_through_frozen_parts(frozen, gpu_device):
    assert_same_over_changing_batches(
        "qwen3_vl_moe", gpu_device, **{f"freeze_{part}": True for part in frozen}
    )


@pytest.fixture
def restoring_determinism():
    yield
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.mark.usefixtures("restoring_determinism")
@pytest.mark.parametrize("precision", ["bf16", "pure_bf16"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_a_full_capacity_trains_to_the_same_bits(family, precision, gpu_device):
    steps = with_and_without_graphs(
        build(family, wide=True), gpu_device, precision=precision, deterministic=True, learning_rate=1e-3
    )
    for seed in range(3):
        chats = [chat(20, image(16, 16), 170, seed=seed), chat(128, seed=seed)]
        batch = pack(chats, steps[0].model.config).pin_memory()
        assert (batch.tokens, sum(batch.frame_lengths)) == (384, 256)
        torch.cuda.set_sync_debug_mode("error" if seed else "default")
        try:
            results = [step.run([batch, batch]) for step in steps]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert steps[0].memory.graphs.captured == 2
    torch.testing.assert_close(*(step.model.state_dict() for step in steps), rtol=0, atol=0)


def test_without_memory_for_graphs_the_step_says_so_and_goes_on(gpu_device, monkeypatch):
    out_of_memory, eager = with_and_without_graphs(build("llama"), gpu_device)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2**36))
    micro_batches = [mixed_chats("llama")] * 3
    with pytest.warns(UserWarning, match="no memory for more CUDA graphs"):
        results = loss_and_gradients(out_of_memory, micro_batches)
    assert_tensors_match(results, loss_and_gradients(eager, micro_batches))
    assert out_of_memory.memory.graphs.captured == 0
