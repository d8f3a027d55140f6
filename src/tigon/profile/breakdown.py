"""Combines the timed steps, which show how long a step takes, with the traced ones, which show on what."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from tigon.metrics.flops import BatchCounts
from tigon.models.trace_ranges import Part
from tigon.plan.cluster import available_memory
from tigon.profile.recorder import TracedStep
from tigon.profile.results import Batches, Memory, PartTime
from tigon.profile.roofline import Roofline
from tigon.profile.trace import GRADIENTS, Activity, Phase

WEIGHTS, STATE = "weights", "optimizer state"
WAITS = (Part.DATA, Part.TRANSFERS, Part.COMMUNICATION, Part.IDLE)


class TimedStep(NamedTuple):
    """One step that ran without the profiler."""

    wait: float  # This is the wait for data while the device had nothing to do.
    work: float  # This is the rest of the step.
    batches: Sequence[BatchCounts]


@dataclass(frozen=True)
class Observations:
    """One rank's timed and traced steps."""

    device: torch.device
    roofline: Roofline
    timed: Sequence[TimedStep]
    traced: Sequence[tuple[TracedStep, Sequence[BatchCounts]]]
    # CUDA graphs pad a batch, so the timed steps' kernels ran this much longer than the traced ones.
    replay_slowdown: float = 1.0

    def parts(self) -> dict[Part, PartTime]:
        """Returns each part's time in a mean step, beside its limit."""
        each_step = [self.roofline.seconds(step.batches) for step in self.timed]
        least = {part: fmean(step.get(part, 0.0) for step in each_step) for part in set().union(*each_step)}
        work = fmean(step.work for step in self.timed)
        scaled = [self._as_mean_step(step, batches, least, work) for step, batches in self.traced]
        seconds = {
            activity: median(each.get(activity, 0.0) for each in scaled) for activity in set().union(*scaled)
        }
        seconds = _fit_to_step(seconds, work, fills=self.device.type != "cuda")
        seconds[Activity(Part.DATA, Phase.FORWARD)] = fmean(step.wait for step in self.timed)
        least |= dict.fromkeys(WAITS, 0.0)
        return {
            part: PartTime(
                sum(seconds.get(Activity(part, phase), 0.0) for phase in Phase),
                least.get(part),
                0.0 if part in WAITS else seconds.get(Activity(part, Phase.FORWARD), 0.0),
                seconds.get(Activity(part, Phase.RECOMPUTED), 0.0),
            )
            for part in Part
        }

    def memory(self, persistent: Mapping[str, int]) -> Memory:
        """Breaks down the peak. `persistent` holds the bytes that stay allocated from step to step."""
        step = max((step for step, _ in self.traced), key=lambda step: sum(step.summary.at_peak.values()))
        parts, activations = Counter(persistent), 0
        for name, size in step.summary.at_peak.items():
            parts[name if name == GRADIENTS else f"in use by {name}"] += size
            activations += size * (name not in (GRADIENTS, Part.OPTIMIZER, Part.COMMUNICATION))
        if self.device.type != "cuda":
            capacity = psutil.virtual_memory().available + sum(persistent.values())
        else:
            parts["other buffers"] = step.resident_bytes - sum(persistent.values())
            parts["more at other times"] = step.highest_bytes - (+parts).total()
            capacity = available_memory(self.device) + torch.cuda.memory_allocated(self.device)
        return Memory(dict(+parts), capacity, activations)

    def batches(self, rows: int) -> Batches:
        """Returns the batches' means. `rows` counts the tokens of all timed steps, padding included."""
        count = sum(len(step.batches) for step in self.timed)
        tokens = sum(tokens_in(step.batches) for step in self.timed)
        return Batches(count / len(self.timed), tokens / max(1, count), 1 - tokens / rows if rows else 0.0)

    def loads(self) -> dict[int, list[int]]:
        return sum_loads(step.loads for step, _ in self.traced)

    def notes(self) -> list[str]:
        timed = (batch for step in self.timed for batch in step.batches)
        traced = (batch for _, batches in self.traced for batch in batches)
        if any(batch.frame_lengths for batch in timed) and not any(batch.frame_lengths for batch in traced):
            return ["No traced step had an image, so the tower's time is among the other parts."]
        return []

    def _as_mean_step(
        self, step: TracedStep, batches: Sequence[BatchCounts], least: Mapping[Part, float], work: float
    ) -> dict[Activity, float]:
        """Scales a traced step's times to the work of the mean timed step."""
        own, summary = self.roofline.seconds(batches), step.summary
        seconds = {
            activity: spent
            * (least.get(activity.part, 0.0) / own[activity.part] if own.get(activity.part) else 1.0)
            for activity, spent in summary.seconds.items()
        }
        if self.device.type == "cuda":
            return {activity: spent * self.replay_slowdown for activity, spent in seconds.items()}
        # A CPU's speed changes with its other load, so a trace gives only each part's share, idling included.
        seconds[Activity(Part.IDLE, Phase.FORWARD)] = max(
            0.0, summary.host_seconds - sum(summary.seconds.values())
        )
        return {activity: spent * work / sum(seconds.values()) for activity, spent in seconds.items()}


def _fit_to_step(seconds: Mapping[Activity, float], work: float, *, fills: bool) -> dict[Activity, float]:
    """Makes the times add up to `work`: by scaling if they fill the step, or else with idle time."""
    if fills:
        return {activity: spent * work / sum(seconds.values()) for activity, spent in seconds.items()}
    fitted: dict[Activity, float] = {}
    left = work
    # Tracing slows the host and so lengthens every wait, which therefore gets only the time that is left.
    for waits in (False, True):
        group = {activity: spent for activity, spent in seconds.items() if (activity.part in WAITS) == waits}
        factor = min(1.0, left / (sum(group.values()) or 1.0))
        fitted |= {activity: spent * factor for activity, spent in group.items()}
        left = max(0.0, left - sum(group.values()))
    return fitted | {Activity(Part.IDLE, Phase.FORWARD): left}


def tokens_in(batches: Iterable[BatchCounts]) -> int:
    return sum(sum(batch.sample_lengths) for batch in batches)


def sum_loads(loads: Iterable[Mapping[int, Sequence[int]]]) -> dict[int, list[int]]:
    """Adds up the experts' token counts, layer by layer."""
    by_layer: dict[int, list[Sequence[int]]] = {}
    for load in loads:
        for layer, counts in load.items():
            by_layer.setdefault(layer, []).append(counts)
    return {layer: list(map(sum, zip(*by_layer[layer], strict=True))) for layer in sorted(by_layer)}


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor as it is."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def bytes_on(device: torch.device, tensors: Iterable[object]) -> int:
    """Counts storages, so views and tied weights count once, and unmaterialized weights not at all."""
    parts = (local_shard(each) for each in tensors if isinstance(each, Tensor))
    storages = (part.untyped_storage() for part in parts if part.device.type == device.type)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def persistent_bytes(model: torch.nn.Module, optimizer: object, device: torch.device) -> dict[str, int]:
    """Returns what stays allocated under a torch optimizer, which frees gradients within a step."""
    states = getattr(optimizer, "state", {}).values()
    return {
        WEIGHTS: bytes_on(device, model.parameters()),
        STATE: bytes_on(device, (value for state in states for value in state.values())),
    }
