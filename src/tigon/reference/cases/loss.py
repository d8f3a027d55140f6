"""The loss and log-probabilities: random inputs, the call to Tigon and the plain call."""

from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.reference import plain
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import adapter_of, lora_factors, normal


def random_labels(tokens: int, vocabulary: int, ignored: float = 0.0) -> Tensor:
    """Returns random labels, among them the first and the last token of the vocabulary."""
    labels = torch.randint(vocabulary, (tokens,))
    labels[:1], labels[-1:] = 0, vocabulary - 1
    labels[1:-1][torch.rand(max(tokens - 2, 0)) < ignored] = -100
    return labels


def head_inputs(
    device: torch.device, dtype: torch.dtype, tokens: int, width: int, vocabulary: int
) -> Tensors:
    return {
        "hidden": normal(device, dtype, tokens, width),
        "weight": normal(device, dtype, vocabulary, width, scale=2 * width**-0.5),
    }


def loss_case(
    device: torch.device,
    dtype: torch.dtype,
    labels: Tensor,
    width: int,
    vocabulary: int,
    *,
    chunk_rows: int | None = None,
    rank: int = 0,
    **options: Any,
) -> Case:
    targets, labels = ops.select_targets(labels, vocabulary).to(device), labels.to(device)

    def ours(hidden: Tensor, weight: Tensor, **factors: Tensor) -> Tensors:
        extra: dict[str, Any] = {"adapter": adapter_of(factors, 0), "chunk_rows": chunk_rows}
        return {"loss": ops.linear_cross_entropy(hidden, weight, targets, **extra, **options).loss}

    def reference(hidden: Tensor, weight: Tensor, **factors: Tensor) -> Tensors:
        return {
            "loss": plain.cross_entropy(hidden, weight, labels, adapter=adapter_of(factors, 0), **options)
        }

    inputs = head_inputs(device, dtype, len(labels), width, vocabulary)
    return Case(
        ours, reference, inputs | lora_factors(device, dtype, 0, width, vocabulary, rank), ("weight",)
    )


def log_probs_case(
    device: torch.device,
    dtype: torch.dtype,
    labels: Tensor,
    width: int,
    vocabulary: int,
    *,
    temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> Case:
    targets, labels = ops.select_targets(labels, vocabulary).to(device), labels.to(device)

    def ours(hidden: Tensor, weight: Tensor) -> Tensors:
        results = ops.linear_log_probs(
            hidden, weight, targets, temperature=temperature, chunk_rows=chunk_rows
        )
        return results._asdict()

    def reference(hidden: Tensor, weight: Tensor) -> Tensors:
        results = plain.log_probs(hidden, weight, labels, temperature)
        return dict(zip(("log_probs", "entropy"), results, strict=True))

    return Case(ours, reference, head_inputs(device, dtype, len(labels), width, vocabulary), ("weight",))
