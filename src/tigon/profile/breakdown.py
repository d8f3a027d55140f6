"""Joins steps that were timed, which say how long, with steps that were traced, which say on what."""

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
from tigon.plan.cluster import room_on
from tigon.profile.figures import Batches, Memory, PartTime
from tigon.profile.recorder import Traced
from tigon.profile.roofline import Roofline
from tigon.profile.trace import GRADIENTS, Phase, Place

WEIGHTS, STATE = "weights", "optimizer state"
WAITS = (Part.DATA, Part.TRANSFERS, Part.COMMUNICATION, Part.IDLE)


class Timed(NamedTuple):
    wait: float  # for data, while the device had nothing to do
    work: float  # the rest of the step
    batches: Sequence[BatchCounts]


@dataclass(frozen=True)
class Observed:
    """One rank's steps."""

    device: torch.device
    roofline: Roofline
    timed: Sequence[Timed]
    traced: Sequence[tuple[Traced, Sequence[BatchCounts]]]
    # How much longer the timed steps' kernels ran than the traced ones', as replayed with spare rows.
    stretch: float = 1.0

    def parts(self) -> dict[Part, PartTime]:
        each_step = [self.roofline.seconds(step.batches) for step in self.timed]
        least = {part: fmean(step.get(part, 0.0) for step in each_step) for part in set().union(*each_step)}
        work = fmean(step.work for step in self.timed)
        tallies = [self._as_mean_step(step, batches, least, work) for step, batches in self.traced]
        seconds = {place: median(each.get(place, 0.0) for each in tallies) for place in set().union(*tallies)}
        seconds = _fitted(seconds, work, fills=self.device.type != "cuda")
        seconds[Place(Part.DATA, Phase.FORWARD)] = fmean(step.wait for step in self.timed)
        least |= dict.fromkeys(WAITS, 0.0)
        return {
            part: PartTime(
                sum(seconds.get(Place(part, phase), 0.0) for phase in Phase),
                least.get(part),
                0.0 if part in WAITS else seconds.get(Place(part, Phase.FORWARD), 0.0),
                seconds.get(Place(part, Phase.REPEATED), 0.0),
            )
            for part in Part
        }

    def memory(self, held: Mapping[str, int]) -> Memory:
        """`held` is what stays allocated from step to step."""
        step = max((step for step, _ in self.traced), key=lambda step: sum(step.tally.at_peak.values()))
        parts, activations = Counter(held), 0
        for name, size in step.tally.at_peak.items():
            parts[name if name == GRADIENTS else f"in use by {name}"] += size
            activations += size * (name not in (GRADIENTS, Part.OPTIMIZER, Part.COMMUNICATION))
        if self.device.type != "cuda":
            capacity = psutil.virtual_memory().available + sum(held.values())
        else:
            parts["other buffers"] = step.resident_bytes - sum(held.values())
            parts["more at other times"] = step.highest_bytes - (+parts).total()
            capacity = room_on(self.device) + torch.cuda.memory_allocated(self.device)
        return Memory(dict(+parts), capacity, activations)

    def batches(self, rows: int) -> Batches:
        """`rows` are those of all the timed steps, with any padding."""
        count = sum(len(step.batches) for step in self.timed)
        tokens = sum(tokens_in(step.batches) for step in self.timed)
        return Batches(count / len(self.timed), tokens / max(1, count), 1 - tokens / rows if rows else 0.0)

    def loads(self) -> dict[int, list[int]]:
        return add_loads(step.loads for step, _ in self.traced)

    def notes(self) -> list[str]:
        timed = (batch for step in self.timed for batch in step.batches)
        traced = (batch for _, batches in self.traced for batch in batches)
        if any(batch.frame_lengths for batch in timed) and not any(batch.frame_lengths for batch in traced):
            return ["No traced step had an image, so the tower's time is among the other parts."]
        return []

    def _as_mean_step(
        self, step: Traced, batches: Sequence[BatchCounts], least: Mapping[Part, float], work: float
    ) -> dict[Place, float]:
        own, tally = self.roofline.seconds(batches), step.tally
        seconds = {
            place: spent * (least.get(place.part, 0.0) / own[place.part] if own.get(place.part) else 1.0)
            for place, spent in tally.seconds.items()
        }
        if self.device.type == "cuda":
            return {place: spent * self.stretch for place, spent in seconds.items()}
        # A CPU's speed changes with its other load, so there a trace gives only shares, and the gaps' too.
        seconds[Place(Part.IDLE, Phase.FORWARD)] = max(0.0, tally.host_seconds - sum(tally.seconds.values()))
        return {place: spent * work / sum(seconds.values()) for place, spent in seconds.items()}


def _fitted(seconds: Mapping[Place, float], work: float, *, fills: bool) -> dict[Place, float]:
    """Makes them add up to `work`: by scaling if they fill it, and else by leaving the rest idle."""
    if fills:
        return {place: spent * work / sum(seconds.values()) for place, spent in seconds.items()}
    fitted: dict[Place, float] = {}
    left = work
    # Tracing slows the host and so lengthens every wait, which therefore gets only the time that is left.
    for waits in (False, True):
        group = {place: spent for place, spent in seconds.items() if (place.part in WAITS) == waits}
        factor = min(1.0, left / (sum(group.values()) or 1.0))
        fitted |= {place: spent * factor for place, spent in group.items()}
        left = max(0.0, left - sum(group.values()))
    return fitted | {Place(Part.IDLE, Phase.FORWARD): left}


def tokens_in(batches: Iterable[BatchCounts]) -> int:
    return sum(sum(batch.sample_lengths) for batch in batches)


def add_loads(loads: Iterable[Mapping[int, Sequence[int]]]) -> dict[int, list[int]]:
    by_layer: dict[int, list[Sequence[int]]] = {}
    for load in loads:
        for layer, counts in load.items():
            by_layer.setdefault(layer, []).append(counts)
    return {layer: list(map(sum, zip(*by_layer[layer], strict=True))) for layer in sorted(by_layer)}


def local(tensor: Tensor) -> Tensor:
    """This rank's part of it."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def bytes_on(device: torch.device, tensors: Iterable[object]) -> int:
    """By storage, so that views and tied weights count once, and another rank's hollow weights not at all."""
    parts = (local(each) for each in tensors if isinstance(each, Tensor))
    storages = (part.untyped_storage() for part in parts if part.device.type == device.type)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def torch_held(model: torch.nn.Module, optimizer: object, device: torch.device) -> dict[str, int]:
    """Under one of torch's optimizers. The gradients come and go within a step."""
    states = getattr(optimizer, "state", {}).values()
    return {
        WEIGHTS: bytes_on(device, model.parameters()),
        STATE: bytes_on(device, (value for state in states for value in state.values())),
    }
