"""Runs `tigon profile` from start to finish. It reads a run's config, and never touches the run's folder."""

import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from transformers import PreTrainedConfig

from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import StepSettings
from tigon.data.readers.sources import Source
from tigon.errors import is_out_of_memory
from tigon.models.trace_ranges import Part
from tigon.profile.comparison import profile_stock
from tigon.profile.recorder import Recorder
from tigon.profile.report import check_report_folder, write_report
from tigon.profile.results import ComparedRun, Comparison, PartTime, StepProfile
from tigon.profile.training import WARM_UP, ProfiledRun, profile_training
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.timing import release_memory
from tigon.train.out_of_memory import explaining_out_of_memory
from tigon.train.setup import prepare


@dataclass(frozen=True)
class Request:
    """The options of `tigon profile`."""

    folder: Path
    steps: int
    compares: bool


def profile(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    request: Request,
    console: Console,
    device: torch.device,
    host_group: HostGroup = SINGLE_PROCESS,
) -> StepProfile:
    """Profiles the config's steps, writes the report, and returns the profile."""
    if config.tokenized_path and not config.reads_cache:
        config = config.model_copy(update={"tokenized_path": None})
        no_effect = {**no_effect, "tokenized_path": "a profile does not write the cache"}
    host_group.run_on_rank0(partial(check_report_folder, request.folder, "--output"))
    printed = io.StringIO()
    with explaining_out_of_memory(config, device, host_group):
        with console.status("Loading the data and the weights"), heartbeat.beating_on_io():
            recording = Console(file=printed, markup=False, emoji=False, soft_wrap=True, color_system=None)
            job = prepare(config, sources, no_effect, device, recording, host_group, None)
        run_summary = printed.getvalue()
        console.print(run_summary, end="")
        console.print(f"Profiling {request.steps} steps after {WARM_UP} of warm-up. No model is saved.")
        with closing(Recorder(job.step.model, device)) as recorder:
            profiled = profile_training(job, config, request.steps, device, recorder)
            notes = [*profiled.profile.notes, *printed.getvalue().removeprefix(run_summary).splitlines()]
            result = replace(profiled.profile, notes=notes)
            # The report is written now, so that a comparison which fails loses nothing.
            host_group.run_on_rank0(
                partial(write_report, request.folder, result, recorder.first_trace, run_summary)
            )
    if not request.compares:
        return result

    stock = (job.source, job.step.model.config, job.step.settings)
    del job, recorder
    console.print("Running the same batches with Tigon's kernels off.")
    parts = result.parts | {Part.DATA: PartTime(limit_seconds=0.0)}
    work = result.step_seconds - result.seconds(Part.DATA)
    on = ComparedRun("Tigon's kernels", work, parts, result.memory.peak, profiled.loss)
    result = replace(result, comparison=Comparison(on, _kernels_off(*stock, device, profiled)))
    write_report(request.folder, result, None, run_summary)
    return result


def _kernels_off(
    source: Checkpoint,
    config: PreTrainedConfig,
    settings: StepSettings,
    device: torch.device,
    ours: ProfiledRun,
) -> ComparedRun | None:
    """Profiles the stock model. It uses checkpointing if Tigon was told to, or if it must to fit."""
    for checkpointing in (True,) if settings.recompute == "layer" else (False, True):
        release_memory(device)
        try:
            return profile_stock(load_model(source, config, device), settings, device, ours, checkpointing)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return None
