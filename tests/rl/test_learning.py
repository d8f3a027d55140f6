"""Rewards alone teach a model, and rewards that mean nothing do not."""

import json
import random
from pathlib import Path
from unittest import mock

import pytest

from support.data.jobs import write_rows
from support.devices import ONE_GPU_PATH
from support.runs import trainer_state
from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model
from tigon.cli.generate import generate
from tigon.cli.train import train
from tigon.demo.grpo import prepare_grpo_demo
from tigon.errors import TigonError
from tigon.rl import grpo

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = """
    dog chair cat table horse spoon cow car sheep book pig lamp lion shoe tiger door bear pencil wolf cup fox
    hammer deer window rabbit bottle mouse phone monkey bridge zebra blanket giraffe piano camel ladder goat
    clock duck basket frog train snake mirror whale pillow shark truck dolphin knife turtle bucket squirrel
    carpet donkey guitar chicken wallet penguin helmet
"""


def held_out_reward(capsys, model, *settings):
    capsys.readouterr()
    generate(str(model), list(settings))
    return json.loads(capsys.readouterr().out)["reward"]


def before_and_after(folder, seed, device, capsys):
    files, on_gpu = prepare_grpo_demo(folder, seed), device.type == "cuda"
    where = [f"use_cpu={not on_gpu}", f"bf16={on_gpu}"]
    train(files.warm_start_config, where)
    train(files.grpo_config, where)
    held = [f"dataset={folder / 'test.parquet'}", *where]
    logged = trainer_state(files.after)["log_history"][-1]["eval_reward"]
    assert held_out_reward(capsys, files.after, *held) == pytest.approx(logged, abs=0.1 * on_gpu)
    # Sampled, since a guesser's likeliest answers may be right for whole colours by luck.
    rewards = [
        held_out_reward(capsys, model, *held, "temperature=1", "num_generations=4")
        for model in (files.before, files.after)
    ]
    print("held-out rewards", seed, rewards)
    return rewards


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("seed", range(3))
def test_the_demo_learns_colours_from_rewards(device, seed, tmp_path, capsys):
    before, after = before_and_after(tmp_path, seed, device, capsys)
    assert before < 0.4 and after > 0.8


@pytest.mark.slow
@ONE_GPU_PATH
def test_shuffled_rewards_teach_nothing(device, tmp_path, capsys):
    group_episodes, rng = grpo.group_episodes, random.Random(0)

    def shuffled(prompt, completions, scores, policy):
        return group_episodes(prompt, completions, rng.sample(scores, len(scores)), policy)

    with mock.patch.object(grpo, "group_episodes", shuffled):
        assert max(before_and_after(tmp_path, 0, device, capsys)) < 0.4


@pytest.mark.slow
def test_a_pretrained_model_learns_to_say_just_the_word(tmp_path, capsys):
    try:
        model = find_model(PRETRAINED, (*SIDE_FILES, *WEIGHT_FILES))
    except TigonError as error:
        pytest.skip(str(error))
    rows = [{"prompt": f"Say {word}", "answer": word} for word in WORDS.split()]
    held, training = (
        write_rows(tmp_path / "held.jsonl", rows[:24]),
        write_rows(tmp_path / "training.jsonl", rows[24:]),
    )
    common = ["default_system=Answer in one word.", "max_new_tokens=4", "use_cpu=true"]
    settings = {
        "reward_function": "exact_match",
        "model_name_or_path": model,
        "dataset": training,
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 4,
        "num_generations": 8,
        "max_steps": 10,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "logging_steps": 2,
    }
    train(Path("--stage=grpo"), [*(f"{key}={value}" for key, value in settings.items()), *common])
    before, after = (
        held_out_reward(capsys, each, f"dataset={held}", *common) for each in (model, tmp_path / "out")
    )
    print("held-out rewards", before, after)
    assert after >= 0.75 and after > before + 0.2
