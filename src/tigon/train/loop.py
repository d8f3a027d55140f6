"""The training loop, with its evaluations, checkpoints and stops."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from tigon.checkpoint.model_files import ModelFiles
from tigon.checkpoint.output_dir import checkpoint_folder, run_files
from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import LoadedStep
from tigon.engine.step_queue import StepQueue, frozen_gc
from tigon.errors import SharedError, TigonError
from tigon.metrics.history import History, StepRecord
from tigon.metrics.progress import ProgressDisplay, say
from tigon.metrics.ranking import Ranking
from tigon.metrics.reporters import Reporters
from tigon.metrics.trainer_arguments import TrainerArguments
from tigon.train.async_save import AsyncSaver, BestCheckpoint, SavedCheckpoint, SaveRequest
from tigon.train.callbacks import Callbacks
from tigon.train.evaluation import metric_lines
from tigon.train.resume import RunProgress, checkpoint_state, restore_progress
from tigon.train.setup import Job
from tigon.train.signals import StopRequest
from tigon.train.training_state import TrainingState


class TrainingLoop:
    """Trains a prepared `Job`, from its first step or from the checkpoint `resume_from`."""

    def __init__(
        self,
        config: TrainConfig,
        job: Job,
        resume_from: Path | None,
        console: Console,
        callbacks: Sequence[Any] = (),
    ) -> None:
        device = job.device
        self._config, self._job, self._device, self._console = config, job, device, console
        self._say = partial(say, console)
        step, self._host_group = job.step, job.host_group
        self.history = History(job.schedule.total_steps, job.schedule.logging_steps, config.benchmark_marks)
        self.model = ModelFiles(
            step.shards(), job.source, step.adapters, config.model_name_or_path, base=job.base
        )
        self._state = TrainingState(step, self.model, device, job.host_group)
        self.saver = AsyncSaver(
            config, self.model, self._state, step.optimizer, device, self._say, job.host_group
        )
        self._queue = StepQueue(job.grpo or step, job.schedule, device, self._on_step_end)
        self._progress = RunProgress()
        self._checkpoint_due = self._is_training = False
        self._step_saved_without_state: int | None = None
        self._improved: BestCheckpoint | None = None
        # This caches the latest evaluation's step and metrics.
        self._last_evaluation: tuple[int, dict[str, float]] | None = None
        # This stays true when such a run resumes by itself, since the earlier run may still be in the folder.
        self.overwrites_earlier_run = config.overwrite_output_dir and not config.resume_from_checkpoint
        if resume_from:
            self._progress, self.saver.best = restore_progress(
                resume_from, config, job.feed.identity, self.history, self._say
            )
            self._state.restore(resume_from)
            self.saver.last = SavedCheckpoint(self.history.step, resume_from)
        self._step_of_weights = self.history.step
        self._ranking = ranking = Ranking.of(config, step.objective.best_metric)
        self.stopped_early = False  # Whether early stopping or a callback has ended the run.
        arguments = TrainerArguments(
            config,
            metric_for_best_model=ranking.metric,
            greater_is_better=ranking.greater_is_better,
            logging_steps=job.schedule.logging_steps,
            world_size=job.host_group.size,
            process_index=job.host_group.rank,
            device=device,
        )
        keywords = {"model": step.model, "processing_class": job.start.tokenizer}
        self._callbacks = Callbacks(callbacks, arguments, job.host_group, keywords)
        self._notified_entries = len(self.history.entries)

    @property
    def skipped_rows(self) -> int:
        """The number of bad rows that were skipped, including those before a resume."""
        return self._progress.skipped_rows + self._job.feed.skipped

    def train(self, stop: StopRequest) -> bool:
        """Runs the remaining steps, and returns False if a signal stopped them early.

        Either way, no save is in progress afterwards.
        """
        with self._open_loop() as steps:
            self.notify("on_init_end")
            self.notify("on_train_begin")
            self._progress.evaluation_due |= self._config.eval_on_start and not self.history.step
            self._maybe_evaluate_and_save(stop)  # A resumed run may have stopped just before an evaluation.
            self._stop_unless_improving()
            epoch, begins_epoch = self.history.epoch, True
            for planned, batches in () if self.stopped_early and self.history.step else steps:
                if begins_epoch:
                    self.notify("on_epoch_begin")
                self._run_step((planned, batches), epoch, stop)
                epoch, begins_epoch = planned.epoch, int(planned.epoch) > int(epoch)
                self._maybe_evaluate_and_save(stop)

                # If a model-only checkpoint has taken this step's name, the stop waits for the next step.
                if stop.signal and self._step_saved_without_state != planned.number:
                    self._save_before_exit()
                    return False
                if self.stopped_early:
                    break

            self._queue.finish()
            if self.history.step < self._job.schedule.total_steps:
                self._end_before_schedule()
        return True

    def notify(self, event: str, **keywords: object) -> None:
        """Calls the callbacks that handle an event, if there are any, and notes what they ask for.

        They may read the weights and the log, so the device first finishes its steps.
        """
        if event not in self._callbacks.events:
            return
        self._queue.finish()
        # As in Trainer, an evaluation is compared with the best one before it.
        earlier = (e for e in self.history.entries if event != "on_evaluate" or e["step"] < self.history.step)
        state = self.trainer_state(self.saver.best) | {"best_metric": self._ranking.best(earlier)}
        with self._save_on_failure() if self._is_training else nullcontext():
            control = self._callbacks.notify(event, state, **keywords)
        if control.should_training_stop and self._is_training and not self.stopped_early:
            self.stopped_early = True
            self._say(f"A callback stops the run after step {max(1, self.history.step)}.")
        self._progress.evaluation_due |= control.should_evaluate
        self._checkpoint_due |= control.should_save
        if control.should_log and self._is_training:
            self.history.flush()
            self._report_new_entries()

    def load_best(self) -> None:
        """Replaces the weights with those of the best checkpoint, if there is one."""
        if not (best := self.saver.best):
            self._say("No checkpoint has a finite evaluation, so the model is the last step's.")
            return
        self._say(
            f"The best model is that of step {best.step}, with {self._ranking.metric} {best.metric:.4f}."
        )
        if best.step != self._step_of_weights:
            self._state.restore_weights(best.folder)
            self._step_of_weights = best.step

    def evaluate(self) -> dict[str, float]:
        """Returns the evaluation metrics of the current weights, which are computed only once."""
        assert self._job.evaluate
        if not self._last_evaluation or self._last_evaluation[0] != self._step_of_weights:
            started = time.perf_counter()
            # Whether and when a run evaluates must not change what it learns.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                metrics = self._job.evaluate()
            lines = metric_lines(metrics, self._job.evaluation.datasets if self._job.evaluation else ())
            self._say(f"step {self._step_of_weights}  " + "\n".join(lines))
            self._last_evaluation = (
                self._step_of_weights,
                {"eval_runtime": time.perf_counter() - started} | metrics,
            )
        return self._last_evaluation[1]

    def evaluate_final_model(self) -> dict[str, float]:
        """Returns the same as `evaluate`, and tells the callbacks unless they have seen these metrics."""
        before, metrics = self._last_evaluation, self.evaluate()
        if self._last_evaluation is not before:
            self.notify("on_evaluate", metrics=dict(metrics))
        return metrics

    def trainer_state(self, best: BestCheckpoint | None) -> dict[str, object]:
        """Returns the contents of trainer_state.json."""
        return self.history.trainer_state(self._config.per_device_train_batch_size) | {
            "save_steps": self._job.schedule.saving.steps,
            "eval_steps": self._job.schedule.evaluation.steps,
            "best_metric": best and best.metric,
            "best_global_step": best and best.step,
            "best_model_checkpoint": best and str(best.folder),
        }

    @property
    def _is_saved(self) -> bool:
        """Whether the current step has a checkpoint. Before the first step there is nothing to save."""
        return self.history.step == (self.saver.last.step if self.saver.last else 0)

    @contextmanager
    def _open_loop(self) -> Iterator[Iterator[LoadedStep]]:
        """Starts the reporters, the progress display and the data feed, and yields the steps to train on."""
        config, history, host_group = self._config, self.history, self._host_group
        if config.save_strategy != "no":
            self.saver.warn_if_disk_is_short()
        with self._benchmark_notice(), ExitStack() as stack:
            self._reporters = Reporters(
                config,
                history,
                run_files(config.output_dir),
                self._progress.run_id,
                self._say,
                host_group.is_rank0,
            )
            stack.callback(self._reporters.close)
            stack.callback(self.saver.close)
            self._display = stack.enter_context(
                ProgressDisplay(self._console, history, self._device, host_group.size)
            )
            steps = self._job.feed.steps(history.total_steps - history.step, after=self._progress.position)
            stack.callback(steps.close)
            stack.enter_context(frozen_gc())
            self._is_training = True
            stack.callback(setattr, self, "_is_training", False)
            yield self._save_if_loading_fails(steps)

    def _run_step(self, loaded: LoadedStep, epoch_before: float, stop: StopRequest) -> None:
        """Queues a step on the device, and notes what is due after it. `_on_step_end` gets its metrics."""
        schedule, progress, planned = self._job.schedule, self._progress, loaded[0]
        self.notify("on_step_begin")
        self._queue.add(loaded)
        stop.agree()
        progress.position = planned.position
        progress.evaluation_due |= schedule.evaluation.is_due(planned.number, epoch_before, planned.epoch)
        self._checkpoint_due |= schedule.saving.is_due(planned.number, epoch_before, planned.epoch)
        self.notify("on_step_end")
        if self.history.logs(planned.number) and "on_log" in self._callbacks.events:
            self._queue.finish()
            self._report_new_entries()
        if int(planned.epoch) > int(epoch_before) or planned.number == schedule.total_steps:
            self.notify("on_epoch_end")

    def _end_before_schedule(self) -> None:
        """Logs, evaluates and saves as on the last scheduled step, which the run did not reach."""
        history = self.history
        history.flush()
        self._report_new_entries()
        is_evaluated = any(
            entry["step"] == history.step and "grad_norm" not in entry for entry in history.entries
        )
        self._progress.evaluation_due = self._config.eval_strategy != "no" and not is_evaluated
        self._checkpoint_due = self._config.save_strategy != "no"
        self._maybe_evaluate_and_save(StopRequest())

    def _report_new_entries(self) -> None:
        """Sends the log's new entries to the reporters and the callbacks. No step may be in progress."""
        self._reporters.report()
        first, self._notified_entries = self._notified_entries, len(self.history.entries)
        for entry in self.history.entries[first:]:
            self.notify("on_log", logs={name: value for name, value in entry.items() if name != "step"})

    def _on_step_end(self, record: StepRecord) -> None:
        """Logs a finished step, and ends the run if too many in a row had no finite gradient."""
        self._step_of_weights = record.number
        self.history.add(record)
        self._display.show(record)
        self._reporters.report()
        self.saver.poll()
        count = self.history.totals.skipped_in_a_row
        if record.skipped and count >= self._config.max_skipped_steps:
            self.saver.wait()
            raise TigonError(
                f"{count} steps in a row, up to step {record.number}, had no finite gradient, which reaches "
                f"max_skipped_steps. {self.saver.last_checkpoint_note()} Lower learning_rate, or check the "
                "data and the weights for NaN and infinity."
            )

    def _maybe_evaluate_and_save(self, stop: StopRequest) -> None:
        """Evaluates and saves if either is due. Otherwise it does not wait for the device."""
        if stop.signal or not (self._progress.evaluation_due or self._checkpoint_due):
            return
        self._queue.finish()
        improved = None
        if self._progress.evaluation_due and self._job.evaluate:
            with self._save_on_failure():
                metrics = self.evaluate()
                improved = self._new_best(metrics)
            self.history.add_evaluation({name: v for name, v in metrics.items() if name != "eval_runtime"})
            # If a callback fails, the checkpoint that is then saved must know that it is the best.
            self._progress.evaluation_due, self._improved = False, improved
            self._report_new_entries()
            self.notify("on_evaluate", metrics=dict(metrics))
            self._improved = None
            self._stop_unless_improving()
        self._progress.evaluation_due = False
        if improved and self.saver.last and self._is_saved:
            self.saver.best = improved._replace(folder=self.saver.last.folder)
        elif improved or (self._checkpoint_due and not self.history.totals.skipped_in_a_row):
            # While steps are skipped the weights are in doubt, and must not displace a sound checkpoint.
            was_saved = self._is_saved
            self._save(improved, scheduled=True)
            if "on_save" in self._callbacks.events and not was_saved:
                self.saver.wait()  # A callback expects to find the files.
                if self._is_saved:
                    self.notify("on_save")

    def _stop_unless_improving(self) -> None:
        config, ranking = self._config, self._ranking
        if self.stopped_early or not config.early_stopping_patience:
            return
        count = ranking.evaluations_without_gain(self.history.entries, config.early_stopping_threshold)
        if count >= config.early_stopping_patience and self.history.step < self.history.total_steps:
            self.stopped_early = True
            self._say(
                f"Stopping early after step {self.history.step}: {ranking.metric} has not improved in "
                f"{count} evaluation{'s' * (count > 1)}."
            )

    def _new_best(self, metrics: Mapping[str, float]) -> BestCheckpoint | None:
        """Returns the current step as the new best checkpoint, if its metric has improved and it is kept."""
        config, ranking, step = self._config, self._ranking, self.history.step
        keeps_best = config.load_best_model_at_end or "metric_for_best_model" in config.model_fields_set
        if (keeps_best or config.early_stopping_patience) and ranking.metric not in metrics:
            raise SharedError(
                f"metric_for_best_model: there is no {ranking.metric}. Choose from {', '.join(metrics)}."
            )
        if not (keeps_best and step):
            return None
        self.saver.wait()
        value, best = metrics[ranking.metric], self.saver.best
        # Only `load_best_model_at_end` is worth a checkpoint that the schedule does not call for.
        is_kept = config.load_best_model_at_end or self._checkpoint_due or self._is_saved
        if is_kept and ranking.beats(value, best.metric if best else None):
            return BestCheckpoint(step, checkpoint_folder(config.output_dir, step), float(value))
        return None

    def _save(self, improved: BestCheckpoint | None = None, *, scheduled: bool) -> None:
        self.saver.wait()
        self._checkpoint_due = False
        if self._is_saved:
            return
        config, best = self._config, improved or self.saver.best
        progress = replace(self._progress, skipped_rows=self.skipped_rows)
        state = checkpoint_state(config, self._job.feed.identity, progress, self.history, best)
        if without_state := config.save_only_model and scheduled:
            self._step_saved_without_state = self.history.step
        self.saver.start(
            SaveRequest(
                self.history.step,
                best,
                self.trainer_state(best),
                None if without_state else state,
                removes_old=not self.history.totals.skipped_in_a_row,
                # Someone who stops a run at once may have started it by mistake.
                removes_superseded=self.overwrites_earlier_run and scheduled,
            )
        )

    def _save_before_exit(self) -> None:
        self._queue.finish()
        self._save(self._improved, scheduled=False)

    @contextmanager
    def _benchmark_notice(self) -> Iterator[None]:
        """Marks a benchmark run both before and after its steps, since a log is read from either end."""
        marks = " and ".join(self._config.benchmark_marks)
        notice = f"BENCHMARK ONLY: with {marks}, this run's losses and weights mean nothing."
        if marks:
            self._say(notice)
        yield
        if marks:
            self._say(notice)

    @contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Saves a checkpoint if work between steps fails, which leaves the training state intact."""
        try:
            yield
        except Exception as error:
            if self._host_group.size == 1 or isinstance(error, SharedError):  # A rank cannot save alone.
                self._save_before_exit()
            raise

    def _save_if_loading_fails(self, steps: Iterable[LoadedStep]) -> Iterator[LoadedStep]:
        with self._save_on_failure():
            yield from steps
