"""`additional_target: visual`, which trains the whole vision tower beside the adapters."""

import pytest
import torch

from support.accelerated import pack
from support.bounds import assert_tensors_match
from support.chats import mixed_chats
from support.families import build
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_the_tower_gets_the_gradients_of_full_fine_tuning(family):
    def tower_gradients(method):
        unfrozen = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
        settings = StepSettings(method, precision="fp32", **unfrozen)
        step = TrainingStep(build(family), settings, torch.device("cpu"))
        step.accumulate([pack(mixed_chats(family), step.model.config)])
        assert not step.report.skipped
        gradients = step.gradients().items()
        return {name.replace(".modules_to_save.default", ""): g for name, g in gradients if "visual" in name}

    actual, expected = tower_gradients(Lora(whole_modules=("visual",))), tower_gradients(None)
    assert actual.keys() == expected.keys()
    assert_tensors_match(actual, expected)
