"""What FP8 does to a pretrained model, whose activations have outliers. docs/fp8.md has these figures."""

import torch

from tigon.train.checkpoint import Checkpoint
from tigon.train.loading import load_model
from tigon.train.step import StepSettings, TrainingStep

CPU = torch.device("cpu")


def test_loss_and_gradients_stay_close_to_bf16s(pretrained_on_text):
    folder, config, batch = pretrained_on_text(8)

    def results(fp8):
        step = TrainingStep(load_model(Checkpoint(folder), config, CPU), StepSettings(fp8=fp8), CPU)
        return step.accumulate([batch])[0].item(), step.gradients()

    (plain_loss, plain), (loss, narrow) = results(False), results(True)
    cosines = [torch.cosine_similarity(narrow[name].flatten(), plain[name].flatten(), 0) for name in plain]
    worst, median = torch.stack(cosines).quantile(torch.tensor([0, 0.5])).tolist()
    print(batch.labelled, plain_loss, loss, worst, median)
    # The worst has no bound: rounding the forward pass alone, under any scales, turns a few gradients far.
    assert 0 < abs(loss / plain_loss - 1) < 0.01 and median > 0.95
