"""The files of generated text in an output folder. Users give such names to their own files too."""

from collections.abc import Sequence
from pathlib import Path

from tigon.data.sources import Source
from tigon.errors import SharedError, TigonError
from tigon.train.config import TrainConfig
from tigon.train.config_file import RESOLVED_FILE, read_config

COMPLETIONS_FILE = "completions.jsonl"
PREDICTIONS_FILE = "generated_predictions.jsonl"


def outdated_files(config: TrainConfig, sources: Sequence[Source]) -> list[Path]:
    """Those that the folder's earlier run wrote, and this one neither writes nor reads."""
    folder, data = config.output_dir, {path.resolve() for source in sources for path in source.files}
    own = _written_by(config)
    for name in own:
        if (folder / name).resolve() in data:
            raise SharedError(f"This run writes {folder / name}, which is also its data. Move that file.")
    try:
        earlier = _written_by(read_config(folder / RESOLVED_FILE)[0])
    except (TigonError, OSError):
        return []
    return [folder / name for name in earlier - own if (folder / name).resolve() not in data]


def _written_by(config: TrainConfig) -> set[str]:
    is_written = {
        COMPLETIONS_FILE: config.stage == "grpo" and config.log_completions > 0,
        PREDICTIONS_FILE: config.generates and config.evaluates,
    }
    return {name for name, written in is_written.items() if written}
