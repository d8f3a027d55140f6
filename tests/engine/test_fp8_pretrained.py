"""What FP8 does to a pretrained model, whose activations have outliers. docs/fp8.md has these figures."""

from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.bounds import relative_error
from tigon import ops
from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.ops.fp8.state import Fp8State

CPU = torch.device("cpu")


@pytest.mark.slow
def test_loss_and_gradients_stay_close_to_bf16s(pretrained_on_text):
    folder, config, batch = pretrained_on_text(8)

    def results(fp8):
        step = TrainingStep(load_model(Checkpoint(folder), config, CPU), StepSettings(fp8=fp8), CPU)
        return step.accumulate([batch])[0].item(), step.gradients()

    (plain_loss, plain), (loss, in_fp8) = results(False), results(True)
    cosines = {
        name: torch.cosine_similarity(in_fp8[name].flatten(), plain[name].flatten(), 0) for name in plain
    }
    worst, median = torch.stack(list(cosines.values())).quantile(torch.tensor([0, 0.5])).tolist()
    print(batch.labelled, plain_loss, loss, worst, median, cosines["model.norm.weight"])
    assert 0 < abs(loss / plain_loss - 1) < 0.01 and median > 0.95 and worst > 0
    # With the last layer's MLP in FP8, this is 0.13.
    assert cosines["model.norm.weight"] > 0.95


def operands_of_projections(model, batch):
    """Yields each projection's name, input, weight and output's gradient, from transformers' own passes."""
    projections = {module: name for name, module in model.named_modules() if name.endswith("_proj")}
    inputs, gradients = defaultdict(list), defaultdict(list)

    def record(module, arguments, output):
        inputs[module].append(arguments[0][0].detach().bfloat16())
        output.register_hook(lambda gradient: gradients[module].append(gradient[0].bfloat16()))

    for module in projections:
        module.register_forward_hook(record)
    for ids in batch.token_ids.long()[None].split(batch.sample_lengths, 1):
        model(ids, labels=ids).loss.backward()
    for module, name in projections.items():
        x, grad_y = torch.cat(inputs.pop(module)), torch.cat(gradients.pop(module))
        yield name, x, module.weight.detach().bfloat16(), grad_y


@pytest.mark.slow
def test_no_gemm_loses_its_result_to_the_outliers(pretrained_on_text):
    """Each GEMM gets exact operands, so that no earlier layer's rounding hides its own error."""
    folder, config, batch = pretrained_on_text(8)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = {}
    for name, x, weight, grad_y in operands_of_projections(model, batch):
        x32, weight32, grad_y32 = x.float(), weight.float(), grad_y.float()
        y = ops.linear(x.requires_grad_(), [ops.Segment(weight.requires_grad_(), fp8=Fp8State())])
        y.backward(grad_y)
        found[name, "y"] = relative_error(y, x32 @ weight32.T)
        found[name, "grad_x"] = relative_error(x.grad, grad_y32 @ weight32)
        found[name, "grad_weight"] = relative_error(weight.grad, grad_y32.T @ x32)
    worst = max(found, key=found.get)
    print(worst, found[worst])
    assert len(found) == 3 * 7 * config.num_hidden_layers
    assert found[worst] < 0.14, worst  # This is the most that leaves a cosine of 0.99.
