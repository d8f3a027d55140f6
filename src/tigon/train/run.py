"""One training run from start to finish."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from tigon.checkpoint.model_files import LOADED_FILES
from tigon.checkpoint.output_dir import (
    begin,
    check_checkpoint_names,
    find_start,
    finish,
    lock_output_dir,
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
from tigon.config.load import RESOLVED_FILE
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import Large
from tigon.data.readers.sources import Source
from tigon.errors import SharedError, TigonError, is_out_of_memory
from tigon.metrics.progress import say
from tigon.metrics.results import PLOT_FILES, RESULT_FILES, draw_plots, write_results
from tigon.rl.reward_failures import require_rewards
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.train.resume import STARTING_KEYS
from tigon.train.run_inputs import inputs_in_output_dir, written_by
from tigon.train.setup import Job, prepare
from tigon.train.signals import StopRequest
from tigon.train.trainer import Trainer


def train(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    console: Console,
    device: torch.device,
    host_group: HostGroup = SINGLE_PROCESS,
) -> None:
    """A run that a signal stops raises SystemExit, with the status of a process that the signal has ended."""
    folder = config.output_dir
    with explaining_out_of_memory(config, device, host_group), ExitStack() as stack:
        start = host_group.run_on_rank0(partial(_first_look, config, sources))
        with _offering_a_new_start(config, start):
            with heartbeat.following_files():
                job = prepare(config, sources, no_effect, device, console, host_group, start)
            if job.judge:
                stack.callback(job.judge.close)
            stack.enter_context(host_group.enter_on_rank0(partial(lock_output_dir, folder)))
            # Loading has taken long enough for another run to have come or gone.
            if host_group.run_on_rank0(partial(find_start, config)) != start:
                raise SharedError(
                    f"output_dir: another run has saved in {folder} since this one began. Start again."
                )
            trainer = Trainer(config, job, start, device, console)
        with StopRequest(host_group) as stop:
            host_group.run_on_rank0(partial(_begin, config, sources, job, trainer, start, console))
            host_group.each(partial(require_shared, folder))
            if not trainer.train(stop):
                assert stop.signal
                host_group.run_on_rank0(partial(_plot, config, trainer, console))
                say(
                    console,
                    f"Stopped by {stop.signal.name} after step {trainer.history.step}. {_way_back(trainer)}",
                )
                raise SystemExit(128 + stop.signal)
            _conclude(config, job, trainer, console)
            host_group.run_on_rank0(partial(finish, folder))
            require_rewards(trainer.history.entries)


def _first_look(config: TrainConfig, sources: Sequence[Source]) -> Path | None:
    """Refuses what it can before the model loads, and returns the checkpoint to resume from, if any."""
    with lock_output_dir(config.output_dir):
        start = find_start(config)
        _check_names(config, sources)
    return start


def _check_names(config: TrainConfig, sources: Sequence[Source], model_files: Iterable[str] = ()) -> set[str]:
    """Refuses a file that is in the run's way. Returns the earlier run's files that this one reads."""
    inputs, names = inputs_in_output_dir(config, sources), {*written_by(config), *LOADED_FILES, *model_files}
    if read := inputs & names:
        raise TigonError(
            f"This run reads {config.output_dir / min(read)}, and would replace it. Move that file."
        )
    run_files(config.output_dir).require_free(names, "output_dir")
    return inputs


def _begin(
    config: TrainConfig,
    sources: Sequence[Source],
    job: Job,
    trainer: Trainer,
    start: Path | None,
    console: Console,
) -> None:
    folder = config.output_dir
    inputs = _check_names(config, sources, trainer.model.names())
    check_checkpoint_names(folder, start, range(trainer.history.step + 1, job.schedule.total_steps + 1))
    try:
        aside = begin(folder, start, inputs)
    except OSError as error:
        raise TigonError(f"Cannot write in {folder}: {error}") from error
    if aside:
        fate = " They go once this run saves on schedule." if trainer.replaces_a_run else ""
        say(console, f"The checkpoints that this run does not follow from are now in {aside}.{fate}")
    if not trainer.replaces_a_run:  # While an earlier model is here, so is its config.
        _write_config(job, folder, console)


@contextmanager
def _offering_a_new_start(config: TrainConfig, start: Path | None) -> Iterator[None]:
    """Under overwrite_output_dir a run resumes unasked, so a refusal to resume must say how not to."""
    try:
        yield
    except TigonError as error:
        if start and str(start) in str(error) and config.overwrite_output_dir:
            raise type(error)(f"{error} To start anew here, set resume_from_checkpoint: false.") from error
        raise


def _conclude(config: TrainConfig, job: Job, trainer: Trainer, console: Console) -> None:
    history, folder = trainer.history, config.output_dir
    totals, seconds, best = history.totals, history.seconds, trainer.saver.best
    if totals.skipped_steps == history.step:
        raise TigonError(
            "No step had a finite gradient, so nothing was learned and nothing is saved. "
            f"Check the weights in {job.source.folder} for NaN and infinity."
        )
    if config.load_best_model_at_end:
        trainer.load_best()
    say(console, "Saving the model")
    try:
        trainer.model.save(folder, {TRAINER_STATE_FILE: trainer.trainer_state(best)}, job.host_group)
    except TigonError as error:
        raise TigonError(f"{str(error).rstrip('.')}. {_way_back(trainer)}") from error
    job.host_group.run_on_rank0(partial(_write_config, job, folder, console))
    job.host_group.run_on_rank0(partial(_tidy, config, trainer, console))
    evaluation = trainer.evaluate() if config.evaluates and job.evaluate else None
    place = job.host_group.run_on_rank0(
        partial(write_results, run_files(folder), history, seconds, trainer.skipped_rows, evaluation)
    )
    _say_if_elsewhere("results are", place, folder, console)

    asked, reached = config.num_train_epochs, history.epoch
    is_estimate = config.max_steps <= 0 and isinstance(job.feed.order.epochs, Large)
    if is_estimate and abs(reached - asked) > asked * max(0.02, 1 / history.step):
        say(
            console,
            f"The run ended at epoch {reached:.3f}, not {asked:g}, since the steps in an epoch were an "
            f"estimate. About {round(history.step * asked / reached):,} max_steps would end there; "
            "tokenized_path with packing: false gives an exact count.",
        )
    counts = (("steps", totals.skipped_steps), ("rows", trainer.skipped_rows))
    skipped = "".join(f", {count:,} {what} skipped" for what, count in counts if count)
    elapsed = timedelta(seconds=round(seconds))
    say(console, f"Trained on {totals.tokens:,} tokens in {elapsed}{skipped}. Saved in {folder}")


def _say_if_elsewhere(subject: str, place: Path, folder: Path, console: Console) -> None:
    if place != folder:
        say(console, f"The {subject} in {place}, because a file that this run did not write is in the way.")


def _write_config(job: Job, folder: Path, console: Console) -> None:
    try:
        path = run_files(folder).write(RESOLVED_FILE, job.resolved.as_yaml(without=STARTING_KEYS).encode())
        _say_if_elsewhere("config is", path.parent, folder, console)
    except OSError as error:
        raise TigonError(f"Cannot write {folder / RESOLVED_FILE}: {error}") from error


def _tidy(config: TrainConfig, trainer: Trainer, console: Console) -> None:
    folder, best = config.output_dir, trainer.saver.best
    # An earlier run's figures and texts would pass for those of the model that has replaced it.
    run_files(folder).remove({*RESULT_FILES, *PLOT_FILES.values(), *(set(RUN_FILES) - written_by(config))})
    # A kill may have come between the last checkpoint and the removal of the one that it displaces.
    remove_old_checkpoints(folder, config.save_total_limit, best and best.folder)
    if trainer.replaces_a_run:
        remove_superseded(folder)
    _plot(config, trainer, console)


def _way_back(trainer: Trainer) -> str:
    if (last := trainer.saver.last) and (last.folder / STATE_FILE).exists():
        return f"To go on after step {last.step}, add resume_from_checkpoint={last.folder} to the command."
    return trainer.saver.whereabouts()


def _plot(config: TrainConfig, trainer: Trainer, console: Console) -> None:
    try:
        if config.plot_loss:
            place = draw_plots(run_files(config.output_dir), trainer.history)
            _say_if_elsewhere("plots are", place, config.output_dir, console)
    except (ImportError, OSError) as error:
        say(console, f"The plots were not drawn: {error}")


@contextmanager
def explaining_out_of_memory(
    config: TrainConfig, device: torch.device, host_group: HostGroup
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = []
        if config.micro_batch_size != "auto":
            remedies += [f"lower micro_batch_size ({config.micro_batch_size})"] * (
                config.micro_batch_size > 1
            )
        elif (
            device.type == "cuda" or config.global_batch_size or config.stage == "grpo"
        ):  # The other batch keys would not decide it.
            remedies.append("set micro_batch_size to less than the one that ran")
        elif (size := config.per_device_train_batch_size) > 1:
            remedies.append(
                f"lower per_device_train_batch_size ({size}) and raise gradient_accumulation_steps"
            )
        if config.generates:
            remedies.append(f"lower rollout_batch_size or max_new_tokens ({config.max_new_tokens})")
        if device.type == "cpu" and config.recompute != "layer":
            remedies.append("set recompute: layer")
        if device.type == "cuda" and (config.recompute, config.offload) != ("layer", "all"):
            remedies.append("set recompute: layer and offload: all")
        if config.cuda_graphs and device.type == "cuda":
            remedies.append("set cuda_graphs: false")
        if host_group.size > 1:
            remedies.append(
                "raise data_shard_size or expert_parallel_size, or context_parallel_size for long samples"
            )
        if not config.pure_bf16:
            remedies.append("set pure_bf16: true, which halves the memory for weights and optimizer state")
        remedies.append(
            f"lower cutoff_len ({config.cutoff_len}) or image_max_pixels ({config.image_max_pixels})"
        )
        if config.finetuning_type == "lora" and config.quantization_bit != 4:
            remedies.append("set quantization_bit: 4" + " or 8" * (not config.quantization_bit))
        remedies.append("use LoRA, freeze more of the model, or train a smaller one")
        raise TigonError(
            "\n  ".join([f"Out of memory on {device}. Any of these needs less:", *remedies])
        ) from error
