"""The profile as a callback of transformers' Trainer, and of the trainers that build on it."""

import os
import re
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
from tigon.models.patch.modules import is_patched
from tigon.models.spec import FAMILIES
from tigon.profile.advice import Setup, findings
from tigon.profile.breakdown import Observed, Timed, local, tokens_in, torch_held
from tigon.profile.figures import Figures
from tigon.profile.recorder import Recorder, base_model, steps_to_trace
from tigon.profile.report import check_report_folder, show, write_report
from tigon.profile.roofline import Rates, Roofline
from tigon.profile.words import device_words
from tigon.runtime.timing import Timestamp

_GRIDS = ("image_grid_thw", "video_grid_thw")
_PROJECTION = re.compile(r"_proj(\.base_layer)?\.weight$")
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
        if positions is not None and positions.dim() == 3:  # Of four rows, the first counts tokens.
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
    asked: Timestamp
    began: Timestamp
    ended: Timestamp | None = None
    inputs: list[_Inputs] = field(default_factory=list)

    def timed(self) -> Timed:
        assert self.ended
        wait, work = self.asked.seconds_until(self.began), self.began.seconds_until(self.ended)
        return Timed(wait, work, [each.counts() for each in self.inputs])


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
        self._watching, self._tracing = ExitStack(), ExitStack()
        self._recorder: Recorder | None = None
        self._steps: list[_Step] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        with warnings.catch_warnings(action="ignore"), self._sparing_the_run():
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
        self._recorder = self._watching.enter_context(closing(Recorder(model, self._device)))
        self._watching.enter_context(model.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
        self._asked = Timestamp(self._device)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recorder and (not self._steps or self._steps[-1].ended):
            self._steps.append(_Step(self._asked, Timestamp(self._device)))
            if len(self._steps) > self._warm_up + self._timed:
                with self._sparing_the_run():
                    self._tracing.enter_context(self._recorder.step())

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self._recorder and self._steps):
            return
        self._asked = self._steps[-1].ended = Timestamp(self._device)
        with self._sparing_the_run():
            self._tracing.close()
            if len(self._recorder.steps) == steps_to_trace(self._device):
                self._report(args, given["model"], given["optimizer"])

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Logging, evaluating and saving are no wait for data."""
        if self._recorder:
            self._asked = Timestamp(self._device)

    on_evaluate = on_save = on_log

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._recorder:
            return
        with self._sparing_the_run():
            self._tracing.close()
            if not self._recorder.steps:
                needed = self._warm_up + self._timed + 1
                raise TigonError(f"It needs {needed} steps, and training ended after {len(self._steps)}.")
            self._report(args, given["model"], given["optimizer"])

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A host's model or optimizer may be anything, and its run matters more.
            self._stop()
            cause = error if isinstance(error, TigonError | OSError) else traceback.format_exc()
            warnings.warn(f"ProfileCallback has written no profile. {cause}", stacklevel=1)

    def _stop(self) -> None:
        self._watching.close()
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
        observed = Observed(device, roofline, timed, pairs)
        is_fused = any(map(is_patched, base.modules()))
        if is_fused:
            notes.append("Tigon removes padding on entry, so it costs almost nothing.")
        if args.world_size > 1:
            notes.append(f"All figures are those of the first of {args.world_size} processes.")
        figures = Figures(
            {
                "model": str(getattr(base, "name_or_path", "") or type(base).__name__),
                "device": device_words(device),
                "precision": str(dtype).removeprefix("torch."),
                "kernels": "Tigon's" if is_fused else "stock",
            },
            [step.wait + step.work for step in timed],
            fmean(tokens_in(step.batches) for step in timed),
            observed.parts(),
            roofline.rates,
            observed.memory(torch_held(base, optimizer, device)),
            observed.batches(
                sum(each.shape.numel() for step in steps[: self._timed] for each in step.inputs)
            ),
            observed.loads(),
            recorder.steps[0].tally.kernels,
            notes=notes + observed.notes(),
        )
        # A traced step's repeats add up over its micro-batches, of which only one is held at a time.
        rows = [[each.shape.numel() for each in step.inputs] for step in steps]
        per_row = recorder.steps[0].tally.repeated_bytes / max(1, sum(rows[self._timed]))
        setup = Setup(
            on_gpu=device.type == "cuda",
            batch_size=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            workers=args.dataloader_num_workers,
            is_ours=False,
            is_fused=is_fused,
            can_fuse=_is_known(base),
            is_fp32=dtype == torch.float32,
            stop_repeating="Set gradient_checkpointing: false.",
            unrepeated_bytes=int(per_row * max((count for step in rows for count in step), default=0)),
        )
        figures = replace(figures, findings=findings(figures, setup))
        write_report(self._folder, figures, recorder.first_trace)
        self._stop()
        show(Console(markup=False, emoji=False, highlight=False, soft_wrap=True), figures, self._folder)


def _is_known(model: Any) -> bool:
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    return family is not None and family.head_class in (cls.__name__ for cls in type(model).__mro__)


def _roofline_of(model: Any, rates: Rates) -> tuple[Roofline, list[str]]:
    trained = [local(parameter) for parameter in model.parameters() if parameter.requires_grad]
    is_wide = any(parameter.dtype == torch.float32 for parameter in trained)
    roofline = Roofline(rates, None, sum(parameter.numel() for parameter in trained), is_wide)
    if not _is_known(model):
        return roofline, [f"Tigon cannot count the FLOPs of a {type(model).__name__}, so it has no limits."]
    weights = (p for name, p in model.named_parameters() if _PROJECTION.search(name))
    if any(weight.dim() < 2 or not weight.is_floating_point() for weight in weights):
        return roofline, ["Sharding or quantising hides the weights' shapes, so the parts have no limits."]
    return replace(roofline, count_flops=FlopCounter(model, limit=True)), []
