"""The summary that a run prints before its first step: data, schedule, plan, model, kernels and memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedConfig

from tigon.checkpoint.reader import Checkpoint
from tigon.config.schema import TrainConfig
from tigon.config.unused_settings import find_unused_settings
from tigon.data.batching.order import StepOrder
from tigon.data.batching.windows import InMemoryEpochs
from tigon.data.datasets import TrainingData
from tigon.data.form import DataForm
from tigon.engine.step import TrainingStep
from tigon.finetune.param_groups import untrained_component_notes
from tigon.metrics.flops import BatchCounts
from tigon.models.families import spec_of
from tigon.models.patch.adapters import is_lora, plain_name
from tigon.models.patch.report import STOCK_DECODING
from tigon.models.quantized import bits_of
from tigon.objectives.registry import objective_of
from tigon.optim.schedule import Schedule
from tigon.plan.candidates import describe
from tigon.plan.cluster import GIB
from tigon.plan.resolve import Resolved

_PRECISIONS = {
    "fp32": "fp32 (bf16: true is much faster on a GPU)",
    "bf16": "bf16 with fp32 master weights",
    "pure_bf16": "pure bf16 with stochastic rounding",
}


@dataclass(frozen=True)
class RunSummary:
    """Prints the summary one section at a time, as set-up reaches each subject."""

    console: Console
    config: TrainConfig
    device: torch.device
    trains: bool = True  # If false, only the sections that bear on an evaluation are printed.

    def settings(
        self, no_effect: Mapping[str, str], model_config: PreTrainedConfig, notes: Iterable[str]
    ) -> None:
        """Prints the keys that have no effect in this run, and notes on the others."""
        unused = find_unused_settings(
            self.config,
            multimodal=spec_of(model_config).multimodal,
            has_experts=bool(spec_of(model_config).dims(model_config).experts),
            on_gpu=self.device.type == "cuda",
        )
        if translation := self.config.translation:
            self._section(f"Translated from {translation.dialect}", translation.lines)
        keys_by_reason = defaultdict(list)
        for key, reason in {**no_effect, **unused}.items():
            keys_by_reason[reason].append(key)
        self._section("No effect", (f"{', '.join(keys)}: {why}" for why, keys in keys_by_reason.items()))
        self._section("Notes", notes)

    def data(self, data: TrainingData) -> None:
        """Prints what the data holds, and how full its packed rows are."""
        lines = [*data.notes, *data.training.stats.lines()]
        if objective_of(self.config).packs(self.config):
            tokens = sum(entry.tokens for unit in data.training.checked for entry in unit)
            rows = len(data.training.checked)
            lines.append(f"packed into {rows:,} rows, {tokens / (rows * self.config.cutoff_len):.1%} full")
        self._section("Data", lines)
        self._section("Evaluation data", data.evaluation.stats.lines() if data.evaluation else ())

    def schedule(self, order: StepOrder, schedule: Schedule) -> None:
        """Prints the number and size of the steps, and the learning rate."""
        config, objective = self.config, objective_of(self.config)
        about = "" if isinstance(order.epochs, InMemoryEpochs) else "about "
        epoch = f" ({about}{order.steps_per_epoch:,} an epoch)" if order.steps_per_epoch else ""
        counted = "packed rows" if objective.packs(config) else "samples without padding"
        if objective.data_form is DataForm.PAIR:
            counted = "pairs"
        size = f"{order.accumulation_steps} x {order.micro_batch_size} {counted}"
        if objective.rolls_out:
            updates = config.num_mini_batches * config.num_iterations
            size = (
                f"{order.accumulation_steps} prompts x {config.num_generations} completions of up to "
                f"{config.max_new_tokens:,} tokens, and {updates} update{'s' * (updates > 1)} on them"
            )
        steps = f"{schedule.total_steps:,} steps{epoch}, each {size}"
        rate = (
            f"learning rate {schedule.learning_rate:g}, {config.lr_scheduler_type}, "
            f"{schedule.warmup_steps:,} warm-up steps"
        )
        self._section("Schedule", [steps, rate])
        is_for_another_trainer = config.translation and config.translation.dialect != "LLaMA-Factory"
        if not (objective.rolls_out or is_for_another_trainer):
            self._section("Unlike LLaMA-Factory", _differences(config, order))

    def layout(self, resolved: Resolved, layers: int) -> None:
        """Prints the parallel layout and the planner's predictions."""
        layout = resolved.layout
        self._section("Layout", describe(layout, self.config, layers) if layout.ranks > 1 else ())
        gpus = torch.cuda.device_count() if self.device.type == "cuda" and layout.ranks == 1 else 1
        idle = [f"this process uses one of {gpus} GPUs; start it with torchrun to use all"] * (gpus > 1)
        self._section("Plan", [*_plan(resolved), *idle])

    def model(self, step: TrainingStep, checkpoint: Checkpoint, notes_on_weights: Iterable[str]) -> None:
        """Prints the model, the kernels that it runs on, and which of its parameters train."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        form = (
            "as a PEFT adapter" if step.adapters else f"in the source's layout and dtype ({checkpoint.dtype})"
        )
        lines = [
            f"{self.config.model_name_or_path} ({step.model.config.model_type}) on {name}",
            _PRECISIONS[self.config.step_precision]
            + f", and GEMMs in {step.settings.fp8_recipe.upper()}" * step.settings.fp8,
            f"to be saved in {self.config.output_dir}, {form}",
            *notes_on_weights,
        ]
        state = {plain_name(name): shard for name, shard in step.shards().items()}
        if unused := sorted(checkpoint.tensors.keys() - checkpoint.stored_shards(state).keys()):
            fate = "" if step.adapters else " and are saved untrained"
            lines.append(f"{len(unused)} stored tensors are not in the model{fate}: {unused[0]}...")
        if checkpoint.misread_by_transformers(state):
            lines.append(
                "the experts are square and stored transposed: transformers 5, which goes by shape, "
                "misreads this checkpoint and will misread the trained one"
            )
        self._section("Model", lines)
        kernel_notes = ["small micro-batches replay from CUDA graphs"] if step.memory.graphs else []
        if step.objective.needs_log_probs and is_lora(spec_of(step.model).head_of(step.model)):
            kernel_notes.append("the head has an adapter, so under this loss its logits are computed in full")
        if self.config.generates:
            kernel_notes.append("completions come from Tigon's own decoder, on the weights that train")
        self._section("Kernels", [*str(step.report).replace(STOCK_DECODING, "").splitlines(), *kernel_notes])
        notes = [*(step.adapters.notes if step.adapters else ()), *untrained_component_notes(step.groups)]
        if quantized := sum(s.shape.numel() for n, s in step.shards().items() if _is_quantized(step, n)):
            notes.append(f"{quantized:,} frozen parameters are held in {self.config.quantization_bit} bits")
        self._section("Parameters", [*step.groups, *notes])

    def memory(self, step: TrainingStep, largest: BatchCounts) -> None:
        """Prints how the largest micro-batch is planned to fit in memory."""
        plan = step.plan(largest)
        lines = [f"in the largest possible micro-batch, of {sum(largest.sample_lengths):,} tokens, {plan}"]
        if self.device.type == "cuda":
            needed, budget = plan.needed_bytes / 2**30, max(0, step.memory.budget) / 2**30
            lines.append(
                f"it is predicted to need {needed:.1f} GiB, and weights and optimizer leave {budget:.1f}"
                + ("" if plan.fits else ", so it may not fit")
            )
        if step.settings.fp8:
            lines.append(str(step.memory.fp8_cache))
        if step.offloads_optimizer:
            lines.append("the optimizer's state is in host memory")
        if step.mesh.layout.shard > 1:
            lines.append(str(step.memory.gather_policy))
        self._section("Memory", lines)

    def _section(self, title: str, lines: Iterable[object]) -> None:
        if not (self.trains or title in ("Notes", "Evaluation data")):
            return
        if body := "".join(f"\n  {line}" for line in lines):
            self.console.print(Text.assemble((title, "bold"), body))


def _is_quantized(step: TrainingStep, name: str) -> bool:
    return bool(step.adapters and bits_of(step.model.get_parameter(name)))


def _plan(resolved: Resolved) -> Iterator[str]:
    config, batch, choice = resolved.config, resolved.batch, resolved.choice
    size = resolved.micro_batch_size
    is_auto = config.micro_batch_size == "auto"
    if is_auto and objective_of(config).rolls_out:
        yield f"micro_batch_size: auto, the tokens of {size} completions at their longest"
    elif is_auto and size != batch.requested:
        yield (
            f"micro_batch_size: {size} (auto), in place of {batch.requested}; "
            f"a step keeps its {batch.global_batch:,}"
        )
    if choice is None:
        return
    if choice.offloads_optimizer and config.offload == "auto":
        yield "offload: optimizer (auto)"
    speed = f"{choice.step_seconds:,.3f} s a step, {choice.tokens_per_second_per_gpu:,.0f} tokens/s a GPU"
    yield f"predicted: {speed}, {choice.peak_bytes / GIB:.1f} GiB"
    if bubble := choice.seconds["bubble"] / choice.step_seconds:
        yield f"pipeline stages are predicted to idle {bubble:.0%} of a step; a larger step lowers that"
    if not choice.fits:
        yield f"it lacks {choice.missing_bytes / GIB:.1f} GiB even so; tigon plan says what would fit"


def _differences(config: TrainConfig, order: StepOrder) -> Iterator[str]:
    """Yields the differences from LLaMA-Factory that change this run's numbers."""
    objective = objective_of(config)
    reads_documents = objective.data_form is DataForm.DOCUMENT
    if objective.packs(config):
        if not config.neat_packing:
            yield "packed samples never see each other"
        yield "rows are packed over more samples at once and fuller, so an epoch has other steps"
    if reads_documents:
        is_exact = isinstance(order.epochs, InMemoryEpochs) or config.max_steps > 0
        caveat = "" if is_exact else ", though the run's length is an estimate"
        yield f"long documents are split, and a whole epoch drops no token{caveat}"
    if order.accumulation_steps > 1 and objective.averages_over_tokens:
        yield "the loss is the mean over all a step's labelled tokens, not a mean of its micro-batches' means"
    if config.template is None and not reads_documents:
        yield "with no `template`, chats take the model's own form, and prompts are never shortened"
