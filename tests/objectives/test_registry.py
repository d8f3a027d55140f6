"""What each stage declares, and that config/ agrees with it."""

from typing import get_args

import pytest

from tigon.config.schema import TrainConfig
from tigon.config.stages import DOCUMENT_STAGES, ROLLOUT_STAGES
from tigon.config.step_settings import StepSettings
from tigon.data.form import DataForm
from tigon.objectives.registry import OBJECTIVES, objective_of
from tigon.objectives.sft import Sft


def config_of(stage, **keys):
    required = dict.fromkeys(("model_name_or_path", "dataset", "output_dir"), "unused")
    return TrainConfig(stage=stage, reward_function="format", **required, **keys)


def test_every_stage_has_one_objective():
    assert OBJECTIVES.keys() == set(get_args(TrainConfig.model_fields["stage"].annotation))


@pytest.mark.parametrize("stage", OBJECTIVES)
def test_the_lists_in_config_agree_with_the_objective(stage):
    objective = objective_of(config_of(stage))
    assert objective.rolls_out == (stage in ROLLOUT_STAGES)
    assert (objective.data_form is DataForm.DOCUMENT) == (stage in DOCUMENT_STAGES)


@pytest.mark.parametrize("stage", OBJECTIVES)
def test_an_objective_has_the_defaults_of_its_config_keys(stage):
    assert objective_of(config_of(stage)) == OBJECTIVES[stage]()


def test_a_step_without_an_objective_does_supervised_fine_tuning():
    assert objective_of(StepSettings()) == Sft()


@pytest.mark.parametrize(
    ("stage", "keys", "needs_reference", "no_grad_passes"),
    [
        ("sft", {"use_dft_loss": True}, False, 0),
        ("dpo", {}, True, 1),
        ("dpo", {"pref_loss": "simpo"}, False, 0),
        ("grpo", {}, False, 0),
        ("grpo", {"num_iterations": 2}, False, 1),
        ("grpo", {"kl_loss_coef": 0.1, "rollout_is": "token"}, True, 2),
    ],
    ids=str,
)
def test_the_keys_decide_which_other_passes_run(stage, keys, needs_reference, no_grad_passes):
    objective = objective_of(config_of(stage, **keys))
    assert (objective.needs_reference, objective.no_grad_passes) == (needs_reference, no_grad_passes)


@pytest.mark.parametrize(
    ("stage", "keys", "packs"),
    [
        ("sft", {}, False),
        ("sft", {"packing": True}, True),
        ("sft", {"packing": False, "neat_packing": True}, True),
        ("pt", {}, True),
        ("pt", {"packing": False}, False),
        ("dpo", {"packing": True}, False),
        ("grpo", {"neat_packing": True}, False),
    ],
    ids=str,
)
def test_which_runs_pack(stage, keys, packs):
    config = config_of(stage, **keys)
    assert objective_of(config).packs(config) == packs
