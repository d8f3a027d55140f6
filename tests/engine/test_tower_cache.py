"""A frozen vision tower sees each frame once in a step."""

import pytest
import torch

from support.accelerated import samples_of
from support.chats import chat, image
from support.devices import ONE_GPU_PATH
from support.families import build
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.generate.requests import GenerationParams, Prompt
from tigon.models import tower_cache
from tigon.models.prefixes import pack_for_training
from tigon.objectives.dpo import Dpo

CPU = torch.device("cpu")
PAGES = [chat(3, image(*sides), 5, seed=seed) for seed, sides in enumerate([(4, 6), (2, 4), (6, 6)])]


def watched_step(device=CPU, reference=None, **settings):
    """Returns a DPO step, and the list that gets the number of patches in each pass of a tower."""
    settings = {
        "precision": "fp32",
        "freeze_vision_tower": True,
        "freeze_multi_modal_projector": False,
    } | settings
    torch.manual_seed(0)
    step = TrainingStep(build("qwen3_vl"), StepSettings(objective=Dpo(), **settings), device, None, reference)
    seen = []
    step.model.model.visual.blocks[0].register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    return step, seen


def pack(step, *pages):
    return pack_for_training(samples_of([PAGES[page] for page in pages]), step.model.config)


@ONE_GPU_PATH
@pytest.mark.parametrize("method", [None, Lora(("all",))], ids=["full", "lora"])
def test_only_unseen_frames_are_computed_and_the_gradients_stay(device, method):
    def run(shares):
        step, seen = watched_step(device, method=method, share_prefixes=shares)
        step.accumulate([pack(step, 0, 0), pack(step, 1, 0, 2, 1), pack(step, 2, 1)])
        return step.gradients(), sum(seen)

    (gradients, patches), (expected, all_patches) = run(True), run(False)
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)
    # A separate reference runs first, on its own copy of the tower.
    assert patches == (24 + 8 + 36 if method else 0) and all_patches >= (2 * 168 if method else 168)


@pytest.mark.parametrize(("frames", "is_view"), [([1, 2], True), ([1], True), ([2, 0], False)])
def test_selected_frames_are_those_packed_alone_and_adjacent_ones_are_not_copied(frames, is_view):
    step, _ = watched_step()
    whole, expected = pack(step, 0, 1, 2).patches, pack(step, *frames).patches
    selected = whole.select(frames)
    for name in ("pixels", "positions", "taps", "weights"):
        assert torch.equal(getattr(selected, name), getattr(expected, name))
    assert (selected.pixels._base is whole.pixels) == is_view


def test_the_update_reads_what_the_rollout_computed():
    step, seen = watched_step(method=Lora(("all",)))
    with step.tower_cache.keeping():
        with step.decoding():
            step.decoder().generate([Prompt(each, (0,)) for each in samples_of(PAGES)], GenerationParams(1))
        step.run([pack(step, 2, 0)])
    step.run([pack(step, 1, 1)])
    assert seen == [24 + 8 + 36, 8]


def test_the_newest_frames_make_room(monkeypatch):
    step, seen = watched_step(method=Lora(("all",)))
    vision = step.model.config.vision_config
    frame_bytes = 4 * vision.hidden_size * len({*vision.deepstack_visual_indexes, vision.depth - 1})
    monkeypatch.setattr(tower_cache, "_MAX_BYTES", 100 * frame_bytes)
    step.accumulate([pack(step, page, page) for page in (0, 1, 2, 0, 1)])
    assert seen == [24, 8, 36, 8]


def test_a_tower_that_trains_always_runs():
    step, seen = watched_step(freeze_vision_tower=False)
    step.accumulate([pack(step, 0, 1)] * 2)
    assert seen == [32, 32]


def test_another_reference_keeps_its_own_features():
    def loss(shares):
        reference = build("qwen3_vl")
        reference.model.visual.pos_embed.weight.data.mul_(30)
        step, _ = watched_step(reference=reference, share_prefixes=shares)
        return step.accumulate([pack_for_training(samples_of(PAGES[:2]), step.model.config)])[0].item()

    assert loss(True) == pytest.approx(loss(False), rel=1e-6)
    assert loss(True) != pytest.approx(torch.tensor(2.0).log().item(), rel=1e-4)
