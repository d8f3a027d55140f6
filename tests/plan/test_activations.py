"""Recomputation, offloading, and the memory model that chooses them."""

import gc
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from support.accelerated import pack
from support.bounds import assert_tensors_match
from support.chats import chat, long_chats, mixed_chats
from support.devices import ONE_GPU_PATH, TUNED
from support.families import build, make_config
from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.engine import memory as memory_module
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.metrics.flops import Counts
from tigon.models import trace_ranges
from tigon.models.fp8 import marked_modules
from tigon.models.recompute import Recompute
from tigon.ops.library import kernels
from tigon.optim.cpu_offload import OffloadedAdamW
from tigon.plan.activations import HostLink
from tigon.runtime import offload as offload_module
from tigon.runtime.offload import ActivationOffload

LEVELS = ["none", "mlp", "products", "layer"]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(memory_module, "ActivationOffload", partial(ActivationOffload, smallest_bytes=256))
    yield
    torch.use_deterministic_algorithms(False)


def make_step(model, device, **settings):
    defaults = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False, "cuda_graphs": False}
    return TrainingStep(model, StepSettings(**defaults | settings), device)


def gradients(step, chats):
    step.accumulate([pack(part, step.model.config) for part in (chats[:1], chats[1:])])
    return step.gradients()


@pytest.mark.parametrize("offload", ["none", "activations"])
@pytest.mark.parametrize("recompute", LEVELS)
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
@ONE_GPU_PATH
def test_no_setting_changes_a_bit_of_any_gradient(family, recompute, offload, device):
    results = [
        gradients(
            make_step(build(family, wide=True), device, deterministic=True, **settings), long_chats(family)
        )
        for settings in ({"recompute": recompute, "offload": offload}, {})
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recompute", "qkv", "attention"), [("none", 4, 4), ("mlp", 4, 4), ("products", 8, 4), ("layer", 8, 8)]
)
@pytest.mark.parametrize("profiled", [False, True], ids=["whole", "in_parts"])
def test_a_level_recomputes_only_what_it_names(recompute, qkv, attention, profiled, monkeypatch):
    monkeypatch.setattr(trace_ranges, "shown", profiled)
    step = make_step(build("qwen3_moe"), CPU, recompute=recompute)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step.accumulate([pack(mixed_chats("qwen3_moe"), step.model.config)])
    ranges = Counter(event.name for event in profile.events())
    backward_passes = 4
    assert [ranges["norm_linear"] - backward_passes, ranges["softmax attention"]] == [qkv, attention]


