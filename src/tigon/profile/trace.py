"""Reads one step's Chrome trace, and attributes its time and its allocations to the parts of the step.

An operator belongs to the range around it, a backward node to the operator that made it, and a kernel to the
operator that launched it. A range inside a backward node is a forward pass that is being recomputed.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from tigon.errors import TigonError
from tigon.models.trace_ranges import PREFIX, Part
from tigon.runtime.kernel_trace import KernelTime, Span, summarise

STEP_RANGE = "step"
GRADIENTS = "gradients"

_NODE = "autograd::engine::evaluate_function"
_ON_HOST = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_PARTS_BY_NAME = {
    Part.COMMUNICATION: ("c10d::", "_c10d_functional::", "FSDP::"),
    Part.OPTIMIZER: ("Optimizer.step#", "tigon::adamw_step", "tigon::gradient_norm"),
}
_CLIPPING = ("aten::_foreach_norm", "aten::_foreach_mul_")
_RECOMPUTE_RANGE = "recompute"  # csrc/layers/block.h
_HIDEABLE = (Part.TRANSFERS, Part.COMMUNICATION)  # These count only while nothing is being computed.

Event = dict[str, Any]


class Phase(Enum):
    """The pass in which work runs."""

    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()


class Activity(NamedTuple):
    """The part and the phase that work is attributed to."""

    part: Part
    phase: Phase


@dataclass(frozen=True)
class TraceSummary:
    """Where the time and the memory of one traced step went."""

    seconds: dict[Activity, float]  # Overlapping work counts once.
    host_seconds: float
    kernels: list[KernelTime]
    at_peak: dict[str, int]  # These are the step's own allocations at its peak, by part.
    recomputed_bytes: int  # This is the sum of what recomputation produced for the backward pass.


@dataclass(slots=True)
class _Call:
    """A host-side event, with its times in nanoseconds and the call that encloses it."""

    start: int
    end: int
    name: str
    is_operator: bool = False
    parent: "_Call | None" = None
    origin: Part | None = None  # For a backward node, this is the part of its forward operator.

    def ancestry(self) -> Iterator["_Call"]:
        call: _Call | None = self
        while call:
            yield call
            call = call.parent

    def activity(self) -> Activity:
        part, recomputes = None, False
        for call in self.ancestry():
            if call.name.startswith(_NODE):
                return Activity(
                    part or call.origin or Part.OTHER, Phase.RECOMPUTED if recomputes else Phase.BACKWARD
                )
            is_range = call.name.startswith(PREFIX)
            recomputes = recomputes or is_range or call.name == _RECOMPUTE_RANGE
            part = part or (Part(call.name.removeprefix(PREFIX)) if is_range else _part_by_name(call.name))
        if part is None and any(call.name in _CLIPPING for call in self.ancestry()):
            part = Part.OPTIMIZER
        return Activity(part or Part.OTHER, Phase.FORWARD)


class _Work(NamedTuple):
    start: int
    end: int
    name: str
    activity: Activity


def _part_by_name(name: str) -> Part | None:
    return next((part for part, starts in _PARTS_BY_NAME.items() if name.startswith(starts)), None)


def read_trace(path: Path, *, on_gpu: bool) -> TraceSummary:
    """Reads and summarises a Chrome trace."""
    # Kernels' and threads' names are written as they come, which need not be valid text.
    events = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
    return summarise_trace(events, on_gpu=on_gpu)


def summarise_trace(events: Sequence[Event], *, on_gpu: bool) -> TraceSummary:
    """Attributes a trace's kernels, or on the CPU its outermost operators, and its allocations."""
    calls = _nest(events)
    _link_backward(calls)
    work = list(_kernels(events, calls) if on_gpu else _operators(call for _, call in calls))
    if not work:
        raise TigonError(
            "The profiler saw no kernel. The driver or the container may forbid CUPTI, or another profiler, "
            "such as Nsight, may be holding it."
        )
    kernels = summarise([Span(each.start / 1e3, each.end / 1e3, each.name) for each in work]).kernels
    collective = Activity(Part.COMMUNICATION, Phase.FORWARD)
    work += [_Work(*_times(event), event["name"], collective) for event in events if _is_gloo(event)]
    step = next(call for _, call in calls if call.name == STEP_RANGE)
    update_start = min(
        (call.start for _, call in calls if _part_by_name(call.name) is Part.OPTIMIZER), default=0
    )
    return TraceSummary(
        _exclusive_seconds(work),
        (step.end - step.start) / 1e9,
        kernels,
        *_memory(calls, update_start, on_gpu),
    )


def _times(event: Event) -> tuple[int, int]:
    start = round(event["ts"] * 1000)
    return start, start + round(event.get("dur", 0) * 1000)


def _is_gloo(event: Event) -> bool:
    return event.get("cat") in _ON_HOST and event["name"].startswith("gloo:")


