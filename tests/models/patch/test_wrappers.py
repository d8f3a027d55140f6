"""What the accelerate package wraps around a model or its blocks keeps its effect."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import mixed_chats
from support.families import build
from support.hosts.layouts import padded
from support.reference import mixed_reference


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_trainer_can_wrap_and_unwrap_the_forward_pass(accelerator):
    model, inputs = accelerated(build("llama")), padded(mixed_chats("llama"))
    loss = accelerator.prepare(model)(**inputs).loss
    assert loss.item() == pytest.approx(mixed_reference("llama").loss, 1e-2)
    with pytest.raises(tigon.TigonError, match="Unwrap it first"):
        tigon.restore(model)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference("llama"))
    tigon.restore(model)
    assert model(**inputs).logits is not None


def test_a_model_that_was_wrapped_first_gets_the_fused_loss_in_mixed_precision(accelerator):
    inputs = padded(mixed_chats("llama"))
    expected = accelerator.prepare(accelerated(build("llama")))(**inputs).loss
    model = accelerator.prepare(build("llama"))
    assert not tigon.accelerate(model).skipped
    output = model(**inputs)
    assert output.logits is None and torch.equal(output.loss, expected)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference("llama"))
    tigon.restore(model)
    assert model(**inputs).logits is not None


def test_a_refused_model_keeps_its_wrapper(accelerator):
    model = accelerator.prepare(build("llama"))
    model.model.layers[0].forward, wrapped = lambda hidden, **_: hidden, model.forward
    with pytest.raises(tigon.TigonError, match="forward pass of its own"):
        tigon.accelerate(model)
    assert model.forward is wrapped


def saved_values(model, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(**inputs)
    return sum(each.numel() for each in saved if not isinstance(each, torch.nn.Parameter))


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "llama"])
def test_checkpoints_around_a_layers_parts_act_as_one_around_the_layer(family):
    inputs, whole, model = padded(mixed_chats(family)), accelerated(build(family)), accelerated(build(family))
    unchecked = saved_values(model, inputs)
    for layer in [each for each in model.modules() if hasattr(each, "mlp")]:
        for name, part in list(layer.named_children()):
            layer.register_module(name, checkpoint_wrapper(part, preserve_rng_state=False))
    for name, layer in [(name, each) for name, each in whole.named_modules() if hasattr(each, "mlp")]:
        whole.set_submodule(name, checkpoint_wrapper(layer))
    assert saved_values(model, inputs) == saved_values(whole, inputs) < unchecked
    loss, gradients = loss_and_gradients(model, inputs)
    gradients = {name.replace("_checkpoint_wrapped_module.", ""): each for name, each in gradients.items()}
    assert_matches(loss, gradients, mixed_reference(family))
