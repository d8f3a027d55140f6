"""Full DPO beside TRL's, on the same weights and pairs: `python -m tigon.bench.preferences`."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TrainerCallback

from tigon.bench.architectures import LLAMA_3_2_1B, Architecture
from tigon.bench.weights import random_model
from tigon.bench.workloads import SEED, WARM_UP_STEPS
from tigon.config.step_settings import Preference, StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.batch import IGNORED_LABEL, Sample, pack_samples
from tigon.runtime.timing import Moment, peak_memory_gib, release_memory, require_gpu, reset_peak_memory

Pair = dict[str, list[int]]
_SIDES = ("chosen_ids", "rejected_ids")


class Figures(NamedTuple):
    tokens_per_second: float
    peak_memory_gib: float | None
    grad_norm: float  # Of the first step, whose loss is ln 2 in any system.


def draw_pairs(vocabulary: int, count: int = 4, prompt: int = 256, reply: int = 768) -> list[Pair]:
    """All of one length, so that padding costs TRL nothing."""
    ids = partial(torch.randint, 1, vocabulary, generator=torch.Generator().manual_seed(SEED))
    lengths = {"prompt_ids": prompt} | dict.fromkeys(_SIDES, reply)
    return [{name: ids((length,)).tolist() for name, length in lengths.items()} for _ in range(count)]


def compare(
    architecture: Architecture, pairs: Sequence[Pair], device: torch.device, steps: int = 5
) -> Iterator[tuple[str, Figures]]:
    tokens = sum(len(pair["prompt_ids"] + pair[side]) for pair in pairs for side in _SIDES)
    systems: dict[str, Callable[..., tuple[list[Moment], float]]] = {
        "Tigon": _ours,
        "Tigon, recompute: layer": partial(_ours, recompute="layer"),
        "and offload: optimizer": partial(_ours, recompute="layer", offload="optimizer"),
        "TRL": partial(_trl, gradient_checkpointing=False),
        "TRL with checkpointing": partial(_trl, gradient_checkpointing=True),
    }
    for name, system in systems.items():
        release_memory(device)
        reset_peak_memory(device)
        moments, norm = system(architecture, pairs, device, WARM_UP_STEPS + steps)
        seconds = [start.seconds_until(end) for start, end in pairwise(moments[WARM_UP_STEPS - 1 :])]
        yield name, Figures(tokens / statistics.median(seconds), peak_memory_gib(device), norm)


def _ours(
    architecture: Architecture, pairs: Sequence[Pair], device: torch.device, steps: int, **options: Any
) -> tuple[list[Moment], float]:
    model = random_model(architecture, device)
    step = TrainingStep(
        model, StepSettings(preference=Preference(), precision="pure_bf16", **options), device
    )
    samples = [
        Sample(
            torch.tensor(pair["prompt_ids"] + pair[side]),
            torch.tensor([IGNORED_LABEL] * len(pair["prompt_ids"]) + pair[side]),
        )
        for pair in pairs
        for side in _SIDES
    ]
    done = [
        (step.run([pack_samples(samples, model.config)], waits_for_update=False), Moment(device))
        for _ in range(steps)
    ]
    step.wait_for_update()
    return [moment for _, moment in done], done[0][0].grad_norm.item()


def _trl(
    architecture: Architecture, pairs: Sequence[Pair], device: torch.device, steps: int, **options: Any
) -> tuple[list[Moment], float]:
    import datasets
    import trl

    moments = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            moments.append(Moment(device))

    class OnTokens(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    padding = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = OnTokens(
            random_model(architecture, device),
            random_model(architecture, device),
            args=trl.DPOConfig(
                folder,
                per_device_train_batch_size=len(pairs),
                max_steps=steps,
                max_length=None,
                bf16=False,  # The weights are bf16 already, and autocast would only add fp32 copies.
                use_cpu=device.type == "cpu",
                logging_first_step=True,
                logging_steps=steps,
                save_strategy="no",
                disable_tqdm=True,
                **options,
            ),
            train_dataset=datasets.Dataset.from_list(list(pairs)),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=padding, pad_token="<pad>", eos_token="<pad>"
            ),
            callbacks=[Clock()],
        )
        trainer.train()
    return moments, trainer.state.log_history[0]["grad_norm"]


if __name__ == "__main__":
    for name, figures in compare(LLAMA_3_2_1B, draw_pairs(LLAMA_3_2_1B["vocab_size"]), require_gpu()):
        print(
            f"{name:26}{figures.tokens_per_second:8,.0f} tokens/s{figures.peak_memory_gib:6.1f} GiB"
            f"  first gradient norm {figures.grad_norm:.3f}"
        )
