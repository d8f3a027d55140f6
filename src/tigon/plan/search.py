"""Asks csrc/plan for a job's best settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from tigon.models.recompute import Recompute
from tigon.ops.library import kernels
from tigon.parallel.layout import Layout
from tigon.parallel.pipeline import BUFFER_BYTES
from tigon.parallel.sharding import END_BYTES, LAYER_BYTES
from tigon.plan.choice import ACTIVITIES, STORES, Choice, Gathering
from tigon.plan.cluster import NCCL_BYTES, Cluster
from tigon.plan.inventory import Weights
from tigon.plan.lengths import Lengths

# Ranks cannot retreat together from a step that runs out of memory, and some get more tokens than others.
ROOM_WITH_EXPERTS = 0.9


class Method(NamedTuple):
    """As in csrc/plan/job.h, up to the batch."""

    has_masters: bool
    is_mxfp8: bool
    is_balanced: bool
    replays_graphs: bool
    more_passes: int
    reached_layers: int
    reached_blocks: int
    injected_layers: int


class Rollouts(NamedTuple):
    """As in csrc/plan/job.h."""

    generations: int = 0
    new_tokens: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    most_rows: int = 0
    prefill_tokens: int = 0
    mini_batches: int = 1
    iterations: int = 1


@dataclass(frozen=True)
class Training:
    """A model and how it trains. What is None is chosen."""

    shape: Sequence[int]
    is_recurrent: Sequence[bool]
    weights: Sequence[Weights]
    method: Method
    level: int | None
    offloads_activations: bool | None
    offloads_optimizer: bool | None
    rollouts: Rollouts = Rollouts()  # noqa: RUF009


class Batch(NamedTuple):
    units: int  # in a step, on all ranks
    asked: int  # in a micro-batch
    sizes: Sequence[int]  # that may run


def search(
    training: Training,
    cluster: Cluster,
    layouts: Sequence[Layout],
    batch: Batch,
    lengths: Lengths,
    count: int,
) -> list[Choice]:
    """The best first. If none fits, the one that lacks least. Either all layouts give stages, or none."""
    gpu, layers = cluster.gpu, len(training.is_recurrent)
    rates = [gpu.link_gb_s, gpu.network_gb_s, gpu.host_gb_s]
    numbers = kernels.plan_search(
        list(training.shape),
        list(map(int, training.is_recurrent)),
        list(map(int, chain.from_iterable(training.weights))),
        [*map(int, training.method), batch.units, batch.asked],
        list(training.rollouts),
        [
            *(
                cluster.gpus,
                cluster.node,
                cluster.domain,
                gpu.sustained_flops,
                gpu.sustained_bytes_per_second,
            ),
            *(rate * 1e9 for rate in rates),
            *(cluster.room_bytes, cluster.host_bytes),
        ],
        [NCCL_BYTES, END_BYTES, LAYER_BYTES, ROOM_WITH_EXPERTS, BUFFER_BYTES],
        lengths.unevenness,
        training.level,
        training.offloads_activations,
        training.offloads_optimizer,
        [
            size
            for e in layouts
            for size in (e.pipeline, e.virtual, e.tensor, e.context, e.expert, e.shard, e.bank_shard)
        ],
        [len(stage) for layout in layouts if layout.stage_layers for stage in layout.stages(layers)],
        [number for size in batch.sizes for number in (size, *lengths.typical(size), *lengths.largest(size))],
        count,
    )
    return list(_choices(iter(numbers), layouts, lengths.typical(batch.units).tokens))


def _choices(numbers: Iterator[float], layouts: Sequence[Layout], tokens: int) -> Iterator[Choice]:
    for index in numbers:
        layout = layouts[int(index)]
        size, turns, on_host, offloads, gathering = map(int, islice(numbers, 5))
        host_bytes, missing_bytes = islice(numbers, 2)
        levels = dict(zip(Recompute, map(int, numbers), strict=False))
        stores, seconds = (dict(zip(names, numbers, strict=False)) for names in (STORES, ACTIVITIES))
        stages = tuple(map(int, islice(numbers, layout.pipeline * layout.virtual)))
        layout = replace(layout, stage_layers=stages if len(stages) > 1 else ())
        flags = bool(on_host), bool(offloads), Gathering(gathering)
        yield Choice(layout, size, turns, *flags, host_bytes, missing_bytes, levels, stores, seconds, tokens)
