"""Where a run stands, beyond its tensors and its log, and whether another run may take over from there."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tigon.errors import TigonError
from tigon.train.config import TrainConfig
from tigon.train.history import History
from tigon.train.output_folder import checkpoint_folder, damaged, read_state
from tigon.train.saver import Best

# With another value, the same stored weights would be a different model, or the loss a different one.
_FIXED_KEYS = ("stage", "finetuning_type", "force_router_balance")
_FIXED_LORA_KEYS = ("lora_rank", "lora_alpha", "use_rslora", "use_dora", "quantization_bit")
# What a checkpoint from before such a key existed was trained with.
_FIXED_DEFAULTS = {key: TrainConfig.model_fields[key].default for key in _FIXED_KEYS + _FIXED_LORA_KEYS}
STARTING_KEYS = ("resume_from_checkpoint", "overwrite_output_dir")
_RANKING_KEYS = ("metric_for_best_model", "greater_is_better")


@dataclass
class Standing:
    run_id: str = field(default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    position: Any = None  # The feed's, after the last step.
    owes_evaluation: bool = False  # One was due after that step, and the run stopped first.
    skipped_rows: int = 0


def recorded_settings(config: TrainConfig) -> dict[str, Any]:
    """Without access tokens, since checkpoints and dashboards are shared."""
    return {key: value for key, value in config.model_dump(mode="json").items() if not key.endswith("_token")}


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
        changed_data = _changes(state["data"], json.loads(json.dumps(data)))
        before = _FIXED_DEFAULTS | state["settings"]
        changed = _changes(before, recorded_settings(config), before)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(checkpoint, f"its state.json is not as Tigon wrote it: {error!r}") from error

    fixed = _FIXED_KEYS + (_FIXED_LORA_KEYS if config.finetuning_type == "lora" else ())
    if fatal := [*changed_data.values(), *(changed[key] for key in fixed if key in changed)]:
        raise TigonError(
            f"{checkpoint} cannot be resumed, because {'; '.join(fatal)}. Undo that, or start anew in "
            "another output_dir."
        )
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


def _changes(
    before: Mapping[str, object], now: Mapping[str, object], among: Mapping[str, object] | None = None
) -> dict[str, str]:
    return {
        key: f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
        for key in among or {**before, **now}
        if before.get(key) != now.get(key)
    }
