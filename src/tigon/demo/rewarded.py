"""A lesson in which the model is never shown a right answer, and learns from rewards alone."""

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from transformers.utils.logging import disable_progress_bar

from tigon.demo.model import save_untrained_model
from tigon.demo.pictures import COLOURS, Picture, draw_pictures
from tigon.demo.quiz import Quiz

QUESTION = "What colour is this?"
COLOURING = Quiz(QUESTION, lambda picture: picture.colour)
_TRAINING_PICTURES = 2048
_UNSEEN_PICTURES = 200
_DEVIATION = 0.08  # With the usual weights, so narrow a model would hardly pass on what it sees.
# A real run starts from a model that can already answer in words. This one gets that from random answers.
_GUESSING = {
    "stage": "sft",
    "per_device_train_batch_size": 16,
    "max_steps": 80,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "finetuning_type": "full",
    "save_strategy": "no",
}
_REWARDED = {
    "stage": "grpo",
    "finetuning_type": "full",
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "reward_function": "exact_match",
    "num_generations": 8,
    "max_new_tokens": 3,
    "per_device_train_batch_size": 16,
    "kl_loss_coef": 0.1,  # With less, a colour that is wrong at first may never be tried again.
    "max_steps": 100,
    "learning_rate": 1e-3,
    "vision_lr": 3e-4,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 10,
    "adam_beta2": 0.95,
    "logging_steps": 10,
    "eval_strategy": "steps",
    "eval_steps": 25,
    "save_strategy": "no",
}


@dataclass(frozen=True)
class RewardedLesson:
    guessing: Path  # Two configs, to be trained in this order.
    rewarded: Path
    before: Path  # Their models.
    after: Path
    unseen: list[Picture]


def prepare_rewarded_lesson(folder: Path, seed: int = 0) -> RewardedLesson:
    disable_progress_bar()
    folder, rng = folder.resolve(), random.Random(seed)
    pictures = draw_pictures(_UNSEEN_PICTURES + _TRAINING_PICTURES, seed)
    unseen, taught = pictures[:_UNSEEN_PICTURES], pictures[_UNSEEN_PICTURES:]
    lesson = RewardedLesson(
        folder / "guess.yaml", folder / "grpo.yaml", folder / "guessing", folder / "rewarded", unseen
    )
    save_untrained_model(folder / "untrained", [QUESTION, *COLOURS], seed, _DEVIATION)

    guesses = [
        {"instruction": f"<image>{QUESTION}", "output": rng.choice(list(COLOURS)), "images": [_file_of(each)]}
        for each in taught
    ]
    for name, rows in (
        ("guesses", guesses),
        ("train", _as_verl_rows(taught)),
        ("test", _as_verl_rows(unseen)),
    ):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")

    def write(config: Path, recipe: dict[str, object], **paths: Path) -> None:
        settings = {key: [str(path)] if "dataset" in key else str(path) for key, path in paths.items()}
        common = {"bf16": torch.cuda.is_available(), "seed": seed}
        config.write_text(yaml.safe_dump(settings | recipe | common, sort_keys=False), encoding="utf-8")

    write(
        lesson.guessing,
        _GUESSING,
        model_name_or_path=folder / "untrained",
        dataset=folder / "guesses.parquet",
        output_dir=lesson.before,
    )
    write(
        lesson.rewarded,
        _REWARDED,
        model_name_or_path=lesson.before,
        dataset=folder / "train.parquet",
        eval_dataset=folder / "test.parquet",
        output_dir=lesson.after,
    )
    return lesson


def _as_verl_rows(pictures: Sequence[Picture]) -> list[dict[str, object]]:
    return [
        {
            "data_source": "colours",
            "prompt": [{"role": "user", "content": f"<image>{QUESTION}"}],
            "images": [_file_of(picture)],
            "reward_model": {"style": "rule", "ground_truth": picture.colour},
            "extra_info": {"index": index},
        }
        for index, picture in enumerate(pictures)
    ]


def _file_of(picture: Picture) -> dict[str, bytes]:
    picture.image.save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue()}
