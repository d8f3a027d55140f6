"""What users add to a model must keep its effect, or be refused."""

import pickle
from functools import wraps
from types import MethodType

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_tensors_match
from support.chats import IGNORED, chat, mixed_chats
from support.families import build
from support.hosts.layouts import padded, without
from support.reference import stock_copy
from tigon.errors import TigonError
from tigon.models.patch import modules
from tigon.models.patch.modules import accept_as_stock
from tigon.models.patch.trainer_ranks import ALWAYS_RUNS


def assert_same_as_stock(model, inputs, customise=lambda model: None, **options):
    stock, ours = stock_copy(model), accelerated(model)
    results = []
    for twin in (ours, stock):
        customise(twin)
        loss, gradients = loss_and_gradients(twin, inputs, **options)
        results.append(gradients | {"loss": torch.as_tensor(loss)})
    assert_tensors_match(*results)


TEXT = padded([chat(9), chat(5)])


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.down_proj",
        "model.layers.0.self_attn.q_norm",
        "model.layers.1.input_layernorm",
        "lm_head",
    ],
)
def test_a_hook_on_a_part_has_its_effect(name):
    def halve(model):
        model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output / 2)

    assert_same_as_stock(build("qwen3"), TEXT, halve)


def test_a_hook_that_could_not_run_is_refused():
    model = accelerated(build("llama"))
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(TigonError, match="mlp has a hook"):
        model(**TEXT)


@pytest.mark.parametrize("name", ["model.language_model.embed_tokens", "model.visual.patch_embed.proj"])
def test_a_hook_may_change_embeddings_in_place(name):
    def double(module, inputs, output):
        assert output._base is None  # or FSDP2's own hook on it would be lost
        output.mul_(2)

    model, inputs = build("qwen3_vl"), padded(mixed_chats("qwen3_vl"))
    table = model.get_submodule(name)
    table.register_forward_hook(double)
    expected, actual = (
        {"gradient": torch.autograd.grad(prepare(model)(**inputs).loss, table.weight)[0]}
        for prepare in (torch.nn.Module.train, accelerated)
    )
    assert_tensors_match(actual, expected)


def test_embedding_noise_leaves_the_media_alone():
    model, inputs = accelerated(build("qwen3_vl")), padded(mixed_chats("qwen3_vl"))
    media = inputs["mm_token_type_ids"] > 0
    clean = model(**inputs, output_hidden_states=True).hidden_states[0]
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.get_input_embeddings().register_forward_hook(neftune_post_forward_hook)
    noisy = model.train()(**inputs, output_hidden_states=True).hidden_states[0]
    assert torch.equal(noisy[media], clean[media]) and not torch.equal(noisy, clean)


@pytest.mark.parametrize("lengths", [(9, 5, 7), (6, 6)])
def test_embedding_noise_is_the_stock_models(lengths):
    model, inputs = build("llama"), padded([chat(length) for length in lengths])
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.get_input_embeddings().register_forward_hook(neftune_post_forward_hook)
    results = []
    for prepare in (torch.nn.Module.train, accelerated):
        torch.manual_seed(0)
        loss = prepare(model)(**inputs).loss
        (gradient,) = torch.autograd.grad(loss, model.get_input_embeddings().weight)
        results.append({"loss": loss, "gradient": gradient})
    assert_tensors_match(*results)


def test_an_end_token_that_also_pads_is_learned():
    end, ids = 7, torch.tensor([[11, 12, 13, 7, 7, 7], [21, 22, 23, 24, 25, 7], [31, 32, 33, 34, 35, 36]])
    labels = ids.clone()
    labels[0, 4:] = IGNORED
    assert_same_as_stock(build("llama"), {"input_ids": ids, "attention_mask": ids != end, "labels": labels})


def test_an_end_token_that_is_masked_between_turns_is_learned():
    end, ids = 7, torch.tensor([[11, 12, 7, 13, 14, 7]])
    labels = torch.tensor([[IGNORED, 12, end, IGNORED, 14, end]])
    assert_same_as_stock(build("llama"), {"input_ids": ids, "attention_mask": ids != end, "labels": labels})


