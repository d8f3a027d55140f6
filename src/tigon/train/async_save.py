"""Writes checkpoints on a thread of its own, one at a time, straight from the memory that trains.

There is no copy of the state. The next step's forward and backward passes run meanwhile, since they change
none of it, and its update waits until the last trained tensor has been handed to the operating system.
Frozen weights, the flush to disk and the removal of old checkpoints hold up nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import torch

from tigon.checkpoint.model_files import ModelFiles, free_bytes
from tigon.checkpoint.output_dir import (
    CHECKPOINT_WRITER,
    FORMAT_VERSION,
    checkpoint_folder,
    remove_old_checkpoints,
    remove_superseded,
)
from tigon.checkpoint.saved_names import STATE_FILE, STATE_FOLDER, TRAINER_STATE_FILE
from tigon.checkpoint.writer import Files, size_of, write_files
from tigon.config.schema import TrainConfig
from tigon.optim.adamw import AdamW
from tigon.runtime.host_group import HostGroup
from tigon.runtime.publishing import draft_in, publish_folder, write_json
from tigon.train.training_state import TrainingState


class Saved(NamedTuple):
    step: int
    folder: Path


class Best(NamedTuple):
    step: int
    folder: Path
    metric: float


class Save(NamedTuple):
    step: int
    best: Best | None  # Once this checkpoint exists.
    trainer_state: Mapping[str, object]
    state: Mapping[str, object] | None  # None saves only the model.
    removes_old: bool
    removes_superseded: bool


class Saver:
    """`last` and `best` name only checkpoints that were published."""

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
        self._host_group = host_group.aside()
        self.last: Saved | None = None
        self.best: Best | None = None
        self._config, self._model, self._state, self._optimizer = config, model, state, optimizer
        self._say = say
        # The copies must not queue behind the next step. No stream that captures a graph has this priority.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tigon-save")
        self._pending: tuple[Save, Future[tuple[Path, str]]] | None = None

    def warn_of_little_room(self) -> None:
        needed = size_of(self._files(with_state=not self._config.save_only_model))
        if (free := free_bytes(self._config.output_dir)) < 2 * needed:
            self._say(
                f"A checkpoint takes {needed / 2**30:.1f} GiB, an old one goes only once the next is whole, "
                f"and {self._config.output_dir} has {free / 2**30:.1f} GiB free. Saves may fail."
            )

    def start(self, save: Save) -> None:
        """The device must be idle."""
        self.wait()
        files = self._files(with_state=save.state is not None)
        self._pending = save, self._thread.submit(self._write, save, files, self._optimizer.hold_updates())

    def poll(self) -> None:
        if self._pending and self._pending[1].done():
            self.wait()

    def wait(self) -> None:
        """Reports the save that is under way. Its failure, whatever the cause, does not end the run."""
        if not self._pending:
            return
        (save, written), self._pending = self._pending, None
        folder = checkpoint_folder(self._config.output_dir, save.step)
        if error := written.exception():
            self._say(f"{folder.name} was not saved: {str(error).rstrip('.')}. {self.whereabouts()}")
        else:
            place, remark = written.result()
            self.last, self.best = Saved(save.step, place), save.best
            if save.best and save.best.folder == folder:
                self.best = save.best._replace(folder=place)
            if place != folder:
                remark = f", because {folder.name} is taken by something that this run did not write{remark}"
            self._say(f"Saved {place}{remark}")

    def whereabouts(self) -> str:
        return f"The last checkpoint is {self.last.folder}." if self.last else "There is no checkpoint."

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def _files(self, with_state: bool) -> Files:
        return self._model.files | (self._state.files() if with_state else {})

    def _write(self, save: Save, files: Files, copied: Event) -> tuple[Path, str]:
        """Returns the checkpoint's folder, and what there is to add to the news of its success."""
        host_group = self._host_group
        try:
            with host_group.enter_on_rank0(partial(self._draft, save, files)) as draft:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    write_files(draft, files, copied.set, host_group)
                place = host_group.run_on_rank0(partial(self._publish, save, draft))
        finally:
            copied.set()
        return place, host_group.run_on_rank0(partial(self._tidy, save))

    @contextmanager
    def _draft(self, save: Save, files: Files) -> Iterator[Path]:
        output_dir = self._config.output_dir
        if save.removes_superseded and free_bytes(output_dir) < size_of(files):
            remove_superseded(output_dir)  # Or they would keep this run from ever saving.
        with draft_in(output_dir) as draft:
            if save.state is not None:
                (draft / STATE_FOLDER).mkdir()
            yield draft

    def _publish(self, save: Save, draft: Path) -> Path:
        self._model.describe(draft, {TRAINER_STATE_FILE: save.trainer_state})
        if save.state is not None:
            write_json(draft / STATE_FILE, {"format_version": FORMAT_VERSION, **save.state})
        return publish_folder(draft, checkpoint_folder(self._config.output_dir, save.step), CHECKPOINT_WRITER)

    def _tidy(self, save: Save) -> str:
        output_dir = self._config.output_dir
        try:
            if save.removes_old:
                best = save.best.folder if save.best else None
                remove_old_checkpoints(output_dir, self._config.save_total_limit, best)
            if save.removes_superseded:
                remove_superseded(output_dir)
        except OSError as error:
            return f", but an old checkpoint could not be removed: {error}"
        return ""
