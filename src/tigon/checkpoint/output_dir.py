"""Manages `output_dir`: whether a run starts or resumes there, and which checkpoints it keeps."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tigon.checkpoint.saved_names import (
    RUN_FILES,
    STATE_FILE,
    TRAINER_STATE_FILE,
    UNFINISHED_FILE,
    finish_early_save,
    recognize_model,
    recognize_run,
    saved_step,
)
from tigon.config.schema import TrainConfig
from tigon.config.secrets import without_secrets
from tigon.errors import TigonError
from tigon.runtime.files import read_json_object
from tigon.runtime.publishing import (
    MODEL_ENTRY_FILES,
    Publisher,
    is_bookkeeping,
    is_vacant,
    locked,
    recover_folder,
    refuse_if_any,
    unused_folder,
)
from tigon.runtime.storage import is_incomplete, sync, wait_for_files

FORMAT_VERSION = 2
CHECKPOINT_WRITER = "checkpoint"

_SAVED_FOLDERS = ("checkpoint-[0-9]*", "superseded-[0-9]*/checkpoint-[0-9]*", "unpublished-[0-9]*")
_START_AGAIN = "or set overwrite_output_dir: true to start again"
# These keys do not affect what is learned, and a job script may set them anew at each start.
_INCIDENTAL_KEYS = {
    *("resume_from_checkpoint", "overwrite_output_dir", "output_dir", "run_name", "logging_dir"),
    *("logging_steps", "report_to", "push_to_hub", "hub_model_id", "hub_private_repo", "hub_revision"),
}


def run_files(output_dir: Path) -> Publisher:
    """Returns the publisher of the files that a run writes directly in its output folder."""
    return Publisher(output_dir, "train", recognize_run)


def checkpoint_files(checkpoint: Path) -> Publisher:
    """Returns the publisher of the files in one checkpoint."""
    return Publisher(checkpoint, CHECKPOINT_WRITER, recognize_model)


def model_files_in(folder: Path) -> dict[str, str]:
    """Returns the files of the final model that a run has left in a folder, with their digests."""
    return {name: digest for name, digest in run_files(folder).owned().items() if name not in RUN_FILES}


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    """Returns the folder of the checkpoint that is saved after `step`."""
    return output_dir / f"checkpoint-{step}"


def checkpoints_in(output_dir: Path) -> list[Path]:
    """Returns the checkpoints that Tigon saved and that nobody has renamed, oldest first."""
    found = _numbered(output_dir, "checkpoint")
    return [path for path in found if saved_step(path) == _number(path) and not is_incomplete(path)]


def superseded_checkpoints(output_dir: Path) -> list[Path]:
    """Returns the checkpoints that a later run has moved into a superseded-N folder."""
    folders = (path for path in _numbered(output_dir, "superseded") if not path.is_symlink())
    return [checkpoint for folder in folders for checkpoint in checkpoints_in(folder)]


def holds_files(folder: Path, besides: Path | None = None) -> bool:
    """Returns whether a folder has anything in it other than Tigon's bookkeeping and the path `besides`."""
    return folder.is_dir() and any(
        not is_bookkeeping(path) and not (besides and besides.resolve().is_relative_to(path.resolve()))
        for path in folder.iterdir()
    )


@contextmanager
def lock_output_dir(folder: Path) -> Iterator[None]:
    """Locks an output folder against other writers, and completes any save that a killed run left in it."""
    with locked(folder, "output_dir"):
        for saved in (path for pattern in _SAVED_FOLDERS for path in folder.glob(pattern)):
            if saved.resolve().is_relative_to(folder.resolve()):  # Behind a link, another run may be writing.
                recover_folder(saved)
        if not run_files(folder).manifest.exists():
            finish_early_save(folder)
        yield


def find_resume_checkpoint(config: TrainConfig) -> Path | None:
    """Returns the checkpoint to resume from, if any, or refuses the folder. The caller holds its lock."""
    folder, requested = config.output_dir, config.resume_from_checkpoint
    unfinished = bool(run_files(folder).owned([UNFINISHED_FILE]))
    own = checkpoints_in(folder)
    # Another trainer's checkpoint is chosen only so that `read_state` can say what to do with it.
    other_trainers = [
        path for path in _numbered(folder, "checkpoint") if (path / TRAINER_STATE_FILE).is_file()
    ]
    last = next(reversed(own or other_trainers * (not unfinished)), None)
    has_model = any((folder / name).exists() for name in MODEL_ENTRY_FILES)
    # A free folder holds at most the checkpoints and logs of an unfinished run.
    is_free = not holds_files(folder, besides=config.tokenized_path) or (unfinished and not has_model)

    if isinstance(requested, Path):
        if not requested.is_dir():
            raise TigonError(
                f"resume_from_checkpoint: {requested} is not a folder. Give a checkpoint-N folder."
            )
        if is_free or config.overwrite_output_dir or folder.resolve() in requested.resolve().parents:
            return requested
    elif requested:
        if last or (unfinished and is_free):
            return last
        raise TigonError(
            f"resume_from_checkpoint is true, but {folder} holds no checkpoint. Remove the key to start anew."
        )
    elif config.overwrite_output_dir:
        last = next((path for path in reversed(own) if (path / STATE_FILE).is_file()), None)
        return last if last and requested is None and unfinished and _has_same_config(last, config) else None
    elif is_free and not last:
        return None
    elif last and requested is None and (unfinished or not has_model):
        return last
    resume_hint = f"resume_from_checkpoint: true to continue from {last.name}, or " if last else ""
    raise TigonError(
        f"output_dir: {folder} already holds files{', among them a finished model' if has_model else ''}. "
        f"Choose another folder, or set {resume_hint}overwrite_output_dir: true to "
        "replace the model in it."
    )


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Reads a checkpoint's state.json, which holds all of the training state except the tensors."""
    if is_incomplete(checkpoint):
        raise damaged_error(checkpoint, "its save or its removal has not finished")
    if not (checkpoint / STATE_FILE).is_file():
        if not (checkpoint / TRAINER_STATE_FILE).is_file():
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
    if version not in range(1, FORMAT_VERSION + 1):
        raise damaged_error(checkpoint, f"its format version is {version!r}")
    return state


