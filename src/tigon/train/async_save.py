"""Writes checkpoints on a background thread, one at a time, straight from the memory that trains.

There is no copy of the state. The next step's forward and backward passes run meanwhile, since they change
none of it, and its update waits until the last trained tensor has been handed to the operating system.
Writing frozen weights, flushing to disk and removing old checkpoints do not hold up training.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import torch

from tigon.checkpoint.model_files import ModelFiles
from tigon.checkpoint.output_dir import (
    CHECKPOINT_WRITER,
    FORMAT_VERSION,
    checkpoint_folder,
    remove_old_checkpoints,
    remove_superseded,
)
from tigon.checkpoint.parallel_write import thread_on_stream, write_on_all_ranks
from tigon.checkpoint.saved_names import STATE_FILE, TRAINER_STATE_FILE
from tigon.checkpoint.writer import TensorFiles, size_of
from tigon.config.schema import TrainConfig
from tigon.optim.adamw import AdamW
from tigon.runtime.host_group import HostGroup
from tigon.runtime.publishing import draft_of_folder, publish_folder, write_json
from tigon.runtime.storage import free_bytes
from tigon.train.training_state import TrainingState


class SavedCheckpoint(NamedTuple):
    """A checkpoint that has been written."""

    step: int
    folder: Path


class BestCheckpoint(NamedTuple):
    """The checkpoint with the best evaluation metric so far."""

    step: int
    folder: Path
    metric: float


class SaveRequest(NamedTuple):
    """What to write in one checkpoint, and what to remove afterwards."""

    step: int
    best: BestCheckpoint | None  # This is the best checkpoint as of the moment that this one exists.
    trainer_state: Mapping[str, object]
    state: Mapping[str, object] | None  # None saves only the model.
    removes_old: bool
    removes_superseded: bool


class AsyncSaver:
    """Saves checkpoints in the background. `last` and `best` name only checkpoints that are complete."""

    def __init__(
        self,
        config: TrainConfig,
        model: ModelFiles,
        state: TrainingState,
        optimizer: AdamW,
        device: torch.device,
        say: Callable[[str], None],
        host_group: HostGroup,
    ) -> None:
        self._host_group = host_group.for_another_thread()
        self.last: SavedCheckpoint | None = None
        self.best: BestCheckpoint | None = None
        self._config, self._model, self._state, self._optimizer = config, model, state, optimizer
        self._say = say
        # The copies must not queue behind the next step. No stream that captures a graph has this priority.
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = thread_on_stream(stream, "tigon-save")
        self._pending: tuple[SaveRequest, Future[tuple[Path, str]]] | None = None

    def warn_if_disk_is_short(self) -> None:
        """Warns if the disk cannot hold two checkpoints."""
        needed = self._size(with_state=not self._config.save_only_model)
        if (free := free_bytes(self._config.output_dir)) < 2 * needed:
            self._say(
                f"A checkpoint takes {needed / 2**30:.1f} GiB, an old one is removed only after the next is "
                f"written, and {self._config.output_dir} has {free / 2**30:.1f} GiB free. Saves may fail."
            )

    def start(self, request: SaveRequest) -> None:
        """Starts a save, after waiting for the previous one. The device must be idle."""
        self.wait()
        state_files = {} if request.state is None else self._state.files()
        self._pending = (
            request,
            self._thread.submit(self._write, request, state_files, self._optimizer.hold_updates()),
        )

    def poll(self) -> None:
        """Reports the save in progress if it has finished, without blocking."""
        if self._pending and self._pending[1].done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save in progress, and reports it. A failed save never ends the run."""
        if not self._pending:
            return
        (request, written), self._pending = self._pending, None
        folder = checkpoint_folder(self._config.output_dir, request.step)
        if error := written.exception():
            self._say(f"{folder.name} was not saved: {str(error).rstrip('.')}. {self.last_checkpoint_note()}")
        else:
            saved_in, remark = written.result()
            self.last, self.best = SavedCheckpoint(request.step, saved_in), request.best
            if request.best and request.best.folder == folder:
                self.best = request.best._replace(folder=saved_in)
            if saved_in != folder:
                remark = f", because {folder.name} is taken by something that this run did not write{remark}"
            self._say(f"Saved {saved_in}{remark}")

    def last_checkpoint_note(self) -> str:
        """Returns a sentence that tells the user where the last checkpoint is."""
        return f"The last checkpoint is {self.last.folder}." if self.last else "There is no checkpoint."

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def _size(self, with_state: bool) -> int:
        return size_of(self._model.files) + with_state * self._state.nbytes

    def _write(self, request: SaveRequest, state_files: TensorFiles, copied: Event) -> tuple[Path, str]:
        """Runs on the background thread. Returns the checkpoint's folder, and a remark for the message."""
        host_group = self._host_group
        try:
            state_names = [name for names in host_group.gather(list(state_files)) for name in names]
            with host_group.enter_on_rank0(partial(self._draft, request, state_names)) as draft:
                write_on_all_ranks(draft, self._model.files, host_group, state_files, copied.set)
                saved_in = host_group.run_on_rank0(partial(self._publish, request, draft))
        finally:
            copied.set()
        return saved_in, host_group.run_on_rank0(partial(self._remove_old, request))

    @contextmanager
    def _draft(self, request: SaveRequest, state_names: list[str]) -> Iterator[Path]:
        output_dir = self._config.output_dir
        if request.removes_superseded and free_bytes(output_dir) < self._size(request.state is not None):
            remove_superseded(output_dir)  # Otherwise they would keep this run from ever saving.
        names = [*self._model.names(), *state_names, STATE_FILE, TRAINER_STATE_FILE]
        with draft_of_folder(checkpoint_folder(output_dir, request.step), CHECKPOINT_WRITER, names) as draft:
            yield draft

    def _publish(self, request: SaveRequest, draft: Path) -> Path:
        if request.state is not None:
            write_json(draft / STATE_FILE, {"format_version": FORMAT_VERSION, **request.state})
        self._model.write_metadata(draft, {TRAINER_STATE_FILE: request.trainer_state})
        return publish_folder(
            draft, checkpoint_folder(self._config.output_dir, request.step), CHECKPOINT_WRITER
        )

    def _remove_old(self, request: SaveRequest) -> str:
        output_dir = self._config.output_dir
        try:
            if request.removes_old:
                best = request.best.folder if request.best else None
                remove_old_checkpoints(output_dir, self._config.save_total_limit, best)
            if request.removes_superseded:
                remove_superseded(output_dir)
        except OSError as error:
            return f", but an old checkpoint could not be removed: {error}"
        return ""
