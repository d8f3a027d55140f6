"""`ProfileCallback`, which profiles transformers' Trainer and the trainers that build on it."""

import os
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn
from transformers import TrainerCallback

from tigon.errors import TigonError
from tigon.metrics.flops import Counts, FlopCounter
from tigon.models.batch import IGNORED_LABEL
from tigon.models.families import has_head_class, lookup_spec
from tigon.models.patch.modules import is_patched
from tigon.models.spec import base_model
from tigon.profile.advice import RunFacts, findings
from tigon.profile.breakdown import Observations, TimedStep, local_shard, persistent_bytes, tokens_in
from tigon.profile.formatting import describe_device
from tigon.profile.recorder import Recorder, steps_to_trace
from tigon.profile.report import check_report_folder, show, write_report
from tigon.profile.results import StepProfile
from tigon.profile.roofline import Rates, Roofline
from tigon.runtime.timing import Timestamp

_GRIDS = ("image_grid_thw", "video_grid_thw")
_KEPT = ("attention_mask", "position_ids", "labels", "shift_labels", *_GRIDS)


@dataclass(frozen=True)
class _Inputs:
    """A micro-batch's small tensors. They are read only at the end, since that waits for the GPU."""

    shape: torch.Size
    tensors: Mapping[str, Tensor]

    def counts(self) -> Counts:
        tensors = {name: tensor.cpu() for name, tensor in self.tensors.items()}
        mask, positions = tensors.get("attention_mask"), tensors.get("position_ids")
        is_real = (
            mask != 0 if mask is not None and mask.shape == self.shape else torch.ones(self.shape).bool()
        )
        begins = is_real.cumsum(1) == 1
        # If M-RoPE's positions have four rows, the first counts tokens.
        if positions is not None and positions.dim() == 3:
            positions = positions[0] if len(positions) == 4 else None
        if positions is not None and positions.shape == self.shape:
            begins |= positions == 0
        lengths = begins[is_real].cumsum(0).bincount()[1:].tolist()
        labels = tensors.get("shift_labels", tensors["labels"][..., 1:] if "labels" in tensors else None)
        grids = [grid for name in _GRIDS if name in tensors for grid in tensors[name].tolist()]
        return Counts(
            sum(lengths) if labels is None else int((labels != IGNORED_LABEL).sum()),
            lengths,
            [height * width for frames, height, width in grids for _ in range(frames)],
        )


@dataclass
class _Step:
    """A step's timestamps: when its data was requested, and when it began and ended."""

    requested: Timestamp
    began: Timestamp
    ended: Timestamp | None = None
    inputs: list[_Inputs] = field(default_factory=list)

    def timed(self) -> TimedStep:
        assert self.ended
        wait, work = self.requested.seconds_until(self.began), self.began.seconds_until(self.ended)
        return TimedStep(wait, work, [each.counts() for each in self.inputs])


