"""The rules that turn a profile into findings: changes that would help, each with its estimated gain."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tigon.models.trace_ranges import Part
from tigon.profile.breakdown import WAITS
from tigon.profile.formatting import duration, size
from tigon.profile.results import Finding, StepProfile

_NOTABLE = 0.1  # A cost below this share of a step is not reported.
_NOTABLE_RECOMPUTE = 0.03
_NOTABLE_FIXED_COSTS = 0.25
# The next two are in tokens, on a GPU (True) and on the CPU (False).
_LARGE_MICRO_BATCH = {True: 8192, False: 512}
_TINY_MICRO_BATCH = {True: 256, False: 32}  # Below about this, a GEMM is bound by reading its weights.
_MAX_GROWTH = 8
_MEMORY_MARGIN = 1.25
_FEW_EXPERTS = 0.5  # Routing is skewed if the effective experts are this share of a layer's or fewer.
_MIN_TOKENS_PER_EXPERT = 8  # With fewer tokens, skew cannot be told from chance.
_UNEVEN_RANKS = 1.25
_USUAL_SHARE_OF_LIMIT = 0.7  # Tigon's benchmarks reach about this share.
_BF16_GAIN = 4  # Peak rates differ by more on every listed GPU, but a step is not all GEMMs.
_TEXT_PARTS = (Part.ATTENTION, Part.DELTA_RULE, Part.MLP, Part.EXPERTS, Part.LOSS)


@dataclass(frozen=True)
class RunFacts:
    """What the advice needs to know about a run, beside its profile."""

    on_gpu: bool
    batch_size: int
    accumulation: int
    workers: int
    is_tigon_train: bool = True  # Another trainer has other keys to advise.
    uses_micro_batch_size: bool = False  # That key resizes a micro-batch and leaves the step as it is.
    step_key: str = "gradient_accumulation_steps"  # This key sets the number of samples in a step.
    is_fused: bool = True
    can_fuse: bool = True
    is_fp32: bool = False
    loader_seconds: float | None = None  # The loader takes this long for a step, with nothing else running.
    checkpointing_fix: str | None = None  # This change ends checkpointing, if the user has forced it on.
    bytes_to_keep: int = 0  # Keeping the recomputed activations would take this much more memory.
    expert_recompute_share: float = 0.0  # The experts' backward kernels repeat this share of their forward.
    expert_ranks: int = 1
    forces_offload: bool = False
    disables_graphs: bool = False


def findings(profile: StepProfile, facts: RunFacts) -> list[Finding]:
    """Returns what would help, with the largest gain first."""
    found = [finding for rule in _RULES for finding in rule(profile, facts)]
    return sorted(found, key=lambda finding: -finding.estimated_speedup)


def _speedup_without(profile: StepProfile, seconds: float) -> float:
    """Returns the speedup from removing `seconds` from the step, up to 100."""
    return profile.step_seconds / max(profile.step_seconds - seconds, 0.01 * profile.step_seconds)


def _share(profile: StepProfile, *parts: Part) -> float:
    return profile.seconds(*parts) / profile.step_seconds


def _starved_loader(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    wait, alone = profile.seconds(Part.DATA), facts.loader_seconds
    work = profile.step_seconds - wait
    # Batches that were loaded ahead hide a slow loader for a while.
    steady = max(profile.step_seconds, alone or 0.0)
    # A short wait for a quick loader is a wait for a core, or for another rank's process.
    is_chance = alone is not None and alone < work / 2 and wait < work
    if steady - work < _NOTABLE * steady or is_chance:
        return
    evidence = f"The device waits {duration(wait)} a step for batches, and works for {duration(work)}."
    if alone is not None:
        evidence += f" The loader alone needs {duration(alone)} a step."
    workers = 2 * math.ceil(max(1, facts.workers) * min(steady / work, 8))
    change = (
        f"Raise dataloader_num_workers from {facts.workers} to {workers}, if there are cores for them. "
        "Or store images and videos at the size that the model sees, on a local disk."
    )
    yield Finding("starved loader", "The loader cannot keep up", evidence, change, steady / work)


def _checkpointing(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    repeated = sum(part.repeated_seconds for part in profile.parts.values())
    repeated += facts.expert_recompute_share * profile.parts[Part.EXPERTS].forward_seconds
    work = profile.step_seconds - profile.seconds(*WAITS)
    if repeated <= _NOTABLE_RECOMPUTE * work:
        return
    free, gain = profile.memory.capacity - profile.memory.peak, _speedup_without(profile, repeated)
    evidence = f"Forward passes that run again take {duration(repeated)} a step."
    if facts.checkpointing_fix:
        evidence += (
            f" Keeping their results for these batches would take about {size(facts.bytes_to_keep)} more, "
            f"and {size(free)} is free."
        )
        if _MEMORY_MARGIN * facts.bytes_to_keep < free:
            title = "Checkpointing is on and not needed"
            yield Finding("needless checkpointing", title, evidence, facts.checkpointing_fix, gain)
            return
    if facts.checkpointing_fix and facts.is_tigon_train and facts.on_gpu:
        spared = repeated * min(1.0, max(0, free) / facts.bytes_to_keep / _MEMORY_MARGIN)
        if spared >= _NOTABLE_RECOMPUTE * work:
            title, gain = "More is recomputed than memory requires", _speedup_without(profile, spared)
            yield Finding("excess checkpointing", title, evidence, facts.checkpointing_fix, gain)
    elif facts.batch_size > 1:
        change = (
            "Lower micro_batch_size."
            if facts.uses_micro_batch_size
            else "Lower per_device_train_batch_size, and raise gradient_accumulation_steps by as much."
        )
        change += f" {facts.checkpointing_fix}" if facts.checkpointing_fix else ""
        yield Finding("large batch", "A micro-batch fits only by recomputing", evidence, change, gain)


def _growth(profile: StepProfile, facts: RunFacts) -> int:
    """Returns the power of two by which a micro-batch could usefully grow, and still fit."""
    memory = profile.memory
    useful = 2 * _LARGE_MICRO_BATCH[facts.on_gpu] / max(1.0, profile.batches.tokens)
    fitting = 1 + (memory.capacity - memory.peak) / (_MEMORY_MARGIN * max(1, memory.activations))
    return 1 << int(math.log2(max(1.0, min(useful, fitting, _MAX_GROWTH))))


def _fixed_costs(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    """Finds batches too small for their fixed costs: a micro-batch's launches, and a step's update."""
    idle, update = profile.seconds(Part.IDLE), profile.seconds(Part.OPTIMIZER)
    work, growth = profile.step_seconds - profile.seconds(Part.DATA), _growth(profile, facts)
    is_tiny = profile.batches.tokens < _TINY_MICRO_BATCH[facts.on_gpu]
    if (is_tiny or idle + update >= _NOTABLE_FIXED_COSTS * work) and growth > 1:
        merged = max(count for count in range(1, growth + 1) if facts.accumulation % count == 0)
        evidence = (
            f"A micro-batch has {profile.batches.tokens:,.0f} tokens. Idling and the optimizer, which do not "
            f"grow with it, take {(idle + update) / work:.0%} of the time outside the wait for data."
        )
        key = "micro_batch_size" if facts.uses_micro_batch_size else "per_device_train_batch_size"
        if merged > 1 and idle > update:
            saved = idle * (1 - 1 / merged)
            change = f"Set {key}: {facts.batch_size * merged}"
            if not facts.uses_micro_batch_size:
                change += f" and gradient_accumulation_steps: {facts.accumulation // merged}"
            change += ". A step keeps its samples."
        else:
            saved = (idle + update) * (1 - 1 / growth)
            also = f" and raise {facts.step_key} as much" * facts.uses_micro_batch_size
            change = (
                f"Set {key}: {facts.batch_size * growth}{also}, or pack short samples. "
                "A step then has more samples, so the learning rate may need to change."
            )
        yield Finding(
            "tiny batch", "The batch is too small", evidence, change, _speedup_without(profile, saved)
        )
    if facts.on_gpu and facts.disables_graphs and idle >= _NOTABLE * work:
        evidence = f"The GPU waits {duration(idle)} a step for kernels to be launched."
        yield Finding(
            "no graphs",
            "CUDA graphs are off",
            evidence,
            "Set cuda_graphs: true.",
            _speedup_without(profile, idle),
        )


def effective_experts(counts: Sequence[int]) -> float:
    """Returns how many evenly loaded experts would give two tokens the same chance of colliding.

    The estimate is unbiased, so a small sample does not look skewed.
    """
    total = sum(counts)
    collisions = sum(count * (count - 1) for count in counts)
    return min(len(counts), total * (total - 1) / collisions) if collisions else len(counts)


def busiest(counts: Sequence[int], groups: int) -> float:
    """Splits the experts into contiguous `groups`, and returns the largest group's load over the mean."""
    each = len(counts) // groups
    loads = [sum(counts[start : start + each]) for start in range(0, len(counts), each)]
    return max(loads) / fmean(loads) if any(loads) else 1.0


