"""One training run from start to finish. Whatever can be refused is refused before the weights load."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from itertools import islice

import torch
from rich.console import Console

from tigon.data.dataset import ChatDataset
from tigon.data.loader import load_steps
from tigon.data.order import SampleOrder
from tigon.data.sources import Source
from tigon.errors import TigonError
from tigon.train.briefing import Briefing
from tigon.train.checkpoint import Checkpoint
from tigon.train.config import TrainConfig
from tigon.train.history import History
from tigon.train.loading import load_model
from tigon.train.loop import run_steps
from tigon.train.model_folder import (
    SIDE_FILES,
    WEIGHT_FILES,
    find_model,
    read_chat_encoder,
    read_model_config,
)
from tigon.train.progress import ProgressDisplay
from tigon.train.saving import check_room, save_model
from tigon.train.schedule import plan_schedule
from tigon.train.step import StepSettings, TrainingStep


def train(
    config: TrainConfig, sources: Sequence[Source], no_effect: Mapping[str, str], console: Console
) -> None:
    briefing = Briefing(console, config)
    folder = find_model(config.model_name_or_path, SIDE_FILES)
    model_config = read_model_config(folder)
    encoder = read_chat_encoder(
        folder, model_config, min_pixels=config.image_min_pixels, max_pixels=config.image_max_pixels
    )
    briefing.settings(no_effect, model_config, encoder.images)

    with console.status("Checking and tokenising the data"):
        dataset = ChatDataset(sources, encoder, cutoff_len=config.cutoff_len, max_samples=config.max_samples)
    if config.freeze_language_model and not any(summary.images for summary in dataset.summaries):
        raise TigonError(
            "freeze_language_model is true and no sample has an image, so nothing would be trained. "
            "Set it to false, or add a dataset with images."
        )
    order = SampleOrder(
        len(dataset),
        config.per_device_train_batch_size,
        config.gradient_accumulation_steps,
        config.shuffle_seed,
    )
    schedule = plan_schedule(config, order.steps_per_epoch)
    briefing.data(dataset, order, schedule)

    checkpoint = Checkpoint(find_model(config.model_name_or_path, WEIGHT_FILES))
    check_room(config.output_dir, checkpoint)
    device = (
        torch.device("cuda", 0) if not config.use_cpu and torch.cuda.is_available() else torch.device("cpu")
    )
    history = History(schedule.total_steps, schedule.logging_steps)
    torch.manual_seed(config.seed)

    with _explaining_out_of_memory(config, device):
        with console.status("Loading the weights"):
            step = TrainingStep(load_model(checkpoint, model_config, device), _step_settings(config), device)
        briefing.model(step, checkpoint, device)

        started = time.perf_counter()
        loaded = load_steps(
            islice(order, schedule.total_steps),
            dataset.__getitem__,
            model_config,
            pin=device.type == "cuda",
            decoders=max(1, config.dataloader_num_workers),
        )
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
        state = history.trainer_state(config.per_device_train_batch_size)
        save_model(step.model, checkpoint, config.output_dir, {"trainer_state.json": state})
    skipped = f", {history.skipped_steps} steps skipped" if history.skipped_steps else ""
    console.print(f"Trained on {history.tokens:,} tokens in {elapsed}{skipped}. Saved in {config.output_dir}")


def _step_settings(config: TrainConfig) -> StepSettings:
    return StepSettings(
        precision=config.step_precision,
        learning_rate=config.learning_rate,
        vision_lr=config.vision_lr,
        merger_lr=config.merger_lr,
        weight_decay=config.weight_decay,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        max_grad_norm=config.max_grad_norm,
        label_smoothing=config.label_smoothing_factor,
        moe_aux_loss_coef=config.moe_aux_loss_coef or 0.0,
        freeze_vision_tower=config.freeze_vision_tower,
        freeze_multi_modal_projector=config.freeze_multi_modal_projector,
        freeze_language_model=config.freeze_language_model,
        gradient_checkpointing=config.recomputes_layers,
        cuda_graphs=config.cuda_graphs,
        deterministic=config.full_determinism,
        seed=config.seed,
    )


@contextmanager
def _explaining_out_of_memory(config: TrainConfig, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only torch's own GPU allocations raise OutOfMemoryError; the CPU's and the operators' just say so.
        said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not said and not isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise
        remedies = []
        if (size := config.per_device_train_batch_size) > 1:
            remedies.append(
                f"lower per_device_train_batch_size ({size}) and raise gradient_accumulation_steps"
            )
        if not config.recomputes_layers:
            remedies.append("set gradient_checkpointing: true")
        if config.cuda_graphs and device.type == "cuda" and not config.recomputes_layers:
            remedies.append("set cuda_graphs: false")
        if not config.pure_bf16:
            remedies.append("set pure_bf16: true, which halves the memory for weights and optimizer state")
        remedies.append(
            f"lower cutoff_len ({config.cutoff_len}) or image_max_pixels ({config.image_max_pixels})"
        )
        remedies.append("freeze more of the model, or train a smaller one")
        raise TigonError(
            "\n  ".join([f"Out of memory on {device}. Any of these needs less:", *remedies])
        ) from error
