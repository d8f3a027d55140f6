"""Traces steps of a model, accelerated or stock, and counts the tokens that each expert receives."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerActivity, profile, record_function

from tigon.models import trace_ranges
from tigon.models.spec import base_model
from tigon.models.trace_ranges import PREFIX, Part
from tigon.profile.trace import STEP_RANGE, TraceSummary, read_trace
from tigon.runtime.timing import synchronize


@dataclass(frozen=True)
class TracedStep:
    """One step that ran under the profiler."""

    summary: TraceSummary
    loads: dict[int, list[int]]  # For each MoE layer, this counts the tokens of each expert.
    # On a GPU, these are the bytes allocated when the step began, and the peak so far when it ended.
    resident_bytes: int
    highest_bytes: int


def steps_to_trace(device: torch.device) -> int:
    """A GPU's kernels take the same time again, but a CPU's operators share cores with other programs."""
    return 1 if device.type == "cuda" else 3


class Recorder:
    """Records a Chrome trace of each step that runs inside `step()`. Closing it removes the traces."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._parts = {model: Part.LOSS} | trace_ranges.parts_of(base_model(model))
        self._expert_layers = trace_ranges.expert_layers(base_model(model))
        # The profiler copies the path into the trace unescaped, so the user's own could spoil it.
        self._folder = tempfile.TemporaryDirectory(prefix="tigon-profile-")
        self._open: list[tuple[nn.Module, record_function]] = []
        self._choices: list[tuple[nn.Module, Tensor]] = []
        self._is_training_pass = False
        self.steps: list[TracedStep] = []

    @property
    def first_trace(self) -> Path:
        return Path(self._folder.name, "0.json")

    def close(self) -> None:
        self._folder.cleanup()

    @contextmanager
    def step(self) -> Iterator[None]:
        on_gpu = self._device.type == "cuda"
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        synchronize(self._device)
        resident = torch.cuda.memory_allocated(self._device) if on_gpu else 0
        self._choices.clear()
        with ExitStack() as stack:
            with warnings.catch_warnings():
                # The warning concerns schedules, and there is none.
                warnings.filterwarnings("ignore", ".*clears events")
                profiler = stack.enter_context(profile(activities=activities, profile_memory=True))
            with self._recording_ranges(), record_function(STEP_RANGE):
                yield
            synchronize(self._device)
        path = Path(self._folder.name, f"{len(self.steps)}.json")
        profiler.export_chrome_trace(str(path))
        if not path.exists():
            raise OSError(f"The profiler could not write its trace in {path.parent}. Free some space there.")
        highest = torch.cuda.max_memory_allocated(self._device) if on_gpu else 0
        self.steps.append(
            TracedStep(read_trace(path, on_gpu=on_gpu), self._count_choices(), resident, highest)
        )

    @contextmanager
    def _recording_ranges(self) -> Iterator[None]:
        """Wraps each part in a named range. The hooks are global, since a module's own would stop fusion."""
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            # Checkpointing ends a recomputed pass early, by an exception.
            stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
            stack.callback(setattr, trace_ranges, "shown", False)
            trace_ranges.shown = True
            yield

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if module is self._model:
            self._is_training_pass = torch.is_grad_enabled()
        elif module in self._expert_layers and self._is_training_pass and len(arguments) > 1:
            # The choices are counted later, so that counting is not in the trace.
            self._choices.append((module, arguments[1]))
        if part := self._parts.get(module):
            self._open.append((module, record_function(PREFIX + part).__enter__()))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if module is self._model:
            self._is_training_pass = False
        if self._open and self._open[-1][0] is module:
            self._open.pop()[1].__exit__(None, None, None)

    def _count_choices(self) -> dict[int, list[int]]:
        loads: dict[int, Tensor] = {}
        while self._choices:
            module, chosen = self._choices.pop()
            experts: Any = module.num_experts
            counts = torch.bincount(chosen[(chosen >= 0) & (chosen < experts)].cpu(), minlength=experts)
            loads[self._expert_layers[module]] = counts + loads.get(self._expert_layers[module], 0)
        return {layer: counts.tolist() for layer, counts in loads.items()}