def _skewed_routing(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    loads = [load for load in profile.expert_load.values() if sum(load) >= _MIN_TOKENS_PER_EXPERT * len(load)]
    if not loads:
        return
    experts, in_effect = len(loads[0]), fmean(map(effective_experts, loads))
    uneven = fmean(busiest(load, facts.expert_ranks) for load in loads)
    if in_effect > _FEW_EXPERTS * experts and uneven < _UNEVEN_RANKS:
        return
    evidence = (
        f"A layer uses in effect {in_effect:.1f} of its {experts} experts, and its busiest gets "
        f"{fmean(busiest(load, experts) for load in loads):.1f} times the mean load. "
    )
    key = "moe_aux_loss_coef" if facts.is_tigon_train else "router_aux_loss_coef, with output_router_logits"
    change = f"Let the router train, and raise {key}. That changes what is learned, and acts over many steps."
    if facts.expert_ranks > 1:
        evidence += f"All ranks wait for the one whose experts have {uneven:.1f} times the mean."
        change += " A lower expert_parallel_size acts at once."
    else:
        evidence += "That costs no time while one device has them all, but would under expert parallelism."
    waited = min(profile.seconds(Part.EXPERTS) * (uneven - 1), profile.seconds(Part.COMMUNICATION, Part.IDLE))
    yield Finding("skewed routing", "Routing is skewed", evidence, change, _speedup_without(profile, waited))


def _padding(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    share = profile.batches.padding_share
    wasted = share * profile.seconds(*_TEXT_PARTS)
    if not facts.is_fused and wasted >= _NOTABLE * profile.step_seconds:
        evidence = f"{share:.0%} of the rows that the model computes are padding."
        change = "Pack samples, or group them by length."
        change += " tigon.accelerate(model) removes padding by itself." * facts.can_fuse
        yield Finding(
            "padding", "Much of a batch is padding", evidence, change, _speedup_without(profile, wasted)
        )


def _stock_kernels(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    if facts.is_fused or not (facts.on_gpu and facts.can_fuse):
        return
    parts = [profile.parts[part] for part in (*_TEXT_PARTS, Part.VISION)]
    spent = sum(part.seconds - part.repeated_seconds for part in parts) + profile.seconds(Part.OTHER)
    least = sum(part.limit_seconds or 0.0 for part in parts)
    if least and (saved := spent - least / _USUAL_SHARE_OF_LIMIT) >= _NOTABLE * profile.step_seconds:
        evidence = (
            f"The model's kernels run at {least / spent:.0%} of their limit. On the benchmarks' large "
            f"batches, Tigon's steps reach about {_USUAL_SHARE_OF_LIMIT:.0%}."
        )
        change = "Call tigon.accelerate(model) before training."
        yield Finding(
            "stock kernels", "Tigon's kernels are off", evidence, change, _speedup_without(profile, saved)
        )


def _fp32(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    saved = profile.seconds(*_TEXT_PARTS, Part.VISION) * (1 - 1 / _BF16_GAIN)
    if facts.on_gpu and facts.is_fp32 and saved >= _NOTABLE * profile.step_seconds:
        evidence = f"GEMMs in bf16 are taken to be {_BF16_GAIN} times as fast."
        yield Finding(
            "fp32", "The model runs in fp32", evidence, "Set bf16: true.", _speedup_without(profile, saved)
        )


def _transfers(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    if facts.forces_offload and _share(profile, Part.TRANSFERS) >= _NOTABLE:
        waited = profile.seconds(Part.TRANSFERS)
        evidence = f"The GPU waits {duration(waited)} a step for copies to and from the host."
        change = "Set offload: auto, which moves only what does not fit. The gain is for when all fits."
        yield Finding(
            "forced offload", "Offloading is forced", evidence, change, _speedup_without(profile, waited)
        )


def _communication(profile: StepProfile, facts: RunFacts) -> Iterator[Finding]:
    if _share(profile, Part.COMMUNICATION) >= 2 * _NOTABLE:
        waited = profile.seconds(Part.COMMUNICATION)
        evidence = f"A rank computes nothing for {duration(waited)} a step while it waits for the others."
        change = f"Double {facts.step_key}, which at best halves that for each token."
        change += " tigon plan compares layouts." * facts.is_tigon_train
        gain = _speedup_without(profile, waited / 2)
        yield Finding("communication", "Communication is not hidden", evidence, change, gain)


_RULES: Sequence[Callable[[StepProfile, RunFacts], Iterator[Finding]]] = (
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
