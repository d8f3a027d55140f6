"""A pass changes neither its inputs nor its context, and returns all that it produces."""

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors

from support.accelerated import accelerated, pack
from support.chats import mixed_chats
from support.families import build
from tigon.models.passes import PassContext, PassInputs, PassOutputs, compute_hidden, compute_loss


def test_a_context_is_immutable():
    context = PassContext(label_smoothing=0.1)
    with pytest.raises(AttributeError, match="immutable"):
        context.label_smoothing = 0.2
    with pytest.raises(TypeError, match="smoothing"):
        context.replace(smoothing=0.2)
    assert (context.replace(records_routes=True).label_smoothing, context.records_routes) == (0.1, False)


def test_the_casts_of_fsdp_do_not_reach_into_a_record():
    outputs = PassOutputs(loss=torch.ones(()))
    assert _apply_to_tensors(torch.Tensor.bfloat16, outputs) is outputs


def test_only_moe_layers_return_loads_and_routes():
    model = accelerated(build("qwen3_moe", mlp_only_layers=[0, 2]))
    inputs = PassInputs(pack(mixed_chats("qwen3_moe"), model.config))
    plain = compute_hidden(model, inputs, PassContext())
    routed = compute_hidden(model, inputs, PassContext(needs_router_loads=True, records_routes=True))
    assert not plain.router_loads and not plain.routes and torch.equal(plain.hidden, routed.hidden)
    assert len(routed.router_loads) == 2 and list(routed.routes) == [1, 3]


def test_two_pipeline_stages_give_the_loss_of_one():
    model = accelerated(build("qwen3_vl"))
    inputs = PassInputs(pack(mixed_chats("qwen3_vl"), model.config))
    first = compute_loss(model, inputs, PassContext(layers=slice(0, 2)), 1)
    last = compute_loss(model, inputs.replace(incoming=first.outgoing), PassContext(layers=slice(2, 4)), 1)
    assert first.loss is None and not last.outgoing
    assert torch.equal(last.loss, compute_loss(model, inputs, PassContext(), 1).loss)


class DirectRunner:
    """Takes every stack, as CUDA graphs would, and simply calls its blocks."""

    def __init__(self):
        self.stacks = []

    def wants(self, stack, rows):
        return True

    def run(self, stack, blocks, rows, boundaries, valid_rows=None, dispatched_rows=0):
        self.stacks.append(stack)
        return blocks(rows, boundaries, valid_rows)


def test_a_runner_takes_both_stacks_and_changes_no_output():
    model, runner = accelerated(build("qwen3_vl_moe")), DirectRunner()
    inputs, context = (
        PassInputs(pack(mixed_chats("qwen3_vl_moe"), model.config)),
        PassContext(needs_router_loads=True),
    )
    called, run = (compute_loss(model, inputs, each, 1) for each in (context, context.replace(runner=runner)))
    assert runner.stacks == [model.model.visual.blocks, model.model.language_model.layers]
    assert torch.equal(run.loss, called.loss)
    assert torch.equal(torch.stack(run.router_loads), torch.stack(called.router_loads))
