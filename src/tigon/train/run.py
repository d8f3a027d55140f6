"""One training run from start to finish: check the output folder, set up, train, and save the results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from tigon.checkpoint.model_files import LOADED_FILES
from tigon.checkpoint.output_dir import (
    check_checkpoint_names,
    find_resume_checkpoint,
    lock_output_dir,
    mark_finished,
    mark_started,
    model_files_in,
    remove_old_checkpoints,
    remove_superseded,
    require_shared,
    run_files,
)
from tigon.checkpoint.saved_names import (
    RUN_FILES,
    STATE_FILE,
    TRAINER_STATE_FILE,
)
from tigon.checkpoint.serving.model_card import write_run_card
from tigon.checkpoint.serving.upload import open_repo
from tigon.config.load import RESOLVED_FILE
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import WindowedEpochs
from tigon.data.readers.sources import Source
from tigon.errors import SharedError, TigonError
from tigon.metrics.progress import say
from tigon.metrics.results import PLOT_FILES, RESULT_FILES, draw_plots, write_results
from tigon.models.families import spec_of
from tigon.rl.reward_failures import require_rewards
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.train.file_conflicts import inputs_in_output_dir, written_by
from tigon.train.loop import TrainingLoop
from tigon.train.out_of_memory import explaining_out_of_memory
from tigon.train.resume import RESTART_KEYS
from tigon.train.setup import NO_USER_CODE, Job, UserCode, prepare
from tigon.train.signals import StopRequest


def train(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    console: Console,
    device: torch.device,
    host_group: HostGroup = SINGLE_PROCESS,
    user_code: UserCode = NO_USER_CODE,
    on_prepared: Callable[[Job], None] = lambda _: None,
) -> dict[str, Any]:
    """Runs a whole training job on this rank, and returns its results. `on_prepared` takes the job over.

    A run that a signal stops raises SystemExit, with the status of a process that the signal has ended.
    """
    folder = config.output_dir
    with explaining_out_of_memory(config, device, host_group), ExitStack() as stack:
        resume_from = host_group.run_on_rank0(partial(_find_resume_point, config, sources))
        repo = host_group.run_on_rank0(partial(open_repo, config, folder))
        with _with_restart_hint(config, resume_from):
            with heartbeat.beating_on_io():
                job = prepare(config, sources, no_effect, device, console, host_group, resume_from, user_code)
            stack.enter_context(host_group.enter_on_rank0(partial(lock_output_dir, folder)))
            # Loading has taken long enough for another run to have come or gone.
            if host_group.run_on_rank0(partial(find_resume_checkpoint, config)) != resume_from:
                raise SharedError(
                    f"output_dir: another run has saved in {folder} since this one began. Start again."
                )
            loop = TrainingLoop(config, job, resume_from, console, user_code.callbacks)
        on_prepared(job)
        with StopRequest(host_group) as stop:
            host_group.run_on_rank0(
                partial(_claim_output_dir, config, sources, job, loop, resume_from, console)
            )
            host_group.run_on_all(partial(require_shared, folder))
            if not loop.train(stop):
                assert stop.signal
                host_group.run_on_rank0(partial(_plot, config, loop, console))
                stopped = f"Stopped by {stop.signal.name} after step {loop.history.step}."
                say(console, f"{stopped} {_resume_hint(loop)}")
                raise SystemExit(128 + stop.signal)
            seconds = loop.history.seconds  # The training time excludes the final save and evaluation.
            _save_final_model(config, job, loop, console)
            results = _report_results(config, job, loop, seconds, console)
            spec = spec_of(job.step.model)
            host_group.run_on_rank0(partial(write_run_card, folder, spec, repo, partial(say, console)))
            host_group.run_on_rank0(partial(mark_finished, folder))
            require_rewards(loop.history.entries)
        loop.notify("on_train_end")
        if repo:
            say(console, host_group.run_on_rank0(lambda: repo.upload(config, folder, model_files_in(folder))))
        return results


def _find_resume_point(config: TrainConfig, sources: Sequence[Source]) -> Path | None:
    """Refuses what it can before the model loads, and returns the checkpoint to resume from, if any."""
    with lock_output_dir(config.output_dir):
        resume_from = find_resume_checkpoint(config)
        _check_file_conflicts(config, sources)
    return resume_from


def _check_file_conflicts(
    config: TrainConfig, sources: Sequence[Source], model_files: Iterable[str] = ()
) -> set[str]:
    """Refuses a file that is in the run's way. Returns the earlier run's files that this one reads."""
    inputs, names = inputs_in_output_dir(config, sources), {*written_by(config), *LOADED_FILES, *model_files}
    if read := inputs & names:
        raise TigonError(
            f"This run reads {config.output_dir / min(read)}, and would replace it. Move that file."
        )
    run_files(config.output_dir).require_free(names, "output_dir")
    return inputs


def _claim_output_dir(
    config: TrainConfig,
    sources: Sequence[Source],
    job: Job,
    loop: TrainingLoop,
    resume_from: Path | None,
    console: Console,
) -> None:
    """Marks the folder as this run's, and moves aside the checkpoints that it does not continue."""
    folder = config.output_dir
    inputs = _check_file_conflicts(config, sources, loop.model.names())
    check_checkpoint_names(folder, resume_from, range(loop.history.step + 1, job.schedule.total_steps + 1))
    try:
        moved_to = mark_started(folder, resume_from, inputs)
    except OSError as error:
        raise TigonError(f"Cannot write in {folder}: {error}") from error
    if moved_to:
        removal_note = (
            " They are removed at this run's first scheduled save." if loop.overwrites_earlier_run else ""
        )
        say(
            console,
            f"The checkpoints that this run does not follow from are now in {moved_to}.{removal_note}",
        )
    if not loop.overwrites_earlier_run:  # An earlier run's config stays for as long as its model does.
        _write_config(job, folder, console)


