"""Asks csrc/plan for a job's best settings. csrc/plan/job.h explains the fields that it sends."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tigon.models.recompute import Recompute
from tigon.ops.library import kernels
from tigon.optim.state_size import OFFLOAD_STREAMS, PAGE_ELEMENTS, StateSize
from tigon.parallel.layout import Layout
from tigon.parallel.sharding import END_BYTES, LAYER_BYTES
from tigon.plan.activations import RECOMPUTE_LEVELS, BlockLevels
from tigon.plan.choice import GATHER_POLICIES, Choice
from tigon.plan.cluster import NCCL_BYTES, Cluster, nccl_blocks
from tigon.plan.fields import encode, encode_plain
from tigon.plan.inventory import ParameterGroup
from tigon.plan.lengths import Lengths
from tigon.plan.shapes import ModelShape

# The share of free memory that is planned under expert parallelism. An all-to-all brings some ranks more
# tokens than others. An all-gather's large buffers leave gaps, which the allocator closes only slowly.
EXPERT_BUDGET_SHARE = 0.9


class Method(NamedTuple):
    """How a model trains, as far as that decides its memory and time."""

    is_balanced: bool
    cuda_graphs: bool
    extra_forward_passes: int
    backward_layers: int
    backward_vision_blocks: int
    deepstack_layers: int


class Fp8BreakEven(NamedTuple):
    """The tokens of a micro-batch from which a run keeps a part of its layers in FP8."""

    with_copies: int
    without_copies: int


class Rollouts(NamedTuple):
    """The completions that a step samples before it trains. The default stands for none."""

    generations: int = 0
    max_new_tokens: int = 0
    prompt_tokens: int = 0
    max_prompt_tokens: int = 0
    max_rows: int = 0
    prefill_tokens: int = 0
    mini_batches: int = 1
    iterations: int = 1


class Training(NamedTuple):
    """A model and how it trains. The search chooses the fields that are None."""

    model: ModelShape
    is_recurrent: list[bool]
    parameter_groups: list[ParameterGroup]
    method: Method
    mixer_break_even: Fp8BreakEven
    mlp_break_even: Fp8BreakEven
    optimizer: StateSize
    recompute: Recompute | None
    offloads_activations: bool | None
    offloads_optimizer: bool | None
    rollouts: Rollouts = Rollouts()


class BatchSizes(NamedTuple):
    """A step's batch sizes, in samples, pairs or packed rows."""

    global_batch: int  # The global batch: one step's, on all ranks.
    requested: int  # The micro-batch size that the config asks for.
    sizes: Sequence[int]  # The micro-batch sizes that may run.


class _Found(NamedTuple):
    """`Choice` of csrc/plan/search.h."""

    layout_index: int
    stages: list[int]
    micro_batch_size: int
    offloads_optimizer: bool
    estimate: dict[str, Any]


class _Estimate(NamedTuple):
    """`Estimate` of csrc/plan/estimate.h."""

    bytes: dict[str, float]
    host_bytes: float
    missing_bytes: float
    activations: dict[str, Any]
    gather_policy: str
    seconds: dict[str, float]
    micro_batches: int


def search(
    training: Training,
    cluster: Cluster,
    layouts: Sequence[Layout],
    batch: BatchSizes,
    lengths: Lengths,
    count: int,
) -> list[Choice]:
    """Returns up to `count` settings, the best first. If none fits, returns the one that lacks least."""
    job = training._asdict() | {
        "optimizer": _optimizer_fields(training.optimizer),
        "cluster": _cluster_fields(cluster),
        "reserves": {
            "nccl_bytes": NCCL_BYTES,
            "nccl_sms": nccl_blocks(),
            "head_gather_bytes": END_BYTES,
            "layer_gather_bytes": LAYER_BYTES,
            "expert_budget_share": EXPERT_BUDGET_SHARE,
        },
        "global_batch": batch.global_batch,
        "requested_micro_batch": batch.requested,
        "length_variation": lengths.variation,
    }
    layout_fields = [_layout_fields(layout, training.model.text.blocks) for layout in layouts]
    micro_batches = [
        {"size": size, "typical": lengths.typical(size), "largest": lengths.largest(size)}
        for size in batch.sizes
    ]
    results = kernels.plan_search(encode(job), encode_plain(layout_fields), encode(micro_batches), count)
    tokens = lengths.typical(batch.global_batch).tokens
    return [_choice_of(_Found(**fields), layouts, tokens) for fields in json.loads(results)]


def _optimizer_fields(size: StateSize) -> dict[str, int]:
    return size._asdict() | {
        "update_traffic": size.update_traffic,
        "page_elements": PAGE_ELEMENTS,
        "offload_streams": OFFLOAD_STREAMS,
    }


def _cluster_fields(cluster: Cluster) -> dict[str, float]:
    gpu = cluster.gpu
    return {
        "gpus": cluster.gpus,
        "gpus_per_node": cluster.node,
        "domain": cluster.domain,
        "flops": gpu.sustained_flops,
        "sms": gpu.sms,
        "memory_bandwidth": gpu.sustained_bytes_per_second,
        "link_bandwidth": gpu.link_gb_s * 1e9,
        "network_bandwidth": gpu.network_gb_s * 1e9,
        "host_bandwidth": gpu.host_gb_s * 1e9,
        "memory_budget": cluster.memory_budget,
        "host_bytes": cluster.host_bytes,
    }


def _layout_fields(layout: Layout, layers: int) -> dict[str, object]:
    return {
        "pipeline": layout.pipeline,
        "stages_per_rank": layout.virtual,
        "tensor": layout.tensor,
        "context": layout.context,
        "expert": layout.expert,
        "shard": layout.shard,
        "expert_shard": layout.expert_shard,
        "stages": [len(stage) for stage in layout.stages(layers)] if layout.stage_layers else [],
    }


def _choice_of(found: _Found, layouts: Sequence[Layout], tokens: int) -> Choice:
    estimate = _Estimate(**found.estimate)
    activations = BlockLevels(**estimate.activations)
    blocks = Counter(activations.text + activations.vision)
    stages = tuple(found.stages) if len(found.stages) > 1 else ()
    return Choice(
        layout=replace(layouts[found.layout_index], stage_layers=stages),
        micro_batch_size=found.micro_batch_size,
        micro_batches=estimate.micro_batches,
        offloads_optimizer=found.offloads_optimizer,
        offloads_activations=activations.offloads,
        early_offload_blocks=activations.early_offload["blocks"],
        gather_policy=GATHER_POLICIES[estimate.gather_policy],
        host_bytes=estimate.host_bytes,
        missing_bytes=estimate.missing_bytes,
        levels={level: blocks[name] for name, level in RECOMPUTE_LEVELS.items()},
        bytes=estimate.bytes,
        seconds=estimate.seconds,
        tokens=tokens,
    )
