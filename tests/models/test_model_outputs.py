"""An accelerated model answers stock's arguments with stock's outputs."""

import pytest
import torch

from support.accelerated import accelerated, enable_checkpointing, loss_and_gradients
from support.bounds import assert_matches, assert_tensors_match
from support.chats import IGNORED, chat, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, MARKERS, MOE, build
from support.hosts.layouts import LAYOUTS, on, packed, padded, without
from support.reference import balance_loss, gradients_of, mixed_reference, run_stock, stock_copy

pytestmark = ONE_GPU_PATH

TWO_FAMILIES = pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])


def real_tokens(values, inputs):
    """[batch, length, ...] to [tokens, ...], on the CPU, without the padding."""
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return values.cpu()[mask.cpu() != 0]


def assert_logits_match(output, inputs, family):
    expected = torch.cat(mixed_reference(family).logits)
    assert_tensors_match({"logits": real_tokens(output.logits, inputs)}, {"logits": expected})


@pytest.mark.parametrize("layout", ["left_padded", "numbered_mask", "restarting_positions"])
@pytest.mark.parametrize("family", FAMILIES)
def test_evaluation_gives_loss_and_logits(family, layout, device):
    model = build(family)
    inputs = LAYOUTS[layout](mixed_chats(family), model)
    accelerated(model, device).eval()
    with torch.no_grad():
        output = model(**on(device, inputs))
    assert_logits_match(output, inputs, family)
    assert output.loss.item() == pytest.approx(mixed_reference(family).loss, rel=1e-5)


@pytest.mark.parametrize(
    ("training", "skip_logits", "has_logits"),
    [(True, None, False), (True, False, True), (False, None, True), (False, True, False)],
)
@TWO_FAMILIES
def test_only_training_skips_the_logits_unless_told(family, training, skip_logits, has_logits, device):
    model, inputs = accelerated(build(family), device).train(training), padded(mixed_chats(family))
    output = model(**on(device, inputs), **({} if skip_logits is None else {"skip_logits": skip_logits}))
    output.loss.backward()
    assert_matches(output.loss, gradients_of(model), mixed_reference(family))
    assert (output.logits is not None) == has_logits
    if has_logits:
        assert_logits_match(output, inputs, family)


def test_a_call_without_labels_returns_logits_even_if_told_to_skip_them(device):
    inputs = on(device, padded(mixed_chats("llama")))
    output = accelerated(build("llama"), device).eval()(**without(inputs, "labels"), skip_logits=True)
    assert_logits_match(output, inputs, "llama")


@TWO_FAMILIES
def test_a_trainer_can_compute_its_own_loss_from_the_logits(family, device):
    model, inputs = accelerated(build(family), device), on(device, padded(mixed_chats(family), "left"))
    output = model(**without(inputs, "labels"))
    assert output.loss is None
    loss = torch.nn.functional.cross_entropy(
        output.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    )
    loss.backward()
    assert_matches(loss, gradients_of(model), mixed_reference(family))


@TWO_FAMILIES
def test_training_follows_evaluation_under_inference_mode(family, device):
    model, inputs = accelerated(build(family), device), padded(mixed_chats(family))
    with torch.inference_mode():
        assert_logits_match(model.eval()(**on(device, inputs)), inputs, family)
    assert_matches(*loss_and_gradients(model.train(), inputs), mixed_reference(family))


@pytest.mark.parametrize("kind", ["count", "indices"])
@TWO_FAMILIES
def test_logits_to_keep_selects_columns(family, kind, device):
    model = accelerated(build(family), device).eval()
    inputs = on(device, without(padded(mixed_chats(family), "left"), "labels"))
    from_end = [-3, -2, -1] if kind == "count" else [-9, -2]
    keep = 3 if kind == "count" else torch.tensor(from_end, device=device) + inputs["input_ids"].shape[1]
    expected = torch.stack([logits[from_end] for logits in mixed_reference(family).logits])
    assert_tensors_match({"logits": model(**inputs, logits_to_keep=keep).logits}, {"logits": expected})


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_match_stock(family, device):
    model, inputs = build(family), padded(mixed_chats(family))

    def hidden_states(model):
        states = model(**on(model.device, inputs), output_hidden_states=True).hidden_states
        return {layer: real_tokens(state, inputs) for layer, state in enumerate(states)}

    expected = hidden_states(stock_copy(model))
    assert_tensors_match(hidden_states(accelerated(model, device)), expected)