@contextmanager
def _with_restart_hint(config: TrainConfig, resume_from: Path | None) -> Iterator[None]:
    """Under overwrite_output_dir a run resumes unasked, so a refusal to resume must say how not to."""
    try:
        yield
    except TigonError as error:
        if resume_from and str(resume_from) in str(error) and config.overwrite_output_dir:
            raise type(error)(f"{error} To start anew here, set resume_from_checkpoint: false.") from error
        raise


def _save_final_model(config: TrainConfig, job: Job, loop: TrainingLoop, console: Console) -> None:
    history, folder = loop.history, config.output_dir
    best = loop.saver.best
    if history.totals.skipped_steps == history.step:
        raise TigonError(
            "No step had a finite gradient, so nothing was learned and nothing is saved. "
            f"Check the weights in {job.source.folder} for NaN and infinity."
        )
    if config.load_best_model_at_end:
        loop.load_best()
    say(console, "Saving the model")
    try:
        loop.model.save(folder, {TRAINER_STATE_FILE: loop.trainer_state(best)}, job.host_group)
    except TigonError as error:
        raise TigonError(f"{str(error).rstrip('.')}. {_resume_hint(loop)}") from error
    job.host_group.run_on_rank0(partial(_write_config, job, folder, console))
    job.host_group.run_on_rank0(partial(_remove_stale_files, config, loop))
    job.host_group.run_on_rank0(partial(_plot, config, loop, console))


def _report_results(
    config: TrainConfig, job: Job, loop: TrainingLoop, seconds: float, console: Console
) -> dict[str, Any]:
    """Evaluates the final model, writes and returns the results, and prints the run's last lines."""
    history, totals, folder = loop.history, loop.history.totals, config.output_dir
    evaluation = loop.evaluate_final_model() if config.evaluates and job.evaluate else None
    place, results = job.host_group.run_on_rank0(
        partial(write_results, run_files(folder), history, seconds, loop.skipped_rows, evaluation)
    )
    _say_if_elsewhere("results are", place, folder, console)

    requested, reached = config.num_train_epochs, history.epoch
    is_estimate = config.max_steps <= 0 and isinstance(job.feed.order.epochs, WindowedEpochs)
    if (
        is_estimate
        and not loop.stopped_early
        and abs(reached - requested) > requested * max(0.02, 1 / history.step)
    ):
        say(
            console,
            f"The run ended at epoch {reached:.3f}, not {requested:g}, since the steps in an epoch were an "
            f"estimate. About {round(history.step * requested / reached):,} max_steps would end there; "
            "tokenized_path with packing: false gives an exact count.",
        )
    counts = (("steps", totals.skipped_steps), ("rows", loop.skipped_rows))
    skipped = "".join(f", {count:,} {what} skipped" for what, count in counts if count)
    elapsed = timedelta(seconds=round(seconds))
    say(console, f"Trained on {totals.tokens:,} tokens in {elapsed}{skipped}. Saved in {folder}")
    return results


def _say_if_elsewhere(subject: str, place: Path, folder: Path, console: Console) -> None:
    if place != folder:
        say(console, f"The {subject} in {place}, because a file that this run did not write is in the way.")


def _write_config(job: Job, folder: Path, console: Console) -> None:
    try:
        path = run_files(folder).write(RESOLVED_FILE, job.resolved.as_yaml(without=RESTART_KEYS).encode())
        _say_if_elsewhere("config is", path.parent, folder, console)
    except OSError as error:
        raise TigonError(f"Cannot write {folder / RESOLVED_FILE}: {error}") from error


def _remove_stale_files(config: TrainConfig, loop: TrainingLoop) -> None:
    folder, best = config.output_dir, loop.saver.best
    # An earlier run's results would be mistaken for those of the model that has replaced it.
    run_files(folder).remove({*RESULT_FILES, *PLOT_FILES.values(), *(set(RUN_FILES) - written_by(config))})
    # A kill may have come between the last checkpoint and the removal of the one that it displaces.
    remove_old_checkpoints(folder, config.save_total_limit, best and best.folder)
    if loop.overwrites_earlier_run:
        remove_superseded(folder)


def _resume_hint(loop: TrainingLoop) -> str:
    if (last := loop.saver.last) and (last.folder / STATE_FILE).exists():
        return f"To continue after step {last.step}, add resume_from_checkpoint={last.folder} to the command."
    return loop.saver.last_checkpoint_note()


def _plot(config: TrainConfig, loop: TrainingLoop, console: Console) -> None:
    try:
        if config.plot_loss:
            place = draw_plots(run_files(config.output_dir), loop.history)
            _say_if_elsewhere("plots are", place, config.output_dir, console)
    except (ImportError, OSError) as error:
        say(console, f"The plots were not drawn: {error}")
