"""Calls that only some releases of transformers make."""

import copy

import pytest
import torch

from support.accelerated import accelerated
from support.bounds import assert_tensors_match
from support.chats import chat
from support.families import build


@pytest.mark.parametrize("as_mask", [False, True], ids=["indices", "mask"])
def test_each_row_may_keep_logits_of_its_own(as_mask):
    model, places = accelerated(build("llama")).eval(), torch.tensor([[0, 5], [2, 3]])
    ids = torch.stack([chat(6, seed=seed).input_ids for seed in range(2)])
    expected = torch.stack([row[kept] for row, kept in zip(model(ids).logits, places, strict=True)])
    keep = torch.zeros(2, 6, dtype=torch.bool).scatter(1, places, True) if as_mask else places
    logits = model(ids, logits_to_keep=keep).logits
    assert_tensors_match({"logits": logits}, {"logits": expected.flatten(0, 1) if as_mask else expected})


def test_a_recurrent_cache_can_be_rolled_back_into_the_prompt():
    stock, ids = build("qwen3_5_text").eval(), chat(12).input_ids[None]
    empty = type(stock(ids[:, :1]).past_key_values)(config=stock.config)
    if not hasattr(empty, "activate_past_recording"):
        pytest.skip("this transformers cannot wind a recurrent cache back")
    tails = []
    for model in (accelerated(copy.deepcopy(stock)), stock):
        (cache := copy.deepcopy(empty)).activate_past_recording()
        model(ids, past_key_values=cache)
        tails.append({"inputs": cache.layers[0].conv_states[0]})
    assert_tensors_match(*tails)