@TWO_FAMILIES
def test_the_backbone_works_without_the_head(family, device):
    model, inputs = build(family), without(padded(mixed_chats(family)), "labels")
    expected = real_tokens(stock_copy(model).model(**inputs).last_hidden_state, inputs)
    actual = real_tokens(accelerated(model, device).model(**on(device, inputs)).last_hidden_state, inputs)
    assert_tensors_match({"state": actual}, {"state": expected})


@TWO_FAMILIES
def test_embeddings_can_stand_in_for_token_ids(family, device):
    model = build(family)
    inputs = on(device, packed(mixed_chats(family), model))
    inputs["inputs_embeds"] = accelerated(model, device).get_input_embeddings()(inputs.pop("input_ids"))
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference(family))


@TWO_FAMILIES
def test_shifted_labels_take_the_place_of_labels(family, device):
    inputs = padded(mixed_chats(family))
    inputs["shift_labels"] = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
    inputs["labels"] = torch.full_like(inputs["labels"], 3)
    assert_matches(*loss_and_gradients(accelerated(build(family), device), inputs), mixed_reference(family))


@pytest.mark.parametrize("as_tensor", [False, True], ids=["int", "tensor"])
def test_the_loss_is_divided_by_the_trainers_count_of_labels(as_tensor, device):
    chats = mixed_chats("qwen3_vl")
    count = 4 * sum(chat.labelled for chat in chats)
    inputs = padded(chats) | {"num_items_in_batch": torch.tensor(count) if as_tensor else count}
    loss, gradients = loss_and_gradients(accelerated(build("qwen3_vl"), device), inputs)
    assert_matches(4 * loss, {name: 4 * g for name, g in gradients.items()}, mixed_reference("qwen3_vl"))


@TWO_FAMILIES
def test_a_micro_batch_without_labels_adds_nothing(family, device):
    inputs = padded([chat.keeping_labels(0) for chat in mixed_chats(family)])
    loss, gradients = loss_and_gradients(accelerated(build(family), device), inputs, num_items_in_batch=5)
    assert loss.item() == 0
    assert [name for name, gradient in gradients.items() if gradient.any()] == []


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non_reentrant"])
@pytest.mark.parametrize("layout", ["left_padded", "numbered_mask"])
@pytest.mark.parametrize("family", MOE)
def test_the_router_loss_is_transformers_over_the_real_tokens(family, layout, reentrant, device):
    model, chats = build(family, router_aux_loss_coef=0.5), mixed_chats(family)
    expected = []

    def pooled_over_layers(router_logits):
        expected.append(balance_loss(torch.cat(router_logits, dim=1).flatten(0, 1), top_k=2))
        return 0.5 * expected[0]

    reference, inputs = run_stock(model, chats, router_loss=pooled_over_layers), LAYOUTS[layout](chats, model)
    accelerated(model, device)
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    output = model(**on(device, inputs), output_router_logits=True)
    output.loss.backward()
    assert output.aux_loss.item() == pytest.approx(expected[0].item(), rel=1e-5)
    assert_matches(output.loss, gradients_of(model), reference)


@pytest.mark.parametrize("family", MOE)
def test_router_logits_are_those_before_the_softmax(family, device):
    model, inputs = build(family), padded([chat(11, seed=0), chat(11, seed=1)])
    expected = stock_copy(model)(**inputs, output_router_logits=True).router_logits
    actual = accelerated(model, device)(**on(device, inputs), output_router_logits=True).router_logits
    assert_tensors_match(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("family", "use_cache"), [*((family, True) for family in FAMILIES), ("qwen3_vl", False), ("llama", False)]
)
def test_generate_gives_stocks_greedy_tokens(family, use_cache, device):
    model, inputs = build(family).eval(), without(padded(mixed_chats(family), "left"), "labels")

    def generate(model):
        return model.generate(
            **on(model.device, inputs),
            max_new_tokens=6,
            do_sample=False,
            use_cache=use_cache,
            pad_token_id=0,
            suppress_tokens=list(MARKERS),
            output_logits=True,
            return_dict_in_generate=True,
        )

    expected, actual = generate(stock_copy(model)), generate(accelerated(model, device))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_tensors_match(dict(enumerate(actual.logits)), dict(enumerate(expected.logits)))


def test_a_cache_continues_a_prompt_by_several_tokens(device):
    model, whole = build("qwen3").eval(), chat(21)
    expected = run_stock(model, [whole]).logits[0][16:]
    ids = whole.input_ids[None].to(device)
    with torch.no_grad():
        cache = accelerated(model, device)(input_ids=ids[:, :16], use_cache=True).past_key_values
        logits = model(input_ids=ids[:, 16:], past_key_values=cache, use_cache=True).logits[0]
    assert_tensors_match({"logits": logits}, {"logits": expected})
