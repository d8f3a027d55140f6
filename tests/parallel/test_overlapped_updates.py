"""On several ranks too, an update may run on into the next step without changing any result."""

from unittest import mock

import pytest

from support.accelerated import pack
from support.chats import chat
from support.divided import Case, make_step
from tigon.ops.library import kernels

STEPS = 3


def train(case, folder, waits_for_update):
    """Returns the losses, and how often weights were quantised to FP8 outside the optimizer."""
    step = make_step(case, folder)
    batches = [pack([chat(40, seed=step.mesh.index("data"))], step.model.config)]
    with mock.patch.object(kernels, "fp8_weights", wraps=kernels.fp8_weights) as quantise:
        results = [step.run(batches, waits_for_update=waits_for_update) for _ in range(STEPS)]
    return [result.loss.item() for result in results], quantise.call_count


def both_ways(pool, case, folder):
    case.save(folder)
    return zip(*(pool(2).run(train, case, folder, waits) for waits in (True, False)), strict=True)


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
