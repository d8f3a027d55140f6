"""The loss that quantising costs a pretrained model. docs/quantizing.md has these figures."""

import pytest
import torch

from tigon.checkpoint.quantize import load_base
from tigon.checkpoint.reader import Checkpoint
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep

CPU = torch.device("cpu")


@pytest.mark.slow
def test_eight_bits_cost_almost_nothing_and_four_a_little(pretrained_on_text):
    folder, config, batch = pretrained_on_text(32)

    def loss(bits):
        model = load_base(Checkpoint(folder), config, CPU, bits, ())
        step = TrainingStep(model, StepSettings(method=Lora(), precision="fp32"), CPU)
        return step.evaluate([[batch]])["eval_loss"]

    plain, eight, four = losses = [loss(bits) for bits in (None, 8, 4)]
    print(batch.labelled, losses)
    assert eight == pytest.approx(plain, rel=0.002) and plain < four < 1.1 * plain
