"""The output folder as a whole: whether a run starts or resumes in it, and which checkpoints it keeps."""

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
    MODEL_ENTRANCES,
    Publisher,
    draft_in,
    is_bookkeeping,
    locked,
    refuse_if_any,
    sync,
    unused_folder,
)

FORMAT_VERSION = 1
CHECKPOINT_WRITER = "checkpoint"

_START_AGAIN = "or set overwrite_output_dir: true to start again"
# These change nothing that is learned, and a job script may fill them in anew at each start.
_INCIDENTAL_KEYS = {"resume_from_checkpoint", "overwrite_output_dir", "output_dir", "run_name", "logging_dir"}


def run_files(output_dir: Path) -> Publisher:
    return Publisher(output_dir, "train", recognize_run)


def checkpoint_files(checkpoint: Path) -> Publisher:
    return Publisher(checkpoint, CHECKPOINT_WRITER, recognize_model)


def model_files_in(folder: Path) -> dict[str, str]:
    """Returns the files of the final model that a run has left in a folder, with their digests."""
    return {name: digest for name, digest in run_files(folder).owned().items() if name not in RUN_FILES}


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def checkpoints_in(output_dir: Path) -> list[Path]:
    """Returns the checkpoints that Tigon saved under the names that they have, the oldest first."""
    return [path for path in _numbered(output_dir, "checkpoint") if saved_step(path) == _number(path)]


def superseded_checkpoints(output_dir: Path) -> list[Path]:
    folders = (path for path in _numbered(output_dir, "superseded") if not path.is_symlink())
    return [checkpoint for folder in folders for checkpoint in checkpoints_in(folder)]


def holds_files(folder: Path, besides: Path | None = None) -> bool:
    return folder.is_dir() and any(
        not is_bookkeeping(path) and not (besides and besides.resolve().is_relative_to(path.resolve()))
        for path in folder.iterdir()
    )


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Keeps other writers out of an output folder, and finishes what a killed run left in it."""
    with locked(folder, "output_dir"):
        if not run_files(folder).manifest.exists():
            finish_early_save(folder)
        yield


def find_start(config: TrainConfig) -> Path | None:
    """Returns the checkpoint to resume from, if any, or refuses the folder, which must be `occupied`."""
    folder, asked = config.output_dir, config.resume_from_checkpoint
    unfinished = bool(run_files(folder).owned([UNFINISHED_FILE]))
    own = checkpoints_in(folder)
    # Another trainer's checkpoint is chosen only so that `read_state` can say what to do with it.
    foreign = [path for path in _numbered(folder, "checkpoint") if (path / TRAINER_STATE_FILE).is_file()]
    last = next(reversed(own or foreign * (not unfinished)), None)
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
    elif config.overwrite_output_dir:
        last = next((path for path in reversed(own) if (path / STATE_FILE).is_file()), None)
        return last if last and asked is None and unfinished and _has_same_config(last, config) else None
    elif is_free and not last:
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
    if version != FORMAT_VERSION:
        raise damaged(checkpoint, f"its format version is {version!r}")
    return state


def damaged(checkpoint: Path, cause: object) -> TigonError:
    return TigonError(
        f"{checkpoint} is damaged ({cause}). Copy it again, or set resume_from_checkpoint to an earlier one."
    )


def check_checkpoint_names(folder: Path, start: Path | None, steps: range) -> None:
    """Refuses a run if it could not clear the name of a checkpoint that it may save after one of `steps`."""
    displaced = _displaced(folder, start)
    # One that stayed would be resumed in place of this run's checkpoints.
    in_the_way = [path for path in displaced if not _may_move(path)]
    for path in folder.glob("checkpoint-*"):
        if re.fullmatch("checkpoint-[1-9][0-9]*", path.name) and _number(path) in steps:
            in_the_way += checkpoint_files(path).others() if path in displaced else [path]
    refuse_if_any(in_the_way, "output_dir")


def begin(folder: Path, start: Path | None, inputs: Collection[str]) -> Path | None:
    """Makes the folder an unfinished run's. The earlier run's files that are `inputs` become the user's.

    Checkpoints that do not lead up to `start` move out of the way. Returns the folder that they are now in.
    """
    files, aside = run_files(folder), None
    files.disown(inputs)
    if displaced := _displaced(folder, start):
        aside = unused_folder(folder, "superseded")
        aside.mkdir()
        # The newest goes last, so that a kill in between leaves the earlier run where it was.
        for checkpoint in displaced:
            checkpoint_files(checkpoint).move_to(aside / checkpoint.name, TRAINER_STATE_FILE)
        sync(folder)
    # Only now, or a kill could leave a finished run's checkpoints to be taken for this run's.
    if not files.owned([UNFINISHED_FILE]):
        files.write(UNFINISHED_FILE, b"A Tigon run has started in this folder and has not finished.\n")
    return aside


def finish(folder: Path) -> None:
    run_files(folder).remove([UNFINISHED_FILE])


def require_shared(folder: Path) -> None:
    if not folder.is_dir() or folder / UNFINISHED_FILE not in folder.iterdir():
        raise TigonError(
            f"output_dir: {folder} is not the folder that rank 0 sees. Use a shared file system."
        )


def remove_superseded(folder: Path) -> None:
    for checkpoint in superseded_checkpoints(folder):
        _remove_checkpoint(checkpoint, folder)
        with suppress(OSError):  # It is not empty yet, or holds a file of the user's.
            checkpoint.parent.rmdir()


def remove_old_checkpoints(folder: Path, limit: int | None, best: Path | None) -> None:
    """As in Trainer, the best counts towards the limit, but neither it nor the newest is ever removed."""
    if not limit:
        return
    found = [path for path in checkpoints_in(folder) if _may_move(path)]
    removable = [path for path in found[:-1] if not best or path.resolve() != best.resolve()]
    for checkpoint in removable[: max(0, len(found) - limit)]:
        _remove_checkpoint(checkpoint, folder)


def _remove_checkpoint(checkpoint: Path, output_dir: Path) -> None:
    """Its files move into a draft first, so that nothing takes half a checkpoint for a whole one."""
    if _may_move(checkpoint):
        with draft_in(output_dir) as discarded:
            checkpoint_files(checkpoint).move_to(discarded / checkpoint.name, TRAINER_STATE_FILE)


def _may_move(checkpoint: Path) -> bool:
    """A link is the user's. So is a checkpoint whose state they edited, which would still pass for whole."""
    return not checkpoint.is_symlink() and bool(checkpoint_files(checkpoint).owned([TRAINER_STATE_FILE]))


def _displaced(folder: Path, start: Path | None) -> list[Path]:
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
