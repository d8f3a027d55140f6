"""Samples that share rows give the losses and gradients of whole samples."""

import random
from dataclasses import replace
from operator import attrgetter, itemgetter

import pytest
import torch

from support.accelerated import samples_of
from support.bounds import assert_tensors_match
from support.chats import Chat, chat, continuing, forking_chats, image
from support.devices import TUNED
from support.families import FAMILIES, MOE, build
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.prefixes import pack_for_training
from tigon.objectives.dpo import Dpo
from tigon.profile.comparison import with_whole_samples

pytestmark = pytest.mark.usefixtures("shares_any_prefix")

CPU = torch.device("cpu")
EVERYTHING = {"precision": "fp32", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}


def results(step, samples, shares):
    batch = pack_for_training(samples, step.model.config, shares)
    assert (batch.rows < batch.tokens) == shares
    loss, _ = step.accumulate([batch])
    gradients = {name: each.clone() for name, each in step.gradients().items()}
    step.optimizer.discard_gradients()
    return gradients | {"loss": loss}


def assert_sharing_changes_nothing(step, samples):
    assert_tensors_match(results(step, samples, True), results(step, samples, False), 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_gradients_of_whole_samples(device, family):
    settings = StepSettings(moe_aux_loss_coef=0.1 * (family in MOE), **EVERYTHING)
    step = TrainingStep(build(family), settings, device)
    assert_sharing_changes_nothing(step, samples_of(forking_chats(family)))


@pytest.mark.parametrize("recompute", ["mlp", "products", "layer"])
def test_recomputed_adapters_and_a_reference_do_too(device, recompute):
    settings = StepSettings(Lora(("all",)), Dpo(), recompute=recompute, **EVERYTHING)
    step = TrainingStep(build("qwen3_5_moe"), settings, device)
    for name, parameter in step.trained.items():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    assert_sharing_changes_nothing(step, samples_of(forking_chats("qwen3_5_moe")))


@pytest.mark.parametrize("seed", range(6))
def test_forests_of_any_shape_do_too(device, seed):
    draw, paths = random.Random(seed), []
    for index in range(6):
        parent = draw.choice(paths) if index and (index == 1 or draw.random() < 0.8) else []
        segment = chat(draw.choice([1, 63, 64, 127, 129]), seed=6 * seed + index)
        paths.append([*parent[: draw.randint(1, 3)], segment])
    samples = samples_of([continuing(*path, chat(2, seed=index)) for index, path in enumerate(paths)])
    samples = [replace(each, weights=torch.rand(len(each.labels))) for each in samples]
    step = TrainingStep(build("qwen3_5_text", num_hidden_layers=2), StepSettings(**EVERYTHING), device)
    assert_sharing_changes_nothing(step, samples)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_text"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.usefixtures("fp8_at_any_size")
def test_sharing_adds_no_error_in_low_precision(gpu_device, family, fp8):
    samples = samples_of(forking_chats(family, text=150))

    def gradient(shares, **settings):
        step = TrainingStep(build(family, wide=True), StepSettings(**EVERYTHING | settings), gpu_device)
        return torch.cat([each.flatten().float() for each in results(step, samples, shares).values()])

    exact = gradient(False)
    shared, whole = ((gradient(each, precision="bf16", fp8=fp8) - exact).norm() for each in (True, False))
    assert shared < 1.5 * whole


def test_equal_pixels_reach_the_tower_once_and_others_are_never_shared():
    page, config = chat(3, image(4, 6), 5), build("qwen3_vl").config
    pixels = page.media["pixel_values"]
    changed = pixels.clone()
    changed[-1, -1] += 1
    media = [{"pixel_values": each} for each in (pixels, pixels.clone(), changed)]
    media.append({"image_grid_thw": torch.tensor([[1, 6, 4]])})
    chats = [replace(page, media=page.media | each).keeping_labels(2) for each in media]
    batch = pack_for_training(samples_of(chats), config)
    assert batch.shared_lengths == (0, len(page) - 3, 4, 4) and batch.frame_lengths == (24,) * 3


def test_a_label_ends_the_shared_prefix_before_its_image():
    page = chat(3, image(4, 6), 5).keeping_labels(0)
    labels = page.labels.clone()
    labels[7] = page.input_ids[7]
    samples = samples_of([Chat(page.input_ids, labels, page.media)] * 2)
    batch = pack_for_training(samples, build("qwen3_vl").config)
    assert batch.shared_lengths == (0, 4) and batch.frame_lengths == (24, 24)


def test_a_profiles_stock_model_gets_the_whole_samples_back():
    samples, config = samples_of(itemgetter(0, 3, 2)(forking_chats("qwen3_vl"))), build("qwen3_vl").config
    whole, restored = (with_whole_samples(pack_for_training(samples, config, each)) for each in (False, True))
    assert restored.boundaries.forest and restored.frame_lengths == whole.frame_lengths
    for read in map(
        attrgetter, ["token_ids", "positions", "targets.rows.index", "patches.pixels", "patches.positions"]
    ):
        assert torch.equal(read(restored), read(whole))


def test_only_samples_of_one_family_share():
    samples = samples_of([chat(9).keeping_labels(1)] * 3)
    assert pack_for_training(samples, build("llama").config, families=[0, 1, 0]).shared_lengths == (0, 0, 7)


@pytest.mark.parametrize(("prefix", "reply", "shares"), [(400, 9, False), (600, 9, True), (600, 4000, False)])
def test_a_prefix_is_shared_only_where_that_pays(monkeypatch, prefix, reply, shares):
    monkeypatch.undo()
    samples = samples_of([continuing(chat(prefix), chat(reply, seed=seed)) for seed in (1, 2)])
    batch = pack_for_training(samples, build("llama").config)
    assert (batch.rows < batch.tokens) == shares


def test_shared_tokens_count_as_trained_but_not_as_work_or_memory():
    step = TrainingStep(build("qwen3_vl"), StepSettings(**EVERYTHING), CPU)
    prompt = chat(3, image(4, 6), 200)
    samples = samples_of([continuing(prompt, chat(2, seed=seed)) for seed in range(4)])
    one, shared, whole = (
        pack_for_training(each, step.model.config, shares)
        for each, shares in ((samples[:1], True), (samples, True), (samples, False))
    )
    assert step.count_flops.work([shared]).tokens == whole.tokens
    assert step.count_flops(one) < step.count_flops(shared) < 1.1 * step.count_flops(one)
    assert step.plan(one).needed_bytes < step.plan(shared).needed_bytes < step.plan(whole).needed_bytes


@pytest.mark.parametrize("device", [TUNED], indirect=True)
@pytest.mark.parametrize("recompute", ["none", "layer"])
def test_the_plan_predicts_the_peak_of_shared_rows(device, recompute):
    settings = StepSettings(Lora(("all",)), precision="pure_bf16", recompute=recompute)
    step = TrainingStep(build("qwen3", wide=True, num_hidden_layers=6), settings, device)
    samples = samples_of([continuing(chat(4000), chat(500, seed=seed)) for seed in range(8)])
    batch = pack_for_training(samples, step.model.config)
    step.run([batch])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step.run([batch])
    assert 0.8 < (torch.cuda.max_memory_allocated() - before) / step.plan(batch).needed_bytes < 1.05
