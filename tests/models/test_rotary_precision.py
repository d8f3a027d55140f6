"""`model.to(bfloat16)` rounds stock's rotary frequencies; Tigon's angles come from fp32 all the same."""

import pytest
import torch

import tigon
from support.bounds import assert_tensors_as_accurate, assert_tensors_match, relative_error
from support.chats import chat, image
from support.families import build, round_weights
from support.hosts.layouts import on, padded, without
from support.reference import stock_copy

CAST_ORDER = pytest.mark.parametrize("cast_first", [True, False], ids=["cast_first", "accelerate_first"])


@torch.no_grad()
def logits_of(model, inputs):
    return {"logits": model.eval()(**on(model.device, inputs)).logits}


def cast_and_accelerate(model, device, cast_first):
    tigon.accelerate(model.to(device, torch.bfloat16 if cast_first else torch.float32))
    return model.to(torch.bfloat16)


@CAST_ORDER
@pytest.mark.parametrize("family", ["qwen3_vl", "llama"])
def test_text_angles_hold_at_position_30000(family, cast_first, device):
    model = round_weights(build(family), torch.bfloat16)
    # Attention sees only differences of positions, so they must be far apart as well as large.
    inputs = without(padded([chat(61)]), "labels") | {"position_ids": torch.arange(61)[None] * 500}
    expected = logits_of(stock_copy(model), inputs)
    stock = logits_of(stock_copy(model, torch.bfloat16), inputs)
    rounded = logits_of(stock_copy(model).to(torch.bfloat16), inputs)
    with pytest.raises(AssertionError):
        assert_tensors_as_accurate(rounded, stock, expected)

    assert_tensors_as_accurate(
        logits_of(cast_and_accelerate(model, device, cast_first), inputs), stock, expected
    )


@CAST_ORDER
def test_vision_angles_hold_at_row_200(cast_first, device):
    model = round_weights(build("qwen3_vl"), torch.bfloat16)
    inputs = without(padded([chat(2, image(208, 2), 5)]), "labels")
    expected = logits_of(stock_copy(model), inputs)
    stock = logits_of(stock_copy(model, torch.bfloat16), inputs)
    rounded = stock_copy(model)
    rounded.model.visual.to(torch.bfloat16).double()
    assert relative_error(logits_of(rounded, inputs)["logits"], expected["logits"]) > 1e-4

    cast_and_accelerate(model, device, cast_first)
    assert_tensors_as_accurate(logits_of(model, inputs), stock, expected)
    # Rounded frequencies would drown in bf16's other errors here. Back in fp32, they would be the only one.
    assert_tensors_match(logits_of(model.float(), inputs), expected)
