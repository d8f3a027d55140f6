"""All that a run needs, made from its config. Whatever can be refused is refused before the weights load."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from rich.console import Console
from transformers import PreTrainedConfig

from tigon.data.feed import Feed
from tigon.data.loader import Loader, Loads
from tigon.data.order import StepOrder
from tigon.data.sources import Source
from tigon.data.survey import describe
from tigon.data.windows import Whole
from tigon.errors import SharedError, TigonError
from tigon.models.balance import force_balance
from tigon.models.batch import PackedBatch
from tigon.parallel.dealing import Dealer
from tigon.parallel.team import Team
from tigon.plan.lengths import Lengths
from tigon.rewards.judge import Judge
from tigon.train.briefing import Briefing
from tigon.train.checkpoint import Checkpoint
from tigon.train.config import TrainConfig
from tigon.train.datasets import Data, completed, largest_micro_batch, make_encoder, open_data
from tigon.train.division import STEP_UNITS, unit_cost
from tigon.train.generation import Generating
from tigon.train.loading import load_model
from tigon.train.lora import CONFIG_FILE, WEIGHT_FILE, quantizing
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config
from tigon.train.outline import Outline
from tigon.train.parallel_step import ParallelStep, parallel_step
from tigon.train.progress import say
from tigon.train.quantizing import load_base
from tigon.train.resolving import Resolved, resolver_here, step_settings
from tigon.train.rollouts import Grpo
from tigon.train.saving import ModelFiles, check_room
from tigon.train.schedule import Schedule, plan_schedule
from tigon.train.settings import LastLayers, Lora
from tigon.train.starting_point import Grown, StartingPoint, grow
from tigon.train.step import TrainingStep
from tigon.train.tensor_files import size_of

# They decide which tokens each step trains on.
_DATA_KEYS = (
    "stage cutoff_len shuffle_seed packs streaming mix_strategy interleave_probs val_size max_samples"
)
# They decide how a batch's images are cut into patches, and where each finds its position embedding.
_PATCH_KEYS = "in_channels patch_size temporal_patch_size spatial_merge_size num_position_embeddings"


@dataclass(frozen=True)
class Job:
    step: TrainingStep
    feed: Feed
    schedule: Schedule
    source: Checkpoint
    # Gives `eval_loss` and other figures. None without evaluation data. The step must have settled.
    evaluate: Callable[[], dict[str, float]] | None
    team: Team
    resolved: Resolved
    grpo: Grpo | None = None  # It takes the feed's prompts, and runs the step.
    judge: Judge | None = None


def prepare(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    device: torch.device,
    console: Console,
    team: Team,
    resumed: Path | None,
) -> Job:
    on_gpu = device.type == "cuda"
    briefing = Briefing(console, config, device)
    start = StartingPoint(config)
    model_config = start.model_config
    reference = _reference_config(config, start)
    outline = Outline(
        model_config, step_settings(config, method_of(config, start.adds_tokens), on_gpu), reference
    )
    resolver = resolver_here(config, outline, team, device)
    encoder = make_encoder(config, start.folder, model_config, start.tokenizer)
    notes = [*start.notes, *(encoder.media.notes if encoder.media else ())]
    briefing.settings(
        no_effect, model_config, notes + ([] if config.stage == "pt" else encoder.template.notes)
    )

    with console.status("Checking and tokenising the data"):
        data = open_data(config, sources, encoder, team)
        generating = (
            Generating(config, sources, start, encoder, data, team, partial(say, console))
            if config.generates
            else None
        )
    briefing.data(data)
    merge = model_config.vision_config.spatial_merge_size if encoder.media else 0
    lengths = Lengths.of(data.training.checked, merge**2)
    has_media = lengths.largest(1).patches > 0
    lacks_media = not has_media and isinstance(data.training, Whole)
    _check_trainable(config, start, has_media, lacks_media)
    resolved = team.led(partial(resolver.resolve, lengths, resumed))
    layout, settings, size = resolved.layout, resolved.settings, resolved.micro_batch_size
    is_grpo = config.stage == "grpo"
    counts = (1, resolved.batch.units) if is_grpo else (size, resolved.micro_batches)
    order = StepOrder(data.training, *counts, resolved.batch.asked)
    schedule = plan_schedule(config, order.steps_per_epoch or config.max_steps)
    briefing.schedule(order, schedule)
    briefing.layout(resolved, model_config.get_text_config().num_hidden_layers)
    if is_grpo:
        largest = completed(data.training.checked, size, merge**2, config.max_new_tokens)
    else:
        largest = largest_micro_batch(data.training.checked, size, merge**2)
    source = start.weights(device)
    if config.finetuning_type != "lora":
        team.led(partial(check_room, config.output_dir, source, source.nbytes))
    other = (_reference_weights(config, reference), reference) if reference else None
    identity = _identity(config, data, other[0] if other else source)
    identity[STEP_UNITS] = resolved.batch.units

    torch.manual_seed(config.seed)
    with console.status("Loading the weights"):
        if team.size == 1:
            model = load_base(source, model_config, device, *quantizing(settings.method))
            step = TrainingStep(model, settings, device, largest, other and load_model(*other, device))
        else:
            step = parallel_step(
                (source, model_config), other, settings, layout, team, device, largest, resolved.turns
            )
    if config.force_router_balance:
        force_balance(step.model, config.cutoff_len, device)
    if step.adapters:
        team.led(
            partial(
                check_room,
                config.output_dir,
                source,
                size_of(ModelFiles(step.shards(), source, step.adapters).files),
            )
        )
    if lacks_media and all(
        ".visual." in name for group in step.groups if group.trains for name in group.parameters
    ):
        raise SharedError(
            "Only the vision tower or the projector trains, and no sample has an image. Add some."
        )
    briefing.model(step, source)
    briefing.memory(step, largest)

    own = Loader(encoder, model_config, on_gpu, max(1, config.dataloader_num_workers))
    loader: Loads = own
    if isinstance(step, ParallelStep):
        loader = Dealer(
            own, team, step.mesh.index("data"), layout.data, unit_cost(step.count_flops, merge**2)
        )
    grpo = None
    if generating and is_grpo:
        grpo, loader = generating.rollouts(step, schedule, size, sum(largest.sample_lengths))
    feed = Feed(order, loader, identity, config.max_bad_share, partial(say, console))
    held = data.evaluation and StepOrder(
        data.evaluation, config.per_device_eval_batch_size, layout.data * layout.pipeline
    )
    evaluate = partial(_evaluate, step, loader, held, console) if held and not is_grpo else None
    judge = generating.judge if generating else None
    return Job(
        step,
        feed,
        schedule,
        source,
        generating.evaluation(step, evaluate) if generating else evaluate,
        team,
        resolved,
        grpo,
        judge,
    )


def _check_trainable(config: TrainConfig, start: StartingPoint, has_media: bool, lacks_media: bool) -> None:
    if config.freeze_language_model and lacks_media:
        raise TigonError(
            "freeze_language_model is true and no sample has an image, so nothing would be trained. "
            "Set it to false, or add a dataset with images."
        )
    frozen = [key for key in ("freeze_vision_tower", "freeze_multi_modal_projector") if getattr(config, key)]
    if config.train_from_scratch and has_media and frozen:
        raise TigonError(
            "train_from_scratch would leave random weights frozen between the data's media and the language "
            f"model. Set {' and '.join(frozen)} to false."
        )
    if config.output_dir.resolve() == start.original.resolve():
        raise TigonError(
            f"output_dir: {config.output_dir} is the model being trained. Choose another folder."
        )


def _evaluate(step: TrainingStep, loader: Loads, order: StepOrder, console: Console) -> dict[str, float]:
    def steps() -> Iterator[Sequence[PackedBatch]]:
        for planned, batches in loader.load(islice(order.steps(), order.steps_per_epoch)):
            for fault in planned.faults:
                say(console, f"skipped {describe(fault)}")
            yield batches

    return step.evaluate(steps())


def _identity(config: TrainConfig, data: Data, reference: Checkpoint) -> dict[str, object]:
    digest = hashlib.sha256()
    for entry in chain.from_iterable(data.training.checked):
        for example in entry.item:
            digest.update(example.ids.tobytes() + example.weights.tobytes())
    settings = json.loads(json.dumps({key: getattr(config, key) for key in _DATA_KEYS.split()}))
    if config.streaming:
        settings["buffer_size"] = config.buffer_size
    if config.needs_reference:  # No checkpoint holds the reference.
        settings["the reference model"] = _fingerprint(reference)
    return {**settings, "samples": data.training.size, "the data's tokens": digest.hexdigest()[:16]}


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of a few of the text layers' matrices, since training may leave norms and the tower as they were."""
    names = sorted(name for name, t in checkpoint.tensors.items() if ".layers." in name and len(t.shape) == 2)
    digest = hashlib.sha256()
    for name in names[:: 1 + len(names) // 16]:
        digest.update(checkpoint.read(name)[:16].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def method_of(config: TrainConfig, adds_tokens: bool) -> Lora | LastLayers | None:
    if not isinstance(method := config.method, Lora):
        return method
    if name := config.adapter_name_or_path:
        return replace(method, start=find_model(name, (CONFIG_FILE, WEIGHT_FILE), "adapter_name_or_path"))
    if adds_tokens and not method.whole_modules:  # Or the new tokens could not be learned.
        return replace(method, whole_modules=("embed_tokens", "lm_head"))
    return method


def _reference_config(config: TrainConfig, start: StartingPoint) -> PreTrainedConfig | None:
    if not (config.ref_model and config.needs_reference):
        return None
    folder = find_model(config.ref_model, SIDE_FILES, "ref_model")
    own, model_config = read_model_config(folder), start.model_config
    if start.grows and own.get_text_config().vocab_size == start.original_vocabulary:
        grow(own, start.tokenizer)
    if len({(c.get_text_config().vocab_size, hasattr(c, "vision_config")) for c in (own, model_config)}) > 1:
        raise TigonError(
            f"ref_model: {folder} has another vocabulary or kind of input than the model that trains."
        )
    for key in _PATCH_KEYS.split() if hasattr(own, "vision_config") else ():
        theirs, ours = (getattr(each.vision_config, key) for each in (own, model_config))
        if theirs != ours:
            raise TigonError(
                f"ref_model: {folder} has a {key} of {theirs}, and the model that trains has {ours}. "
                "Both read the same patches, so choose a reference that agrees."
            )
    return own


def _reference_weights(config: TrainConfig, own: PreTrainedConfig) -> Checkpoint:
    folder = find_model(str(config.ref_model), (*SIDE_FILES, *WEIGHT_FILES), "ref_model")
    has_grown = read_model_config(folder).get_text_config().vocab_size < own.get_text_config().vocab_size
    return Grown(Checkpoint(folder), folder, own, None) if has_grown else Checkpoint(folder)
