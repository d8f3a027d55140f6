"""The settings of `tigon eval`: those that the model was trained with, without what only training reads."""

import os
from collections.abc import Sequence

from tigon.config.keys.model import LoraKeys
from tigon.config.keys.objective import GrpoKeys
from tigon.config.keys.output import CheckpointKeys, EvaluationKeys, HubKeys, OutputKeys
from tigon.config.keys.training import BatchKeys, OptimizerKeys, ParallelKeys
from tigon.config.load import config_from, read_config, read_overrides, read_settings
from tigon.config.schema import TrainConfig
from tigon.errors import TigonError
from tigon.generate.settings import model_keys, trained_model_keys, trusted_settings
from tigon.runtime.files import expand_home

_SECTIONS = (
    BatchKeys,
    OptimizerKeys,
    ParallelKeys,
    OutputKeys,
    HubKeys,
    CheckpointKeys,
    EvaluationKeys,
    LoraKeys,
    GrpoKeys,
)
_TRAINING_KEYS = {
    *(key for section in _SECTIONS for key in section.model_fields),
    *("finetuning_type", "train_from_scratch", "add_tokens", "add_special_tokens", "resize_vocab"),
    *("recompute", "offload"),
} - {"max_steps", "per_device_eval_batch_size", "eval_metrics", "quantization_bit"}
_MODEL_KEYS = ("model_name_or_path", "adapter_name_or_path")


def read_eval_config(model: str, overrides: Sequence[str], *, generates: bool = False) -> TrainConfig:
    """Returns the config that evaluates `model`, which names a model, an adapter or a config file."""
    if model.startswith("--"):
        raise TigonError("Name the model first: tigon eval MODEL eval_dataset=FILE.")
    given = read_overrides(overrides)
    if "dataset" in given and "val_size" not in given and "eval_dataset" not in given:
        given["eval_dataset"] = given.pop("dataset")
    trained_with, evaluated = _run_and_model(model, names_model=not given.keys().isdisjoint(_MODEL_KEYS))
    settings = {key: value for key, value in trained_with.items() if key not in _TRAINING_KEYS}
    if settings.get("stage") == "dpo" and not (
        settings.get("ref_model") or settings.get("ref_model_adapters")
    ):
        # The reference is the model as that run started, and not the one that is evaluated.
        settings["ref_model"], settings["ref_model_adapters"] = map(settings.get, _MODEL_KEYS)
    replaced = {
        "eval_dataset": ("val_size", "tokenized_path", "max_samples"),
        "val_size": ("eval_dataset", "tokenized_path"),
        "reward_function": ("reward_weights", "reward_kwargs"),
        "model_name_or_path": ("adapter_name_or_path",),
    }
    for key in (key for cause, keys in replaced.items() if given.get(cause) for key in keys):
        settings.pop(key, None)
    settings |= evaluated | given

    if not any(settings.get(key) for key in ("eval_dataset", "val_size", "tokenized_path")):
        raise TigonError(f"{model} names no data to evaluate on. Give it as eval_dataset=FILE.")
    has_adapters = settings.get("adapter_name_or_path") or settings.get("quantization_bit")
    defaults: dict[str, object] = {
        "finetuning_type": "lora" if has_adapters else "full",
        "per_device_train_batch_size": 1,
    }
    defaults |= {"dataset": settings["eval_dataset"]} if settings.get("eval_dataset") else {}
    defaults |= {"predict_with_generate": True} if generates or given.get("reward_function") else {}
    return config_from(defaults | settings | {"output_dir": os.devnull}, model)[0]


def _run_and_model(model: str, *, names_model: bool) -> tuple[dict[str, object], dict[str, object]]:
    """Returns the settings that `model` was trained with, and the keys that name the trained model."""
    path = expand_home(model)
    if not path.is_file():
        return trusted_settings(path), model_keys(model, path)
    if "output_dir" not in (written := read_settings(path)):
        return written, {}
    config, _ = read_config(path)
    trained_with = config.model_dump(mode="json", exclude_unset=True)
    return trained_with, {} if names_model else trained_model_keys(config.output_dir, path)
