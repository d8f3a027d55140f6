"""Where a run stands, beyond its tensors and its log, and whether another run may take over from there."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tigon.checkpoint.output_dir import checkpoint_folder, damaged, read_state
from tigon.config.schema import TrainConfig
from tigon.config.secrets import without_secrets
from tigon.errors import TigonError
from tigon.metrics.history import History
from tigon.train.async_save import Best

# With another value, the same stored weights would be a different model, or the loss a different one.
_FIXED_KEYS = ("stage", "finetuning_type", "force_router_balance")
_FIXED_LORA_KEYS = ("lora_rank", "lora_alpha", "use_rslora", "use_dora", "quantization_bit")
# What a checkpoint from before such a key existed was trained with.
_FIXED_DEFAULTS = {key: TrainConfig.model_fields[key].default for key in _FIXED_KEYS + _FIXED_LORA_KEYS}
_MODEL_KEYS = ("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters")
STARTING_KEYS = ("resume_from_checkpoint", "overwrite_output_dir")
_RANKING_KEYS = ("metric_for_best_model", "greater_is_better")

# These are keys of a run's identity, which a checkpoint stores as `data`.
SAMPLES, TOKENS = "samples", "the data's tokens"
BASE, REFERENCE = "the base model's fingerprint", "the reference model's fingerprint"
FIRST_RELEASE_REFERENCE = "the reference model"
_WEIGHT_KEYS = (BASE, REFERENCE, FIRST_RELEASE_REFERENCE)


@dataclass
class Standing:
    run_id: str = field(default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    position: Any = None  # The feed's, after the last step.
    owes_evaluation: bool = False  # One was due after that step, and the run stopped first.
    skipped_rows: int = 0


def recorded_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings without secrets, since checkpoints and dashboards are shared."""
    return config.public_settings()


def describe(
    config: TrainConfig, data: Mapping[str, object], standing: Standing, history: History, best: Best | None
) -> dict[str, object]:
    return {
        "standing": asdict(standing),
        "best": best and {"step": best.step, "folder": str(best.folder.resolve()), "metric": best.metric},
        "data": dict(data),
        "settings": recorded_settings(config),
        "history": history.snapshot(),
    }


def has_first_release_reference(checkpoint: Path | None) -> bool:
    """Whether the run began under the first release, with a reference. Its later checkpoints say so too."""
    stored = read_state(checkpoint).get("data") if checkpoint else None
    return isinstance(stored, dict) and FIRST_RELEASE_REFERENCE in stored


def require_resumable(
    checkpoint: Path, config: TrainConfig, data: Mapping[str, object], *, is_partial: bool = False
) -> dict[str, str]:
    """Refuses a run that would not continue the checkpoint's, and returns the changes that are allowed.

    Before the weights load, `data` is partial, and the keys that it lacks are left for `take_over`.
    """
    state = read_state(checkpoint)
    try:
        stored = dict(state["data"])
        before = _FIXED_DEFAULTS | without_secrets(state["settings"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(checkpoint, f"its state.json is not as Tigon wrote it: {error!r}") from error
    changed = _changes(before, recorded_settings(config))
    changed_data = _changes(stored, (stored if is_partial else {}) | json.loads(json.dumps(data)))
    changed_weights = {key: changed_data.pop(key) for key in _WEIGHT_KEYS if key in changed_data}

    fixed = _FIXED_KEYS + (_FIXED_LORA_KEYS if config.finetuning_type == "lora" else ())
    if fatal := [*changed_data.values(), *(changed[key] for key in fixed if key in changed)]:
        advice = "Undo that, or start anew in another output_dir."
        if BASE not in stored and changed_data.keys() & {SAMPLES, TOKENS}:
            advice += _advice_on_older_data(checkpoint, config)
        raise TigonError(f"{checkpoint} cannot be resumed, because {'; '.join(fatal)}. {advice}")
    if changed_weights and not config.allow_other_base:
        names = (f"{key}: {before[key]}" for key in _MODEL_KEYS if before.get(key))
        raise TigonError(
            f"{checkpoint} cannot be resumed, because {'; '.join(changed_weights.values())}. Use the weights "
            f"that it was trained with ({', '.join(names)}), start anew in another output_dir, or set "
            "allow_other_base: true."
        )
    return changed | changed_weights


def take_over(
    checkpoint: Path,
    config: TrainConfig,
    data: Mapping[str, object],
    history: History,
    say: Callable[[str], None],
) -> tuple[Standing, Best | None]:
    """Reads what `describe` gave, and fills `history`."""
    state = read_state(checkpoint)
    try:
        history.restore(state["history"])
        standing = Standing(**state["standing"])
        best = state["best"] and Best(**state["best"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(checkpoint, f"its state.json is not as Tigon wrote it: {error!r}") from error

    changed = require_resumable(checkpoint, config, data)
    if history.step > history.total_steps:
        raise TigonError(
            f"{checkpoint} is at step {history.step}, past this run's end at step {history.total_steps}. "
            "Raise max_steps or num_train_epochs."
        )
    say(f"Resuming from {checkpoint}, after step {history.step} of {history.total_steps}")
    for key, change in changed.items():
        if key not in STARTING_KEYS:
            say(f"  {change}")
    if not best:
        return standing, None
    # The run's folder may have been moved or copied since.
    places = (checkpoint_folder(checkpoint.parent, best.step), Path(best.folder))
    folder = next(filter(Path.is_dir, places), None)
    if folder and not changed.keys() & _RANKING_KEYS:
        return standing, best._replace(folder=folder)
    cause = "was chosen by another measure" if folder else "is gone"
    say(f"  the best checkpoint so far, of step {best.step}, {cause}, so the best is chosen from here on")
    return standing, None


def _advice_on_older_data(checkpoint: Path, config: TrainConfig) -> str:
    """The data may be unchanged, where the first release read some of its rows wrongly."""
    key = "adapter_name_or_path" if config.finetuning_type == "lora" else "model_name_or_path"
    advice = " If the data is unchanged, the earlier Tigon that wrote this checkpoint read it differently."
    if (config.val_size or config.eval_dataset) and not config.allow_eval_overlap:
        advice += " It trained on rows that equal an evaluation row, as allow_eval_overlap=true still does."
    return f"{advice} To train on from its weights in a new run, set {key}={checkpoint}."


def _changes(before: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
    """Only the keys of `before` are compared, since an older checkpoint lacks those that came later."""
    return {
        key: f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
        for key, value in before.items()
        if value != now.get(key)
    }
