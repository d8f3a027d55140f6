"""Builds everything that a run needs from its config. Whatever can be refused is, before the weights load."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from transformers import PreTrainedConfig

from tigon.checkpoint.adapter_stack import finetuning_method
from tigon.checkpoint.model_files import ModelFiles, check_disk_space
from tigon.checkpoint.provenance import BaseRecord
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.reference_model import Reference, reference_config, reference_of
from tigon.checkpoint.saved_names import PREDICTIONS_FILE
from tigon.checkpoint.starting_point import StartingPoint
from tigon.checkpoint.writer import size_of
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.data.batching.feed import DataFeed
from tigon.data.batching.loader import PrefetchLoader, StepLoader, decoding_threads
from tigon.data.batching.order import StepOrder
from tigon.data.batching.shared_prefixes import PrefixGrouping
from tigon.data.batching.windows import InMemoryEpochs
from tigon.data.datasets import TrainingData, open_data, open_for_evaluation
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.readers.sources import Source
from tigon.engine.step import TrainingStep
from tigon.errors import SharedError, TigonError
from tigon.finetune.param_groups import LANGUAGE_MODEL
from tigon.generate.metrics import Metric
from tigon.metrics.flops import BatchCounts
from tigon.metrics.progress import say
from tigon.models.balance import force_balance
from tigon.models.families import spec_of
from tigon.objectives.base import Objective
from tigon.objectives.registry import objective_of
from tigon.optim.schedule import Schedule, plan_schedule
from tigon.parallel.sampler import BalancedSampler
from tigon.plan.candidates import GLOBAL_BATCH_KEY, batch_item_cost, loss_depends_on_micro_batching
from tigon.plan.largest_batch import largest_completion_batch, largest_micro_batch
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolved, Resolver, local_resolver, step_settings
from tigon.rewards.runner import RewardRunner
from tigon.rl.grpo import GrpoStep
from tigon.runtime.host_group import HostGroup
from tigon.train.evaluation import Evaluation, LossEvaluation
from tigon.train.generation import RunGeneration
from tigon.train.resume import SAMPLES, TOKENS, has_first_release_reference, require_resumable
from tigon.train.starting_weights import StartingWeights, starting_weights
from tigon.train.summary import RunSummary

# These settings decide which tokens each step trains on, so a resumed run must keep them.
_DATA_KEYS = "stage cutoff_len shuffle_seed streaming mix_strategy interleave_probs val_size max_samples"


class UserCode(NamedTuple):
    """What a Python program adds to a run, beside its config and its rows."""

    objective: Objective | None = None  # This is the config's objective, perhaps with the user's loss.
    metrics: Sequence[Metric] = ()
    callbacks: Sequence[Any] = ()


NO_USER_CODE = UserCode()


@dataclass(frozen=True)
class Job:
    """A run that is ready for its first step."""

    step: TrainingStep
    feed: DataFeed
    schedule: Schedule
    source: Checkpoint  # The model was loaded from this, and is saved in its layout.
    base: BaseRecord | None  # It describes `source`, and is recorded beside an adapter.
    evaluation: Evaluation | None  # This is None if there is no evaluation data.
    evaluate: Callable[[], dict[str, float]] | None  # It runs `evaluation`, and saves the predictions.
    start: StartingPoint
    encoder: RowEncoder
    device: torch.device
    host_group: HostGroup
    resolved: Resolved
    grpo: GrpoStep | None = None  # It takes the feed's prompts, and runs the step on their completions.
    rewards: RewardRunner | None = None


def prepare(
    config: TrainConfig,
    sources: Sequence[Source],
    no_effect: Mapping[str, str],
    device: torch.device,
    console: Console,
    host_group: HostGroup,
    resumed: Path | None,
    user_code: UserCode = NO_USER_CODE,
    *,
    trains: bool = True,
) -> Job:
    """Sets a run up on this rank, cheapest step first, and prints the run's summary along the way.

    `no_effect` maps the config's ignored keys to the reasons. `resumed` is the checkpoint to resume from.
    Unless the job `trains`, it can only evaluate and generate, and needs little beside the model's weights.
    """
    setup = _Setup(config, device, console, host_group, resumed, user_code, trains)
    model = setup.describe_model()
    data = setup.open_data(sources, no_effect)
    plan = setup.plan_steps(model, data)
    weights = setup.find_weights(model)
    identity = setup.check_resumable(data, plan, weights)
    step = setup.load_step(model, plan, weights)
    return setup.connect_data(step, data, plan, weights, identity)


class _Model(NamedTuple):
    """What is known about the model and its reference before any weights are read."""

    reference: Reference | None
    reference_config: PreTrainedConfig | None  # This is None unless the reference is loaded separately.
    resumes_first_release: bool
    resolver: Resolver


class _OpenedData(NamedTuple):
    splits: TrainingData
    encoder: RowEncoder
    patches_per_token: int  # This is 0 for a text model.
    generation: RunGeneration | None


class _Plan(NamedTuple):
    resolved: Resolved
    order: StepOrder
    schedule: Schedule
    largest_batch: BatchCounts
    has_no_media: bool  # This is true only if every sample was checked.


class _Setup:
    """The steps of `prepare`, in order."""

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        console: Console,
        host_group: HostGroup,
        resumed: Path | None,
        user_code: UserCode,
        trains: bool,
    ) -> None:
        self._objective = user_code.objective or objective_of(config)
        self._metrics, self._trains = user_code.metrics, trains
        self._start = StartingPoint(config, self._objective.data_form, resumed)
        # From here on, the config includes the prompt settings that the model was trained with before.
        self._config, self._model_config = self._start.config, self._start.model_config
        self._spec = spec_of(self._model_config)
        self._device, self._console, self._host_group, self._resumed = device, console, host_group, resumed
        self._say = partial(say, console)
        self._summary = RunSummary(console, self._config, device, trains)

    def describe_model(self) -> _Model:
        """Chooses the reference and the fine-tuning method, and gives the planner a model without weights."""
        config, start, host_group = self._config, self._start, self._host_group
        # The first release compared with the model under the adapter, and a resumed run keeps its reference.
        resumes_first_release = host_group.run_on_rank0(partial(has_first_release_reference, self._resumed))
        reference = None
        if self._objective.needs_reference:
            reference = reference_of(config, without_adapter=resumes_first_release)
        separate_config = reference_config(reference, start)
        reference_adapters = reference.adapters if reference else None
        method = finetuning_method(config, self._spec, start.adds_tokens, reference_adapters)
        settings = step_settings(config, method, self._device.type == "cuda")
        settings = replace(settings, objective=self._objective)
        if not (self._trains or isinstance(method, Lora)):
            settings = _with_one_norm_trained(settings, self._spec.mixers[0].norm)
        meta_model = MetaModel(self._model_config, settings, separate_config)
        resolver = local_resolver(config, meta_model, host_group, self._device)
        return _Model(reference, separate_config, resumes_first_release, resolver)

    def open_data(self, sources: Sequence[Source], no_effect: Mapping[str, str]) -> _OpenedData:
        """Checks and tokenises the data, and starts the reward functions of a run that generates."""
        config, start, host_group = self._config, self._start, self._host_group
        encoder = start.make_encoder()
        notes = [*start.notes, *(encoder.media.notes if encoder.media else ())]
        if self._objective.data_form is not DataForm.DOCUMENT:
            notes += encoder.template.notes
        self._summary.settings(no_effect, self._model_config, notes)

        generation = None
        with self._console.status("Checking and tokenising the data"):
            splits = None if self._trains else open_for_evaluation(config, sources, encoder)
            splits = splits or open_data(
                config, sources, encoder, host_group, packs=self._objective.packs(config)
            )
            if config.generates:
                generation = RunGeneration(
                    config, sources, start, encoder, splits, host_group, self._say, self._metrics
                )
        self._summary.data(splits)
        merge_size = self._spec.vision_config(self._model_config).spatial_merge_size if encoder.media else 0
        return _OpenedData(splits, encoder, merge_size**2, generation)

    def plan_steps(self, model: _Model, data: _OpenedData) -> _Plan:
        """Resolves the parallel layout, the micro-batch size, the order of the data and the schedule."""
        config, training = self._config, data.splits.training
        lengths = Lengths.of(training.checked, data.patches_per_token, data.encoder.media_tokens)
        # A user's loss may be any closure, which could not be sent to the other ranks.
        resolved = self._host_group.run_on_rank0(
            lambda: _with_objective(model.resolver.resolve(lengths, self._resumed), None)
        )
        resolved = _with_objective(resolved, self._objective)
        size = resolved.micro_batch_size
        if self._objective.rolls_out:
            # Prompts are fed singly, since micro-batches are formed only from their completions.
            order = StepOrder(training, 1, resolved.batch.global_batch, resolved.batch.requested)
            largest = largest_completion_batch(
                training.checked, size, data.patches_per_token, config.max_new_tokens
            )
        else:
            order = StepOrder(training, size, resolved.micro_batches, resolved.batch.requested)
            largest = largest_micro_batch(training.checked, size, data.patches_per_token)
        schedule = plan_schedule(config, order.steps_per_epoch or config.max_steps)
        self._summary.schedule(order, schedule)
        self._summary.layout(resolved, self._spec.dims(self._model_config).layers)
        has_no_media = not lengths.largest(1).patches and isinstance(training, InMemoryEpochs)
        return _Plan(resolved, order, schedule, largest, has_no_media)

    def find_weights(self, model: _Model) -> StartingWeights:
        """Finds and fingerprints the weights without loading them, and checks that a copy fits the disk."""
        config = self._config
        if config.output_dir.resolve() == self._start.original.resolve():
            raise TigonError(
                f"output_dir: {config.output_dir} is the model being trained. Choose another folder."
            )
        weights = starting_weights(
            config,
            self._start,
            model.reference,
            model.reference_config,
            self._device,
            self._host_group,
            model.resumes_first_release,
        )
        if config.finetuning_type != "lora":
            self._check_disk_space(weights.source, weights.source.nbytes)
        return weights

    def check_resumable(self, data: _OpenedData, plan: _Plan, weights: StartingWeights) -> dict[str, object]:
        """Returns the run's identity, which checkpoints store, and refuses to resume one that has another."""
        config, resumed = self._config, self._resumed
        identity = _data_identity(config, data.splits, self._objective.packs(config))
        identity["a loss from Python"] = self._objective.custom_loss is not None
        identity |= {**weights.fingerprints, GLOBAL_BATCH_KEY: plan.resolved.batch.global_batch}
        if resumed:
            self._host_group.run_on_rank0(
                partial(require_resumable, resumed, config, identity, is_partial=True)
            )
        return identity

    def load_step(self, model: _Model, plan: _Plan, weights: StartingWeights) -> TrainingStep:
        """Loads and shards the model, and builds the training step with its optimizer."""
        config, resolved, source = self._config, plan.resolved, weights.source
        torch.manual_seed(config.seed)
        with self._console.status("Loading the weights"):
            step = TrainingStep(
                (source, self._model_config),
                resolved.settings,
                self._device,
                plan.largest_batch,
                weights.reference,
                layout=resolved.layout,
                host_group=self._host_group,
            )
        if config.force_router_balance:
            force_balance(step.model, config.cutoff_len, self._device)
        if step.adapters:
            self._check_disk_space(source, size_of(ModelFiles(step.shards(), source, step.adapters).files))
        trained_components = {group.component.name for group in step.groups if group.trains}
        if self._trains and plan.has_no_media and LANGUAGE_MODEL not in trained_components:
            raise SharedError(
                "Only the vision tower or the projector trains, and no sample has an image. Add some."
            )
        self._summary.model(step, source, _weight_notes(weights, model.reference))
        self._summary.memory(step, plan.largest_batch)
        return step

    def connect_data(
        self,
        step: TrainingStep,
        data: _OpenedData,
        plan: _Plan,
        weights: StartingWeights,
        identity: Mapping[str, object],
    ) -> Job:
        """Builds the feed of training batches and the evaluation, which complete the job."""
        config, generation, resolved = self._config, data.generation, plan.resolved
        loader, grpo, losses = self._loader(step, data), None, None
        if generation and self._objective.rolls_out:
            max_tokens = sum(plan.largest_batch.sample_lengths)
            grpo, loader = generation.rollouts(step, plan.schedule, resolved.micro_batch_size, max_tokens)
        elif data.splits.evaluation:
            micro_batches = resolved.layout.data * resolved.layout.pipeline
            datasets, size = data.splits.evaluation.by_dataset(), config.per_device_eval_batch_size
            losses = LossEvaluation(step, loader, datasets, size, micro_batches, self._say)
        evaluation = evaluate = None
        if data.splits.evaluation:
            evaluation = Evaluation(
                losses, generation.evaluation(step) if generation else None, self._host_group, self._say
            )
            evaluate = partial(evaluation.run_and_write, config.output_dir / PREDICTIONS_FILE)
        adapter_identity = step.adapters.identity if step.adapters else {}
        return Job(
            step=step,
            feed=DataFeed(
                plan.order, loader, {**identity, **adapter_identity}, config.max_bad_share, self._say
            ),
            schedule=plan.schedule,
            source=weights.source,
            base=weights.base,
            evaluation=evaluation,
            evaluate=evaluate,
            start=self._start,
            encoder=data.encoder,
            device=self._device,
            host_group=self._host_group,
            resolved=resolved,
            grpo=grpo,
            rewards=generation.rewards if generation else None,
        )

    def _loader(self, step: TrainingStep, data: _OpenedData) -> StepLoader:
        workers = decoding_threads(self._config.dataloader_num_workers, self._host_group)
        pins, shares = self._device.type == "cuda", step.settings.share_prefixes
        loader = PrefetchLoader(data.encoder, self._model_config, pins, workers, share_prefixes=shares)
        cost, mesh = batch_item_cost(step.count_flops, data.patches_per_token), step.mesh
        groups = shares and not loss_depends_on_micro_batching(self._config)
        if not mesh.is_distributed:
            return PrefixGrouping(loader, cost) if groups else loader
        return BalancedSampler(loader, self._host_group, mesh.index("data"), mesh.layout.data, cost, groups)

    def _check_disk_space(self, source: Checkpoint, needed_bytes: int) -> None:
        if self._trains:
            self._host_group.run_on_rank0(
                partial(check_disk_space, self._config.output_dir, source, needed_bytes)
            )


