"""Times the first rank of a larger job on one device. Nothing crosses a link, so this is compute only."""

import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from transformers import PreTrainedConfig

from tigon.bench.device import kernel_path_of
from tigon.bench.held_sms import with_held_sms
from tigon.bench.mirror import MirroredGroup, mirrored
from tigon.bench.results import OURS, RankResult, spread
from tigon.bench.samples import SampleSource
from tigon.bench.weights import model_config
from tigon.bench.workloads import SEED, WARM_UP_STEPS, Case, count_tokens
from tigon.checkpoint.model_files import ModelFiles
from tigon.checkpoint.parallel_write import thread_on_stream
from tigon.checkpoint.random_init import RandomInit
from tigon.checkpoint.writer import write_tensors
from tigon.config.schema import TrainConfig
from tigon.engine import communication
from tigon.engine.step import TrainingStep
from tigon.engine.step_queue import frozen_gc
from tigon.errors import TigonError
from tigon.models.batch import PackedBatch, pack_samples
from tigon.models.families import spec_of
from tigon.ops.sm_margin import leaving_sms_for
from tigon.plan.cluster import NCCL_BYTES
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolved, local_resolver, step_settings
from tigon.plan.shapes import BatchShape
from tigon.runtime.host_group import HostGroup
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import (
    Timestamp,
    device_name,
    peak_memory_gib,
    release_memory,
    reset_peak_memory,
    synchronize,
)
from tigon.train.training_state import TrainingState

GPUS_IN_A_NODE = 8


def measure_rank(
    case: Case, config: TrainConfig, ranks: int, device: torch.device, profile: bool = False
) -> RankResult:
    """Times rank 0 of `ranks`. The model and the micro-batch are the case's, and the rest is the config's."""
    release_memory(device)
    reset_peak_memory(device)
    on_gpu, architecture = device.type == "cuda", model_config(case.workload.architecture)
    shapes = case.step_shapes(config.gradient_accumulation_steps)
    samples = SampleSource(architecture)
    steps = [[pack_samples(each, architecture) for each in samples.draw_step(shape)] for shape in shapes]
    steps = [[batch.pin_memory() if on_gpu else batch for batch in batches] for batches in steps]
    largest = max((batch for batches in steps for batch in batches), key=lambda batch: batch.tokens)

    with ExitStack() as stack:
        if case.held_sms:  # They are held throughout, so the margin is too, in place of the step's own.
            stack.enter_context(mock.patch.object(communication, "nccl_blocks", return_value=0))
            stack.enter_context(leaving_sms_for(case.held_sms))
        host_group = stack.enter_context(mirrored(ranks, min(ranks, GPUS_IN_A_NODE), device))
        resolved = _resolve(config, architecture, largest, host_group, device)
        layout, settings = resolved.layout, resolved.settings
        nccl_reserve = torch.empty(NCCL_BYTES * on_gpu, dtype=torch.uint8, device=device)
        source = RandomInit(architecture, Path(), torch.bfloat16, device, SEED)
        torch.manual_seed(SEED)
        step = TrainingStep(
            (source, architecture),
            settings,
            device,
            largest,
            layout=layout,
            host_group=host_group,
        )

        if step.mesh.gathers_tokens:
            experts = spec_of(architecture).dims(architecture).experts
            host_group.spread_experts(experts, layout.expert, case.expert_load)
        elif case.expert_load > 1:
            raise TigonError(f"--expert-load needs experts that all-gather their tokens, unlike {layout}.")

        stack.enter_context(frozen_gc())
        timestamps, results = [Timestamp(device)], []
        for number, batches in enumerate(steps):
            if number == WARM_UP_STEPS:
                host_group.sent.clear()
            held_sms = case.held_sms if number >= WARM_UP_STEPS else 0
            results.append(with_held_sms(partial(step.run, batches), held_sms, device)())
            timestamps.append(Timestamp(device))
        seconds = [start.seconds_until(end) for start, end in pairwise(timestamps)][WARM_UP_STEPS:]
        sent = {kind: count / len(seconds) / 1e9 for kind, count in host_group.sent.items()}
        again = partial(step.run, steps[-1])
        kernels = profile_call(again, device) if profile else None
        saved = save_during(again, step, source, host_group, device)
        del nccl_reserve

    share = layout.data / layout.ranks  # The rank does this share of the work on its micro-batches.
    rates = [
        share * count_tokens(shape) / each
        for shape, each in zip(shapes[WARM_UP_STEPS:], seconds, strict=True)
    ]
    return RankResult(
        workload=case.workload.name,
        system=OURS,
        gpu=device_name(device),
        ranks=ranks,
        layout=str(layout),
        precision=config.step_precision,
        setting=str(step.plan(largest)) + "; the optimizer's state is offloaded" * step.offloads_optimizer,
        tokens_per_second=statistics.median(rates),
        spread=spread(rates),
        step_seconds=statistics.median(seconds),
        peak_memory_gib=peak_memory_gib(device),
        loss=results[0].loss.item(),
        gigabytes_sent=sent,
        gigabytes_saved=saved / 1e9,
        profile=kernels,
        held_sms=case.held_sms,
        expert_load=case.expert_load,
        kernel_path=kernel_path_of(OURS, device),
    )


def _resolve(
    config: TrainConfig,
    architecture: PreTrainedConfig,
    largest: PackedBatch,
    host_group: MirroredGroup,
    device: torch.device,
) -> Resolved:
    """Chooses a layout. The rank runs the workload's own micro-batches, so `auto` may not change them."""
    keys = ("pipeline_parallel_size", "tensor_parallel_size", "context_parallel_size")
    fixed = {key: 1 for key in keys if getattr(config, key) == "auto"}
    batch = {"per_device_train_batch_size": 1, "micro_batch_size": 1, "global_batch_size": None}
    config = config.model_copy(update=fixed | batch)
    meta_model = MetaModel(architecture, step_settings(config, config.method, device.type == "cuda"))
    lengths = Lengths([BatchShape.of(largest.labelled, largest.sample_lengths, largest.frame_lengths)])
    return local_resolver(config, meta_model, host_group, device).resolve(lengths)


def save_during(
    run: Callable[[], object],
    step: TrainingStep,
    source: RandomInit,
    host_group: HostGroup,
    device: torch.device,
) -> int:
    """Writes the rank's part of a checkpoint to the null device while `run` runs. Returns its bytes."""
    model = ModelFiles(step.shards(), source, step.adapters)
    own = {
        name: entry.own_part() for name, entry in model.entries.items() if entry.trains and entry.is_primary
    }
    for entries in TrainingState(step, model, device, host_group).files().values():
        own |= entries
    step.wait_for_update()
    synchronize(device)
    copied = step.optimizer.hold_updates()

    def write() -> None:
        try:
            with Path(os.devnull).open("wb") as null:
                write_tensors(null, own)
        finally:
            copied.set()

    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    with thread_on_stream(stream, "tigon-save") as thread:
        written = thread.submit(write)
        run()
        written.result()
    return sum(entry.nbytes for entry in own.values())
