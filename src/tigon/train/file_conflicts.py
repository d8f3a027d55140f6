"""Keeps a command from replacing or removing a file that it reads.

The preflight checks use this module, so it must not import torch.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tigon.checkpoint.output_dir import checkpoint_files, checkpoints_in, run_files, superseded_checkpoints
from tigon.checkpoint.saved_names import (
    COMPLETIONS_FILE,
    PREDICTIONS_FILE,
    TRAINER_STATE_FILE,
    UNFINISHED_FILE,
)
from tigon.config.keys.export import ExportConfig
from tigon.config.load import RESOLVED_FILE
from tigon.config.schema import TrainConfig
from tigon.data.readers.sources import Source, evaluation_sources
from tigon.errors import TigonError
from tigon.metrics.reporters import LOG_FILE
from tigon.metrics.results import PLOT_FILES, RESULT_FILES
from tigon.runtime.publishing import is_bookkeeping

_MODEL_KEYS = ("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters")
_ROLES = {"model_name_or_path": "the model being trained", "adapter_name_or_path": "the adapter itself"}


def written_by(config: TrainConfig) -> set[str]:
    """Returns the names of the files that this run may write beside its model."""
    names = {UNFINISHED_FILE, RESOLVED_FILE, LOG_FILE, TRAINER_STATE_FILE}
    names.update(RESULT_FILES if config.evaluates else RESULT_FILES[:2])
    if config.plot_loss:
        names.update(PLOT_FILES.values())
    if config.logs_completions:
        names.add(COMPLETIONS_FILE)
    if config.generates and config.evaluates:
        names.add(PREDICTIONS_FILE)
    return names


def check_no_model_in(config: TrainConfig | ExportConfig, folder: Path, key: str) -> None:
    """Refuses to write a model over one that the command reads, even if only through symlinks."""
    for model_key, path in _named_files(config):
        if (
            model_key in _MODEL_KEYS
            and not is_bookkeeping(path)
            and folder.resolve() in (path.parent.resolve(), path.resolve().parent)
        ):
            role = _ROLES.get(model_key, "the reference model")
            raise TigonError(f"{key}: {folder} is {role}, which {model_key} names. Choose another folder.")


def inputs_in_output_dir(config: TrainConfig, sources: Sequence[Source]) -> set[str]:
    """Returns an earlier run's files that this run reads, and refuses any that it would have to remove."""
    folder = config.output_dir.resolve()
    check_no_model_in(config, config.output_dir, "output_dir")
    data = [*sources, *evaluation_sources(config, sources)]
    inputs = [*_named_files(config), *(("dataset", path) for source in data for path in source.files)]
    inside = {path.resolve(): key for key, path in inputs if path.resolve().is_relative_to(folder)}
    for checkpoint in (*checkpoints_in(folder), *superseded_checkpoints(folder)):
        keys = {str(p.relative_to(checkpoint)): k for p, k in inside.items() if p.is_relative_to(checkpoint)}
        if keys and (read := checkpoint_files(checkpoint).owned(keys)):
            raise TigonError(
                f"{keys[min(read)]}: {checkpoint} is a checkpoint in output_dir, where this run may remove "
                "it. Choose another output_dir, or continue its run with resume_from_checkpoint."
            )
    names = {str(path.relative_to(folder)) for path in inside}
    if written := names & written_by(config):
        raise TigonError(f"This run writes {folder / min(written)}, which is also its data. Move that file.")
    return set(run_files(folder).owned(names))


def _named_files(config: TrainConfig | ExportConfig) -> Iterator[tuple[str, Path]]:
    """Yields every file that a setting names, and those in the folders of models and adapters."""
    for key, value in config:
        for name in (value if isinstance(value, tuple) else str(value).split(",")) if value else ():
            path = Path(os.path.expanduser(str(name).strip()))  # noqa: PTH111 (it may be any text)
            if key in _MODEL_KEYS and os.path.isdir(path):  # noqa: PTH112
                yield from ((key, file) for file in path.iterdir() if file.is_file())
            elif key not in _MODEL_KEYS and os.path.isfile(path):  # noqa: PTH113
                yield key, path
