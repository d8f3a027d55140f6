"""The JSON part of a checkpoint's state: writing it, checking that a run may resume it, and restoring it."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tigon.checkpoint.output_dir import checkpoint_folder, damaged_error, read_state
from tigon.config.schema import TrainConfig
from tigon.config.secrets import without_secrets
from tigon.errors import TigonError
from tigon.metrics.history import History
from tigon.train.async_save import BestCheckpoint

# With another value, the same stored weights would be a different model, or the loss a different one.
_FIXED_KEYS = ("stage", "finetuning_type", "force_router_balance")
_FIXED_LORA_KEYS = ("lora_rank", "lora_alpha", "use_rslora", "use_dora", "quantization_bit")
# A checkpoint that predates one of these keys was trained with its default.
_FIXED_DEFAULTS = {key: TrainConfig.model_fields[key].default for key in _FIXED_KEYS + _FIXED_LORA_KEYS}
_MODEL_KEYS = ("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters")
RESTART_KEYS = ("resume_from_checkpoint", "overwrite_output_dir")
_RANKING_KEYS = ("metric_for_best_model", "greater_is_better")

# These are keys of a run's identity, which a checkpoint stores as `data`.
SAMPLES, TOKENS = "samples", "the data's tokens"
BASE, REFERENCE = "the base model's fingerprint", "the reference model's fingerprint"
FIRST_RELEASE_REFERENCE = "the reference model"
_WEIGHT_KEYS = (BASE, REFERENCE, FIRST_RELEASE_REFERENCE)
_STORED_EVALUATION_DUE = "owes_evaluation"


@dataclass
class RunProgress:
    """Where a run stands, apart from its tensors and its history."""

    run_id: str = field(default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    position: Any = None  # This is the data feed's position after the last step.
    evaluation_due: bool = False  # It stays true if the run stops before it has evaluated.
    skipped_rows: int = 0

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored[_STORED_EVALUATION_DUE] = stored.pop("evaluation_due")
        return stored

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "RunProgress":
        fields = dict(stored)
        evaluation_due = fields.pop(_STORED_EVALUATION_DUE, False)
        return RunProgress(evaluation_due=evaluation_due, **fields)


def checkpoint_state(
    config: TrainConfig,
    identity: Mapping[str, object],
    progress: RunProgress,
    history: History,
    best: BestCheckpoint | None,
) -> dict[str, object]:
    """Returns the contents of state.json. It leaves out secret settings, since checkpoints are shared."""
    return {
        "standing": progress.to_json(),
        "best": best and {"step": best.step, "folder": str(best.folder.resolve()), "metric": best.metric},
        "data": dict(identity),
        "settings": config.public_settings(),
        "history": history.snapshot(),
    }


def has_first_release_reference(checkpoint: Path | None) -> bool:
    """Returns whether a checkpoint's run began under the first release, with a reference model."""
    stored = read_state(checkpoint).get("data") if checkpoint else None
    return isinstance(stored, dict) and FIRST_RELEASE_REFERENCE in stored


def require_resumable(
    checkpoint: Path, config: TrainConfig, identity: Mapping[str, object], *, is_partial: bool = False
) -> dict[str, str]:
    """Refuses a run that would not continue the checkpoint's, and returns the changes that are allowed.

    Before the weights load, `identity` is partial, and the keys that it lacks are left for
    `restore_progress`.
    """
    state = read_state(checkpoint)
    try:
        stored = dict(state["data"])
        before = _FIXED_DEFAULTS | without_secrets(state["settings"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged_error(checkpoint, f"its state.json is not as Tigon wrote it: {error!r}") from error
    changed = _changes(before, config.public_settings())
    changed_data = _changes(stored, (stored if is_partial else {}) | json.loads(json.dumps(identity)))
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


def restore_progress(
    checkpoint: Path,
    config: TrainConfig,
    identity: Mapping[str, object],
    history: History,
    say: Callable[[str], None],
) -> tuple[RunProgress, BestCheckpoint | None]:
    """Restores `history` from state.json, and returns the run's progress and its best checkpoint."""
    state = read_state(checkpoint)
    try:
        history.restore(state["history"])
        progress = RunProgress.from_json(state["standing"])
        best = state["best"] and BestCheckpoint(**state["best"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_error(checkpoint, f"its state.json is not as Tigon wrote it: {error!r}") from error

    changed = require_resumable(checkpoint, config, identity)
    if history.step > history.total_steps:
        raise TigonError(
            f"{checkpoint} is at step {history.step}, past this run's end at step {history.total_steps}. "
            "Raise max_steps or num_train_epochs."
        )
    say(f"Resuming from {checkpoint}, after step {history.step} of {history.total_steps}")
    for key, change in changed.items():
        if key not in RESTART_KEYS:
            say(f"  {change}")
    if not best:
        return progress, None
    # The run's folder may have been moved or copied since.
    candidates = (checkpoint_folder(checkpoint.parent, best.step), Path(best.folder))
    folder = next(filter(Path.is_dir, candidates), None)
    if folder and not changed.keys() & _RANKING_KEYS:
        return progress, best._replace(folder=folder)
    cause = "was chosen by another measure" if folder else "is gone"
    say(f"  the best checkpoint so far, of step {best.step}, {cause}, so the best is chosen from here on")
    return progress, None


def _advice_on_older_data(checkpoint: Path, config: TrainConfig) -> str:
    """Explains that the data may be unchanged, since the first release read some rows wrongly."""
    key = "adapter_name_or_path" if config.finetuning_type == "lora" else "model_name_or_path"
    advice = " If the data is unchanged, the earlier Tigon that wrote this checkpoint read it differently."
    if (config.val_size or config.eval_dataset) and not config.allow_eval_overlap:
        advice += " It trained on rows that equal an evaluation row, as allow_eval_overlap=true still does."
    return f"{advice} To train on from its weights in a new run, set {key}={checkpoint}."


def _changes(before: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
    """Describes each changed key of `before`. An older checkpoint lacks the keys that came later."""
    return {
        key: f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
        for key, value in before.items()
        if value != now.get(key)
    }
