"""Sharded over two ranks, an accelerated model trains as one stock process does."""

import pytest
import torch

from support.bounds import assert_matches, assert_tensors_match
from support.families import FAMILIES
from support.hosts.sharded import LEARNING_RATE, ShardedCase, train_sharded
from support.reference import run_stock

CASES = {
    **{family: ShardedCase(family) for family in FAMILIES},
    "untied": ShardedCase("llama", tied=False),
    "checkpointing": ShardedCase("qwen3_vl_moe", checkpointing=True),
    "sharded_before_accelerating": ShardedCase("qwen3_vl_moe", shard_first=True),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return train_sharded(CASES, tmp_path_factory.mktemp("sharded"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_two_accumulated_steps_match_one_stock_process(results, name):
    case, result = CASES[name], results[name]
    model = case.build()
    first = run_stock(model, case.all_chats())
    assert_matches(*result["first"], first)

    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter -= LEARNING_RATE * result["first"][1][key]
    assert_tensors_match(result["weights"], dict(model.named_parameters()))
    assert_matches(*result["second"], run_stock(model, case.all_chats()))
    assert result["tied"] == case.tied
    assert result["operators"], "sharding turned Tigon's operators off"
