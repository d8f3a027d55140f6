"""What an accelerated model does, and refuses, among the ranks of another trainer."""

import pytest
import torch
from transformers import AttentionInterface

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import chat
from support.families import build
from support.hosts.layouts import padded, without
from support.reference import run_stock
from tigon.models.patch import trainer_ranks

TEXT = [chat(9), chat(5, seed=1)]


@pytest.fixture
def _other_ranks(monkeypatch):
    monkeypatch.setattr(trainer_ranks, "has_other_ranks", lambda: True)


@pytest.mark.usefixtures("_other_ranks")
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_text_alone_gives_a_trained_tower_zero_gradients(family, device):
    model = build(family)
    reference = run_stock(model, TEXT)
    loss, gradients = loss_and_gradients(accelerated(model, device), padded(TEXT, "left"))
    assert not any(
        gradients.pop(f"model.visual.{name}").any() for name, _ in model.model.visual.named_parameters()
    )
    assert_matches(loss, gradients, reference)


@pytest.mark.usefixtures("_other_ranks")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_frozen_tower_runs_for_text_only_if_sharded_and_generation_is_unchanged(is_sharded):
    model, calls = build("qwen3_vl").eval().requires_grad_(False), []
    prompt = without(padded(TEXT, "left"), "labels") | {"max_new_tokens": 4, "do_sample": False}
    expected = model.generate(**prompt)
    if is_sharded:
        model.model.visual.merger.norm.weight.ds_id = 0
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(accelerated(model).generate(**prompt), expected)
    assert len(calls) == is_sharded


@pytest.mark.usefixtures("_other_ranks")
def test_a_trainer_that_gives_embeddings_has_run_the_tower_by_itself():
    model, calls, inputs = accelerated(build("qwen3_5")), [], padded(TEXT)
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    loss = model(**without(inputs, "input_ids"), inputs_embeds=embeddings).loss
    assert not calls
    assert torch.equal(loss, model(**inputs).loss) and calls


@pytest.mark.usefixtures("_other_ranks")
def test_attention_that_another_library_has_replaced_is_refused(monkeypatch):
    model = accelerated(build("llama"))
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", lambda *_: None)
    with pytest.raises(tigon.TigonError, match="has replaced the sdpa attention"):
        model(**padded(TEXT))


def test_a_model_that_zero3_has_already_set_up_is_refused():
    model = build("llama")
    model.model.layers[0].ds_id = 3
    with pytest.raises(tigon.TigonError, match=r"before deepspeed\.initialize"):
        tigon.accelerate(model)


def test_restore_removes_the_zero3_leaf_marks(monkeypatch):
    monkeypatch.setattr(trainer_ranks, "find_spec", lambda name: name == "deepspeed")
    model = accelerated(build("qwen3_vl"))
    blocks = [model.model.language_model.layers[0], model.model.visual.merger]
    assert all(block._z3_leaf for block in blocks) and not tigon.accelerate(model).skipped
    tigon.restore(model)
    assert not any(hasattr(block, "_z3_leaf") or block._forward_pre_hooks for block in blocks)
