"""GRPO on several ranks draws one process's completions, and makes its updates."""

import pytest

from support.parallel.divided import Case, assert_same_training
from support.rollouts import (
    EVERYTHING,
    gathered_elements,
    grpo_alone,
    grpo_as_a_rank,
)
from tigon.config.step_settings import Lora
from tigon.objectives.grpo import Grpo

LORA = {"method": Lora(("all", "experts"))}
LAYOUTS = {
    "replicated": (2, {}, {"objective": Grpo()}),
    "sharded": (2, {"shard": 2}, {}),
    "experts": (2, {"expert": 2, "shard": 2}, {}),
    "experts with lora": (2, {"expert": 2, "shard": 2}, LORA),
    "context": (2, {"context": 2}, {"recompute": "layer"}),
    "hybrid experts and context": (2, {"context": 2, "expert": 2}, {}),
    "experts on two nodes": (4, {"expert": 4, "node": 2}, {}),
    "sharded experts and context": (4, {"expert": 2, "context": 2, "shard": 4}, {}),
}
PARAMS = {"records_routes": True, "max_slots": 6}


def case_of(name, **more):
    _, layout, settings = LAYOUTS[name]
    settings = {"objective": EVERYTHING, "moe_aux_loss_coef": 0.0} | settings
    return Case(layout, "qwen3_5_moe" if "hybrid" in name else "qwen3_vl_moe", settings, **more)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_one_processs_steps(name, pool, tmp_path):
    case = case_of(name, keeps_model_gathered=name == "sharded", keeps_blocks=True)
    folder = case.save(tmp_path)
    assert_same_training(
        pool(LAYOUTS[name][0]).run(grpo_as_a_rank, case, folder, PARAMS), grpo_alone(case, folder, PARAMS)
    )


def test_a_rollout_gathers_the_weights_once_however_long_it_is(pool, tmp_path):
    case = case_of("experts")
    for short, long in pool(2).run(gathered_elements, case, case.save(tmp_path)):
        assert short == long > 0