def _nest(events: Iterable[Event]) -> list[tuple[Event, _Call]]:
    """Returns the host's events in order of time, each linked to the call around it."""
    calls = []
    for event in events:
        kind, name = event.get("cat"), event.get("name", "")
        # A collective's span may outlast its call, and so cover others that are no part of it.
        is_call = kind in _ON_HOST and not name.startswith(("gloo:", "nccl:"))
        if is_call or kind == "fwdbwd" or name == "[memory]":
            is_operator = kind == "cpu_op" and "::" in name and "autograd::" not in name
            calls.append((event, _Call(*_times(event), name, is_operator)))
    calls.sort(key=lambda pair: (pair[1].start, -pair[1].end))
    stacks: dict[object, list[_Call]] = defaultdict(list)
    for event, call in calls:
        stack = stacks[event["tid"]]
        while stack and stack[-1].end <= call.start:
            stack.pop()
        call.parent = stack[-1] if stack else None
        stack.append(call)
    return calls


def _link_backward(calls: Iterable[tuple[Event, _Call]]) -> None:
    """Gives each backward node its forward operator's part, by the profiler's flow events."""
    origins: dict[int, Part] = {}
    for event, call in calls:
        if event.get("cat") != "fwdbwd":
            continue
        if event["ph"] == "s":
            origins[event["id"]] = call.activity().part
        elif node := next((each for each in call.ancestry() if each.name.startswith(_NODE)), None):
            node.origin = origins.get(event["id"])


def _operators(calls: Iterable[_Call]) -> Iterator[_Work]:
    for call in calls:
        if call.is_operator and sum(each.is_operator for each in call.ancestry()) == 1:
            yield _Work(call.start, call.end, call.name, call.activity())


def _kernels(events: Iterable[Event], calls: Sequence[tuple[Event, _Call]]) -> Iterator[_Work]:
    launches, operators = {}, {}
    for event, call in calls:
        if event.get("cat") == "cpu_op":
            operators[event["args"].get("External id", -1)] = call
        elif call.parent and "correlation" in event.get("args", ()):
            launches[event["args"]["correlation"]] = call
    for event in events:
        if event.get("cat") not in _ON_DEVICE:
            continue
        name, links = event["name"], event["args"]
        # CUPTI may number a thread otherwise than torch does, and its launches then lie in no operator.
        source = launches.get(links.get("correlation")) or operators.get(links.get("External id"))
        activity = source.activity() if source else Activity(Part.OTHER, Phase.FORWARD)
        if name.startswith("nccl"):
            activity = activity._replace(part=Part.COMMUNICATION)
        elif name.startswith(("Memcpy HtoD", "Memcpy DtoH")):
            activity = activity._replace(part=Part.TRANSFERS)
        yield _Work(*_times(event), name, activity)


def _exclusive_seconds(work: Sequence[_Work]) -> dict[Activity, float]:
    """Adds up the time of each activity. Where work overlaps, the time goes to what began first."""
    seconds: dict[Activity, float] = defaultdict(float)
    edges = [(time_ns, index) for index, each in enumerate(work) for time_ns in (each.start, each.end)]
    running: set[int] = set()
    before = 0
    for time_ns, index in sorted(edges):
        if running:
            owner = min(running, key=lambda each: (work[each].activity.part in _HIDEABLE, work[each].start))
            seconds[work[owner].activity] += (time_ns - before) / 1e9
        running ^= {index}
        before = time_ns
    return dict(seconds)


@dataclass(slots=True)
class _Block:
    size: int
    made: _Call
    freed: float = math.inf


def _memory(
    calls: Iterable[tuple[Event, _Call]], update_start: int, on_gpu: bool
) -> tuple[dict[str, int], int]:
    """Returns the allocations at the peak by part, and the bytes that recomputation produced.

    What the backward pass allocated and has not freed by `update_start` counts as gradients.
    """
    blocks: list[_Block] = []
    live: dict[int, _Block] = {}
    persistent = most = peak = 0
    for event, call in calls:
        if call.name != "[memory]" or bool(event["args"]["Device Type"]) != on_gpu:
            continue
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        if earlier := live.pop(address, None):
            earlier.freed = call.start
            persistent -= earlier.size
        if size > 0:
            blocks.append(live.setdefault(address, _Block(size, call)))
            persistent += size
            most, peak = max((most, peak), (persistent, call.start))

    at_peak: dict[str, int] = defaultdict(int)
    repeated = 0
    for block in blocks:
        part, phase = block.made.activity()
        if block.made.start <= peak < block.freed:
            is_gradient = phase is Phase.BACKWARD and 0 < update_start < block.freed
            at_peak[GRADIENTS if is_gradient else part] += block.size
        if phase is Phase.RECOMPUTED:
            ends = [call.end for call in block.made.ancestry() if call.name.startswith(PREFIX)]
            repeated += block.size * (block.freed > max(ends, default=math.inf))
    return dict(at_peak), repeated
