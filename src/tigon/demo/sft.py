"""The SFT demo's inputs, which are what any user of `tigon train` brings: a model, a dataset and a config."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from transformers.utils.logging import disable_progress_bar

from tigon.demo.images import QUESTION, ShapeImage, draw_images
from tigon.demo.model import save_untrained_model

_TRAINING_IMAGES = 4096
_HELD_OUT_IMAGES = 200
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
class SftDemo:
    """The SFT demo's config, its model before and after training, and its held-out images."""

    config: Path
    untrained: Path
    trained: Path  # The config saves its model here.
    held_out: list[ShapeImage]


def prepare_sft_demo(folder: Path) -> SftDemo:
    """Writes the dataset, the untrained model and the config into `folder`."""
    disable_progress_bar()  # transformers would draw one for each tiny model that is saved or loaded.
    folder = folder.resolve()
    samples = draw_images(_HELD_OUT_IMAGES + _TRAINING_IMAGES, _SEED)
    held_out, training = samples[:_HELD_OUT_IMAGES], samples[_HELD_OUT_IMAGES:]
    files = SftDemo(folder / "train.yaml", folder / "untrained", folder / "trained", held_out)

    dataset = _write_dataset(folder, training)
    save_untrained_model(files.untrained, [QUESTION, *(sample.answer for sample in training)], _SEED)
    settings = {
        "model_name_or_path": str(files.untrained),
        "dataset": [str(dataset)],
        "output_dir": str(files.trained),
        "bf16": torch.cuda.is_available(),  # Few CPUs are quicker in bf16.
        **_RECIPE,
    }
    files.config.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    return files


def _write_dataset(folder: Path, samples: Sequence[ShapeImage]) -> Path:
    (folder / "images").mkdir(parents=True)
    path = folder / "shapes.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number, sample in enumerate(samples):
            name = f"images/{number:04d}.png"
            sample.image.save(folder / name)
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": sample.answer},
            ]
            print(json.dumps({"messages": messages, "images": [name]}), file=file)
    return path
