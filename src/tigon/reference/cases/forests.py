"""Sequences that share prefixes, for the test cases of the mixers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tigon import ops


def sharing(lengths: Sequence[int], prefixes: Sequence[int]) -> ops.Boundaries:
    """With `prefixes`, each sequence shares the rows of that many first tokens with the one before it."""
    boundaries = ops.Boundaries.from_lengths(lengths)
    if not prefixes:
        return boundaries
    rows, count = [torch.empty(0, dtype=torch.int32)], 0
    for length, prefix in zip(lengths, prefixes, strict=True):
        rows.append(torch.cat([rows[-1][:prefix], count + torch.arange(length - prefix, dtype=torch.int32)]))
        count += length - prefix
    return replace(boundaries, forest=ops.Forest.of(torch.cat(rows), boundaries.cu_seqlens))


def on_tokens(mix: Callable[..., Tensor], boundaries: ops.Boundaries, *inputs: Tensor) -> Tensor:
    """Runs a mixer on whole sequences, and returns the result of each row's first token."""
    if (forest := boundaries.forest) is None:
        return mix(*inputs)
    return mix(*(each[forest.row_of_token] for each in inputs))[forest.first_tokens.index]