def _with_one_norm_trained(settings: StepSettings, norm: str) -> StepSettings:
    """A step needs something to train. With one norm, it holds next to no gradients or optimizer state."""
    return replace(
        settings,
        method=LastLayers(1, (norm,)),
        freeze_language_model=False,
        freeze_vision_tower=True,
        freeze_multi_modal_projector=True,
    )


def _with_objective(resolved: Resolved, objective: Objective | None) -> Resolved:
    return replace(resolved, settings=replace(resolved.settings, objective=objective))


def _data_identity(config: TrainConfig, data: TrainingData, packs: bool) -> dict[str, object]:
    """Returns the settings and digests that change if the run would see other tokens."""
    digest = hashlib.sha256()
    for entry in chain.from_iterable(data.training.checked):
        for example in entry.item:
            digest.update(example.ids.tobytes() + example.weights.tobytes())
    settings = json.loads(json.dumps({key: getattr(config, key) for key in _DATA_KEYS.split()}))
    if config.streaming:
        settings["buffer_size"] = config.buffer_size
    return {
        **settings,
        "packs": packs,
        **data.fingerprint,
        SAMPLES: data.training.size,
        TOKENS: digest.hexdigest()[:16],
    }


def _weight_notes(weights: StartingWeights, reference: Reference | None) -> list[str]:
    merged = weights.base.adapters if weights.base else ()
    notes = [f"the adapter {adapter.name} is merged into the frozen weights" for adapter in merged]
    if reference:
        notes.append(f"the reference is {' with '.join((reference.model, *reference.adapters))}")
    return notes
