"""DPO steps, beside TRL's on the same weights and pairs."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TrainerCallback

from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.packed_steps import TIMED_STEPS, step_metrics, time_samples
from tigon.bench.results import OURS, TRL, Measurement, Metrics
from tigon.bench.samples import SampleSource
from tigon.bench.weights import model_config, random_model
from tigon.bench.workloads import LORA_ON_ALL, PAGE_PROMPT, WARM_UP_STEPS, Turn
from tigon.config.step_settings import Lora, StepSettings
from tigon.errors import TigonError
from tigon.models.architectures import LLAMA_3_2_1B, QWEN3_VL_8B, Architecture
from tigon.models.batch import IGNORED_LABEL, Sample
from tigon.objectives.dpo import Dpo
from tigon.runtime.timing import Timestamp


@dataclass(frozen=True)
class DpoWorkload:
    """A step of `pairs` prompts, each with two replies of `reply` tokens. No sample needs padding."""

    architecture: Architecture
    prompt: Turn
    reply: int
    pairs: int
    pairs_per_micro_batch: int
    lora: Lora | None = None
    # Tigon is timed once with each of these changes to its step's settings.
    variants: Sequence[Mapping[str, Any]] = ({},)

    @property
    def tokens(self) -> int:
        return 2 * self.pairs * (self.prompt.tokens + self.reply)

    def draw_samples(self) -> list[Sample]:
        """Returns a step's samples, in which each chosen one precedes its rejected one."""
        source = SampleSource(model_config(self.architecture))
        return [sample for _ in range(self.pairs) for sample in source.draw_pair(self.prompt, self.reply)]


DPO_WORKLOADS = {
    "dpo": DpoWorkload(
        LLAMA_3_2_1B,
        Turn(None, prompt=256, answer=0),
        reply=768,
        pairs=4,
        pairs_per_micro_batch=4,
        variants=({}, {"recompute": "layer"}, {"recompute": "layer", "offload": "optimizer"}),
    ),
    "dpo-page": DpoWorkload(
        QWEN3_VL_8B,
        PAGE_PROMPT,
        reply=128,
        pairs=8,
        pairs_per_micro_batch=2,
        lora=LORA_ON_ALL,
        variants=({}, {"share_prefixes": False}),
    ),
}


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    steps, systems = WARM_UP_STEPS + (options.steps or TIMED_STEPS), options.systems_among((OURS, TRL))
    for name in names:
        workload = DPO_WORKLOADS[name]
        for changes in workload.variants if OURS in systems else ():
            setting = ", ".join(f"{key}: {value}" for key, value in changes.items()) or None
            measure = partial(_measure_tigon, workload, device, steps, changes)
            yield attempt(name, OURS, device, measure, setting=setting)
        for checkpointing in (False, True) if TRL in systems else ():
            measure = partial(_measure_trl, workload, device, steps, checkpointing)
            yield attempt(
                name, TRL, device, measure, setting="gradient checkpointing" if checkpointing else None
            )


def _measure_tigon(
    workload: DpoWorkload, device: torch.device, steps: int, changes: Mapping[str, Any]
) -> Metrics:
    settings = StepSettings(method=workload.lora, objective=Dpo(), precision="pure_bf16", **changes)
    size = 2 * workload.pairs_per_micro_batch
    return time_samples(workload.architecture, settings, workload.draw_samples(), size, steps, device)


def _measure_trl(workload: DpoWorkload, device: torch.device, steps: int, checkpointing: bool) -> Metrics:
    if workload.prompt.image or workload.lora:
        raise TigonError("TRL is timed only on full tuning with text")
    import datasets
    import trl

    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(Timestamp(device))

    class PretokenizedTrainer(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    samples = workload.draw_samples()
    rows = [
        {
            "prompt_ids": chosen.input_ids[chosen.labels == IGNORED_LABEL].tolist(),
            "chosen_ids": chosen.input_ids[-workload.reply :].tolist(),
            "rejected_ids": rejected.input_ids[-workload.reply :].tolist(),
        }
        for chosen, rejected in zip(samples[::2], samples[1::2], strict=True)
    ]
    padding = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = PretokenizedTrainer(
            random_model(workload.architecture, device),
            random_model(workload.architecture, device),
            args=trl.DPOConfig(
                folder,
                per_device_train_batch_size=workload.pairs_per_micro_batch,
                gradient_accumulation_steps=workload.pairs // workload.pairs_per_micro_batch,
                gradient_checkpointing=checkpointing,
                max_steps=steps,
                max_length=None,
                bf16=False,  # The weights are bf16 already, and autocast would only add fp32 copies.
                use_cpu=device.type == "cpu",
                logging_first_step=True,
                logging_steps=steps,
                save_strategy="no",
                disable_tqdm=True,
            ),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=padding, pad_token="<pad>", eos_token="<pad>"
            ),
            callbacks=[Clock()],
        )
        trainer.train()
    seconds = [start.seconds_until(end) for start, end in pairwise(step_ends[WARM_UP_STEPS - 1 :])]
    return step_metrics(workload.tokens, seconds, trainer.state.log_history[0]["grad_norm"], device)
