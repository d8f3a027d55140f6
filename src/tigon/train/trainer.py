"""A run's course from its first step to its last, with the evaluations, checkpoints and stops in between."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from tigon.checkpoint.model_files import ModelFiles
from tigon.checkpoint.output_dir import checkpoint_folder, run_files
from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import LoadedStep
from tigon.engine.step_queue import StepQueue, quick_collections
from tigon.errors import SharedError, TigonError
from tigon.metrics.history import History, StepRecord
from tigon.metrics.progress import ProgressDisplay, say
from tigon.metrics.reporters import Reporters
from tigon.train.async_save import Best, Save, Saved, Saver
from tigon.train.resume import Standing, describe, recorded_settings, take_over
from tigon.train.setup import Job
from tigon.train.signals import StopRequest
from tigon.train.training_state import TrainingState


class Trainer:
    def __init__(
        self, config: TrainConfig, job: Job, start: Path | None, device: torch.device, console: Console
    ) -> None:
        self._config, self._job, self._device, self._console = config, job, device, console
        self._say = partial(say, console)
        step, self._host_group = job.step, job.host_group
        self.history = History(job.schedule.total_steps, job.schedule.logging_steps, config.benchmark_marks)
        self.model = ModelFiles(
            step.shards(), job.source, step.adapters, config.model_name_or_path, base=job.base
        )
        self._state = TrainingState(step, self.model, device, job.host_group)
        self.saver = Saver(config, self.model, self._state, step.optimizer, device, self._say, job.host_group)
        self._queue = StepQueue(job.grpo or step, job.schedule, device, self._record)
        self._standing = Standing()
        self._owes_checkpoint = False
        self._step_saved_without_state: int | None = None
        self._evaluation: tuple[int, dict[str, float]] | None = None  # The latest, and its step.
        # It stays true when such a run resumes of itself, since the earlier run may still be in the folder.
        self.replaces_a_run = config.overwrite_output_dir and not config.resume_from_checkpoint
        if start:
            self._standing, self.saver.best = take_over(
                start, config, job.feed.identity, self.history, self._say
            )
            self._state.restore(start)
            self.saver.last = Saved(self.history.step, start)
        self._step_of_weights = self.history.step

    @property
    def skipped_rows(self) -> int:
        return self._standing.skipped_rows + self._job.feed.skipped

    def train(self, stop: StopRequest) -> bool:
        """Returns whether it reached the end. Either way, no save is under way afterwards."""
        config, schedule, history, standing = self._config, self._job.schedule, self.history, self._standing
        if config.save_strategy != "no":
            self.saver.warn_of_little_room()
        with self._marking_a_benchmark(), ExitStack() as stack:
            reporters = Reporters(
                config,
                recorded_settings(config),
                history,
                run_files(config.output_dir),
                standing.run_id,
                self._say,
                self._host_group.is_rank0,
            )
            self._reporters = stack.enter_context(closing(reporters))
            stack.enter_context(closing(self.saver))
            self._progress = stack.enter_context(
                ProgressDisplay(self._console, history, self._device, self._host_group.size)
            )
            steps = self._job.feed.steps(schedule.total_steps - history.step, after=standing.position)
            stack.enter_context(closing(steps))
            stack.enter_context(quick_collections())
            self._maybe_evaluate_and_save(stop)
            epoch = history.epoch
            for loaded in self._fed(steps):
                self._queue.add(loaded)
                stop.agree()
                planned = loaded[0]
                standing.position = planned.position
                standing.owes_evaluation = schedule.evaluation.is_due(planned.number, epoch, planned.epoch)
                self._owes_checkpoint |= schedule.saving.is_due(planned.number, epoch, planned.epoch)
                epoch = planned.epoch
                self._maybe_evaluate_and_save(stop)
                # A checkpoint of the model alone has taken this step's name, so the stop waits for the next.
                if stop.signal and self._step_saved_without_state != planned.number:
                    self._save_before_ending()
                    return False
            self._queue.finish()
            if history.step < schedule.total_steps:  # The data has run out.
                history.flush()
                self._reporters.report()
                standing.owes_evaluation = config.eval_strategy != "no"
                self._owes_checkpoint = config.save_strategy != "no"
                self._maybe_evaluate_and_save(StopRequest())
        return True

    def load_best(self) -> None:
        if not (best := self.saver.best):
            self._say("No checkpoint has a finite evaluation, so the model is the last step's.")
            return
        self._say(f"The best model is that of step {best.step}, with {self._metric} {best.metric:.4f}.")
        if best.step != self._step_of_weights:
            self._state.restore_weights(best.folder)
            self._step_of_weights = best.step

    def evaluate(self) -> dict[str, float]:
        """The figures of the weights as they are, with the time that finding them took."""
        assert self._job.evaluate
        if not self._evaluation or self._evaluation[0] != self._step_of_weights:
            started = time.perf_counter()
            # Whether and when a run evaluates must not change what it learns.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                figures = self._job.evaluate()
            shown = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            self._say(f"step {self._step_of_weights}  {shown}")
            self._evaluation = (
                self._step_of_weights,
                {"eval_runtime": time.perf_counter() - started} | figures,
            )
        return self._evaluation[1]

    def trainer_state(self, best: Best | None) -> dict[str, object]:
        return self.history.trainer_state(self._config.per_device_train_batch_size) | {
            "save_steps": self._job.schedule.saving.steps,
            "eval_steps": self._job.schedule.evaluation.steps,
            "best_metric": best and best.metric,
            "best_global_step": best and best.step,
            "best_model_checkpoint": best and str(best.folder),
        }

    @property
    def _metric(self) -> str:
        name = self._config.metric_for_best_model.removeprefix("eval_")
        return "eval_reward" if (name, self._config.stage) == ("loss", "grpo") else f"eval_{name}"

    @property
    def _is_saved(self) -> bool:
        """Before the first step there is nothing to save."""
        return self.history.step == (self.saver.last.step if self.saver.last else 0)

    def _record(self, record: StepRecord) -> None:
        self._step_of_weights = record.number
        self.history.add(record)
        self._progress.show(record)
        self._reporters.report()
        self.saver.poll()
        if (
            record.skipped
            and (count := self.history.totals.skipped_in_a_row) >= self._config.max_skipped_steps
        ):
            self.saver.wait()
            raise TigonError(
                f"{count} steps in a row, up to step {record.number}, had no finite gradient, which reaches "
                f"max_skipped_steps. {self.saver.whereabouts()} Lower learning_rate, or check the data and "
                "the weights for NaN and infinity."
            )

    def _maybe_evaluate_and_save(self, stop: StopRequest) -> None:
        """On an ordinary step nothing is owed, and the device is not waited for."""
        if stop.signal or not (self._standing.owes_evaluation or self._owes_checkpoint):
            return
        self._queue.finish()
        improved = None
        if self._standing.owes_evaluation and self._job.evaluate:
            with self._saving_on_failure():
                figures = self.evaluate()
                improved = self._new_best(figures)
            self.history.add_evaluation({name: v for name, v in figures.items() if name != "eval_runtime"})
            self._reporters.report()
        self._standing.owes_evaluation = False
        if improved and self.saver.last and self._is_saved:
            self.saver.best = improved._replace(folder=self.saver.last.folder)
        elif improved or (self._owes_checkpoint and not self.history.totals.skipped_in_a_row):
            # While steps are skipped the weights are in doubt, and must not displace a sound checkpoint.
            self._save(improved, scheduled=True)

    def _new_best(self, figures: Mapping[str, float]) -> Best | None:
        config = self._config
        if not (config.load_best_model_at_end or "metric_for_best_model" in config.model_fields_set):
            return None
        if self._metric not in figures:
            raise SharedError(
                f"metric_for_best_model: there is no {self._metric}. Choose from {', '.join(figures)}."
            )
        self.saver.wait()
        value, best, step = figures[self._metric], self.saver.best, self.history.step
        rises = config.greater_is_better
        sign = 1 if (not self._metric.endswith("loss") if rises is None else rises) else -1
        if not math.isfinite(value) or (best and sign * value <= sign * best.metric):
            return None
        # Only `load_best_model_at_end` is worth a checkpoint that the schedule does not call for.
        is_kept = config.load_best_model_at_end or self._owes_checkpoint or self._is_saved
        return Best(step, checkpoint_folder(config.output_dir, step), float(value)) if is_kept else None

    def _save(self, improved: Best | None = None, *, scheduled: bool) -> None:
        self.saver.wait()
        self._owes_checkpoint = False
        if self._is_saved:
            return
        config, best = self._config, improved or self.saver.best
        standing = replace(self._standing, skipped_rows=self.skipped_rows)
        state = describe(config, self._job.feed.identity, standing, self.history, best)
        if without_state := config.save_only_model and scheduled:
            self._step_saved_without_state = self.history.step
        self.saver.start(
            Save(
                self.history.step,
                best,
                self.trainer_state(best),
                None if without_state else state,
                removes_old=not self.history.totals.skipped_in_a_row,
                # Someone who stops a run at once may have started it by mistake.
                removes_superseded=self.replaces_a_run and scheduled,
            )
        )

    def _save_before_ending(self) -> None:
        self._queue.finish()
        self._save(scheduled=False)

    @contextmanager
    def _marking_a_benchmark(self) -> Iterator[None]:
        """On both sides of the steps, since a log is read from either end."""
        marks = " and ".join(self._config.benchmark_marks)
        notice = f"BENCHMARK ONLY: with {marks}, this run's losses and weights mean nothing."
        if marks:
            self._say(notice)
        yield
        if marks:
            self._say(notice)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """For what happens between steps, whose failure leaves the state sound."""
        try:
            yield
        except Exception as error:
            if self._host_group.size == 1 or isinstance(error, SharedError):  # A rank cannot save alone.
                self._save_before_ending()
            raise

    def _fed(self, steps: Iterable[LoadedStep]) -> Iterator[LoadedStep]:
        with self._saving_on_failure():
            yield from steps
