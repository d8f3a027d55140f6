import pytest

from tigon.config.schema import TrainConfig
from tigon.errors import TigonError
from tigon.optim.schedule import plan_schedule


def plan(**settings):
    required = {"model_name_or_path": "m", "finetuning_type": "full", "dataset": "d", "output_dir": "o"}
    return plan_schedule(TrainConfig(**required, **settings), steps_per_epoch=7)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (21, 0, 1)),
        ({"max_steps": 2400}, (2400, 0, 20)),
        ({"max_steps": 10**6}, (10**6, 0, 500)),
        ({"num_train_epochs": 1.5, "warmup_ratio": 0.1, "logging_steps": 0.25}, (11, 2, 3)),
        ({"max_steps": 40, "warmup_ratio": 0.5, "warmup_steps": 3}, (40, 3, 1)),
        ({"max_steps": 40, "warmup_steps": 0.1}, (40, 4, 1)),
    ],
)
def test_lengths_are_rounded_as_trainer_rounds_them(settings, expected):
    schedule = plan(**settings)
    assert (schedule.total_steps, schedule.warmup_steps, schedule.logging_steps) == expected


@pytest.mark.parametrize(
    ("name", "arguments", "factors"),
    [
        ("linear", None, [0, 1 / 2, 1, 2 / 3, 1 / 3]),
        ("cosine", None, [0, 1 / 2, 1, 3 / 4, 1 / 4]),
        ("constant", None, [1, 1, 1, 1, 1]),
        ("constant_with_warmup", None, [0, 1 / 2, 1, 1, 1]),
        ("cosine_with_min_lr", {"min_lr": "2e-5"}, [0, 1 / 2, 1, 0.8, 0.4]),
        ("warmup_stable_decay", {"num_decay_steps": "2", "decay_type": "linear"}, [0, 1 / 2, 1, 1, 1 / 2]),
    ],
)
def test_the_rate_at_each_step(name, arguments, factors):
    schedule = plan(
        lr_scheduler_type=name, lr_scheduler_kwargs=arguments, max_steps=5, warmup_steps=2, learning_rate=1e-4
    )
    assert [schedule.factor(step) for step in range(1, 6)] == pytest.approx(factors)


@pytest.mark.parametrize(("name", "arguments"), [("cosine_with_min_lr", None), ("linear", {"min_lr": 0})])
def test_wrong_scheduler_arguments_are_named(name, arguments):
    with pytest.raises(TigonError, match=f"{name} cannot run with lr_scheduler_kwargs.*min_lr"):
        plan(lr_scheduler_type=name, lr_scheduler_kwargs=arguments)