class ProfileCallback(TrainerCallback):
    """Says where a step's time and memory go, and writes a page and a Chrome trace in `folder`.

    After `warm_up` steps it times `steps`, traces the next (on the CPU three), and then does nothing more.
    Only the first process takes part. What the model learns does not change.
    """

    def __init__(self, folder: str | os.PathLike[str] = "tigon-profile", steps: int = 5, warm_up: int = 3):
        for name, value in (("steps", steps), ("warm_up", warm_up)):
            if not isinstance(value, int) or value < 1:
                raise TigonError(f"ProfileCallback: {name} is {value!r}, but must be a whole number from 1.")
        self._folder, self._timed, self._warm_up = Path(folder).expanduser(), steps, warm_up
        self._hooks, self._tracing = ExitStack(), ExitStack()
        self._recorder: Recorder | None = None
        self._steps: list[_Step] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        with warnings.catch_warnings(action="ignore"), self._warning_on_failure():
            self._tracing.close()  # An earlier run may have failed in a traced step.
        self._stop()
        if not state.is_world_process_zero:
            return
        check_report_folder(self._folder, "ProfileCallback")
        model, self._device = given["model"], args.device
        if args.torch_compile or hasattr(model, "_orig_mod"):
            raise TigonError(
                "ProfileCallback's hooks would change what torch.compile builds. Remove one of them."
            )
        self._recorder = self._hooks.enter_context(closing(Recorder(model, self._device)))
        self._hooks.enter_context(model.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
        self._requested = Timestamp(self._device)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recorder and (not self._steps or self._steps[-1].ended):
            self._steps.append(_Step(self._requested, Timestamp(self._device)))
            if len(self._steps) > self._warm_up + self._timed:
                with self._warning_on_failure():
                    self._tracing.enter_context(self._recorder.step())

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self._recorder and self._steps):
            return
        self._requested = self._steps[-1].ended = Timestamp(self._device)
        with self._warning_on_failure():
            self._tracing.close()
            if len(self._recorder.steps) == steps_to_trace(self._device):
                self._report(args, given["model"], given["optimizer"])

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Restarts the wait for data, so that logging, evaluating and saving do not count as one."""
        if self._recorder:
            self._requested = Timestamp(self._device)

    on_evaluate = on_save = on_log

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._recorder:
            return
        with self._warning_on_failure():
            self._tracing.close()
            if not self._recorder.steps:
                needed = self._warm_up + self._timed + 1
                raise TigonError(f"It needs {needed} steps, and training ended after {len(self._steps)}.")
            self._report(args, given["model"], given["optimizer"])

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        # The trainer's model or optimizer may be anything, and its run matters more.
        except Exception as error:
            self._stop()
            cause = error if isinstance(error, TigonError | OSError) else traceback.format_exc()
            warnings.warn(f"ProfileCallback has written no profile. {cause}", stacklevel=1)

    def _stop(self) -> None:
        self._hooks.close()
        self._recorder, self._steps = None, []

    def _note_inputs(self, model: nn.Module, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        if not self._steps or self._steps[-1].ended or not torch.is_grad_enabled():
            return
        given = (named.get("input_ids"), named.get("inputs_embeds"), *positional[:1])
        if (rows := next((each for each in given if isinstance(each, Tensor)), None)) is not None:
            kept = {name: value for name in _KEPT if isinstance(value := named.get(name), Tensor)}
            if "attention_mask" in kept and kept["attention_mask"].dim() != 2:
                del kept["attention_mask"]
            self._steps[-1].inputs.append(_Inputs(rows.shape[:2], kept))

    def _report(self, args: Any, model: Any, optimizer: object) -> None:
        assert self._recorder
        recorder, device, base = self._recorder, self._device, base_model(model)
        steps = [step for step in self._steps[self._warm_up :] if step.ended]
        timed, traced = [step.timed() for step in steps[: self._timed]], steps[self._timed :]
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else next(base.parameters()).dtype
        roofline, notes = _roofline_of(base, Rates.of(device, dtype))
        pairs = [(each, step.timed().batches) for each, step in zip(recorder.steps, traced, strict=False)]
        observed = Observations(device, roofline, timed, pairs)
        is_fused = any(map(is_patched, base.modules()))
        if is_fused:
            notes.append("Tigon removes padding on entry, so it costs almost nothing.")
        if args.world_size > 1:
            notes.append(f"All figures are those of the first of {args.world_size} processes.")
        profile = StepProfile(
            {
                "model": str(getattr(base, "name_or_path", "") or type(base).__name__),
                "device": describe_device(device),
                "precision": str(dtype).removeprefix("torch."),
                "kernels": "Tigon's" if is_fused else "stock",
            },
            [step.wait + step.work for step in timed],
            fmean(tokens_in(step.batches) for step in timed),
            observed.parts(),
            roofline.rates,
            observed.memory(persistent_bytes(base, optimizer, device)),
            observed.batches(
                sum(each.shape.numel() for step in steps[: self._timed] for each in step.inputs)
            ),
            observed.loads(),
            recorder.steps[0].summary.kernels,
            notes=notes + observed.notes(),
        )
        # A traced step's recomputed bytes add up over its micro-batches, but only one is held at a time.
        rows = [[each.shape.numel() for each in step.inputs] for step in steps]
        per_row = recorder.steps[0].summary.recomputed_bytes / max(1, sum(rows[self._timed]))
        facts = RunFacts(
            on_gpu=device.type == "cuda",
            batch_size=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            workers=args.dataloader_num_workers,
            is_tigon_train=False,
            is_fused=is_fused,
            can_fuse=_is_supported(base),
            is_fp32=dtype == torch.float32,
            checkpointing_fix="Set gradient_checkpointing: false.",
            bytes_to_keep=int(per_row * max((count for step in rows for count in step), default=0)),
        )
        profile = replace(profile, findings=findings(profile, facts))
        write_report(self._folder, profile, recorder.first_trace)
        self._stop()
        show(Console(markup=False, emoji=False, highlight=False, soft_wrap=True), profile, self._folder)


def _is_supported(model: Any) -> bool:
    spec = lookup_spec(model)
    return spec is not None and has_head_class(spec, model)


def _roofline_of(model: Any, rates: Rates) -> tuple[Roofline, list[str]]:
    """Returns the model's roofline, and a note if its FLOPs cannot be counted."""
    trained = [local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad]
    has_fp32_state = any(parameter.dtype == torch.float32 for parameter in trained)
    roofline = Roofline(rates, None, sum(parameter.numel() for parameter in trained), has_fp32_state)
    if not _is_supported(model):
        return roofline, [f"Tigon cannot count the FLOPs of a {type(model).__name__}, so it has no limits."]
    linears = (module for module in model.modules() if isinstance(module, nn.Linear))
    weights = (
        p for linear in linears for name, p in linear.named_parameters(recurse=False) if name == "weight"
    )
    if any(weight.dim() < 2 or not weight.is_floating_point() for weight in weights):
        return roofline, ["Sharding or quantising hides the weights' shapes, so the parts have no limits."]
    return replace(roofline, count_flops=FlopCounter(model, limit=True)), []
