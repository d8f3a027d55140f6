"""Linear + cross-entropy, forward and backward, against the three GEMMs that it cannot avoid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from tigon import ops
from tigon.bench import liger
from tigon.bench.operators.problem import (
    BF16_BYTES,
    Call,
    Implementation,
    Problem,
    forward_and_backward,
    normal,
)
from tigon.bench.results import OURS

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def problems(device: torch.device) -> Iterator[Problem]:
    for tokens in (256, 512, 2048, 8192, 32768):
        yield problem(tokens, width=2048, vocabulary=151936, device=device)


def problem(tokens: int, width: int, vocabulary: int, device: torch.device) -> Problem:
    def inputs() -> tuple[torch.Tensor, torch.Tensor]:
        return normal(tokens, width, device=device), normal(vocabulary, width, device=device, std=0.02)

    def set_up(make_loss: Callable[[torch.Tensor], Loss]) -> Call:
        return forward_and_backward(make_loss(torch.randint(vocabulary, (tokens,))), inputs(), None)

    def ours(labels: torch.Tensor) -> Loss:
        targets = ops.select_targets(labels, vocabulary).to(device)
        return lambda hidden, head: ops.linear_cross_entropy(hidden, head, targets).loss

    def plain(labels: torch.Tensor) -> Loss:
        return partial(_plain_loss, labels=labels.to(device))

    def compiled(labels: torch.Tensor) -> Loss:
        return partial(torch.compile(_plain_loss, dynamic=False), labels=labels.to(device))

    def fused_by_liger(labels: torch.Tensor) -> Loss:
        fused = liger.load("transformers.functional").liger_fused_linear_cross_entropy
        labels = labels.to(device)
        return lambda hidden, head: fused(
            hidden, head, labels, reduction="sum", chunk_mem_const=liger.loss_chunking(tokens, head)
        )

    return Problem(
        "loss",
        f"{tokens:,} tokens, {width:,} x {vocabulary:,}",
        [
            Implementation(OURS, partial(set_up, ours)),
            Implementation("three bare GEMMs", lambda: partial(_bare_gemms, *inputs())),
            Implementation("torch", partial(set_up, plain)),
            Implementation("liger", partial(set_up, fused_by_liger), peer=True),
            Implementation("torch.compile", partial(set_up, compiled), peer=True),
        ],
        input_bytes=(tokens + vocabulary) * width * BF16_BYTES,
        flops=3 * 2 * tokens * width * vocabulary,
    )


def _plain_loss(hidden: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), labels, reduction="sum")


def _bare_gemms(hidden: torch.Tensor, head: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = hidden @ head.T
    return logits @ head, logits.T @ hidden
