"""A layer runs as one call in each direction, and is bound again only when its modules change."""

import copy
import weakref

import pytest
import torch

from support.accelerated import accelerated, loss_and_gradients
from support.chats import mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import build
from support.hosts.layouts import padded
from support.trace import OperatorTrace
from tigon.models import layers, trace_ranges

IDS = torch.randint(1, 500, (2, 12), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text"])
@ONE_GPU_PATH
def test_a_whole_layer_is_one_call_and_equals_its_parts(family, device, monkeypatch):
    model, inputs = accelerated(build(family), device), padded(mixed_chats(family))
    with OperatorTrace() as trace:
        whole = copy.deepcopy(loss_and_gradients(model, inputs))
    depth = model.config.num_hidden_layers
    assert (trace.calls["tigon::layer_forward"], trace.calls["tigon::layer_backward"]) == (depth, depth)

    model.zero_grad()
    monkeypatch.setattr(trace_ranges, "shown", True)
    with OperatorTrace() as trace:
        in_parts = loss_and_gradients(model, inputs)
    assert trace.calls["tigon::layer_forward"] > depth
    torch.testing.assert_close(whole, in_parts)


def test_layers_are_bound_again_only_after_a_change(monkeypatch):
    model, bound = accelerated(build("llama", num_hidden_layers=2)), []
    monkeypatch.setattr(layers, "check_text_layer", lambda layer, *_: bound.append(layer))
    first, second = model.model.layers
    for training in (True, False, True, False):
        before = model.train(training)(IDS).logits
    assert bound == [first, second] * 2

    hook = second.mlp.down_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert not torch.allclose(model(IDS).logits, before)
    hook.remove()
    assert torch.equal(model(IDS).logits, before)
    assert bound[4:] == [second]


def test_a_replaced_weight_is_used_and_the_old_one_is_freed():
    model = accelerated(build("llama", num_hidden_layers=1))
    projection = model.model.layers[0].mlp.down_proj
    with torch.no_grad():
        before, old = model(IDS).logits, weakref.ref(projection.weight)
        projection.weight = torch.nn.Parameter(2 * projection.weight)
        assert not torch.allclose(model(IDS).logits, before)
    assert old() is None


def test_a_wrapper_may_keep_anything_as_its_config():
    model = accelerated(build("llama", num_hidden_layers=1))
    mlp, before = model.model.layers[0].mlp, model(IDS).logits
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj)
    mlp.down_proj.config = {"scale": 1}
    torch.testing.assert_close(model(IDS).logits, before)
