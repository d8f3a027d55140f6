"""All that a run needs, made from its config. Whatever can be refused is refused before the weights load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from rich.console import Console

from tigon.data.dataset import ChatDataset
from tigon.data.feed import Feed
from tigon.data.order import SampleOrder
from tigon.data.sources import Source
from tigon.errors import TigonError
from tigon.train.briefing import Briefing
from tigon.train.checkpoint import Checkpoint
from tigon.train.config import TrainConfig
from tigon.train.loading import load_model
from tigon.train.model_folder import (
    SIDE_FILES,
    WEIGHT_FILES,
    find_model,
    read_chat_encoder,
    read_model_config,
)
from tigon.train.saving import check_room
from tigon.train.schedule import Schedule, plan_schedule
from tigon.train.step import StepSettings, TrainingStep
from tigon.train.throughput import Counts


@dataclass(frozen=True)
class Job:
    step: TrainingStep
    feed: Feed
    schedule: Schedule
    source: Checkpoint
    # Gives `eval_loss` and other figures. None without evaluation data. The step must have settled.
    evaluate: Callable[[], dict[str, float]] | None = None


def prepare(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    device: torch.device,
    console: Console,
) -> Job:
    on_gpu = device.type == "cuda"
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
    torch.manual_seed(config.seed)
    with console.status("Loading the weights"):
        model = load_model(checkpoint, model_config, device)
        step = TrainingStep(model, _step_settings(config, on_gpu), device, largest)
    if step.adapters:
        check_room(config.output_dir, checkpoint, sum(t.nbytes for t in step.adapters.tensors().values()))
    trained = [name for group in step.groups if group.trains for name in group.parameters]
    if not largest.frame_lengths and all(".visual." in name for name in trained):
        raise TigonError(
            "Only the vision tower or the projector trains, and no sample has an image. Add some."
        )
    briefing.model(step, checkpoint)
    briefing.memory(step, largest)
    feed = Feed(dataset, order, model_config, on_gpu, max(1, config.dataloader_num_workers))
    return Job(step, feed, schedule, checkpoint)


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
