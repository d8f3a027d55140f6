"""Holds a wide model's loss and gradients in 16 bits to stock transformers' own error."""

from dataclasses import replace
from functools import cache

import torch

from support.bounds import assert_as_accurate
from support.chats import long_chats
from support.families import HYBRID
from support.reference import run_stock_wide, wide_baseline, wide_reference

# These have one value a head, and two heads outweigh the rest, so one batch's ratio of errors is mostly luck.
_PER_HEAD = ("A_log", "dt_bias")
# Sized by resampling 160 batches, in which that ratio is 0.8 as for every other tensor. With 16, a correct
# gradient fails less than once in 10,000 draws, and one with twice stock's error passes 3 times in 100.
_BATCHES = 16


def assert_trains_as_accurately(train, family, dtype, *, autocast=False):
    """`train` takes chats, and gives the loss and gradients of a new `wide_model`."""
    further = range(1, _BATCHES if family in HYBRID else 1)

    def pooled_stock(first, *precision):
        rest = [_stock_per_head(family, dtype, batch, *precision) for batch in further]
        return replace(first, gradients=_pooled(first.gradients, rest))

    loss, gradients = train(long_chats(family))
    gradients = _pooled(gradients, [_per_head(train(long_chats(family, batch))[1]) for batch in further])
    baseline = pooled_stock(wide_baseline(family, dtype, autocast), dtype, autocast)
    reference = pooled_stock(wide_reference(family, dtype), torch.float64, False)
    assert_as_accurate(loss, gradients, baseline, reference)


def _per_head(gradients):
    return {name: gradient.clone() for name, gradient in gradients.items() if name.endswith(_PER_HEAD)}


@cache
def _stock_per_head(family, dtype, batch, computed_in, autocast):
    return _per_head(run_stock_wide(family, dtype, computed_in, autocast, batch).gradients)


def _pooled(first, rest):
    return first | {
        name: torch.stack([gradient, *(each[name] for each in rest)])
        for name, gradient in _per_head(first).items()
    }
