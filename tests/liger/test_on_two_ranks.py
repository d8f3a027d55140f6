"""The fused losses where rows or heads are divided among ranks."""

import pytest
import torch

from support.bounds import FP32_LOSS_BOUND, assert_tensors_match
from support.liger.loss_cases import CASES, results
from support.liger.loss_formulas import formula_of
from support.liger.ranked_losses import on_own_rows, with_sharded
from support.parallel.ranks import Pool


@pytest.fixture(scope="module")
def pool():
    pool = Pool(2)
    yield pool
    pool.close()


def exact(name):
    return results(formula_of(CASES[name]), CASES[name].arguments(), dtype=torch.float64)


@pytest.mark.parametrize("name", ["GRPO: dapo", "GRPO: counted tokens"])
def test_the_mean_over_ranks_weighs_all_tokens_alike(pool, name):
    ranks, keys = pool.run(on_own_rows, name), ("loss", "gradient of lin_weight")
    means = {key: torch.tensor([rank[key] for rank in ranks]).mean(0) for key in keys}
    assert_tensors_match(means, {key: exact(name)[key] for key in keys})


def test_a_sharded_reference_head_is_gathered(pool):
    expected = exact("DPO: sigmoid")["loss"].item()
    losses = pool.run(with_sharded, "DPO: sigmoid", "ref_weight")
    assert losses == pytest.approx([expected] * 2, rel=FP32_LOSS_BOUND)


def test_a_sharded_head_that_trains_is_refused(pool):
    assert all("still sharded" in output for output in pool.run(with_sharded, "DPO: sigmoid", "lin_weight"))
