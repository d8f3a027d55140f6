"""`tigon profile` from start to finish. It reads a run's config, and leaves the run's folder alone."""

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
from tigon.profile.figures import Comparison, Figures, PartTime, Side
from tigon.profile.job_profile import WARM_UP, Profiled, profile_job
from tigon.profile.recorder import Recorder
from tigon.profile.report import check_report_folder, write_report
from tigon.profile.stock import profile_stock
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.timing import release_memory
from tigon.train.out_of_memory import explaining_out_of_memory
from tigon.train.setup import prepare


@dataclass(frozen=True)
class Request:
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
) -> Figures:
    if config.tokenized_path and not config.reads_cache:
        config = config.model_copy(update={"tokenized_path": None})
        no_effect = {**no_effect, "tokenized_path": "a profile does not write the cache"}
    host_group.run_on_rank0(partial(check_report_folder, request.folder, "--output"))
    said = io.StringIO()
    with explaining_out_of_memory(config, device, host_group):
        with console.status("Loading the data and the weights"), heartbeat.following_files():
            recording = Console(file=said, markup=False, emoji=False, soft_wrap=True, color_system=None)
            job = prepare(config, sources, no_effect, device, recording, host_group, None)
        briefing = said.getvalue()
        console.print(briefing, end="")
        console.print(f"Profiling {request.steps} steps after {WARM_UP} of warm-up. No model is saved.")
        with closing(Recorder(job.step.model, device)) as recorder:
            profiled = profile_job(job, config, request.steps, device, recorder)
            notes = [*profiled.figures.notes, *said.getvalue().removeprefix(briefing).splitlines()]
            figures = replace(profiled.figures, notes=notes)
            # Now, so that a comparison which fails loses nothing.
            host_group.run_on_rank0(
                partial(write_report, request.folder, figures, recorder.first_trace, briefing)
            )
    if not request.compares:
        return figures

    stock = (job.source, job.step.model.config, job.step.settings)
    del job, recorder
    console.print("Running the same batches with Tigon's kernels off.")
    parts = figures.parts | {Part.DATA: PartTime(limit_seconds=0.0)}
    work = figures.step_seconds - figures.seconds(Part.DATA)
    on = Side("Tigon's kernels", work, parts, figures.memory.peak, profiled.loss)
    figures = replace(figures, comparison=Comparison(on, _kernels_off(*stock, device, profiled)))
    write_report(request.folder, figures, None, briefing)
    return figures


def _kernels_off(
    source: Checkpoint, config: PreTrainedConfig, settings: StepSettings, device: torch.device, ours: Profiled
) -> Side | None:
    """It checkpoints if Tigon was made to, or else only if it must."""
    for checkpoints in (True,) if settings.recompute == "layer" else (False, True):
        release_memory(device)
        try:
            return profile_stock(load_model(source, config, device), settings, device, ours, checkpoints)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return None
