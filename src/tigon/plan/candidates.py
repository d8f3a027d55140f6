"""The layouts and the batches that a config allows on a job's ranks."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from tigon.checkpoint.output_dir import read_state
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import Unit
from tigon.errors import TigonError
from tigon.metrics.flops import Counts, FlopCounter
from tigon.parallel.layout import KEYS, Layout, Subject, divisors, workable_layouts
from tigon.plan.search import Batch

STEP_UNITS = "per_device_train_batch_size x gradient_accumulation_steps x data-parallel ranks"
_MOST_TOKENS = 2**17  # Larger micro-batches are no faster.
_MOST_ROLLED_OUT = 2**15  # Beyond this, the gain is too small to risk a plan that offloads.


def asked_layout(config: TrainConfig, ranks: int, node: int) -> Layout:
    """With 1 for each size that is `auto`."""
    sizes = {name: getattr(config, key) for name, key in KEYS.items() if getattr(config, key) != "auto"}
    stages = tuple(None if count == "auto" else count for count in config.pipeline_layers)
    return Layout(ranks, node, **sizes, stage_layers=stages)


def layouts_for(config: TrainConfig, asked: Layout, subject: Subject, *, is_planned: bool) -> list[Layout]:
    """Those that `auto` may choose from. Without a plan, it only spreads experts and shards weights."""
    is_open = {name for name, key in KEYS.items() if getattr(config, key) == "auto"}
    # The user's own sizes must work by themselves, since they decide the global batch.
    plain = workable_layouts(asked, is_open & {"expert", "shard"}, subject)
    if not is_planned:
        return plain
    if config.pipeline_layers or config.offload in ("activations", "all") or config.ddp_backend == "gloo":
        is_open -= {"pipeline", "virtual"}
    if config.generates:
        is_open -= {"pipeline", "virtual", "tensor"}
    if "accuracy" in config.metric_for_best_model:
        is_open -= {"tensor"}
    return workable_layouts(asked, is_open, subject)


def batch_for(config: TrainConfig, asked: Layout, unit_tokens: int, resumed: Path | None = None) -> Batch:
    """A step's units, whatever layout is then chosen, and the micro-batches that they may be run in."""
    if config.stage == "grpo":
        return _prompts_for(config, asked, unit_tokens, resumed)
    size, accumulation = config.split_global_batch(asked.data) or _step_size(config, asked, resumed)
    units = size * accumulation * asked.data
    batch = Batch(units, size, [size])
    if (given := config.micro_batch_size) != "auto":
        if units % given:
            raise TigonError(f"micro_batch_size ({given}) must divide the {units} samples of a step.")
        return batch._replace(sizes=[given])
    if _split_matters(config):
        return batch
    return batch._replace(
        sizes=[each for each in divisors(units) if each <= size or each * unit_tokens <= _MOST_TOKENS]
    )


def describe(layout: Layout, config: TrainConfig, layers: int) -> Iterator[str]:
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
        yield f"{layout.replicas} replicas add up their gradients once a step"


def unit_cost(count_flops: FlopCounter, patches_per_token: int) -> Callable[[Unit], float]:
    def cost(unit: Unit) -> float:
        examples = [example for entry in unit for example in entry.item]
        frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
        return count_flops(Counts(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames))

    return cost


def _prompts_for(config: TrainConfig, asked: Layout, completion_tokens: int, resumed: Path | None) -> Batch:
    """Its units are prompts, but its sizes count completions."""
    size, accumulation = _step_size(config, asked, resumed)
    prompts = config.global_batch_size or size * accumulation * asked.data
    if config.num_mini_batches > prompts:
        raise TigonError(
            f"num_mini_batches ({config.num_mini_batches}) is above the {prompts} prompts of a step. "
            "Lower it, or raise global_batch_size."
        )
    if config.micro_batch_size != "auto":
        return Batch(prompts, size, [config.micro_batch_size])
    if _split_matters(config):
        return Batch(prompts, size, [config.num_generations])
    most = max(1, prompts * config.num_generations // (config.num_mini_batches * asked.data))
    return Batch(
        prompts,
        size,
        [each for each in divisors(most) if each == 1 or each * completion_tokens <= _MOST_ROLLED_OUT],
    )


def _split_matters(config: TrainConfig) -> bool:
    """Whether the loss, or bits that must repeat on any machine, depend on what shares a micro-batch."""
    compares_within = config.stage == "dpo" and config.pref_loss == "kto_pair"
    return bool(config.moe_aux_loss_coef) or compares_within or config.full_determinism


def _step_size(config: TrainConfig, layout: Layout, resumed: Path | None) -> tuple[int, int]:
    """A micro-batch's units and a rank's micro-batches. A run resumed on other ranks keeps its steps."""
    asked = config.per_device_train_batch_size, config.gradient_accumulation_steps
    state = read_state(resumed) if resumed else {}
    units, before = state.get("data", {}).get(STEP_UNITS), state.get("settings", {})
    if (before.get("per_device_train_batch_size"), before.get("gradient_accumulation_steps")) != asked:
        return asked
    if not isinstance(units, int) or units % layout.data:
        return asked
    size = math.gcd(asked[0], units // layout.data)
    return size, units // layout.data // size
