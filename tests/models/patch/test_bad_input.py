"""Bad input gets one error that names the value, and leaves the model usable."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import chat, image, mixed_chats, video
from support.devices import ONE_GPU_PATH
from support.families import VOCABULARY, build
from support.hosts.layouts import on, padded
from support.reference import mixed_reference
from tigon.errors import TigonError


def naming(*numbers):
    """A pattern that needs each number somewhere in the message, and not as a part of another."""
    return "(?s)" + "".join(rf"(?=.*(?<!\d){number}(?!\d))" for number in numbers)


def test_an_unsupported_family_is_named():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_embd=16, n_head=2, n_layer=1))
    with pytest.raises(TigonError, match="gpt2") as raised:
        tigon.accelerate(model)
    assert isinstance(raised.value, ValueError)


_DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 2}, naming(11)),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 11}, naming(11)),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("qwen3_moe", {"hidden_act": "mish"}, "mish"),
        ("qwen3_vl", {"vision": {"hidden_act": "mish"}}, "mish"),
        ("llama", {"rope_parameters": _DYNAMIC_ROPE}, "dynamic"),
    ],
    ids=["window", "moe_window", "activation", "expert_activation", "vision_activation", "rope"],
)
def test_an_unsupported_setting_is_named(family, options, named):
    model = build(family, **options)
    with pytest.raises(TigonError, match=named):
        accelerated(model)(**padded(mixed_chats(family)))


@pytest.mark.parametrize("value", [VOCABULARY, 777, -7])
@pytest.mark.parametrize("key", ["labels", "input_ids"])
@ONE_GPU_PATH
def test_an_id_outside_the_vocabulary_is_named(key, value, device):
    model, inputs = accelerated(build("qwen3_vl"), device), padded(mixed_chats("qwen3_vl"))
    corrupted = inputs[key].clone()
    corrupted[1, 5] = value
    with pytest.raises(TigonError, match=naming(value)):
        model(**on(device, inputs | {key: corrupted}))
    assert_matches(*loss_and_gradients(model, inputs), mixed_reference("qwen3_vl"))


@ONE_GPU_PATH
def test_a_label_outside_the_vocabulary_is_named_in_evaluation(device):
    model, inputs = accelerated(build("llama"), device).eval(), padded([chat(9)])
    inputs["labels"][0, 4] = 777
    with pytest.raises(TigonError, match=naming(777)):
        model(**on(device, inputs))


@pytest.mark.parametrize("visual", [image(6, 6), video(1, 6, 6)], ids=["image", "video"])
@pytest.mark.parametrize("tokens", [8, 10])
@ONE_GPU_PATH
def test_media_tokens_that_miss_the_grid_are_counted(visual, tokens, device):
    inputs = padded([chat(2, visual, 5)])
    last = (inputs["input_ids"][0] == visual.token).nonzero().max()
    target, source = (last, last + 1) if tokens == 8 else (last + 1, last)
    for key in ("input_ids", "mm_token_type_ids"):
        inputs[key][0, target] = inputs[key][0, source]
    with pytest.raises(TigonError, match=naming(tokens, 9)):
        accelerated(build("qwen3_vl"), device)(**on(device, inputs))


@pytest.mark.parametrize(("shape", "named"), [((24, 1176), 1176), ((20, 1536), 20)], ids=["width", "patches"])
@ONE_GPU_PATH
def test_pixels_of_the_wrong_shape_are_named(shape, named, device):
    inputs = padded([chat(2, image(4, 6), 5)]) | {"pixel_values": torch.zeros(shape)}
    with pytest.raises(TigonError, match=naming(named)):
        accelerated(build("qwen3_vl"), device)(**on(device, inputs))
