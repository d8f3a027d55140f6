"""Traces one step of a model, accelerated or stock, and counts what its routers choose."""

import re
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
from tigon.models.patch.adapters import unwrapped
from tigon.models.trace_ranges import MIXER_PARTS, PREFIX, Part, feed_forward_part
from tigon.profile.trace import STEP_MARK, Tally, read_trace
from tigon.runtime.timing import synchronize


@dataclass(frozen=True)
class Traced:
    tally: Tally
    loads: dict[int, list[int]]  # For each layer with experts, how many tokens chose each.
    # On a GPU, what was allocated when the step began, and the most so far when it ended.
    resident_bytes: int
    highest_bytes: int


def steps_to_trace(device: torch.device) -> int:
    """A GPU's kernels take the same time again. A CPU's operators share their cores with other programs."""
    return 1 if device.type == "cuda" else 3


def base_model(model: Any) -> Any:
    """Without PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class Recorder:
    """Closing it removes the traces."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._parts = {model: Part.LOSS} | _parts_of(base_model(model))
        self._banks = {
            unwrapped(module): int(found[1])
            for name, module in base_model(model).named_modules()
            if (found := re.search(r"\.(\d+)\.(?:\w+\.)?mlp\.experts$", name))
            and hasattr(unwrapped(module), "num_experts")
        }
        # The profiler copies the path into the trace unescaped, so the user's own could spoil it.
        self._folder = tempfile.TemporaryDirectory(prefix="tigon-profile-")
        self._open: list[tuple[nn.Module, record_function]] = []
        self._choices: list[tuple[nn.Module, Tensor]] = []
        self._is_training_pass = False
        self.steps: list[Traced] = []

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
                warnings.filterwarnings(
                    "ignore", ".*clears events"
                )  # It concerns schedules, and there is none.
                profiler = stack.enter_context(profile(activities=activities, profile_memory=True))
            with self._marking(), record_function(STEP_MARK):
                yield
            synchronize(self._device)
        path = Path(self._folder.name, f"{len(self.steps)}.json")
        profiler.export_chrome_trace(str(path))
        if not path.exists():
            raise OSError(f"The profiler could not write its trace in {path.parent}. Free some room there.")
        highest = torch.cuda.max_memory_allocated(self._device) if on_gpu else 0
        self.steps.append(Traced(read_trace(path, on_gpu=on_gpu), self._count_choices(), resident, highest))

    @contextmanager
    def _marking(self) -> Iterator[None]:
        """Hooks on the modules themselves would stop Tigon from fusing them."""
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            # Checkpointing ends a repeated pass early, by an exception.
            stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
            stack.callback(setattr, trace_ranges, "shown", False)
            trace_ranges.shown = True
            yield

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if module is self._model:
            self._is_training_pass = torch.is_grad_enabled()
        elif module in self._banks and self._is_training_pass and len(arguments) > 1:
            self._choices.append((module, arguments[1]))  # Counted later, or that would be in the trace.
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
            bank, chosen = self._choices.pop()
            experts: Any = bank.num_experts
            counts = torch.bincount(chosen[(chosen >= 0) & (chosen < experts)].cpu(), minlength=experts)
            loads[self._banks[bank]] = counts + loads.get(self._banks[bank], 0)
        return {layer: counts.tolist() for layer, counts in loads.items()}


def _parts_of(model: Any) -> dict[nn.Module, Part]:
    """The innermost mark counts. So the loss is whatever the model does outside its backbone."""
    parts = {getattr(model, "base_model", model): Part.OTHER}
    if (head := getattr(model, "lm_head", None)) is not None:
        parts[head] = Part.LOSS
    for name, module in model.named_modules():
        if re.search(r"(^|\.)(visual|vision_tower|vision_model)\b", name):
            if name.endswith(("visual", "vision_tower", "vision_model")) or name.rpartition(".")[2].isdigit():
                parts[module] = Part.VISION
        elif "mlp" in (children := dict(module.named_children())):
            parts[module] = Part.OTHER
            mixer = next((child for child in MIXER_PARTS if child in children), "self_attn")
            halves = {
                MIXER_PARTS[mixer]: (mixer, "attn", "input_layernorm"),
                feed_forward_part(module.mlp): ("mlp", "post_attention_layernorm"),
            }
            parts |= {children[n]: part for part, names in halves.items() for n in names if n in children}
    return parts
