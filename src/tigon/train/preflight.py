"""The checks that need no model, and so run before the seconds that importing torch takes."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tigon.checkpoint.output_dir import find_resume_checkpoint, holds_files, lock_output_dir, read_state
from tigon.config.schema import TrainConfig
from tigon.data.readers.sources import Source
from tigon.errors import TigonError
from tigon.train.file_conflicts import inputs_in_output_dir


def preflight(config: TrainConfig, sources: Sequence[Source] = ()) -> None:
    """Checks the precision, the evaluation settings and the output folder."""
    _check_evaluation(config)
    _check_writable(config.output_dir, "output_dir")
    with lock_output_dir(config.output_dir):
        inputs_in_output_dir(config, sources)
        if start := find_resume_checkpoint(config):
            read_state(start)


def check_output_dir(output_dir: Path, *, overwrite: bool, key: str = "output_dir") -> None:
    """Refuses a folder that cannot be written to, or that has files unless `overwrite` is set."""
    _check_writable(output_dir, key)
    if holds_files(output_dir) and not overwrite:
        raise TigonError(
            f"{key}: {output_dir} already holds files. Choose another folder, or set "
            "overwrite_output_dir: true to replace the model in it."
        )


def _check_evaluation(config: TrainConfig) -> None:
    for key in ("eval_strategy", "save_strategy") if config.load_best_model_at_end else ():
        if getattr(config, key) == "no":
            raise TigonError(
                f"load_best_model_at_end chooses among evaluated checkpoints, but {key} is no. "
                "Set it to steps or epoch."
            )
    if config.early_stopping_patience and config.eval_strategy == "no":
        raise TigonError(
            "early_stopping_patience counts evaluations, but eval_strategy is no. Set it to steps or epoch."
        )
    if config.eval_metrics and not config.generates:
        raise TigonError("eval_metrics scores generated replies, but predict_with_generate is false.")


def _check_writable(output_dir: Path, key: str) -> None:
    """Tries writing in the nearest folder that exists, so that a run which fails later leaves nothing."""
    try:
        existing = next(
            path for path in (output_dir, *output_dir.absolute().parents) if os.path.lexists(path)
        )
        tempfile.TemporaryDirectory(dir=existing).cleanup()
    except OSError as error:
        raise TigonError(
            f"{key}: cannot write to {output_dir} ({error.strerror}). Choose another folder."
        ) from error
