"""What a Liger switch does to a trainer's reference model."""

from transformers import GPT2Config, GPT2LMHeadModel

from support.chats import chat
from support.families import build
from support.hosts.layouts import padded
from tigon.liger.patching import apply_to_reference
from tigon.models.patch.modules import is_patched


def test_a_reference_is_accelerated_and_keeps_its_logits():
    apply_to_reference(model := build("llama"))
    assert is_patched(model) and model.train()(**padded([chat(5)])).logits is not None


def test_with_every_switch_off_it_stays_as_it_is():
    switches = dict.fromkeys(("rope", "rms_norm", "swiglu", "fused_linear_cross_entropy"), False)
    apply_to_reference(model := build("llama"), **switches)
    assert not is_patched(model)


def test_one_of_another_family_is_named_and_left(capsys):
    apply_to_reference(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1)))
    assert "leaves the reference model as it is, because it does not support gpt2" in capsys.readouterr().err
