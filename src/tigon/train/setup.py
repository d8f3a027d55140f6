"""All that a run needs, made from its config. Whatever can be refused is refused before the weights load."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from rich.console import Console

from tigon.checkpoint.adapter_stack import finetuning_method
from tigon.checkpoint.model_files import ModelFiles, check_disk_space
from tigon.checkpoint.provenance import Base
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.reference_model import Reference, reference_config, reference_of
from tigon.checkpoint.starting_point import StartingPoint
from tigon.checkpoint.writer import size_of
from tigon.config.schema import TrainConfig
from tigon.data.batching.feed import Feed
from tigon.data.batching.loader import Loader, Loads
from tigon.data.batching.order import StepOrder
from tigon.data.batching.windows import Whole
from tigon.data.datasets import Data, open_data
from tigon.data.encoding import make_encoder
from tigon.data.readers.sources import Source
from tigon.data.survey import describe
from tigon.engine.step import TrainingStep
from tigon.errors import SharedError, TigonError
from tigon.metrics.progress import say
from tigon.models.balance import force_balance
from tigon.models.batch import PackedBatch
from tigon.models.families import spec_of
from tigon.objectives.registry import objective_of
from tigon.optim.schedule import Schedule, plan_schedule
from tigon.parallel.sampler import BalancedSampler
from tigon.plan.candidates import STEP_UNITS, unit_cost
from tigon.plan.largest_batch import largest_completion_batch, largest_micro_batch
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolved, resolver_here, step_settings
from tigon.rewards.runner import RewardRunner
from tigon.rl.grpo import GrpoStep
from tigon.runtime.host_group import HostGroup
from tigon.train.generation import RunGeneration
from tigon.train.resume import SAMPLES, TOKENS, has_first_release_reference, require_resumable
from tigon.train.starting_weights import StartingWeights, starting_weights
from tigon.train.summary import RunSummary

# They decide which tokens each step trains on.
_DATA_KEYS = (
    "stage cutoff_len shuffle_seed packs streaming mix_strategy interleave_probs val_size max_samples"
)


@dataclass(frozen=True)
class Job:
    step: TrainingStep
    feed: Feed
    schedule: Schedule
    source: Checkpoint
    base: Base | None  # It describes `source`, and is recorded beside an adapter.
    # Gives `eval_loss` and other figures. None without evaluation data. The step must have settled.
    evaluate: Callable[[], dict[str, float]] | None
    host_group: HostGroup
    resolved: Resolved
    grpo: GrpoStep | None = None  # It takes the feed's prompts, and runs the step.
    judge: RewardRunner | None = None


def prepare(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    device: torch.device,
    console: Console,
    host_group: HostGroup,
    resumed: Path | None,
) -> Job:
    on_gpu = device.type == "cuda"
    start = StartingPoint(config, objective_of(config).data_form, resumed)
    config = start.config
    summary = RunSummary(console, config, device)
    model_config = start.model_config
    # The first release compared with the model under the adapter, and a run keeps the reference that it had.
    resumes_first_release = host_group.run_on_rank0(partial(has_first_release_reference, resumed))
    reference = (
        reference_of(config, without_adapter=resumes_first_release)
        if objective_of(config).needs_reference
        else None
    )
    separate_config = reference_config(reference, start)
    method = finetuning_method(
        config, spec_of(model_config), start.adds_tokens, reference.adapters if reference else None
    )
    outline = MetaModel(model_config, step_settings(config, method, on_gpu), separate_config)
    resolver = resolver_here(config, outline, host_group, device)
    encoder = make_encoder(config, start.folder, model_config, start.tokenizer)
    notes = [*start.notes, *(encoder.media.notes if encoder.media else ())]
    summary.settings(
        no_effect, model_config, notes + ([] if config.stage == "pt" else encoder.template.notes)
    )

    with console.status("Checking and tokenising the data"):
        data = open_data(config, sources, encoder, host_group, packs=objective_of(config).packs(config))
        generating = (
            RunGeneration(config, sources, start, encoder, data, host_group, partial(say, console))
            if config.generates
            else None
        )
    summary.data(data)
    merge = model_config.vision_config.spatial_merge_size if encoder.media else 0
    lengths = Lengths.of(data.training.checked, merge**2)
    lacks_media = not lengths.largest(1).patches and isinstance(data.training, Whole)
    _check_output_dir(config, start)
    resolved = host_group.run_on_rank0(partial(resolver.resolve, lengths, resumed))
    layout, settings, size = resolved.layout, resolved.settings, resolved.micro_batch_size
    is_grpo = config.stage == "grpo"
    counts = (1, resolved.batch.units) if is_grpo else (size, resolved.micro_batches)
    order = StepOrder(data.training, *counts, resolved.batch.asked)
    schedule = plan_schedule(config, order.steps_per_epoch or config.max_steps)
    summary.schedule(order, schedule)
    summary.layout(resolved, model_config.get_text_config().num_hidden_layers)
    if is_grpo:
        largest = largest_completion_batch(data.training.checked, size, merge**2, config.max_new_tokens)
    else:
        largest = largest_micro_batch(data.training.checked, size, merge**2)
    weights = starting_weights(
        config, start, reference, separate_config, device, host_group, resumes_first_release
    )
    source, other = weights.source, weights.reference
    if config.finetuning_type != "lora":
        host_group.run_on_rank0(partial(check_disk_space, config.output_dir, source, source.nbytes))
    identity = _identity(config, data) | weights.fingerprints | {STEP_UNITS: resolved.batch.units}
    if resumed:
        host_group.run_on_rank0(partial(require_resumable, resumed, config, identity, is_partial=True))

    torch.manual_seed(config.seed)
    with console.status("Loading the weights"):
        step = TrainingStep(
            (source, model_config),
            settings,
            device,
            largest,
            other,
            layout=layout,
            host_group=host_group,
            accumulation=resolved.turns,
        )
    if config.force_router_balance:
        force_balance(step.model, config.cutoff_len, device)
    if step.adapters:
        identity |= step.adapters.identity
        host_group.run_on_rank0(
            partial(
                check_disk_space,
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
    summary.model(step, source, _weight_notes(weights, reference))
    summary.memory(step, largest)

    own = Loader(encoder, model_config, on_gpu, max(1, config.dataloader_num_workers))
    loader: Loads = own
    if step.mesh.is_distributed:
        loader = BalancedSampler(
            own, host_group, step.mesh.index("data"), layout.data, unit_cost(step.count_flops, merge**2)
        )
    grpo = None
    if generating and is_grpo:
        grpo, loader = generating.rollouts(step, schedule, size, sum(largest.sample_lengths))
    feed = Feed(order, loader, identity, config.max_bad_share, partial(say, console))
    held = data.evaluation and StepOrder(
        data.evaluation, config.per_device_eval_batch_size, layout.data * layout.pipeline
    )
    evaluate = partial(_evaluate, step, loader, held, console) if held and not is_grpo else None
    judge = generating.rewards if generating else None
    return Job(
        step,
        feed,
        schedule,
        source,
        weights.base,
        generating.evaluation(step, evaluate) if generating else evaluate,
        host_group,
        resolved,
        grpo,
        judge,
    )


def _check_output_dir(config: TrainConfig, start: StartingPoint) -> None:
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


def _identity(config: TrainConfig, data: Data) -> dict[str, object]:
    digest = hashlib.sha256()
    for entry in chain.from_iterable(data.training.checked):
        for example in entry.item:
            digest.update(example.ids.tobytes() + example.weights.tobytes())
    settings = json.loads(json.dumps({key: getattr(config, key) for key in _DATA_KEYS.split()}))
    if config.streaming:
        settings["buffer_size"] = config.buffer_size
    return {**settings, **data.fingerprint, SAMPLES: data.training.size, TOKENS: digest.hexdigest()[:16]}


def _weight_notes(weights: StartingWeights, reference: Reference | None) -> list[str]:
    merged = weights.base.adapters if weights.base else ()
    notes = [f"the adapter {adapter.name} is merged into the frozen weights" for adapter in merged]
    if reference:
        notes.append(f"the reference is {' with '.join((reference.model, *reference.adapters))}")
    return notes
