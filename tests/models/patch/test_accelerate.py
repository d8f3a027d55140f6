"""What `tigon.accelerate` changes, what it leaves alone, and what it reports."""

import copy
import inspect

import pytest
import torch
from torch import nn

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, build
from support.hosts.layouts import padded
from support.reference import mixed_reference, run_stock
from support.trace import OperatorTrace
from tigon.models.families import checked_spec
from tigon.models.patch.report import describe


def our_operators(model, family):
    with OperatorTrace() as trace:
        model(**padded(mixed_chats(family)))
    return trace.named("tigon::")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_prints_what_was_replaced(family):
    report = tigon.accelerate(build(family))
    assert report.replaced
    assert report.skipped == {}
    assert [part for part in report.replaced if part not in str(report)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_classes_parameters_and_state_dict_stay_as_they_were(family):
    model = build(family, tied=True)
    classes = {name: type(module) for name, module in model.named_modules()}
    identities = {name: id(parameter) for name, parameter in model.named_parameters()}
    state = copy.deepcopy(model.state_dict())
    loss_and_gradients(accelerated(model), padded(mixed_chats(family)))
    assert {name: type(module) for name, module in model.named_modules()} == classes
    assert {name: id(parameter) for name, parameter in model.named_parameters()} == identities
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_instances_stay_stock(family):
    earlier, model, later = build(family), accelerated(build(family)), build(family)
    assert our_operators(model, family)
    assert our_operators(earlier, family) == our_operators(later, family) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_forward_names_stocks_arguments(family):
    """Trainer picks data set columns, and `generate` its inputs, by reading the signature."""
    model = build(family)
    names = inspect.signature(model.forward).parameters.keys()
    assert names - inspect.signature(accelerated(model).forward).parameters.keys() <= {"kwargs"}


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_accelerating_twice_is_harmless(family):
    model = build(family)
    first, second = tigon.accelerate(model), tigon.accelerate(model)
    assert (second.replaced, second.skipped) == (first.replaced, first.skipped)
    assert_matches(*loss_and_gradients(model, padded(mixed_chats(family))), mixed_reference(family))


def test_a_deep_copy_runs_on_its_own_weights():
    original = accelerated(build("qwen3_vl_moe"))
    twin = copy.deepcopy(original)
    for parameter in original.parameters():
        parameter.detach().zero_()
    inputs = padded(mixed_chats("qwen3_vl_moe"))
    assert_matches(*loss_and_gradients(twin, inputs), mixed_reference("qwen3_vl_moe"))


@ONE_GPU_PATH
def test_parameters_replaced_after_a_step_are_the_ones_used(device):
    model, inputs = build("qwen3_vl_moe"), padded(mixed_chats("qwen3_vl_moe"))
    weights = {name: weight.to(device, copy=True) for name, weight in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.detach().mul_(0.5)
    loss_and_gradients(accelerated(model, device), inputs)
    model.load_state_dict(weights, assign=True)
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference("qwen3_vl_moe"))


class Adapter(nn.Module):
    """Shows its base layer's weight and bias, as adapter libraries do."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, base.out_features))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) * self.gain


class HalvedLinear(nn.Linear):
    """Passes for an `nn.Linear`, as quantised layers do."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=base.bias is not None)
        self.load_state_dict(base.state_dict())

    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize(
    ("wrapper", "path"),
    [
        (Adapter, "model.language_model.layers.1.self_attn.k_proj"),
        (HalvedLinear, "model.language_model.layers.1.self_attn.q_proj"),
        (Adapter, "model.language_model.layers.0.self_attn.o_proj"),
        (HalvedLinear, "model.language_model.layers.2.mlp.up_proj"),
        (Adapter, "model.language_model.layers.3.mlp.down_proj"),
        (Adapter, "model.visual.blocks.1.attn.qkv"),
        (HalvedLinear, "model.visual.blocks.2.mlp.linear_fc2"),
        (Adapter, "model.visual.merger.linear_fc1"),
        (Adapter, "lm_head"),
    ],
)
@ONE_GPU_PATH
def test_an_unknown_wrapper_is_called_and_reported(wrapper, path, device):
    model, chats = build("qwen3_vl"), mixed_chats("qwen3_vl")
    model.set_submodule(path, wrapper(model.get_submodule(path)))
    reference = run_stock(model, chats)
    report = tigon.accelerate(model.to(device))
    assert_matches(*loss_and_gradients(model, padded(chats)), reference)
    assert path.rpartition(".")[2] in str(report.skipped)
    assert [part for part in report.skipped if part not in str(report)] == []


def test_hooks_on_layers_fire_and_leave_the_kernels_on():
    model, fired = build("qwen3_vl_moe"), []
    layers = [*model.model.visual.blocks, *model.model.language_model.layers]
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, arguments: fired.append(module))
    assert tigon.accelerate(model).skipped == {}
    assert our_operators(model, "qwen3_vl_moe")
    assert fired == layers  # Once each: images and video go through the tower together.


def test_a_report_can_be_for_the_device_that_the_model_will_run_on():
    model = build("llama").to("meta")
    assert "moved to" in tigon.accelerate(model).kernels
    assert describe(model, checked_spec(model.config), torch.device("cpu")).kernels.startswith("CPU kernels")
