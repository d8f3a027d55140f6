"""The cost of a batch follows its tokens, not its number of images."""

import pytest
import torch

from support.accelerated import accelerated, pack
from support.chats import chat, image, video
from support.devices import ONE_GPU_PATH
from support.families import build
from support.hosts.layouts import on, padded
from support.trace import OperatorTrace
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep

SIZES = [image(2 + 2 * (index % 3), 2 + 2 * (index % 5)) for index in range(32)]


@ONE_GPU_PATH
def test_values_read_back_do_not_depend_on_depth_or_images(device):
    def reads(depth, images):
        model = build("qwen3_vl", vision={"depth": depth, "deepstack_visual_indexes": [0]})
        inputs = on(device, padded([chat(2, *SIZES[:images], 5)]))
        accelerated(model, device)
        with OperatorTrace() as trace:
            model(**inputs).loss.backward()
        return trace.calls["aten::_local_scalar_dense"], trace.copies_to_host

    assert len({reads(depth, images) for depth in (2, 8) for images in (1, 32)}) == 1


def test_one_attention_call_a_block_keeps_images_and_frames_apart(device):
    model = accelerated(build("qwen3_vl", wide=True).bfloat16(), device)
    inputs = on(device, padded([chat(2, *SIZES, video(2, 4, 4), 5)]))
    features = []
    model.model.visual.merger.register_forward_hook(lambda *call: features.append(call[2]))
    with OperatorTrace() as trace:
        model(**inputs)
    blocks = len(model.model.visual.blocks) + len(model.model.language_model.layers)
    assert trace.blocks["attention"] == blocks

    inputs["pixel_values"][:4] += 1
    model(**inputs)
    before, after = features
    assert torch.equal(after[1:], before[1:]) and not torch.equal(after[0], before[0])


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(family, gpu_device):
    settings = StepSettings(precision="pure_bf16", freeze_vision_tower=False, cuda_graphs=False)
    step = TrainingStep(build(family, wide=True), settings, gpu_device)

    def activation_bytes(scale):
        batch = pack([chat(100 * scale, image(40, 40 * scale), 1500 * scale)], step.model.config)
        step.run([batch])
        torch.cuda.empty_cache()  # Until then the last input, which two streams used, still counts.
        torch.cuda.reset_peak_memory_stats()
        # Requested bytes, because the allocator rounds large blocks up by more than small ones.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step.run([batch])
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert activation_bytes(10) <= 10 * activation_bytes(1)


@ONE_GPU_PATH
def test_a_frozen_tower_keeps_nothing_for_the_backward_pass(device):
    tower = accelerated(build("qwen3_vl"), device).model.visual
    inputs = on(device, padded([chat(2, *SIZES[:3], 5)]))

    def kept_tensors():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            tower(inputs["pixel_values"], inputs["image_grid_thw"])
        return len(kept)

    assert kept_tensors() > 0
    tower.requires_grad_(False)
    assert kept_tensors() == 0
