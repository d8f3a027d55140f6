"""Pretraining recipes: one table of published layouts, from which every setting is derived."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tigon.config.mock_data import MOCK
from tigon.runtime.gpus import known_gpus

_PRECISIONS = ("bf16", "fp8", "mxfp8")  # A GPU has those up to its narrowest.
_SEQUENCE_LENGTH = 4096


class _Model(NamedTuple):
    name: str
    hub_name: str
    global_batch: int


class _Row(NamedTuple):
    gpu_names: str
    gpus: int
    tensor: int
    pipeline: int
    virtual: int
    expert: int
    micro_batch: int
    end_layers: tuple[int, int] | None = None  # The layers of the first stage and of the last.


# Megatron-Bridge's layouts of April 2026.
# fmt: off
_TABLE = {
    #                      GPUs TP PP  VP  EP  MBS
    _Model("qwen3-vl-30b", "Qwen/Qwen3-VL-30B-A3B-Instruct", 512): (
        _Row("gb300",         8, 1, 1,  1,  8, 8),
        _Row("gb200",         8, 1, 1,  1,  8, 4),
        _Row("b200",          8, 1, 1,  1,  8, 1),
        _Row("h100",         16, 1, 2, 12,  8, 1),
    ),
    _Model("qwen3-vl-235b", "Qwen/Qwen3-VL-235B-A22B-Instruct", 1024): (
        _Row("gb300",        64, 1, 1,  1, 64, 1),
        _Row("gb200",        64, 1, 8,  1,  8, 2, end_layers=(10, 12)),
        _Row("b200",         64, 1, 8,  4,  8, 1),
        _Row("h100",        256, 2, 8,  4, 32, 1),
    ),
    _Model("qwen3.5-vl-35b", "Qwen/Qwen3.5-35B-A3B", 512): (
        _Row("gb300 b300",    8, 1, 1,  1,  8, 8),
        _Row("gb200",         8, 1, 1,  1,  8, 4),
        _Row("b200",          8, 1, 1,  1,  8, 1),
        _Row("h100",         16, 1, 2, 12,  8, 1),
    ),
    _Model("qwen3.5-vl-122b", "Qwen/Qwen3.5-122B-A10B", 1024): (
        _Row("gb300 b300",   32, 1, 1,  1, 32, 2),
        _Row("gb200",        32, 1, 4,  1,  8, 1),
        _Row("b200",         32, 1, 4,  4,  8, 1),
        _Row("h100",        128, 2, 8,  4, 16, 1),
    ),
    _Model("qwen3.5-vl-397b", "Qwen/Qwen3.5-397B-A17B", 1024): (
        _Row("gb300 b300",   64, 1, 1,  1, 64, 1),
        _Row("gb200",        64, 1, 8,  1,  8, 1),
        _Row("b200",         64, 1, 8,  4,  8, 1),
        _Row("h100",        256, 2, 8,  4, 32, 1),
    ),
}
# fmt: on

_PRETRAINING = {
    "train_from_scratch": True,
    "stage": "pt",
    "finetuning_type": "full",
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "cutoff_len": _SEQUENCE_LENGTH,
    "max_steps": 50,
    "learning_rate": 3e-4,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.1,
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "moe_aux_loss_coef": 1e-3,
    "logging_steps": 1,
}
# With another value for any of these, the table's layers for the end stages no longer apply.
_STAGE_KEYS = ("model_name_or_path", "pipeline_parallel_size", "virtual_pipeline_size")


@dataclass(frozen=True)
class Recipe:
    """A pretraining config for one model, GPU and precision."""

    model: _Model
    row: _Row
    gpu: str  # A key of gpus.toml.
    precision: str

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.gpu}-{self.precision}"

    @property
    def gpus(self) -> int:
        return self.row.gpus

    @property
    def settings(self) -> dict[str, object]:
        """The recipe as config keys. Accumulation is not among them: `global_batch_size` decides it."""
        return self.with_overrides({})

    def with_overrides(self, overrides: Mapping[str, object]) -> dict[str, object]:
        """Returns the config keys, with those that follow from others derived after the overrides apply.

        The overrides' values may be text, as on a command line.
        """
        row = self.row
        published = {
            "model_name_or_path": self.model.hub_name,
            "precision": self.precision,
            "tensor_parallel_size": row.tensor,
            "context_parallel_size": 1,
            "pipeline_parallel_size": row.pipeline,
            "virtual_pipeline_size": row.virtual,
            "expert_parallel_size": row.expert,
            "global_batch_size": self.model.global_batch,
            "dataset": MOCK,
        }
        asked = published | dict(overrides)
        derived: dict[str, object] = {}
        if str(asked["pipeline_parallel_size"]) in ("1", "auto"):
            derived["virtual_pipeline_size"] = asked["pipeline_parallel_size"]
        if row.end_layers and all(str(asked[key]) == str(published[key]) for key in _STAGE_KEYS):
            derived["pipeline_layers"] = "{},auto,{}".format(*row.end_layers)
        size = asked.get("per_device_train_batch_size", asked.get("micro_batch_size"))
        size = row.micro_batch if size in (None, "auto") else size
        derived |= {"micro_batch_size": size, "per_device_train_batch_size": size}
        is_mock = asked["dataset"] in (MOCK, [MOCK])
        derived |= {"force_router_balance": is_mock, "save_strategy": "no" if is_mock else "steps"}
        return published | derived | _PRETRAINING | {"output_dir": f"saves/{self.name}"} | dict(overrides)


def _derive() -> Iterator[Recipe]:
    for model, rows in _TABLE.items():
        for row in rows:
            for gpu in row.gpu_names.split():
                for precision in _PRECISIONS[: _PRECISIONS.index(known_gpus()[gpu].narrowest) + 1]:
                    yield Recipe(model, row, gpu, precision)


RECIPES = {recipe.name: recipe for recipe in _derive()}


def find_recipe(name: str) -> Recipe | None:
    """Returns the recipe of that name, in upper or lower case, or None."""
    return RECIPES.get(name.lower())


def suggest_recipe(name: str) -> str | None:
    """Returns advice for a name that is nearly a recipe's, or None."""
    name = name.lower()
    stem, _, precision = name.rpartition("-")
    if precision in _PRECISIONS and (other := RECIPES.get(f"{stem}-bf16")):
        return f"The {other.gpu.upper()} has no {precision.upper()}. Did you mean {other.name}?"
    close = (
        [f"{name}-bf16"] if f"{name}-bf16" in RECIPES else difflib.get_close_matches(name, RECIPES, 1, 0.7)
    )
    return f"Did you mean {close[0]}? tigon recipe lists them all." if close else None