class Doubled(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.loss = 2 * output.loss
        return output


def test_a_subclass_keeps_its_forward():
    model = build("llama")
    expected = 2 * model(**TEXT).loss.item()
    model.__class__ = Doubled
    assert "forward pass of its own" in tigon.accelerate(model).skipped["lm_head"]
    assert model(**TEXT).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_wrapper_under_the_stock_name_keeps_its_effect():
    model = build("llama")
    expected, stock = 2 * model(**TEXT).loss.item(), model.forward

    @wraps(type(model).forward)
    def doubled(self, **inputs):
        return 2 * stock(**inputs).loss

    model.forward = MethodType(doubled, model)
    assert "forward pass of its own" in tigon.accelerate(model).skipped["lm_head"]
    assert model(**TEXT).item() == pytest.approx(expected, rel=1e-5)


def test_the_forward_of_an_accepted_package_is_replaced(monkeypatch):
    monkeypatch.setattr(modules, "_equivalents", {f"{__name__}."})
    model = build("llama")
    expected = model(**TEXT).loss.item()
    model.__class__ = Doubled
    assert "lm_head" not in tigon.accelerate(model).skipped
    assert model(**TEXT).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_tower_that_always_runs_gets_zero_gradients_from_text():
    model = accelerated(build("qwen3_vl"))
    expected = model(**TEXT).loss
    vars(model.model.visual)[ALWAYS_RUNS] = True
    (loss := model(**TEXT).loss).backward()
    assert torch.equal(loss, expected)
    assert all(not weight.grad.any() for weight in model.model.visual.parameters())


def test_a_layer_with_its_own_forward_is_refused():
    model = build("llama")
    model.model.layers[1].forward = lambda hidden, **_: hidden
    with pytest.raises(TigonError, match="LlamaDecoderLayer has a forward pass of its own"):
        tigon.accelerate(model)


@pytest.mark.parametrize("name", ["self_attn", "mlp"])
def test_a_block_with_its_own_forward_is_refused(name):
    model = build("llama")
    getattr(model.model.layers[1], name).forward = lambda hidden, **_: hidden
    with pytest.raises(TigonError, match=f"LlamaDecoderLayer.{name} has a forward pass of its own"):
        tigon.accelerate(model)


def test_a_forward_that_is_accepted_as_stock_is_replaced():
    def forward(*_, **__):
        raise AssertionError("Tigon's did not replace it")

    model = build("llama")
    expected = model(**TEXT).loss.item()
    model.model.forward = model.model.layers[1].mlp.forward = forward
    accept_as_stock(f"{forward.__module__}.{forward.__qualname__}")
    tigon.accelerate(model)
    assert model(**TEXT).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_custom_loss_is_used():
    def customise(model):
        model.loss_function = lambda logits, labels, **_: logits[labels >= 0].square().mean()

    assert_same_as_stock(build("llama"), TEXT, customise)


def test_later_changes_to_depth_and_routing_count():
    def customise(model):
        model.config.num_hidden_layers = 2
        model.model.layers[0].mlp.gate.top_k = model.config.num_experts

    assert_same_as_stock(build("qwen3_moe"), TEXT, customise)


def test_a_resized_head_keeps_the_fused_loss():
    model = accelerated(build("llama"))
    model.resize_token_embeddings(600, mean_resizing=False)
    assert "CrossEntropy" in type(model(**TEXT).loss.grad_fn.next_functions[0][0]).__name__


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_decoding_by_hand_goes_on_from_a_left_padded_prompt(family):
    model, inputs = build(family).eval(), without(padded([chat(9), chat(5)], "left"), "labels")
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def next_logits(model):
        cache = model(**inputs, use_cache=True).past_key_values
        return {"logits": model(torch.tensor([[7], [8]]), attention_mask=mask, past_key_values=cache).logits}

    expected = next_logits(stock_copy(model).eval())
    assert_tensors_match(next_logits(accelerated(model).eval()), expected)


@pytest.mark.parametrize(
    "copy",
    [lambda model: pickle.loads(pickle.dumps(model)), lambda model: torch.compile(model, backend="eager")],
    ids=["pickled", "compiled"],
)
def test_a_copy_still_runs_on_tigon(copy):
    model, inputs = accelerated(build("qwen3_vl_moe")).train(), padded(mixed_chats("qwen3_vl_moe"))
    output = copy(model)(**inputs)
    assert output.logits is None and torch.equal(output.loss, model(**inputs).loss)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": (TEXT["attention_mask"] - 1) * 1e9}, "negative"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 9999])}, "9999"),
        ({"is_causal": False}, "is_causal"),
        ({"input_ids": [[1, 2]]}, "input_ids is a list"),
    ],
)
def test_inputs_that_would_be_misread_are_refused(change, message):
    with pytest.raises(TigonError, match=message):
        accelerated(build("llama"))(**TEXT | change)


def test_replicas_are_refused():
    with pytest.raises(TigonError, match="torchrun"):
        accelerated(build("llama"))._replicate_for_data_parallel()
