"""On several ranks too, an update may run on into the next step without changing any result."""

import pytest

from support.parallel.divided import Case, repeat_a_batch

STEPS = 3


def both_ways(pool, case, folder):
    case.save(folder)
    return zip(
        *(pool(2).run(repeat_a_batch, case, folder, STEPS, waits) for waits in (True, False)), strict=True
    )


@pytest.mark.parametrize("layout", [{}, {"expert": 2}], ids=["replicated", "experts"])
def test_the_optimizer_refreshes_the_fp8_copies(layout, pool, tmp_path):
    case = Case(layout, "qwen3_moe", {"precision": "bf16", "fp8": True}, {"wide": True})
    for (expected, every_step), (losses, only_once) in both_ways(pool, case, tmp_path):
        assert losses == expected
        assert every_step == STEPS * only_once > 0


@pytest.mark.parametrize("layout", [{}, {"pipeline": 2}], ids=["replicated", "pipeline"])
def test_an_offloaded_update_overlaps_the_next_forward_pass(layout, pool, tmp_path):
    case = Case(layout, "llama", {"offload": "optimizer"})
    for (expected, _), (losses, _) in both_ways(pool, case, tmp_path):
        assert losses == expected and losses[-1] < losses[0]
