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
from tigon.errors import TigonError, is_out_of_memory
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
from tigon.train.saving import check_room, save_adapters, save_model
from tigon.train.schedule import plan_schedule
from tigon.train.step import StepSettings, TrainingStep
from tigon.train.throughput import Counts


def train(
    config: TrainConfig, sources: Sequence[Source], no_effect: Mapping[str, str], console: Console
) -> None:
    on_gpu = not config.use_cpu and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    briefing = Briefing(console, config, device)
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
    check_room(config.output_dir, checkpoint, 0 if config.finetuning_type == "lora" else checkpoint.nbytes)
    labelled, lengths, image_tokens = dataset.largest(config.per_device_train_batch_size)
    patches_per_token = model_config.vision_config.spatial_merge_size**2 if image_tokens else 0
    largest = Counts(labelled, lengths, [tokens * patches_per_token for tokens in image_tokens])
    history = History(schedule.total_steps, schedule.logging_steps)
    torch.manual_seed(config.seed)

    with _explaining_out_of_memory(config, device):
        with console.status("Loading the weights"):
            model = load_model(checkpoint, model_config, device)
            step = TrainingStep(model, _step_settings(config, on_gpu), device, largest)
        if step.adapters:
            check_room(config.output_dir, checkpoint, sum(t.nbytes for t in step.adapters.tensors().values()))
        briefing.model(step, checkpoint)
        briefing.memory(step, largest)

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
        documents = {"trainer_state.json": history.trainer_state(config.per_device_train_batch_size)}
        if step.adapters:
            save_adapters(step.adapters, checkpoint, config.model_name_or_path, config.output_dir, documents)
        else:
            save_model(step.model, checkpoint, config.output_dir, documents)
    skipped = f", {history.skipped_steps} steps skipped" if history.skipped_steps else ""
    console.print(f"Trained on {history.tokens:,} tokens in {elapsed}{skipped}. Saved in {config.output_dir}")


def _step_settings(config: TrainConfig, on_gpu: bool) -> StepSettings:
    # The CPU's memory is not planned, so there the user's hint stands.
    follows_hint = not on_gpu and config.recompute == "auto" and config.gradient_checkpointing
    return StepSettings(
        method=config.method,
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
        recompute="layer" if follows_hint else config.recompute,
        offload=config.offload if on_gpu else "none",
        cuda_graphs=config.cuda_graphs,
        deterministic=config.full_determinism,
        seed=config.seed,
    )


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
