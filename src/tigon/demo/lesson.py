"""Writes what any user of `tigon train` brings: a model, a dataset and a config."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from transformers.utils.logging import disable_progress_bar

from tigon.demo.model import save_untrained_model
from tigon.demo.pictures import QUESTION, Picture, draw_pictures

_TRAINING_PICTURES = 4096
_UNSEEN_PICTURES = 200
_SEED = 0
_RECIPE = {
    "stage": "sft",
    "finetuning_type": "full",
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "per_device_train_batch_size": 32,
    "max_steps": 600,
    "learning_rate": 2e-3,
    "vision_lr": 5e-4,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.05,
    "adam_beta2": 0.95,
    "moe_aux_loss_coef": 0.01,
    "logging_steps": 50,
}


@dataclass(frozen=True)
class Lesson:
    config: Path
    untrained: Path
    trained: Path  # Where the config saves its model.
    unseen: list[Picture]


def prepare_lesson(folder: Path) -> Lesson:
    disable_progress_bar()  # transformers would draw one for each tiny model that is saved or loaded.
    folder = folder.resolve()
    pictures = draw_pictures(_UNSEEN_PICTURES + _TRAINING_PICTURES, _SEED)
    unseen, taught = pictures[:_UNSEEN_PICTURES], pictures[_UNSEEN_PICTURES:]
    lesson = Lesson(folder / "train.yaml", folder / "untrained", folder / "trained", unseen)

    dataset = _write_dataset(folder, taught)
    save_untrained_model(lesson.untrained, [QUESTION, *(picture.answer for picture in taught)], _SEED)
    settings = {
        "model_name_or_path": str(lesson.untrained),
        "dataset": [str(dataset)],
        "output_dir": str(lesson.trained),
        "bf16": torch.cuda.is_available(),  # Few CPUs are quicker in bf16.
        **_RECIPE,
    }
    lesson.config.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    return lesson


def _write_dataset(folder: Path, pictures: Sequence[Picture]) -> Path:
    (folder / "pictures").mkdir(parents=True)
    path = folder / "shapes.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number, picture in enumerate(pictures):
            name = f"pictures/{number:04d}.png"
            picture.image.save(folder / name)
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": picture.answer},
            ]
            print(json.dumps({"messages": messages, "images": [name]}), file=file)
    return path
