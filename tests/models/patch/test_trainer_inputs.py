"""What trainers pass to a model and read from it, beyond transformers' own arguments."""

import pickle
from itertools import pairwise

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import pad
from transformers.masking_utils import create_causal_mask

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches, assert_tensors_match
from support.chats import IGNORED, chat, image, mixed_chats
from support.families import build
from support.hosts.layouts import numbered, on, one_row, packed, padded, without
from support.reference import Reference, gradients_of, mixed_reference, run_stock, stock_copy

FAMILIES = pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "llama"])


def block_mask(numbers):
    same = (numbers[:, :, None] == numbers[:, None, :]) & (numbers > 0)[:, None, :]
    return same.tril()[:, None]


def additive(mask):
    return torch.where(mask, 0.0, torch.finfo(torch.float32).min)


def reference_for(model, chats, loss_of):
    """`loss_of` takes the stock model's logits for all the chats, end to end."""
    twin = stock_copy(model)
    logits = torch.cat([twin(**without(one_row([each]), "labels")).logits[0] for each in chats])
    (loss := loss_of(logits)).backward()
    return Reference(loss.item(), gradients_of(twin), [logits.detach()], None)


@pytest.mark.parametrize("form", [additive, torch.Tensor.bool, torch.Tensor.long])
@FAMILIES
def test_a_4d_mask_marks_samples_and_padding(family, form, device):
    inputs = numbered(mixed_chats(family))
    inputs["attention_mask"] = form(block_mask(inputs["attention_mask"]))
    assert_matches(*loss_and_gradients(accelerated(build(family), device), inputs), mixed_reference(family))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sees_everything", [False, True])
def test_transformers_own_4d_mask_is_understood(side, sees_everything):
    model, inputs = build("llama"), padded(mixed_chats("llama"), side)
    model.set_attn_implementation("eager")
    embeds = model.get_input_embeddings()(inputs["input_ids"])
    mask = create_causal_mask(model.config, embeds, inputs["attention_mask"], past_key_values=None)
    mask = mask * (mask == 0).any(-1, keepdim=True) if sees_everything else mask
    result = loss_and_gradients(accelerated(model), inputs | {"attention_mask": mask})
    assert_matches(*result, mixed_reference("llama"))


@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(6, 6, dtype=torch.bool),
        torch.ones(6, 6).tril().triu(-2).bool(),
        torch.ones(6, 6).tril(),
        block_mask(torch.tensor([[1, 1, 2, 2, 1, 1]]))[0, 0],
        torch.ones(6, 6).tril().bool().index_fill(1, torch.tensor([0, 1, 2]), True),
        additive(torch.ones(6, 6).tril().bool()) - torch.eye(6).roll(-1, 1).tril(),
    ],
    ids=["both ways", "window", "ones as floats", "interleaved", "prefix", "bias"],
)
def test_any_other_4d_mask_is_refused(mask):
    with pytest.raises(tigon.TigonError, match="must be causal within samples"):
        accelerated(build("llama"))(torch.ones(1, 6, dtype=torch.int64), attention_mask=mask[None, None])


def test_a_first_row_of_positions_that_repeats_time_still_marks_samples():
    model, chats = build("qwen3_vl_moe"), mixed_chats("qwen3_vl_moe")
    inputs = packed(chats, model)
    inputs["position_ids"][0] = inputs["position_ids"][1]
    assert_matches(*loss_and_gradients(accelerated(model), inputs), mixed_reference("qwen3_vl_moe"))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_masked_image_adds_nothing_and_the_tower_gets_zero_gradients(family, side, device):
    model, text, stand_in = build(family), chat(9), chat(image(2, 2))
    inputs = one_row([stand_in, text] if side == "left" else [text, stand_in])
    mask = pad(torch.ones(1, len(text)), (len(stand_in), 0) if side == "left" else (0, len(stand_in)))
    inputs |= {"attention_mask": mask.long(), "labels": inputs["labels"].masked_fill(mask == 0, IGNORED)}
    reference = run_stock(model, [text])
    loss, gradients = loss_and_gradients(accelerated(model, device), inputs)
    tower = {name: gradients.pop(name) for name, _ in model.named_parameters() if ".visual." in name}
    assert tower and not any(gradient.any() for gradient in tower.values())
    assert_matches(loss, gradients, reference)


