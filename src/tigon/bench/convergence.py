"""Trains a dense model and an MoE from scratch, in bf16 and in FP8: `python -m tigon.bench.convergence`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import AutoModelForCausalLM

from tigon.bench.architectures import Architecture
from tigon.bench.weights import model_config
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.batch import PackedBatch, Sample, pack_samples
from tigon.runtime.timing import device_name, require_gpu

VOCABULARY = 8192
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
MODELS: dict[str, Architecture] = {
    "dense": _SIZES | {"model_type": "qwen3", "intermediate_size": 2048},
    "moe": _SIZES
    | {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
}
_WARM_UP_SHARE = 0.1
_LAST_STEPS = 50


@dataclass(frozen=True)
class Course:
    training: Tensor  # [samples, tokens]
    held_out: Tensor
    steps: int
    samples: int = 16  # in a step

    def run(self, architecture: Architecture, fp8: bool, seed: int, device: torch.device) -> dict[str, Any]:
        """The seed decides the first weights and the order of the samples, whatever the precision."""
        torch.manual_seed(seed)
        config = model_config(architecture)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        balance = 0.01 if "num_experts" in architecture else 0.0
        settings = StepSettings(
            fp8=fp8, learning_rate=6e-4, adam_beta2=0.95, weight_decay=0.1, moe_aux_loss_coef=balance
        )
        step = TrainingStep(model, settings, device)
        losses = []
        for done, rows in enumerate(self._order(seed)):
            rate = min(
                (done + 1) / (_WARM_UP_SHARE * self.steps), (1 - done / self.steps) / (1 - _WARM_UP_SHARE)
            )
            losses.append(step.run([step.pinned(_batch(self.training[rows], config))], rate).loss)
        held_out = step.evaluate([_batch(rows, config)] for rows in self.held_out.split(self.samples))
        return {
            "training_loss": torch.stack(losses[-_LAST_STEPS:]).mean().item(),
            "held_out_loss": held_out["eval_loss"],
        }

    def _order(self, seed: int) -> Iterator[Tensor]:
        generator, count = torch.Generator().manual_seed(seed), len(self.training)
        epochs = -(-self.steps * self.samples // count)
        order = torch.cat([torch.randperm(count, generator=generator) for _ in range(epochs)])
        yield from order.split(self.samples)[: self.steps]


def _batch(rows: Tensor, config: Any) -> PackedBatch:
    return pack_samples([Sample(ids, ids) for ids in rows], config)


def tokenized(training: str, held_out: str, length: int, vocabulary: int = VOCABULARY) -> list[Tensor]:
    """Each as samples of that length, under a byte-level BPE that is learnt from the first."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(training.splitlines(keepends=True), trainer)

    def samples(text: str) -> Tensor:
        lines = tokenizer.encode_batch(text.splitlines(keepends=True))
        ids = torch.tensor([token for line in lines for token in line.ids])
        if len(ids) < length:
            raise typer.BadParameter(f"A text has {len(ids)} tokens, but a sample takes {length}.")
        return ids[: len(ids) // length * length].view(-1, length)

    return [samples(training), samples(held_out)]


def _main(
    training: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A text file.")],
    held_out: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    steps: Annotated[int, typer.Option(min=1, help="Of 16 samples of 512 tokens.")] = 800,
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable. By default 0, 1 and 2.")] = None,
) -> None:
    device = require_gpu()
    texts = (path.read_text(encoding="utf-8") for path in (training, held_out))
    first, second = tokenized(next(texts), next(texts), 512)
    course = Course(first, second, steps)
    for name, architecture in MODELS.items():
        for each in seed or range(3):
            for fp8 in (False, True):
                run = {"model": name, "precision": "fp8" if fp8 else "bf16", "seed": each}
                figures = course.run(architecture, fp8, each, device)
                print(json.dumps(run | figures | {"gpu": device_name(device)}), flush=True)


if __name__ == "__main__":
    typer.run(_main)
