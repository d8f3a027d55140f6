"""One training run from start to finish."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta

import torch
from rich.console import Console

from tigon.data.sources import Source
from tigon.errors import TigonError, is_out_of_memory
from tigon.train.config import TrainConfig
from tigon.train.history import History
from tigon.train.job import prepare
from tigon.train.loop import run_steps
from tigon.train.progress import ProgressDisplay
from tigon.train.saving import save_adapters, save_model


def train(
    config: TrainConfig, sources: Sequence[Source], no_effect: Mapping[str, str], console: Console
) -> None:
    on_gpu = not config.use_cpu and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    with _explaining_out_of_memory(config, device):
        job = prepare(config, sources, no_effect, device, console)
        step, schedule, checkpoint = job.step, job.schedule, job.source
        history = History(schedule.total_steps, schedule.logging_steps)
        started = time.perf_counter()
        loaded = job.feed.steps(schedule.total_steps)
        with closing(loaded), ProgressDisplay(console, history, device) as progress:
            for record in run_steps(step, loaded, schedule):
                history.add(record)
                progress.show(record)
        elapsed = timedelta(seconds=round(time.perf_counter() - started))

    if history.skipped_steps == schedule.total_steps:
        raise TigonError(
            "No step had a finite gradient, so nothing was learned and nothing is saved. "
            f"Check the weights in {checkpoint.folder} for NaN and infinity."
        )
    with console.status("Saving the model"):
        documents = {"trainer_state.json": history.trainer_state(config.per_device_train_batch_size)}
        if step.adapters:
            save_adapters(step.adapters, checkpoint, config.model_name_or_path, config.output_dir, documents)
        else:
            save_model(step.model, checkpoint, config.output_dir, documents)
    skipped = f", {history.skipped_steps} steps skipped" if history.skipped_steps else ""
    console.print(f"Trained on {history.tokens:,} tokens in {elapsed}{skipped}. Saved in {config.output_dir}")


@contextmanager
def _explaining_out_of_memory(config: TrainConfig, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = []
        if (size := config.per_device_train_batch_size) > 1:
            remedies.append(
                f"lower per_device_train_batch_size ({size}) and raise gradient_accumulation_steps"
            )
        if device.type == "cpu" and config.recompute != "layer":
            remedies.append("set recompute: layer")
        if device.type == "cuda" and (config.recompute, config.offload) != ("layer", "all"):
            remedies.append("set recompute: layer and offload: all")
        if config.cuda_graphs and device.type == "cuda":
            remedies.append("set cuda_graphs: false")
        if not config.pure_bf16:
            remedies.append("set pure_bf16: true, which halves the memory for weights and optimizer state")
        remedies.append(
            f"lower cutoff_len ({config.cutoff_len}) or image_max_pixels ({config.image_max_pixels})"
        )
        remedies.append("use LoRA, freeze more of the model, or train a smaller one")
        raise TigonError(
            "\n  ".join([f"Out of memory on {device}. Any of these needs less:", *remedies])
        ) from error