@FAMILIES
def test_labels_cut_to_a_mask_of_kept_logits(family, device):
    model = build(family)
    inputs = packed(mixed_chats(family), model)
    is_labelled = inputs["labels"][0] != IGNORED
    is_labelled[0] = False
    cut = {"labels": pad(inputs["labels"][:, is_labelled], (1, 0), value=IGNORED)}
    cut["logits_to_keep"] = pad(is_labelled[1:], (0, 1), value=True)
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs | cut), mixed_reference(family))
    logits = model(**on(device, inputs | cut), skip_logits=False).logits
    expected = torch.cat(mixed_reference(family).logits)[cut["logits_to_keep"]]
    torch.testing.assert_close(logits[0].double().cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
def test_labels_cut_to_a_number_of_kept_logits(key):
    model, inputs = build("llama"), padded([chat(12), chat(9, seed=1)], "left")
    labels = inputs.pop("labels")[:, -5:]
    expected = stock_copy(model)(**inputs, labels=labels, logits_to_keep=5).loss.item()
    given = labels if key == "labels" else pad(labels[:, 1:], (0, 1), value=IGNORED)
    assert accelerated(model)(**inputs, **{key: given}, logits_to_keep=5).loss.item() == pytest.approx(
        expected
    )
    with pytest.raises(tigon.TigonError, match=r"\[2, 4\] as logits_to_keep"):
        model(**inputs, **{key: given}, logits_to_keep=4)


@FAMILIES
def test_token_accuracy_and_scaling_need_no_logits(family, device):
    model, chats = build(family), mixed_chats(family)
    predicted = torch.cat(mixed_reference(family).logits).argmax(-1)
    shifted = torch.cat([pad(each.labels[1:], (0, 1), value=IGNORED) for each in chats])
    rows = (shifted != IGNORED).nonzero()[:, 0]
    shifted[rows[::3]] = predicted[rows[::3]]

    def scaled_loss(logits):
        log_probs = logits.log_softmax(-1)[rows, shifted[rows]]
        return -(log_probs.detach().exp() * log_probs).sum() / 100

    reference = reference_for(model, chats, scaled_loss)
    inputs = without(packed(chats, model), "labels") | {
        "shift_labels": shifted[None],
        "num_items_in_batch": 100,
    }
    output = accelerated(model, device)(
        **on(device, inputs), return_token_accuracy=True, use_token_scaling=True
    )
    output.loss.backward()
    assert output.logits is None
    assert output.token_accuracy.item() == pytest.approx((predicted == shifted).sum().item() / len(rows))
    assert_matches(output.loss.detach(), gradients_of(model), reference)


@pytest.mark.parametrize("head", ["fused", "called"])
@FAMILIES
def test_a_temperature_gives_log_probs_and_entropy(family, head, device):
    model, chats = build(family), mixed_chats(family)
    inputs = without(packed(chats, model), "labels")
    following = inputs["input_ids"].roll(-1, 1)[0]
    weights = torch.randn(2, len(following), generator=torch.Generator().manual_seed(0)) + 1

    def scores(logits):
        every = (logits / 0.7).log_softmax(-1)
        return torch.stack([every.gather(1, following[:, None])[:, 0], -(every.exp() * every).sum(1)])

    reference = reference_for(model, chats, lambda logits: (scores(logits) * weights).abs().mean())
    if head == "called":
        model.lm_head.register_forward_hook(lambda *_: None)
    output = accelerated(model, device)(**on(device, inputs), temperature=0.7, return_dict=True)
    found = torch.cat([output.log_probs, output.entropy]).cpu()
    torch.testing.assert_close(found.double(), scores(reference.logits[0]), rtol=0, atol=1e-4)
    (loss := (found * weights).abs().mean()).backward()
    assert output.logits is None and output.loss is None
    assert_matches(loss.detach(), gradients_of(model), reference)


def test_padding_scores_zero_and_a_bad_temperature_is_refused():
    model, inputs = accelerated(build("llama")), without(padded([chat(7), chat(4)]), "labels")
    output = model.eval()(**inputs, temperature=1.0)
    assert torch.equal(output.entropy > 0, inputs["attention_mask"] > 0) and output.logits is None
    for temperature in (0, float("nan"), torch.ones(2)):
        with pytest.raises(tigon.TigonError, match="one number above 0"):
            model(**inputs, temperature=temperature)
    with pytest.raises(tigon.TigonError, match="temperature needs the fused loss"):
        model(**inputs, temperature=1.0, output_attentions=True)


@FAMILIES
def test_restore_leaves_the_stock_model(family):
    model, inputs = build(family), padded(mixed_chats(family))
    before, expected = [set(vars(module)) for module in model.modules()], model(**inputs).logits
    tigon.restore(accelerated(model))
    assert torch.equal(model(**inputs).logits, expected)
    assert [set(vars(module)) for module in model.modules()] == before
    tigon.restore(model)
    assert_matches(*loss_and_gradients(accelerated(model), inputs), mixed_reference(family))


def test_restore_reaches_through_peft_and_a_copy():
    model = pickle.loads(pickle.dumps(accelerated(build("llama"))))
    adapted, inputs = get_peft_model(model, LoraConfig(target_modules=["q_proj"])), padded([chat(7)])
    assert adapted(**inputs).logits is None
    tigon.restore(adapted)
    assert adapted(**inputs).logits is not None


def test_gradients_of_q_k_and_v_share_a_buffer_and_accumulate_separately(device):
    model, inputs = accelerated(build("llama"), device), on(device, padded(mixed_chats("llama")))
    attention = model.model.layers[0].self_attn
    weights = [getattr(attention, f"{name}_proj").weight for name in "qkv"]
    model(**inputs).loss.backward()
    for left, right in pairwise(weight.grad for weight in weights):
        assert left.data_ptr() + left.nbytes == right.data_ptr()
    once = [weight.grad.clone() for weight in weights]
    weights[1].grad = None
    model(**inputs).loss.backward()
    for weight, gradient, passes in zip(weights, once, (2, 1, 2), strict=True):
        assert_tensors_match({"weight": weight.grad}, {"weight": passes * gradient})
