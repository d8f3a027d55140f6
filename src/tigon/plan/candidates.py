"""The layouts and the batch sizes that a config allows on a job's ranks."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from tigon.checkpoint.output_dir import read_state
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import BatchItem
from tigon.errors import TigonError
from tigon.metrics.flops import Counts, FlopCounter
from tigon.objectives.registry import objective_of
from tigon.parallel.layout import KEYS, Layout, LayoutConstraints, divisors, valid_layouts
from tigon.plan.search import BatchSizes

GLOBAL_BATCH_KEY = "per_device_train_batch_size x gradient_accumulation_steps x data-parallel ranks"
_MAX_MICRO_BATCH_TOKENS = 2**17  # Larger micro-batches are no faster.
_MAX_ROLLOUT_TOKENS = 2**15  # Beyond this, the gain is too small to risk offloading.


def requested_layout(config: TrainConfig, ranks: int, node: int) -> Layout:
    """Returns the layout that the config gives, with 1 for each size that is `auto`."""
    sizes = {name: getattr(config, key) for name, key in KEYS.items() if getattr(config, key) != "auto"}
    stages = tuple(None if count == "auto" else count for count in config.pipeline_layers)
    return Layout(ranks, node, **sizes, stage_layers=stages)


def layouts_for(
    config: TrainConfig, requested: Layout, subject: LayoutConstraints, *, is_planned: bool
) -> list[Layout]:
    """Returns the layouts that `auto` may choose from. Without a plan, only `expert` and `shard` vary."""
    searched = {name for name, key in KEYS.items() if getattr(config, key) == "auto"}
    # The user's own sizes must work by themselves, since they decide the global batch.
    plain = valid_layouts(requested, searched & {"expert", "shard"}, subject)
    if not is_planned:
        return plain
    if config.pipeline_layers or config.offload in ("activations", "all") or config.ddp_backend == "gloo":
        searched -= {"pipeline", "virtual"}
    if config.generates:
        searched -= {"pipeline", "virtual", "tensor"}
    if "accuracy" in config.metric_for_best_model:
        searched -= {"tensor"}
    return valid_layouts(requested, searched, subject)


def batch_for(
    config: TrainConfig, requested: Layout, item_tokens: int, resumed: Path | None = None
) -> BatchSizes:
    """Returns the global batch, which no choice of layout changes, and the micro-batch sizes to try."""
    if objective_of(config).rolls_out:
        return _rollout_batch_for(config, requested, item_tokens, resumed)
    size, accumulation = config.split_global_batch(requested.data) or _step_size(config, requested, resumed)
    global_batch = size * accumulation * requested.data
    batch = BatchSizes(global_batch, size, [size])
    if (given := config.micro_batch_size) != "auto":
        if global_batch % given:
            raise TigonError(f"micro_batch_size ({given}) must divide the {global_batch} samples of a step.")
        return batch._replace(sizes=[given])
    if _depends_on_micro_batching(config):
        return batch
    return batch._replace(
        sizes=[
            each
            for each in divisors(global_batch)
            if each <= size or each * item_tokens <= _MAX_MICRO_BATCH_TOKENS
        ]
    )


def describe(layout: Layout, config: TrainConfig, layers: int) -> Iterator[str]:
    """Yields the lines of a run's summary that explain its layout."""
    nodes = layout.ranks // layout.node
    where = f" on {nodes} nodes" if nodes > 1 else ""
    yield f"{layout.ranks} processes{where}, {layout.data} micro-batches at a time"
    meanings = {
        "expert": "tokens go to the ranks that hold their experts",
        "shard": "that many ranks divide the weights and the optimizer's state",
        "context": "that many ranks divide each micro-batch's tokens",
        "tensor": "that many ranks divide each projection",
        "pipeline": f"stages of {', '.join(str(len(stage)) for stage in layout.stages(layers))} layers",
        "virtual": "each rank of the pipeline interleaves that many stages",
    }
    for name, meaning in meanings.items():
        if (size := getattr(layout, name)) > 1:
            yield f"{KEYS[name]}: {size}{' (auto)' * (getattr(config, KEYS[name]) == 'auto')}: {meaning}"
    if layout.replicas > 1:
        yield f"{layout.replicas} replicas all-reduce their gradients once a step"


def batch_item_cost(count_flops: FlopCounter, patches_per_token: int) -> Callable[[BatchItem], float]:
    """Returns a function that counts the FLOPs of a sample, pair or packed row, to balance ranks by."""

    def cost(item: BatchItem) -> float:
        examples = [example for entry in item for example in entry.item]
        frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
        return count_flops(Counts(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames))

    return cost


def _rollout_batch_for(
    config: TrainConfig, requested: Layout, completion_tokens: int, resumed: Path | None
) -> BatchSizes:
    """With rollouts the global batch counts prompts, but micro-batch sizes count completions."""
    size, accumulation = _step_size(config, requested, resumed)
    prompts = config.global_batch_size or size * accumulation * requested.data
    if config.num_mini_batches > prompts:
        raise TigonError(
            f"num_mini_batches ({config.num_mini_batches}) is above the {prompts} prompts of a step. "
            "Lower it, or raise global_batch_size."
        )
    if config.micro_batch_size != "auto":
        return BatchSizes(prompts, size, [config.micro_batch_size])
    if _depends_on_micro_batching(config):
        return BatchSizes(prompts, size, [config.num_generations])
    per_rank = max(1, prompts * config.num_generations // (config.num_mini_batches * requested.data))
    return BatchSizes(
        prompts,
        size,
        [each for each in divisors(per_rank) if each == 1 or each * completion_tokens <= _MAX_ROLLOUT_TOKENS],
    )


def _depends_on_micro_batching(config: TrainConfig) -> bool:
    """Whether the loss, or bits that must repeat on any machine, depend on what shares a micro-batch."""
    return loss_depends_on_micro_batching(config) or config.full_determinism


def loss_depends_on_micro_batching(config: TrainConfig) -> bool:
    return bool(config.moe_aux_loss_coef) or objective_of(config).depends_on_micro_batching


def _step_size(config: TrainConfig, layout: Layout, resumed: Path | None) -> tuple[int, int]:
    """Returns the micro-batch size and the accumulation. A resumed run keeps its global batch."""
    requested = config.per_device_train_batch_size, config.gradient_accumulation_steps
    state = read_state(resumed) if resumed else {}
    global_batch, before = state.get("data", {}).get(GLOBAL_BATCH_KEY), state.get("settings", {})
    if (before.get("per_device_train_batch_size"), before.get("gradient_accumulation_steps")) != requested:
        return requested
    if not isinstance(global_batch, int) or global_batch % layout.data:
        return requested
    size = math.gcd(requested[0], global_batch // layout.data)
    return size, global_batch // layout.data // size
