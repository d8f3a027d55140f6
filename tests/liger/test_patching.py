"""Liger's patching functions, on models that exist and on those built afterwards."""

import pytest
import transformers

import tigon
from support.accelerated import loss_and_gradients
from support.bounds import assert_matches
from support.chats import mixed_chats
from support.families import FAMILIES, build
from support.hosts.layouts import padded
from support.reference import mixed_reference
from tigon import liger
from tigon.liger import patching
from tigon.models.patch.modules import is_patched


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(patching, "_printed", set())
    yield
    for spec in patching.SPECS.values():
        if "post_init" in vars(head_class := getattr(transformers, spec.head_class)):
            del head_class.post_init


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_model_those_loaded_afterwards_are_accelerated(family, tmp_path, capsys):
    reference, before = mixed_reference(family), build(family)
    before.save_pretrained(tmp_path)
    getattr(liger, f"apply_liger_kernel_to_{family.removesuffix('_text')}")()
    model = type(before).from_pretrained(tmp_path).train()
    assert is_patched(model) and not is_patched(before)
    assert f"Tigon runs this {family} model" in capsys.readouterr().err
    assert_matches(*loss_and_gradients(model, padded(mixed_chats(family))), reference)


@pytest.mark.parametrize(
    ("switches", "has_logits"),
    [
        ({}, False),
        ({"fused_linear_cross_entropy": False}, True),
        ({"fused_linear_cross_entropy": False, "cross_entropy": True}, True),
    ],
)
def test_logits_come_back_where_the_fused_loss_is_off(switches, has_logits):
    model, inputs = build("llama"), padded(mixed_chats("llama"))
    liger.apply_liger_kernel_to_llama(model=model, **switches)
    tigon.accelerate(model)
    assert (model(**inputs).logits is not None) == has_logits
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference("llama"))


def test_switches_with_no_effect_are_named(capsys):
    patching.apply_to_instance(model := build("llama"), rope=False, geglu=True)
    assert is_patched(model) and "no effect: rope=False, geglu=True" in capsys.readouterr().err


def test_with_every_switch_off_the_model_is_left(capsys):
    liger.apply_liger_kernel_to_llama(False, False, False, False, False, model := build("llama"))
    assert not is_patched(model) and "leaves this model as it is" in capsys.readouterr().err


def test_a_conflict_and_another_family_are_refused():
    with pytest.raises(tigon.TigonError, match="cannot both be True"):
        liger.apply_liger_kernel_to_llama(cross_entropy=True)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    with pytest.raises(tigon.TigonError, match="does not support gpt2"):
        patching.apply_to_instance(model)
