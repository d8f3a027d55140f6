"""The structure that makes a step fast, as far as the operators it dispatches show it."""

import pytest
import torch

from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import chat, image, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, MOE, build
from support.hosts.layouts import on, padded
from support.reference import mixed_reference, run_stock
from support.trace import OperatorTrace


def trace_step(model, inputs):
    """Traces a second pass, because the first may build tables."""
    inputs = on(model.device, inputs)
    for _ in range(2):
        model.zero_grad()
        with OperatorTrace() as trace, torch.set_grad_enabled(model.training):
            loss = model(**inputs).loss
            if model.training:
                loss.backward()
    return trace


@pytest.mark.parametrize("family", FAMILIES)
@ONE_GPU_PATH
def test_norms_activations_and_routing_run_in_our_operators(family, device):
    trace = trace_step(accelerated(build(family), device), padded(mixed_chats(family)))
    assert trace.named("tigon::")
    stock = ("aten::rsqrt", "aten::silu", "aten::gelu", "aten::native_layer_norm", "aten::topk")
    assert [name for fragment in stock for name in trace.named(fragment)] == []


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("family", MOE)
def test_the_operators_do_not_depend_on_the_number_of_experts(family, training, device):
    models = (build(family, num_experts=experts, num_hidden_layers=2) for experts in (8, 128))
    few, many = (trace_step(accelerated(m, device).train(training), padded([chat(64)])) for m in models)
    assert few.named("tigon::")
    assert few.calls == many.calls


@ONE_GPU_PATH
def test_the_operators_do_not_depend_on_the_number_of_images(device):
    model = accelerated(build("qwen3_vl"), device)
    traces = (trace_step(model, padded([chat(2, *[image(2, 4)] * count, 5)])) for count in (2, 12))
    few, many = ({name: trace.calls[name] for name in trace.named("tigon::")} for trace in traces)
    assert few
    assert few == many


def test_patch_embedding_is_no_convolution(device):
    model = accelerated(build("qwen3_vl"), device)
    with OperatorTrace() as trace:
        loss, gradients = loss_and_gradients(model, padded(mixed_chats("qwen3_vl")))
    assert trace.named("convolution") + trace.named("conv3d") == []
    assert gradients["model.visual.patch_embed.proj.weight"].shape == (32, 3, 2, 16, 16)
    assert_matches(loss, gradients, mixed_reference("qwen3_vl"))


@pytest.mark.parametrize("head_trains", [True, False], ids=["trainable_head", "frozen_head"])
def test_the_loss_projects_only_labelled_rows(head_trains, device):
    tokens, labelled, vocabulary = 257, 26, 5003
    model, sample = build("qwen3", vocab_size=vocabulary), chat(tokens).keeping_labels(labelled)
    model.lm_head.requires_grad_(head_trains)
    model.get_input_embeddings().requires_grad_(False)  # Its gradient would have the shape of the head's.
    reference = run_stock(model, [sample])
    accelerated(model, device)
    with OperatorTrace() as trace:
        loss, gradients = loss_and_gradients(model, padded([sample]))
    assert_matches(loss, gradients, reference)
    large = {shape for shape in trace.allocated if shape.numel() >= (tokens - 1) * vocabulary}
    assert large == set()
    if not head_trains:
        assert [shape for shape in trace.allocated if shape.numel() == model.lm_head.weight.numel()] == []
