"""Trains a dense model and an MoE from scratch, in bf16 and in FP8, and compares their held-out losses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import AutoModelForCausalLM

from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.results import OURS, Measurement, Metrics
from tigon.bench.weights import model_config
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.models.architectures import Architecture
from tigon.models.batch import PackedBatch, Sample, pack_samples
from tigon.models.families import spec_of

VOCABULARY = 8192
SAMPLE_TOKENS = 512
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
_STEPS = 800


@dataclass(frozen=True)
class Experiment:
    """A training text and a held-out text, and the number of steps to train for."""

    training: Tensor  # [samples, tokens]
    held_out: Tensor
    steps: int
    samples: int = 16  # This many samples make a step.

    def run(self, architecture: Architecture, fp8: bool, seed: int, device: torch.device) -> Metrics:
        """Trains a new model. The seed decides its weights and the samples' order, whatever the precision."""
        torch.manual_seed(seed)
        config = model_config(architecture)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        balance = 0.01 if spec_of(config).has_experts else 0.0
        settings = StepSettings(
            fp8=fp8, learning_rate=6e-4, adam_beta2=0.95, weight_decay=0.1, moe_aux_loss_coef=balance
        )
        # Without a largest micro-batch, the step keeps FP8 even where bf16 would be faster.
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
    """Cuts both texts into samples of `length` tokens, under a byte-level BPE learnt from the first."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(training.splitlines(keepends=True), trainer)

    def samples(text: str) -> Tensor:
        lines = tokenizer.encode_batch(text.splitlines(keepends=True))
        ids = torch.tensor([token for line in lines for token in line.ids])
        if len(ids) < length:
            raise TigonError(f"A text has {len(ids)} tokens, but a sample takes {length}.")
        return ids[: len(ids) // length * length].view(-1, length)

    return [samples(training), samples(held_out)]


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    assert options.text and options.held_out
    training, held_out = tokenized(_read_text(options.text), _read_text(options.held_out), SAMPLE_TOKENS)
    experiment = Experiment(training, held_out, options.steps or _STEPS)
    for name, architecture in MODELS.items():
        for seed in options.seed or range(3):
            for precision in ("bf16", "fp8"):
                train = partial(experiment.run, architecture, precision == "fp8", seed, device)
                yield attempt("convergence", OURS, device, train, model=name, precision=precision, seed=seed)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise TigonError(f"{path} is not text in UTF-8: {error}") from None