def damaged_error(checkpoint: Path, cause: object) -> TigonError:
    """Returns the error for a checkpoint that cannot be read."""
    return TigonError(
        f"{checkpoint} is damaged ({cause}). Copy it again, or set resume_from_checkpoint to an earlier one."
    )


def check_checkpoint_names(folder: Path, start: Path | None, steps: range) -> None:
    """Refuses a run if something that it cannot move has the name of a checkpoint of one of `steps`."""
    superseded = _to_supersede(folder, start)
    # A checkpoint that stayed in place would later be resumed instead of this run's.
    in_the_way = [path for path in superseded if not _is_movable(path)]
    for path in folder.glob("checkpoint-*"):
        if (
            re.fullmatch("checkpoint-[1-9][0-9]*", path.name)
            and _number(path) in steps
            and not is_vacant(path)
        ):
            in_the_way += checkpoint_files(path).others() if path in superseded else [path]
    refuse_if_any(in_the_way, "output_dir")


def mark_started(folder: Path, start: Path | None, inputs: Collection[str]) -> Path | None:
    """Marks the folder as holding an unfinished run, and hands the files in `inputs` over to the user.

    Checkpoints that do not lead up to `start` move into a superseded-N folder, which is returned.
    """
    files, moved_to = run_files(folder), None
    files.disown(inputs)
    if superseded := _to_supersede(folder, start):
        moved_to = unused_folder(folder, "superseded")
        moved_to.mkdir()
        # The newest goes last, so that a kill in between leaves the earlier run where it was.
        for checkpoint in superseded:
            checkpoint_files(checkpoint).move_to(moved_to / checkpoint.name, TRAINER_STATE_FILE)
        sync(folder)
    # The mark comes last, or after a kill a finished run's checkpoints could be mistaken for this run's.
    if not files.owned([UNFINISHED_FILE]):
        files.write(UNFINISHED_FILE, b"A Tigon run has started in this folder and has not finished.\n")
    return moved_to


def mark_finished(folder: Path) -> None:
    """Removes the mark that `mark_started` left."""
    run_files(folder).remove([UNFINISHED_FILE])


def require_shared(folder: Path) -> None:
    """Refuses a folder in which this rank cannot see the mark that rank 0 has left."""
    try:
        wait_for_files([folder / UNFINISHED_FILE])
    except FileNotFoundError as error:
        raise TigonError(
            f"output_dir: {folder} is not the folder that rank 0 sees. Use a shared file system."
        ) from error


def remove_superseded(folder: Path) -> None:
    """Deletes the checkpoints that `mark_started` moved aside."""
    for checkpoint in superseded_checkpoints(folder):
        _remove_checkpoint(checkpoint)
        with suppress(OSError):  # The folder is not empty yet, or holds a file of the user's.
            checkpoint.parent.rmdir()


def remove_old_checkpoints(folder: Path, limit: int | None, best: Path | None) -> None:
    """Deletes the oldest checkpoints beyond `limit`.

    As in transformers' Trainer, the best one counts towards the limit, but neither it nor the newest is ever
    removed.
    """
    if not limit:
        return
    found = [path for path in checkpoints_in(folder) if _is_movable(path)]
    removable = [path for path in found[:-1] if not best or path.resolve() != best.resolve()]
    for checkpoint in removable[: max(0, len(found) - limit)]:
        _remove_checkpoint(checkpoint)


def _remove_checkpoint(checkpoint: Path) -> None:
    if _is_movable(checkpoint):
        checkpoint_files(checkpoint).discard(TRAINER_STATE_FILE)


def _is_movable(checkpoint: Path) -> bool:
    """Returns False for a symlink or a checkpoint with an edited state, both of which belong to the user."""
    return not checkpoint.is_symlink() and bool(checkpoint_files(checkpoint).owned([TRAINER_STATE_FILE]))


def _to_supersede(folder: Path, start: Path | None) -> list[Path]:
    """Returns the checkpoints that do not lead up to `start`."""
    found = checkpoints_in(folder)
    resolved = [path.resolve() for path in found]
    return found[resolved.index(start.resolve()) + 1 :] if start and start.resolve() in resolved else found


def _has_same_config(checkpoint: Path, config: TrainConfig) -> bool:
    before, now = without_secrets(read_state(checkpoint).get("settings", {})), config.public_settings()
    # A key that is newer than the checkpoint is unchanged unless it is set.
    keys = (before.keys() | config.model_fields_set) & now.keys() - _INCIDENTAL_KEYS
    return all(before.get(key) == now[key] for key in keys)


def _numbered(folder: Path, stem: str) -> list[Path]:
    found = (path for path in folder.glob(f"{stem}-*") if re.fullmatch(rf"{stem}-[0-9]+", path.name))
    return sorted(filter(Path.is_dir, found), key=_number)


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])
