"""What a run says before its first step, so that nothing about it is silent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedConfig

from tigon.data.dataset import ChatDataset
from tigon.data.images import ImageEncoder
from tigon.data.order import SampleOrder
from tigon.models.adapters import plain_name
from tigon.train.checkpoint import Checkpoint
from tigon.train.config import TrainConfig
from tigon.train.groups import idle_parts
from tigon.train.idle_settings import idle_settings
from tigon.train.schedule import Schedule
from tigon.train.step import TrainingStep
from tigon.train.throughput import BatchCounts

_PRECISIONS = {
    "fp32": "fp32 (bf16: true is much faster on a GPU)",
    "bf16": "bf16 with fp32 master weights",
    "pure_bf16": "pure bf16 with stochastic rounding",
}


@dataclass(frozen=True)
class Briefing:
    console: Console
    config: TrainConfig
    device: torch.device

    def settings(
        self, no_effect: Mapping[str, str], model_config: PreTrainedConfig, images: ImageEncoder | None
    ) -> None:
        has_experts = bool(getattr(model_config.get_text_config(), "num_experts", 0))
        idle = idle_settings(
            self.config,
            multimodal=images is not None,
            has_experts=has_experts,
            on_gpu=self.device.type == "cuda",
        )
        keys_by_reason = defaultdict(list)
        for key, reason in {**no_effect, **idle}.items():
            keys_by_reason[reason].append(key)
        self._section("No effect", (f"{', '.join(keys)}: {why}" for why, keys in keys_by_reason.items()))

        if images is not None and images.max_pixels < (floor := images.processor.size["shortest_edge"]):
            note = (
                f"image_max_pixels: images shrink to {images.max_pixels} pixels, but the model's processor "
                f"then enlarges them to its own minimum, {floor} (shortest_edge in preprocessor_config.json)"
            )
            self._section("Translated", [note])

    def data(self, dataset: ChatDataset, order: SampleOrder, schedule: Schedule) -> None:
        self._section("Data", dataset.summaries)
        steps = (
            f"{schedule.total_steps:,} steps ({order.steps_per_epoch:,} an epoch), each "
            f"{order.accumulation_steps} x {order.micro_batch_size} samples without padding"
        )
        rate = (
            f"learning rate {schedule.learning_rate:g}, {self.config.lr_scheduler_type}, "
            f"{schedule.warmup_steps:,} warm-up steps"
        )
        self._section("Schedule", [steps, rate, "the loss is the mean over a step's reply tokens"])

    def model(self, step: TrainingStep, checkpoint: Checkpoint) -> None:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        form = (
            "as a PEFT adapter" if step.adapters else f"in the source's layout and dtype ({checkpoint.dtype})"
        )
        lines = [
            f"{self.config.model_name_or_path} ({step.model.config.model_type}) on {name}",
            _PRECISIONS[self.config.step_precision],
            f"to be saved in {self.config.output_dir}, {form}",
        ]
        state = {plain_name(name): tensor for name, tensor in step.model.state_dict().items()}
        if unused := sorted(checkpoint.tensors.keys() - checkpoint.places(state).keys()):
            fate = "" if step.adapters else " and are saved untrained"
            lines.append(f"{len(unused)} stored tensors are not in the model{fate}: {unused[0]}...")
        if checkpoint.misread_by_transformers(state):
            lines.append(
                "the experts are square and stored transposed: transformers 5, which goes by shape, "
                "misreads this checkpoint and will misread the trained one"
            )
        self._section("Model", lines)
        graphs = ["small micro-batches replay from CUDA graphs"] if step.graphs else []
        self._section("Kernels", [*str(step.report).splitlines(), *graphs])
        notes = [*(step.adapters.notes if step.adapters else ()), *idle_parts(step.groups, step.settings)]
        self._section("Parameters", [*step.groups, *notes])

    def memory(self, step: TrainingStep, largest: BatchCounts) -> None:
        plan = step.plan(largest)
        lines = [f"in the largest possible micro-batch, of {sum(largest.sample_lengths):,} tokens, {plan}"]
        if self.device.type == "cuda":
            needed, room = plan.needed_bytes / 2**30, max(0, step.room) / 2**30
            lines.append(
                f"it is predicted to need {needed:.1f} GiB, and weights and optimizer leave {room:.1f}"
                + ("" if plan.fits else ", so it may not fit")
            )
        if step.offloads_optimizer:
            lines.append("the optimizer's state is in host memory")
        self._section("Memory", lines)

    def _section(self, title: str, lines: Iterable[object]) -> None:
        if body := "".join(f"\n  {line}" for line in lines):
            self.console.print(Text.assemble((title, "bold"), body))
