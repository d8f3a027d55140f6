"""The last layer leaves out the rows without a label, unless something else reads them."""

import pytest
import torch

from support.accelerated import accelerated, enable_checkpointing, loss_and_gradients, pack
from support.bounds import assert_matches
from support.chats import mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import build
from support.hosts.layouts import padded
from support.reference import run_stock
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.models import stacks
from tigon.models.families import spec_of

LABELS = 4


def few_labels(family):
    return [chat.keeping_labels(LABELS) for chat in mixed_chats(family)]


@pytest.fixture
def rows_computed(monkeypatch):
    """For each pass, how many rows of the last layer's output are not zeros."""
    counts, run_layers = [], stacks._run_layers

    def counting(*arguments):
        output = run_layers(*arguments)
        counts.append(int(output.last_hidden_state.any(1).sum()))
        return output

    monkeypatch.setattr(stacks, "_run_layers", counting)
    return counts


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_moe", "qwen3_5_moe_text"])
@ONE_GPU_PATH
def test_both_doors_compute_only_labelled_rows_and_match_stock(family, rows_computed, device):
    chats = few_labels(family)
    reference = run_stock(build(family), chats)
    model = accelerated(build(family), device)
    enable_checkpointing(model, reentrant=False)
    assert_matches(*loss_and_gradients(model, padded(chats)), reference)

    trains_all = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    step = TrainingStep(
        build(family), StepSettings(precision="fp32", cuda_graphs=False, **trains_all), device
    )
    loss, _ = step.accumulate([pack(chats, step.model.config)])
    assert_matches(loss, step.gradients(), reference)
    assert rows_computed == 2 * [LABELS * len(chats)]


@pytest.mark.parametrize(
    "option", [{"output_hidden_states": True}, {"output_router_logits": True}, {"skip_logits": False}]
)
def test_a_call_that_returns_other_rows_computes_them(option, rows_computed):
    chats = few_labels("qwen3_moe")
    accelerated(build("qwen3_moe"))(**padded(chats), **option)
    assert rows_computed == [sum(map(len, chats))]


@pytest.mark.parametrize(
    "path", ["model", "{text}", "{text}.norm", "{layer}", "{layer}.mlp.down_proj", "lm_head"]
)
def test_a_hook_sees_every_row(path, rows_computed):
    chats, model = few_labels("qwen3_vl"), accelerated(build("qwen3_vl"))
    spec = spec_of(model)
    layer = f"{spec.layers_path}.{len(spec.layers_of(model)) - 1}"
    model.get_submodule(path.format(text=spec.text_path, layer=layer)).register_forward_hook(lambda *_: None)
    model(**padded(chats))
    assert rows_computed == [sum(map(len, chats))]


def test_a_run_with_dropout_keeps_each_row_in_its_place(rows_computed):
    chats = few_labels("llama")
    step = TrainingStep(build("llama"), StepSettings(Lora(dropout=0.5)), torch.device("cpu"))
    step.accumulate([pack(chats, step.model.config)])
    assert rows_computed == [sum(map(len, chats))]


def test_the_plan_counts_what_the_last_layer_leaves_out():
    batch = pack(few_labels("llama"), build("llama").config)
    needed = [
        TrainingStep(build("llama"), StepSettings(deterministic=keeps_all), torch.device("cpu"))
        .plan(batch)
        .needed_bytes
        for keeps_all in (True, False)
    ]
    torch.use_deterministic_algorithms(False)
    assert needed[1] < needed[0]
