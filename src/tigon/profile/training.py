"""Profiles the steps of `tigon train`, at a learning rate of 0, so that each can be run again as it was."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from statistics import fmean, median

import torch

from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import STEPS_AHEAD, LoadedStep, decoding_threads
from tigon.engine.cuda_graphs import padded_rows
from tigon.engine.step import TrainingStep
from tigon.engine.step_queue import StepQueue, frozen_gc
from tigon.metrics.flops import BatchCounts
from tigon.metrics.history import StepRecord
from tigon.models.families import spec_of
from tigon.models.trace_ranges import Part
from tigon.optim.master_weights import SplitMaster
from tigon.parallel.layout import Layout
from tigon.plan.activations import ActivationPlanner
from tigon.profile.advice import RunFacts, findings
from tigon.profile.breakdown import STATE, WEIGHTS, Observations, TimedStep, bytes_on, sum_loads, tokens_in
from tigon.profile.formatting import describe_device, size
from tigon.profile.recorder import Recorder, steps_to_trace
from tigon.profile.results import PartTime, StepProfile
from tigon.profile.roofline import Rates, Roofline
from tigon.profile.timing import time_steps
from tigon.profile.trace import GRADIENTS
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import reset_peak_memory
from tigon.train.setup import Job

WARM_UP = 3  # The warm-up has more steps than the loader runs ahead.
_LOADER_TRIALS = 3
_GATE_UP_SHARE = 2 / 3  # The gate and up GEMM is this share of an expert's forward pass.


@dataclass(frozen=True)
class ProfiledRun:
    """A profile, with the batches that it ran, so that a comparison can run them again."""

    profile: StepProfile
    warm_up: Sequence[LoadedStep]
    timed: Sequence[LoadedStep]
    loss: float  # This is the mean over the timed steps.


def profile_training(
    job: Job, config: TrainConfig, count: int, device: torch.device, recorder: Recorder
) -> ProfiledRun:
    """Warms up, times `count` steps, and then traces the heaviest of them again."""
    step, host_group = job.step, job.host_group
    layout = step.mesh.layout
    rates = Rates.of(device, torch.float32 if config.step_precision == "fp32" else torch.bfloat16)
    trained = sum(parameter.numel() for parameter in step.trained.values())
    share = 1 / (layout.pipeline * layout.sequence_ranks)
    roofline = Roofline(rates, step.count_for_limit, trained, config.step_precision != "pure_bf16", share)
    records: list[StepRecord] = []
    queue = StepQueue(step, replace(job.schedule, factor_after=lambda _: 0.0), device, records.append)

    def run_all(steps: Sequence[LoadedStep]) -> None:
        for each in steps:
            queue.add(each)
        queue.finish()

    feed = job.feed.steps(WARM_UP + count + STEPS_AHEAD + _LOADER_TRIALS)
    with closing(feed), frozen_gc():
        warm_up = time_steps(feed, WARM_UP, queue.add, device)[0]
        reset_peak_memory(device)
        loaded, timed = time_steps(feed, count, queue.add, device)
        queue.finish()
        loader_seconds = _loader_seconds(feed)
        if any(host_group.gather(_may_capture(step, loaded))):
            # A graph is captured the second time that its size occurs. A long run hardly feels that, so the
            # steps are timed again afterwards.
            run_all(loaded)
            again = time_steps(iter(loaded), count, queue.add, device)[1]
            timed = [first._replace(work=each.work) for first, each in zip(timed, again, strict=True)]
            queue.finish()

        # The heaviest step shows the most memory. Every rank's records say the same.
        by_weight = sorted(range(count), key=lambda index: -records[WARM_UP + index].flops)
        chosen = [loaded[index] for index in by_weight[: steps_to_trace(device)]]
        replayed = None
        # With several ranks, a replay's busy time would include waiting for the others.
        if host_group.size == 1 and step.memory.graphs and step.memory.graphs.captured:
            replayed = profile_call(partial(run_all, chosen), device)
        # A replay is one launch, which would hide the part that each kernel belongs to.
        with step.memory.without_graphs():
            for each in chosen:
                host_group.gather(None)  # Reading a trace takes one rank longer than another.
                with recorder.step():
                    run_all([each])

    traced = [(each, batches) for each, (_, batches) in zip(recorder.steps, chosen, strict=True)]
    observed = Observations(device, roofline, timed, traced)
    if replayed:
        eager = sum(sum(each.summary.seconds.values()) for each in recorder.steps)
        observed = replace(
            observed, replay_slowdown=replayed.milliseconds * replayed.busy_share / 1e3 / eager
        )
    tokens = fmean(record.tokens for record in records[WARM_UP : WARM_UP + count])
    profile = _combine_ranks(
        host_group.gather(_rank_profile(config, step, observed, recorder, tokens)), layout
    )
    every_rank = host_group.gather(_run_facts(config, job, layout, timed, device, loader_seconds))
    facts = replace(
        every_rank[0],
        loader_seconds=max(each.loader_seconds or 0.0 for each in every_rank),
        bytes_to_keep=max(each.bytes_to_keep for each in every_rank),
    )
    loss = fmean(record.loss for record in records[WARM_UP : WARM_UP + count])
    return ProfiledRun(replace(profile, findings=findings(profile, facts)), warm_up, loaded, loss)


def _loader_seconds(feed: Iterator[LoadedStep]) -> float:
    """Times the loader alone. Once its prefetched steps are taken, each comes at its own pace."""
    list(islice(feed, STEPS_AHEAD))
    timestamps = [time.perf_counter(), *(time.perf_counter() for _ in islice(feed, _LOADER_TRIALS))]
    return median(later - earlier for earlier, later in pairwise(timestamps))


def _may_capture(step: TrainingStep, loaded: Sequence[LoadedStep]) -> bool:
    batches = [batch for _, batches in loaded for batch in batches]
    return bool(
        step.memory.graphs
        and (step.memory.graphs.captured or any(_replays(step, batch) for batch in batches))
    )


def _replays(step: TrainingStep, batch: BatchCounts) -> bool:
    """Returns whether the step runs this micro-batch as a CUDA graph."""
    layers, is_plain = (
        spec_of(step.model).layers_of(step.model),
        not (step.plan(batch).saves_memory or batch.shared_lengths),
    )
    return bool(is_plain and step.memory.graphs and step.memory.graphs.wants(layers, tokens_in([batch])))


def _rank_profile(
    config: TrainConfig, step: TrainingStep, observed: Observations, recorder: Recorder, tokens: float
) -> StepProfile:
    device, optimizer = observed.device, step.optimizer
    state = (part for each in optimizer.state().values() for parts in each.values.values() for part in parts)
    persistent = {
        WEIGHTS: bytes_on(device, step.model.parameters()),
        GRADIENTS: bytes_on(device, (gradient.tensor for gradient in optimizer.gradients)),
        STATE: bytes_on(
            device, (part.remainder if isinstance(part, SplitMaster) else part for part in state)
        ),
    }
    batches = [batch for each in observed.timed for batch in each.batches]
    rows = sum((padded_rows if _replays(step, batch) else int)(tokens_in([batch])) for batch in batches)
    notes = observed.notes()
    if marks := " and ".join(config.benchmark_marks):
        notes.append(f"BENCHMARK ONLY: with {marks}, the loss and the experts' load mean nothing.")
    if (graphs := step.memory.graphs) and graphs.captured:
        notes.append(
            f"Timed steps replayed CUDA graphs, which reserve {size(graphs.held_bytes)} and add the "
            "padding. The trace ran without them, to tell the parts apart."
        )
    if step.objective.needs_reference:
        notes.append("The reference model's pass is in each part's time, and not in its limit.")
    return StepProfile(
        {
            "model": config.model_name_or_path,
            "data": str(config.tokenized_path) if config.reads_cache else ", ".join(config.dataset),
            "device": describe_device(device),
            "precision": config.step_precision
            + (f" with {config.gemm_format.upper()} GEMMs" if config.gemm_format else ""),
            "kernels": "Tigon's",
        },
        [each.wait + each.work for each in observed.timed],
        tokens,
        observed.parts(),
        observed.roofline.rates,
        observed.memory(persistent),
        observed.batches(rows),
        observed.loads(),
        recorder.steps[0].summary.kernels,
        notes=notes,
    )


def _combine_ranks(ranks: Sequence[StepProfile], layout: Layout) -> StepProfile:
    """Averages the ranks' times, and takes the fullest rank's memory."""
    if len(ranks) == 1:
        return ranks[0]

    def mean(times: Sequence[PartTime]) -> PartTime:
        known = any(each.limit_seconds is not None for each in times)
        means = PartTime(*(fmean(getattr(each, key) or 0.0 for each in times) for key in vars(PartTime())))
        return means if known else replace(means, limit_seconds=None)

    return replace(
        ranks[0],
        subject=ranks[0].subject | {"processes": str(layout.ranks)},
        parts={part: mean([rank.parts[part] for rank in ranks]) for part in Part},
        memory=max((rank.memory for rank in ranks), key=lambda memory: memory.peak),
        expert_load=sum_loads(rank.expert_load for rank in ranks),
        ranks=[{part: each.seconds for part, each in rank.parts.items()} for rank in ranks],
    )


def _run_facts(
    config: TrainConfig,
    job: Job,
    layout: Layout,
    timed: Sequence[TimedStep],
    device: torch.device,
    loader_seconds: float,
) -> RunFacts:
    step, order = job.step, job.feed.order
    facts = RunFacts(
        on_gpu=device.type == "cuda",
        batch_size=order.micro_batch_size,
        accumulation=order.accumulation_steps // layout.data,
        workers=decoding_threads(config.dataloader_num_workers, job.host_group),
        uses_micro_batch_size=bool(config.global_batch_size or job.resolved.choice)
        or config.micro_batch_size != "auto",
        step_key="global_batch_size" if config.global_batch_size else "gradient_accumulation_steps",
        is_fp32=config.step_precision == "fp32",
        loader_seconds=loader_seconds,
        expert_ranks=layout.expert,
        forces_offload=step.settings.offload not in ("auto", "none"),
        disables_graphs=not config.cuda_graphs and layout.ranks == layout.replicas,
    )
    planner = ActivationPlanner(step.model, replace(step.settings, recompute="none", offload="none"), device)
    batches = [batch for each in timed for batch in each.batches]
    if not batches:
        return facts
    plans = [step.plan(batch) for batch in batches]
    spec = spec_of(step.model)
    has_experts = {layer for layer in spec.layers_of(step.model) if spec.experts_of(layer) is not None}
    moe_layers = [block for block in planner.blocks if block in has_experts]
    recomputing = fmean(sum(block in plan.levels for block in moe_layers) for plan in plans)
    facts = replace(
        facts, expert_recompute_share=_GATE_UP_SHARE * recomputing * layout.pipeline / (len(moe_layers) or 1)
    )
    if step.settings.recompute in ("auto", "none"):
        return facts
    # A pipeline's stage has fewer layers, and proportionally more micro-batches in flight.
    kept = (
        max(planner.plan(batch, step.memory.budget).needed_bytes for batch in batches)
        // layout.sequence_ranks
    )
    is_hinted = config.gradient_checkpointing and not facts.on_gpu
    changes = ["gradient_checkpointing: false"] * is_hinted + ["recompute: auto"] * (
        config.recompute != "auto"
    )
    return replace(
        facts,
        checkpointing_fix=f"Set {' and '.join(changes)}.",
        bytes_to_keep=max(1, kept - max(plan.needed_bytes for plan in plans)),
    )
