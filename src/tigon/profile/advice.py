"""The changes that would help, each with an estimate of its gain."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tigon.models.trace_ranges import Part
from tigon.profile.breakdown import WAITS
from tigon.profile.figures import Figures, Finding
from tigon.profile.words import duration, size

_NOTABLE = 0.1  # of a step
_NOTABLE_REPEATS = 0.03
_NOTABLE_FIXED_COSTS = 0.25
_LARGE_MICRO_BATCH = {True: 8192, False: 512}  # tokens, on a GPU and on the CPU
_TINY_MICRO_BATCH = {True: 256, False: 32}  # Below about this, a product waits for its weights.
_MOST_GROWTH = 8
_MEMORY_MARGIN = 1.25
_FEW_EXPERTS = 0.5  # of a layer's, in effect
_FEWEST_CHOICES = 8  # for each expert, below which skew cannot be told from chance
_UNEVEN_RANKS = 1.25
_USUAL_SHARE_OF_LIMIT = 0.7  # docs/benchmarks.md
_BF16_GAIN = 4  # Peak rates differ by more on every listed GPU, but not all is products.
_TEXT_PARTS = (Part.ATTENTION, Part.DELTA_RULE, Part.MLP, Part.EXPERTS, Part.LOSS)


@dataclass(frozen=True)
class Setup:
    """What the figures do not say of a run."""

    on_gpu: bool
    batch_size: int
    accumulation: int
    workers: int
    is_ours: bool = True  # `tigon train`, and not another trainer
    names_micro_batch: bool = False  # by micro_batch_size, which leaves the step as it is
    step_key: str = "gradient_accumulation_steps"
    is_fused: bool = True
    can_fuse: bool = True
    is_fp32: bool = False
    loader_seconds: float | None = None  # for a step's batches, with nothing else running
    stop_repeating: str | None = None  # The change that ends checkpointing, if the user has forced it.
    unrepeated_bytes: int = 0  # How much more memory that would take.
    hidden_repeats: float = 0.0  # The share of the experts' forward time that their backward kernels repeat.
    expert_ranks: int = 1
    forces_offload: bool = False
    forbids_graphs: bool = False


def findings(figures: Figures, setup: Setup) -> list[Finding]:
    """The largest gain comes first."""
    found = [finding for rule in _RULES for finding in rule(figures, setup)]
    return sorted(found, key=lambda finding: -finding.estimated_speedup)


def _without(figures: Figures, seconds: float) -> float:
    return figures.step_seconds / max(figures.step_seconds - seconds, 0.01 * figures.step_seconds)


def _share(figures: Figures, *parts: Part) -> float:
    return figures.seconds(*parts) / figures.step_seconds


def _starved_loader(figures: Figures, setup: Setup) -> Iterator[Finding]:
    wait, alone = figures.seconds(Part.DATA), setup.loader_seconds
    work = figures.step_seconds - wait
    # Batches that were loaded ahead hide a slow loader for a while.
    steady = max(figures.step_seconds, alone or 0.0)
    # A short wait for a quick loader is a wait for a core, or for another rank's host.
    is_chance = alone is not None and alone < work / 2 and wait < work
    if steady - work < _NOTABLE * steady or is_chance:
        return
    evidence = f"The device waits {duration(wait)} a step for batches, and works for {duration(work)}."
    if alone is not None:
        evidence += f" The loader alone needs {duration(alone)} a step."
    workers = 2 * math.ceil(max(1, setup.workers) * min(steady / work, 8))
    change = (
        f"Raise dataloader_num_workers from {setup.workers} to {workers}, if there are cores for them. "
        "Or store images and videos at the size that the model sees, on a local disk."
    )
    yield Finding("starved loader", "The loader cannot keep up", evidence, change, steady / work)


def _checkpointing(figures: Figures, setup: Setup) -> Iterator[Finding]:
    repeated = sum(part.repeated_seconds for part in figures.parts.values())
    repeated += setup.hidden_repeats * figures.parts[Part.EXPERTS].forward_seconds
    work = figures.step_seconds - figures.seconds(*WAITS)
    if repeated <= _NOTABLE_REPEATS * work:
        return
    free, gain = figures.memory.capacity - figures.memory.peak, _without(figures, repeated)
    evidence = f"Forward passes that run again take {duration(repeated)} a step."
    if setup.stop_repeating:
        evidence += (
            f" Keeping their results for these batches would take about {size(setup.unrepeated_bytes)} more, "
            f"and {size(free)} is free."
        )
        if _MEMORY_MARGIN * setup.unrepeated_bytes < free:
            title = "Checkpointing is on and not needed"
            yield Finding("needless checkpointing", title, evidence, setup.stop_repeating, gain)
            return
    if setup.stop_repeating and setup.is_ours and setup.on_gpu:
        spared = repeated * min(1.0, max(0, free) / setup.unrepeated_bytes / _MEMORY_MARGIN)
        if spared >= _NOTABLE_REPEATS * work:
            title, gain = "More is recomputed than memory requires", _without(figures, spared)
            yield Finding("excess checkpointing", title, evidence, setup.stop_repeating, gain)
    elif setup.batch_size > 1:
        change = (
            "Lower micro_batch_size."
            if setup.names_micro_batch
            else "Lower per_device_train_batch_size, and raise gradient_accumulation_steps by as much."
        )
        change += f" {setup.stop_repeating}" if setup.stop_repeating else ""
        yield Finding("large batch", "A micro-batch fits only by recomputing", evidence, change, gain)


def _growth(figures: Figures, setup: Setup) -> int:
    """How many times as large a micro-batch could usefully be."""
    memory = figures.memory
    useful = 2 * _LARGE_MICRO_BATCH[setup.on_gpu] / max(1.0, figures.batches.tokens)
    fitting = 1 + (memory.capacity - memory.peak) / (_MEMORY_MARGIN * max(1, memory.activations))
    return 1 << int(math.log2(max(1.0, min(useful, fitting, _MOST_GROWTH))))


def _fixed_costs(figures: Figures, setup: Setup) -> Iterator[Finding]:
    """Launching costs the same for a micro-batch of any size, and an update for a step of any size."""
    idle, update = figures.seconds(Part.IDLE), figures.seconds(Part.OPTIMIZER)
    work, growth = figures.step_seconds - figures.seconds(Part.DATA), _growth(figures, setup)
    is_tiny = figures.batches.tokens < _TINY_MICRO_BATCH[setup.on_gpu]
    if (is_tiny or idle + update >= _NOTABLE_FIXED_COSTS * work) and growth > 1:
        merged = max(count for count in range(1, growth + 1) if setup.accumulation % count == 0)
        evidence = (
            f"A micro-batch has {figures.batches.tokens:,.0f} tokens. Idling and the optimizer, which do not "
            f"grow with it, take {(idle + update) / work:.0%} of the time outside the wait for data."
        )
        key = "micro_batch_size" if setup.names_micro_batch else "per_device_train_batch_size"
        if merged > 1 and idle > update:
            saved = idle * (1 - 1 / merged)
            change = f"Set {key}: {setup.batch_size * merged}"
            if not setup.names_micro_batch:
                change += f" and gradient_accumulation_steps: {setup.accumulation // merged}"
            change += ". A step keeps its samples."
        else:
            saved = (idle + update) * (1 - 1 / growth)
            also = f" and raise {setup.step_key} as much" * setup.names_micro_batch
            change = (
                f"Set {key}: {setup.batch_size * growth}{also}, or pack short samples. "
                "A step then has more samples, so the learning rate may need to change."
            )
        yield Finding("tiny batch", "The batch is too small", evidence, change, _without(figures, saved))
    if setup.on_gpu and setup.forbids_graphs and idle >= _NOTABLE * work:
        evidence = f"The GPU waits {duration(idle)} a step for kernels to be launched."
        yield Finding(
            "no graphs", "CUDA graphs are off", evidence, "Set cuda_graphs: true.", _without(figures, idle)
        )


def experts_in_effect(counts: Sequence[int]) -> float:
    """That many, evenly loaded, would give two choices the same chance of meeting. Chance adds no skew."""
    total = sum(counts)
    meetings = sum(count * (count - 1) for count in counts)
    return min(len(counts), total * (total - 1) / meetings) if meetings else len(counts)


def busiest(counts: Sequence[int], groups: int) -> float:
    """The load of the busiest of that many runs of experts, over the mean."""
    each = len(counts) // groups
    loads = [sum(counts[start : start + each]) for start in range(0, len(counts), each)]
    return max(loads) / fmean(loads) if any(loads) else 1.0


def _skewed_routing(figures: Figures, setup: Setup) -> Iterator[Finding]:
    loads = [load for load in figures.expert_load.values() if sum(load) >= _FEWEST_CHOICES * len(load)]
    if not loads:
        return
    experts, in_effect = len(loads[0]), fmean(map(experts_in_effect, loads))
    uneven = fmean(busiest(load, setup.expert_ranks) for load in loads)
    if in_effect > _FEW_EXPERTS * experts and uneven < _UNEVEN_RANKS:
        return
    evidence = (
        f"A layer uses in effect {in_effect:.1f} of its {experts} experts, and its busiest gets "
        f"{fmean(busiest(load, experts) for load in loads):.1f} times the mean load. "
    )
    key = "moe_aux_loss_coef" if setup.is_ours else "router_aux_loss_coef, with output_router_logits"
    change = f"Let the router train, and raise {key}. That changes what is learned, and acts over many steps."
    if setup.expert_ranks > 1:
        evidence += f"All ranks wait for the one whose experts have {uneven:.1f} times the mean."
        change += " A lower expert_parallel_size acts at once."
    else:
        evidence += "That costs no time while one device has them all, but would under expert parallelism."
    waited = min(figures.seconds(Part.EXPERTS) * (uneven - 1), figures.seconds(Part.COMMUNICATION, Part.IDLE))
    yield Finding("skewed routing", "Routing is skewed", evidence, change, _without(figures, waited))


def _padding(figures: Figures, setup: Setup) -> Iterator[Finding]:
    share = figures.batches.padding_share
    wasted = share * figures.seconds(*_TEXT_PARTS)
    if not setup.is_fused and wasted >= _NOTABLE * figures.step_seconds:
        evidence = f"{share:.0%} of the rows that the model computes are padding."
        change = "Pack samples, or group them by length."
        change += " tigon.accelerate(model) removes padding by itself." * setup.can_fuse
        yield Finding("padding", "Much of a batch is padding", evidence, change, _without(figures, wasted))


def _stock_kernels(figures: Figures, setup: Setup) -> Iterator[Finding]:
    if setup.is_fused or not (setup.on_gpu and setup.can_fuse):
        return
    parts = [figures.parts[part] for part in (*_TEXT_PARTS, Part.VISION)]
    spent = sum(part.seconds - part.repeated_seconds for part in parts) + figures.seconds(Part.OTHER)
    least = sum(part.limit_seconds or 0.0 for part in parts)
    if least and (saved := spent - least / _USUAL_SHARE_OF_LIMIT) >= _NOTABLE * figures.step_seconds:
        evidence = (
            f"The model's kernels run at {least / spent:.0%} of their limit. On the benchmarks' large "
            f"batches, Tigon's steps reach about {_USUAL_SHARE_OF_LIMIT:.0%}."
        )
        change = "Call tigon.accelerate(model) before training."
        yield Finding("stock kernels", "Tigon's kernels are off", evidence, change, _without(figures, saved))


def _fp32(figures: Figures, setup: Setup) -> Iterator[Finding]:
    saved = figures.seconds(*_TEXT_PARTS, Part.VISION) * (1 - 1 / _BF16_GAIN)
    if setup.on_gpu and setup.is_fp32 and saved >= _NOTABLE * figures.step_seconds:
        evidence = f"Products in bf16 are taken to be {_BF16_GAIN} times as fast."
        yield Finding("fp32", "The model runs in fp32", evidence, "Set bf16: true.", _without(figures, saved))


def _transfers(figures: Figures, setup: Setup) -> Iterator[Finding]:
    if setup.forces_offload and _share(figures, Part.TRANSFERS) >= _NOTABLE:
        waited = figures.seconds(Part.TRANSFERS)
        evidence = f"The GPU waits {duration(waited)} a step for copies to and from the host."
        change = "Set offload: auto, which moves only what does not fit. The gain is for when all fits."
        yield Finding("forced offload", "Offloading is forced", evidence, change, _without(figures, waited))


def _communication(figures: Figures, setup: Setup) -> Iterator[Finding]:
    if _share(figures, Part.COMMUNICATION) >= 2 * _NOTABLE:
        waited = figures.seconds(Part.COMMUNICATION)
        evidence = f"A rank computes nothing for {duration(waited)} a step while it waits for the others."
        change = f"Double {setup.step_key}, which at best halves that for each token."
        change += " tigon plan compares layouts." * setup.is_ours
        gain = _without(figures, waited / 2)
        yield Finding("communication", "Communication is not hidden", evidence, change, gain)


_RULES: Sequence[Callable[[Figures, Setup], Iterator[Finding]]] = (
    _starved_loader,
    _checkpointing,
    _fixed_costs,
    _skewed_routing,
    _padding,
    _stock_kernels,
    _fp32,
    _transfers,
    _communication,
)
