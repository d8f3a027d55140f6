"""In fp32, the loss and every gradient are those of stock transformers, run one sample at a time in fp64."""

import pytest
import torch

from support.accelerated import accelerated, enable_checkpointing, loss_and_gradients
from support.bounds import assert_matches, assert_tensors_match
from support.chats import FIRST_TOKEN, IGNORED, chat, image, long_chats, mixed_chats, video
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, MULTIMODAL, build
from support.hosts.layouts import LAYOUTS, on, one_row, packed, padded, without
from support.reference import mixed_reference, run_stock, wide_model, wide_reference


def check_against_stock(model, chats, device):
    reference, inputs = run_stock(model, chats), packed(chats, model)
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), reference)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_batch_layout_matches_separate_samples(family, layout, device):
    model = build(family)
    inputs = LAYOUTS[layout](mixed_chats(family), model)
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), mixed_reference(family))


@pytest.mark.parametrize("layout", ["right_padded", "restarting_positions"])
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non_reentrant"])
@pytest.mark.parametrize("family", FAMILIES)
@ONE_GPU_PATH
def test_checkpointing_changes_no_gradient(family, reentrant, layout, device):
    model = build(family)
    inputs = LAYOUTS[layout](mixed_chats(family), model)
    enable_checkpointing(accelerated(model, device), reentrant)
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_head_sizes_of_released_models_match(family, device):
    model = wide_model(family, torch.bfloat16)
    inputs, reference = packed(long_chats(family), model), wide_reference(family, torch.bfloat16)
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), reference)


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


_LLAMA3 = _rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128
)
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=128) | {"max_position_embeddings": 512}
VARIANTS = {
    **{f"{family}-tied": (family, {"tied": True}) for family in FAMILIES},
    "llama-linear_rope": ("llama", _rope("linear", factor=4.0)),
    "llama-llama3_rope": ("llama", _LLAMA3),
    "llama-yarn_rope": ("llama", _YARN),
    "qwen3-yarn_rope": ("qwen3", _YARN),
    "qwen3_vl-yarn_rope": ("qwen3_vl", _YARN),
    "llama-attention_bias": ("llama", {"attention_bias": True}),
    "llama-mlp_bias": ("llama", {"mlp_bias": True}),
    "qwen3-attention_bias": ("qwen3", {"attention_bias": True}),
    "llama-geglu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "llama-large_epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "qwen3-large_epsilon": ("qwen3", {"rms_norm_eps": 0.1}),
    "llama-ungrouped_heads": ("llama", {"num_key_value_heads": 4}),
    "qwen3-one_wide_kv_head": ("qwen3", {"num_key_value_heads": 1, "head_dim": 48}),
    "llama-odd_vocabulary": ("llama", {"vocab_size": 1003}),
    "llama-padding_row_gets_no_gradient": ("llama", {"pad_token_id": FIRST_TOKEN}),
    "qwen3_moe-dense_layers": ("qwen3_moe", {"mlp_only_layers": [0, 2]}),
    "qwen3_moe-unnormalised_routing": ("qwen3_moe", {"norm_topk_prob": False}),
    "qwen3_moe-unused_experts": ("qwen3_moe", {"num_experts": 128, "num_hidden_layers": 1}),
    "qwen3_vl-vision_head_of_24": ("qwen3_vl", {"vision": {"hidden_size": 48}}),
    "qwen3_vl-renamed_tower": ("qwen3_vl", {"vision": {"model_type": "converted"}}),
    "qwen3_5_moe-yarn_rope": ("qwen3_5_moe", _YARN),
    "qwen3_vl-spaced_deepstack": ("qwen3_vl", {"vision": {"deepstack_visual_indexes": [1, 3]}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants_match(variant, device):
    family, options = VARIANTS[variant]
    check_against_stock(build(family, **options), mixed_chats(family), device)


MEDIA = {
    "none": [(9,), (14,)],
    "images_only": [(1, image(2, 2), image(12, 2), 5), (2, image(2, 14), 4)],
    "videos_around_an_image": [(2, video(2, 4, 4), 1, image(4, 6), 5), (1, video(3, 4, 4), 6)],
    "video_only": [(2, video(3, 2, 6), 7)],
}


@pytest.mark.parametrize("media", MEDIA)
def test_any_mix_of_media_matches(media, device):
    chats = [chat(*parts, seed=seed) for seed, parts in enumerate(MEDIA[media])]
    model = build("qwen3_vl")
    reference = run_stock(model, chats)
    loss, gradients = loss_and_gradients(accelerated(model, device), padded(chats))
    reached = {name: g for name, g in gradients.items() if name in reference.gradients or g.any()}
    assert_matches(loss, reached, reference)


@pytest.mark.parametrize("rows", ["four", "three"])
@pytest.mark.parametrize("family", MULTIMODAL)
@ONE_GPU_PATH
def test_positions_from_the_trainer_need_no_token_types(family, rows, device):
    model = build(family)
    inputs = without(packed(mixed_chats(family), model), "mm_token_type_ids")
    inputs["position_ids"] = inputs["position_ids"][rows == "three" :]
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), mixed_reference(family))


def test_samples_of_one_and_two_tokens_pack_among_longer_ones(device):
    chats = [chat(length, seed=length) for length in (1, 2, 63, 65, 1, 7, 1)]
    check_against_stock(build("qwen3"), chats, device)


@ONE_GPU_PATH
def test_one_sample_needs_no_mask_and_no_positions(device):
    model, chats = build("qwen3_vl"), mixed_chats("qwen3_vl")[2:]
    reference = run_stock(model, chats)
    assert_matches(*loss_and_gradients(accelerated(model, device), one_row(chats)), reference)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_a_packed_sample_sends_no_gradient_to_its_neighbours(family, device):
    chats = [chat(length, seed=length) for length in (5, 19, 7)]
    model = build(family)
    inputs = on(device, packed(chats, model))
    inputs["labels"][:, :5] = inputs["labels"][:, 24:] = IGNORED
    embeddings = accelerated(model, device).get_input_embeddings()(inputs.pop("input_ids"))
    embeddings = embeddings.detach().requires_grad_()
    model(inputs_embeds=embeddings, **inputs).loss.backward()
    # The middle sample's last token predicts nothing, and the first sample's last does not predict its first.
    assert embeddings.grad[0].any(dim=-1).nonzero().flatten().tolist() == list(range(5, 23))


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non_reentrant"])
@pytest.mark.parametrize("trains", ["visual.blocks.1.", "deepstack_merger_list", "mlp.gate.", "norm"])
@ONE_GPU_PATH
def test_only_trainable_parameters_get_gradients(trains, reentrant, device):
    model = build("qwen3_vl_moe")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains in name)
    accelerated(model, device)
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    _, gradients = loss_and_gradients(model, padded(mixed_chats("qwen3_vl_moe")))
    expected = {name: g for name, g in mixed_reference("qwen3_vl_moe").gradients.items() if trains in name}
    assert_tensors_match(gradients, expected)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
@ONE_GPU_PATH
def test_two_forward_passes_share_one_backward_pass(family, checkpointing, device):
    model, chats = accelerated(build(family), device), mixed_chats(family)
    if checkpointing:
        enable_checkpointing(model, reentrant=False)
    labelled = sum(chat.labelled for chat in chats)
    halves = [on(device, padded(half)) for half in (chats[:2], chats[2:])]
    loss = sum(model(**inputs, num_items_in_batch=labelled).loss for inputs in halves)
    (loss * 0.25).backward()
    gradients = {name: parameter.grad * 4 for name, parameter in model.named_parameters()}
    assert_matches(loss, gradients, mixed_reference(family))