@pytest.mark.parametrize(
    ("windows", "have_left"),
    [
        ((1, 1, 1, 1), [True, True, True, False]),
        ((2, 2, 0, 0), [True, True, False, False]),
        ((3, 3, 0, 0), [True, False, False, False]),
    ],
)
def test_offloaded_activations_leave_and_come_back(windows, have_left, monkeypatch):
    monkeypatch.setattr(offload_module, "_PAGE_BYTES", 20)  # A tensor then lies in several pages.
    offload, storages = ActivationOffload(CPU, smallest_bytes=1), []
    x = first = torch.randn(8, requires_grad=True)
    for window in windows:
        with offload.block(window):
            x = x + 1
            storages.append(weakref.ref(x.untyped_storage()))
            x = x.sin()
    assert [storage() is None for storage in storages] == have_left
    x.sum().backward()
    expected = torch.autograd.grad((((((first + 1).sin() + 1).sin() + 1).sin() + 1).sin()).sum(), first)
    assert torch.equal(first.grad, *expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@ONE_GPU_PATH
def test_an_offloaded_optimizer_takes_the_same_steps(precision, device, monkeypatch):
    monkeypatch.setitem(OffloadedAdamW.__init__.__kwdefaults__, "page", 4096)
    weights = []
    for offload in ("all", "none"):
        settings = {"precision": precision, "learning_rate": 1e-2, "weight_decay": 0.1, "deterministic": True}
        step = make_step(build("qwen3_vl_moe"), device, offload=offload, **settings)
        assert step.offloads_optimizer == (offload == "all")
        # The second step has no image, so the tower's state must wait unchanged.
        for chats in (mixed_chats("qwen3_vl_moe"), [chat(9)], mixed_chats("qwen3_vl_moe", 1)):
            step.run([pack(chats, step.model.config)], waits_for_update=False)
        step.wait_for_update()
        weights.append(dict(step.model.named_parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@ONE_GPU_PATH
def test_pure_bf16_learns_with_its_moments_on_the_host(device):
    step = make_step(build("llama"), device, precision="pure_bf16", offload="optimizer", learning_rate=3e-3)
    losses = [step.run([pack(mixed_chats("llama"), step.model.config)]).loss.item() for _ in range(20)]
    assert losses[-1] < losses[0] / 3


def test_a_smaller_budget_recomputes_more_and_then_offloads():
    step = make_step(build("qwen3_vl_moe"), CPU)
    batch = pack(mixed_chats("qwen3_vl_moe"), step.model.config)
    expected = {name: g.clone() for name, g in gradients(step, mixed_chats("qwen3_vl_moe")).items()}
    plans = [step.plan(batch)]
    while plans[-1].fits:
        step.memory.budget = plans[-1].needed_bytes - 1
        plans.append(step.plan(batch))
    spare = [(plan.saves_states, plan.saves_inputs) for plan in plans]
    assert spare == [(True, True), (True, False)] + [(False, False)] * (len(plans) - 2)
    assert not any(plan.levels for plan in plans[:3]) and set(plans[3].levels.values()) == {Recompute.MLP}
    assert [plan.offloads for plan in plans] == sorted(plan.offloads for plan in plans) and plans[-1].offloads

    mixed = max(plans, key=lambda plan: len(set(plan.levels.values())))
    assert len(set(mixed.levels.values())) > 1
    step.memory.budget = mixed.needed_bytes
    assert_tensors_match(
        {n: g / 2 for n, g in gradients(step, mixed_chats("qwen3_vl_moe")).items()}, expected
    )


def link_of(blocks_per_copy):
    """A link that copies what a layer saves while about that many layers compute."""
    return HostLink(40 * blocks_per_copy, 2**30)


def early_offloading_step(family, device, blocks_per_copy, **settings):
    """A step that has memory for 9 of its 12 layers' activations, and a batch for it."""
    step = make_step(build(family, num_hidden_layers=12), device, deterministic=True, **settings)
    batch = pack([chat(64)], step.model.config)
    step.memory.budget = step.plan(batch).needed_bytes - 1  # This leaves out the projections' inputs.
    step.memory.budget = step.plan(batch).needed_bytes * 3 // 4
    step.memory._planner.use_host_link(link_of(blocks_per_copy))
    return step, batch


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
@ONE_GPU_PATH
def test_the_first_layers_offload_in_place_of_recomputing(family, device):
    step, batch = early_offloading_step(family, device, blocks_per_copy=2)
    plan = step.plan(batch)
    assert plan.fits and not plan.levels and plan.early_offload.window > 1
    assert f"the first {plan.early_offload.blocks} layers offload" in str(plan)
    step.accumulate([batch, batch])

    recomputing, _ = early_offloading_step(family, device, blocks_per_copy=2, offload="none")
    assert recomputing.plan(batch).levels and not recomputing.plan(batch).early_offload.blocks
    recomputing.accumulate([batch, batch])
    torch.testing.assert_close(step.gradients(), recomputing.gradients(), rtol=0, atol=0)


def test_a_slower_link_offloads_fewer_layers_and_recomputes_more():
    step, batch = early_offloading_step("llama", CPU, blocks_per_copy=1)
    plans = []
    for blocks_per_copy in (1, 6, 40):
        step.memory._planner.use_host_link(link_of(blocks_per_copy))
        plans.append(step.plan(batch))
    assert all(plan.fits for plan in plans)
    assert plans[0].early_offload.blocks > plans[1].early_offload.blocks > plans[2].early_offload.blocks == 0
    assert 0 == len(plans[0].levels) < len(plans[1].levels) < len(plans[2].levels)


def test_a_host_without_memory_makes_the_first_layers_recompute(monkeypatch):
    step, batch = early_offloading_step("llama", CPU, blocks_per_copy=1)
    assert step.plan(batch).early_offload.blocks
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    assert step.run([batch]).grad_norm.isfinite()
    assert step.plan(batch).levels and not step.plan(batch).early_offload.blocks


def test_blocks_that_the_backward_pass_never_reaches_are_not_planned():
    step = make_step(
        build("qwen3_vl"), CPU, method=LastLayers(2), recompute="layer", freeze_multi_modal_projector=True
    )
    assert list(step.plan(Counts(5, [9], [4])).levels) == list(step.model.model.language_model.layers[2:])


@pytest.mark.parametrize(("budget", "offloads"), [(10**9, False), (10**6, True)])
def test_auto_moves_the_optimizer_only_if_nothing_else_helps(budget, offloads, monkeypatch):
    monkeypatch.setattr(memory_module, "available_memory", lambda device: budget)
    assert make_step(build("llama"), CPU).offloads_optimizer == offloads


def test_state_that_the_host_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(TigonError, match="host has too little memory"):
        make_step(build("llama"), CPU, offload="optimizer")


def test_a_step_that_runs_out_of_memory_starts_again_with_less(monkeypatch):
    chats, calls = mixed_chats("llama"), []
    steps = [make_step(build("llama"), CPU, precision="fp32") for _ in range(2)]
    batches = [pack(part, steps[0].model.config) for part in (chats[:1], chats[1:])]
    expected = steps[0].run(batches)

    def failing_late(*arguments, layer_forward=kernels.layer_forward):
        calls.append(None)
        if len(calls) == 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return layer_forward(*arguments)

    monkeypatch.setattr(kernels, "layer_forward", failing_late)
    with pytest.warns(UserWarning, match="starts again"):
        assert steps[1].run(batches) == expected
    assert steps[1].plan(batches[1]).needed_bytes < steps[0].plan(batches[1]).needed_bytes


def in_recipe(recipe):
    return {"fp8": True, "fp8_recipe": recipe} if recipe else {}


@pytest.mark.parametrize(
    ("recompute", "offload", "fp8"),
    [
        *((level, "none", None) for level in LEVELS),
        *((level, "activations", None) for level in ("mlp", "products", "layer")),
        *((level, "none", recipe) for level in ("none", "layer") for recipe in ("fp8", "mxfp8")),
    ],
)
@pytest.mark.parametrize("family", ["qwen3_moe", "llama", "qwen3_5_moe"])
def test_the_predicted_peak_is_close_to_the_measured_one(family, recompute, offload, fp8, gpu_device):
    shape = {"hidden_size": 512, "num_hidden_layers": 8, "intermediate_size": 2048}
    shape |= {"moe_intermediate_size": 256} if "moe" in family else {}
    shape |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2} if "3_5" in family else {}
    step = make_step(
        build(family, wide=True, **shape), gpu_device, recompute=recompute, offload=offload, **in_recipe(fp8)
    )
    batch = pack([chat(4096)] * 8, step.model.config)
    step.run([batch])  # Libraries take their workspaces.
    assert bool(marked_modules(step.model)) == bool(fp8)
    gc.collect()  # Or earlier tests' tensors may be freed during the step, and hide its peak.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step.run([batch])
    assert 0.8 < (torch.cuda.max_memory_allocated() - before) / step.plan(batch).needed_bytes < 1.05


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3", "qwen3_5_moe_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("fp8", "method", "level"),
    [
        *((None, None, level) for level in LEVELS),
        ("fp8", None, "none"),
        ("mxfp8", None, "none"),
        (None, Lora(rank=20), "none"),
    ],
)
def test_the_blocks_save_what_their_footprints_declare(family, fp8, method, level):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    sizes = {key: size for key, size in sizes.items() if fp8 and hasattr(make_config(family), key)}

    def kept_and_predicted(layers):
        model = build(family, num_hidden_layers=layers, **sizes)
        step = make_step(model, CPU, recompute=level, method=method, **in_recipe(fp8))
        batch, kept = pack([chat(512)], step.model.config), {}

        def note(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            step.accumulate([batch])
        return sum(each.untyped_storage().nbytes() for each in kept.values()), step.plan(batch).needed_bytes

    (kept, predicted), (more_kept, more_predicted) = kept_and_predicted(4), kept_and_predicted(8)
    assert more_predicted - predicted == pytest.approx(more_kept - kept, rel=0.01)


@pytest.mark.parametrize("device", [TUNED], indirect=True)
def test_offloading_reads_nothing_back(device):
    step = make_step(build("qwen3_vl_moe", wide=True), device, offload="all")
    batches = [pack(long_chats("qwen3_vl_moe"), step.model.config).pin_memory()]
    step.run(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step.run(batches, waits_for_update=False) for _ in range(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results[1].loss < results[0].loss
