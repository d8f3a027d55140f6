"""In 16 bits, the error against fp64 is at most 1.5 times stock transformers' own, tensor by tensor."""

import pytest
import torch

from support.accelerated import accelerated, enable_checkpointing
from support.bounds import assert_tensors_as_accurate
from support.chats import long_chats
from support.families import FAMILIES, cast_weights
from support.hosts.layouts import on, packed, padded, without
from support.low_precision import assert_trains_as_accurately
from support.reference import gradients_of, wide_baseline, wide_model, wide_reference


def check_training(family, dtype, device, *, autocast=False, checkpointing=False):
    def train(chats):
        model = wide_model(family, dtype)
        inputs = on(device, packed(chats, model))
        accelerated(model if autocast else cast_weights(model, dtype), device)
        if checkpointing:
            enable_checkpointing(model, reentrant=False)
        with torch.autocast(device.type, dtype, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        assert loss.dtype == torch.float32
        return loss, gradients_of(model)

    assert_trains_as_accurately(train, family, dtype, autocast=autocast)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_accurate_as_stock(family, device):
    check_training(family, torch.bfloat16, device)


def test_bf16_with_checkpointing_is_as_accurate_as_stock(device):
    check_training("qwen3_vl_moe", torch.bfloat16, device, checkpointing=True)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_fp16_is_as_accurate_as_stock(family, device):
    check_training(family, torch.float16, device)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_autocast_over_fp32_weights_is_as_accurate_as_stock(family, checkpointing, device):
    check_training(family, torch.bfloat16, device, autocast=True, checkpointing=checkpointing)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_logits_are_as_accurate_as_stock(family, device):
    model = accelerated(cast_weights(wide_model(family, torch.bfloat16), torch.bfloat16), device).eval()
    chats = long_chats(family)
    with torch.no_grad():
        logits = model(**on(device, without(padded(chats), "labels"))).logits
    assert_tensors_as_accurate(
        {row: logits[row, : len(chat)] for row, chat in enumerate(chats)},
        dict(enumerate(wide_baseline(family, torch.bfloat16, False).logits)),
        dict(enumerate(wide_reference(family, torch.bfloat16).logits)),
    )
