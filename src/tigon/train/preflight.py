"""The checks that need no model, and so can run before the seconds that importing torch takes."""

import os
import tempfile
from pathlib import Path

from tigon.data.sources import Source, find_sources
from tigon.errors import TigonError
from tigon.train.config import TrainConfig


def preflight(config: TrainConfig) -> list[Source]:
    """Checks the launch and the output folder, and finds the datasets' files."""
    if (processes := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise TigonError(
            f"WORLD_SIZE is {processes}, but training runs on one device for now. Start a single process."
        )
    check_output_dir(config.output_dir, overwrite=config.overwrite_output_dir)
    return find_sources(config.dataset, config.dataset_dir, config.media_dir)


def check_output_dir(output_dir: Path, *, overwrite: bool, key: str = "output_dir") -> None:
    """Leaves nothing behind, so that a run which fails later does not litter."""
    try:
        if output_dir.is_dir() and any(output_dir.iterdir()) and not overwrite:
            raise TigonError(
                f"{key}: {output_dir} already holds files. Choose another folder, or set "
                "overwrite_output_dir: true to replace the model in it."
            )
        existing = next(
            path for path in (output_dir, *output_dir.absolute().parents) if os.path.lexists(path)
        )
        tempfile.TemporaryDirectory(dir=existing).cleanup()
    except OSError as error:
        raise TigonError(
            f"{key}: cannot write to {output_dir} ({error.strerror}). Choose another folder."
        ) from error
