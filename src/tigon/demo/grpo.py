"""The GRPO demo's inputs. The model is never shown a right answer, and learns from rewards alone."""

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

from tigon.demo.evaluation import Task
from tigon.demo.images import COLOURS, ShapeImage, draw_images
from tigon.demo.model import save_untrained_model

QUESTION = "What colour is this?"
NAME_THE_COLOUR = Task(QUESTION, lambda sample: sample.colour)
_TRAINING_IMAGES = 2048
_HELD_OUT_IMAGES = 200
_INIT_STD = 0.08  # With the usual 0.02, so narrow a model would hardly pass on what it sees.
# A real run starts from a model that can already answer in words. This one gets that from random answers.
_WARM_START = {
    "stage": "sft",
    "per_device_train_batch_size": 16,
    "max_steps": 80,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "finetuning_type": "full",
    "save_strategy": "no",
}
_GRPO = {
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
class GrpoDemo:
    """The GRPO demo's two configs, in the order in which they run, their models, and the held-out images."""

    warm_start_config: Path
    grpo_config: Path
    before: Path
    after: Path
    held_out: list[ShapeImage]


def prepare_grpo_demo(folder: Path, seed: int = 0) -> GrpoDemo:
    """Writes the datasets, the untrained model and both configs into `folder`."""
    disable_progress_bar()
    folder, rng = folder.resolve(), random.Random(seed)
    samples = draw_images(_HELD_OUT_IMAGES + _TRAINING_IMAGES, seed)
    held_out, training = samples[:_HELD_OUT_IMAGES], samples[_HELD_OUT_IMAGES:]
    files = GrpoDemo(
        folder / "guess.yaml", folder / "grpo.yaml", folder / "guessing", folder / "rewarded", held_out
    )
    save_untrained_model(folder / "untrained", [QUESTION, *COLOURS], seed, _INIT_STD)

    guesses = [
        {
            "instruction": f"<image>{QUESTION}",
            "output": rng.choice(list(COLOURS)),
            "images": [_png_record(each)],
        }
        for each in training
    ]
    for name, rows in (
        ("guesses", guesses),
        ("train", _as_verl_rows(training)),
        ("test", _as_verl_rows(held_out)),
    ):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")

    def write(config: Path, recipe: dict[str, object], **paths: Path) -> None:
        settings = {key: [str(path)] if "dataset" in key else str(path) for key, path in paths.items()}
        common = {"bf16": torch.cuda.is_available(), "seed": seed}
        config.write_text(yaml.safe_dump(settings | recipe | common, sort_keys=False), encoding="utf-8")

    write(
        files.warm_start_config,
        _WARM_START,
        model_name_or_path=folder / "untrained",
        dataset=folder / "guesses.parquet",
        output_dir=files.before,
    )
    write(
        files.grpo_config,
        _GRPO,
        model_name_or_path=files.before,
        dataset=folder / "train.parquet",
        eval_dataset=folder / "test.parquet",
        output_dir=files.after,
    )
    return files


def _as_verl_rows(samples: Sequence[ShapeImage]) -> list[dict[str, object]]:
    return [
        {
            "data_source": "colours",
            "prompt": [{"role": "user", "content": f"<image>{QUESTION}"}],
            "images": [_png_record(sample)],
            "reward_model": {"style": "rule", "ground_truth": sample.colour},
            "extra_info": {"index": index},
        }
        for index, sample in enumerate(samples)
    ]


def _png_record(sample: ShapeImage) -> dict[str, bytes]:
    sample.image.save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue()}
