"""Times the steps of transformers' own Trainer, with its optimizer and padded batches."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tigon.bench import liger
from tigon.bench.results import OURS, TimedSteps
from tigon.bench.samples import StepSamples
from tigon.bench.systems.base import step_settings
from tigon.bench.systems.stock import pad
from tigon.bench.workloads import Case
from tigon.errors import TigonError
from tigon.models.batch import Sample
from tigon.models.families import spec_of
from tigon.models.patch.accelerate import accelerate
from tigon.profile.stock_loop import attention_backends
from tigon.runtime.kernel_trace import read_profile, start_profile
from tigon.runtime.timing import Timestamp

# This is ZeRO-3 as the trainers' own examples configure it.
_ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
}


class _Clock(TrainerCallback):
    """Times the first `steps` steps. Any later ones are profiled, until `stack` closes."""

    def __init__(self, device: torch.device, steps: int, stack: ExitStack) -> None:
        self._device, self._steps, self._stack = device, steps, stack
        self.timestamps: list[Timestamp] = []
        self.profiler: torch.profiler.profile | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.timestamps.append(Timestamp(self._device))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if len(self.timestamps) > self._steps:
            self.profiler = start_profile(self._stack, self._device)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.profiler is None:
            self.timestamps.append(Timestamp(self._device))


def time_in_trainer(
    system: str, model: Any, case: Case, steps: Sequence[StepSamples], device: torch.device, profile: bool
) -> TimedSteps:
    """Trains the model on `steps` inside Trainer, with the kernels of `system`."""
    for package in ("accelerate", *["deepspeed"] * (case.outer_trainer != "Trainer")):
        if find_spec(package) is None:
            raise TigonError(f"it needs {package}; run `pip install {package}`")
    taken = [*steps, steps[-1]] if profile else steps
    batches = [_collate(model, samples, system, device) for step in taken for samples in step]
    if system == OURS:
        accelerate(model, precision="fp8" if case.fp8 else None)
    elif system == "liger":
        liger.load("transformers")
    with tempfile.TemporaryDirectory() as folder:
        arguments = _arguments(folder, case, device, uses_liger=system == "liger")
        clock = _Clock(device, len(steps), stack := ExitStack())
        trainer = Trainer(model, arguments, itemgetter(0), batches, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        try:
            with (
                stack,
                sdpa_kernel(attention_backends(shapes_repeat=not case.fresh_shapes), set_priority=True),
            ):
                trainer.train()
        finally:
            # Without this, the next case would find this one's model still on the GPU.
            unset_hf_deepspeed_config()
            if getattr(trainer, "deepspeed", None) is not None:
                trainer.deepspeed.destroy()  # type: ignore[attr-defined]
            trainer.accelerator.free_memory()
    first = trainer.state.log_history[0]
    seconds = [start.seconds_until(end) for start, end in pairwise(clock.timestamps)]
    profiled = None if clock.profiler is None else read_profile(clock.profiler, device)
    return TimedSteps(seconds, float(first["loss"]), float(first["grad_norm"]), profiled)


def _arguments(folder: str, case: Case, device: torch.device, *, uses_liger: bool) -> TrainingArguments:
    settings, is_sharded = step_settings(case), case.outer_trainer != "Trainer"
    if is_sharded and not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    return TrainingArguments(
        folder,
        per_device_train_batch_size=1,  # Each item is a whole micro-batch.
        gradient_accumulation_steps=case.workload.micro_batches_per_step,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        bf16=is_sharded or case.precision == "bf16",
        deepspeed=copy.deepcopy(_ZERO_3) if is_sharded else None,
        use_liger_kernel=uses_liger,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        logging_first_step=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _collate(model: Any, samples: Sequence[Sample], system: str, device: torch.device) -> dict[str, Any]:
    """Returns a padded micro-batch, as a processor would give it."""
    tensors = pad(samples)
    tensors["attention_mask"] = pad_sequence(
        [torch.ones_like(s.input_ids) for s in samples], batch_first=True
    )
    if "pixel_values" in tensors:
        tensors["mm_token_type_ids"] = (tensors["input_ids"] == model.config.image_token_id).long()
    batch: dict[str, Any] = {
        key: t.pin_memory() if device.type == "cuda" else t for key, t in tensors.items()
    }
    if system == "liger":
        batch["chunk_mem_const"] = liger.loss_chunking(
            tensors["labels"].numel(), spec_of(model).head_of(model).weight
        )
    return batch | {"use_cache": False}
