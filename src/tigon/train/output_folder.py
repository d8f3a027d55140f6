"""The output folder as a whole: whether a run starts or resumes in it, and which checkpoints it keeps."""

import errno
import fcntl
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tigon.data.files import read_json_object
from tigon.errors import TigonError
from tigon.train.config import TrainConfig
from tigon.train.publishing import (
    LEFTOVERS,
    MODEL_ENTRANCES,
    complete_model,
    remove_folder,
    remove_leftovers,
    sync,
)

FORMAT_VERSION = 1
STATE_FOLDER = "training_state"  # Not beside the weights, where servers load every safetensors file.
STATE_FILE = f"{STATE_FOLDER}/state.json"

_UNFINISHED = ".unfinished"  # There from a run's first step to its last file, and locked while it lives.
_START_AGAIN = "or set overwrite_output_dir: true to start again"


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def checkpoints_in(output_dir: Path) -> list[Path]:
    """The oldest first."""
    return _numbered(output_dir, "checkpoint")


def holds_files(folder: Path, besides: Path | None = None) -> bool:
    return folder.is_dir() and any(
        path.name not in LEFTOVERS and not (besides and besides.resolve().is_relative_to(path.resolve()))
        for path in folder.iterdir()
    )


def find_start(config: TrainConfig) -> Path | None:
    """The checkpoint to resume from, if any. Refuses a folder in which the run would destroy something."""
    folder, asked = config.output_dir, config.resume_from_checkpoint
    if unfinished := (folder / _UNFINISHED).is_file():
        with _locked(folder):
            complete_model(folder)
    last = next(reversed(checkpoints_in(folder)), None)
    has_model = any((folder / name).exists() for name in MODEL_ENTRANCES)
    # Nothing in it but, perhaps, checkpoints and what a run writes on its way.
    is_free = not holds_files(folder, besides=config.tokenized_path) or (unfinished and not has_model)

    if isinstance(asked, Path):
        if not asked.is_dir():
            raise TigonError(f"resume_from_checkpoint: {asked} is not a folder. Give a checkpoint-N folder.")
        if is_free or config.overwrite_output_dir or folder.resolve() in asked.resolve().parents:
            return asked
    elif asked:
        if last or (unfinished and is_free):
            return last
        raise TigonError(
            f"resume_from_checkpoint is true, but {folder} holds no checkpoint. Remove the key to start anew."
        )
    elif config.overwrite_output_dir or (is_free and not last):
        return None
    elif last and asked is None and (unfinished or not has_model):
        return last
    goes_on = f"resume_from_checkpoint: true to go on from {last.name}, or " if last else ""
    raise TigonError(
        f"output_dir: {folder} already holds files{', among them a finished model' if has_model else ''}. "
        f"Choose another folder, or set {goes_on}overwrite_output_dir: true to "
        "replace the model in it."
    )


def read_state(checkpoint: Path) -> dict[str, Any]:
    """The part of the training state that is not tensors."""
    if not (checkpoint / STATE_FILE).is_file():
        if not (checkpoint / "trainer_state.json").is_file():
            raise TigonError(f"{checkpoint} is not a checkpoint. Resume from a checkpoint-N folder.")
        key = "adapter" if (checkpoint / "adapter_config.json").is_file() else "model"
        cause = (
            "was written by Trainer or LLaMA-Factory, whose pickled optimizer state is never loaded"
            if any(checkpoint.glob("*.pt")) or any(checkpoint.glob("*.pth")) or any(checkpoint.glob("*.bin"))
            else "has no optimizer state, as under save_only_model"
        )
        raise TigonError(
            f"{checkpoint} {cause}, so it cannot be resumed. To train on from its weights, give it as "
            f"{key}_name_or_path and choose a new output_dir, {_START_AGAIN}."
        )
    state: dict[str, Any] = read_json_object(checkpoint / STATE_FILE)
    version = state.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TigonError(
            f"{checkpoint} has format version {version}, and this Tigon reads up to {FORMAT_VERSION}. "
            "Upgrade Tigon to resume it."
        )
    if version != FORMAT_VERSION:
        raise damaged(checkpoint, f"its format version is {version!r}")
    return state


def damaged(checkpoint: Path, cause: object) -> TigonError:
    return TigonError(
        f"{checkpoint} is damaged ({cause}). Copy it again, or set resume_from_checkpoint to an earlier one."
    )


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Keeps other runs out. Unless the block ends well, the folder stays marked as an unfinished run's."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        sync(folder)
        remove_leftovers(folder)
        yield
        (folder / _UNFINISHED).unlink(missing_ok=True)


def require_occupied(folder: Path) -> None:
    if not folder.is_dir() or folder / _UNFINISHED not in folder.iterdir():
        raise TigonError(
            f"output_dir: {folder} is not the folder that rank 0 sees. Use a shared file system."
        )


def set_aside(folder: Path, start: Path | None) -> Path | None:
    """Moves the checkpoints that do not lead up to `start` out of this run's way. Returns where to."""
    others = checkpoints_in(folder)
    resolved = [path.resolve() for path in others]
    if start and start.resolve() in resolved:
        others = others[resolved.index(start.resolve()) + 1 :]
    if not others:
        return None
    aside = next(path for n in itertools.count(1) if not (path := folder / f"superseded-{n}").exists())
    aside.mkdir()
    # The newest goes last, so that a kill in between leaves the earlier run where it was.
    for checkpoint in others:
        checkpoint.rename(aside / checkpoint.name)
    sync(folder)
    return aside


def remove_superseded(folder: Path) -> None:
    for aside in _numbered(folder, "superseded"):
        remove_folder(aside)


def remove_old_checkpoints(folder: Path, limit: int | None, best: Path | None) -> None:
    """As in Trainer, the best counts towards the limit, but neither it nor the newest is ever removed."""
    found = checkpoints_in(folder)
    removable = [path for path in found[:-1] if not best or path.resolve() != best.resolve()]
    for checkpoint in removable[: max(0, len(found) - limit)] if limit else ():
        remove_folder(checkpoint)


def _numbered(folder: Path, stem: str) -> list[Path]:
    found = (path for path in folder.glob(f"{stem}-*") if re.fullmatch(rf"{stem}-[0-9]+", path.name))
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.rpartition("-")[2]))


def _locked(folder: Path) -> IO[bytes]:
    """Closing the file frees the lock, and so does the end of the process, however it comes."""
    file = (folder / _UNFINISHED).open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other means a file system without locks.
            file.close()
            raise TigonError(
                f"output_dir: another run is training in {folder}. Stop it, or choose another folder."
            ) from error
    return file
