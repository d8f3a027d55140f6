"""Checks of the operators whose results must be exact: token sorts, pixels and the dropout mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.experts import GROUP_ALIGNMENT
from tigon.ops.library import kernels
from tigon.reference.cases.experts import random_choices
from tigon.reference.compare import MeasuredError, count_wrong
from tigon.reference.poison import poisoned_memory


def _aligned(slots: list[int]) -> list[int]:
    return slots + [-1] * (-len(slots) % GROUP_ALIGNMENT)


def _padded(slots: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor([*slots, *[-1] * (len(like) - len(slots))])


def check_expert_sort(
    device: torch.device, tokens: int, total: int, top_k: int, first: int, count: int
) -> list[MeasuredError]:
    """Checks the sort on a rank that holds `count` of the `total` experts, from `first` on."""
    chosen = random_choices(tokens, total, top_k, skew=2.0)
    chosen[5::7] = -1
    with poisoned_memory():
        offsets, slot_of_pair, pair_of_slot, token_of_slot, by_size = kernels.sort_by_expert(
            chosen.to(device), first, count
        )
    pairs, ends = list[int](), [0]
    for expert in range(first, first + count):
        pairs += _aligned(torch.where(chosen.flatten() == expert)[0].tolist())
        ends.append(len(pairs))
    slots = {pair: slot for slot, pair in enumerate(pairs)}
    largest_first = sorted(range(count), key=lambda expert: ends[expert] - ends[expert + 1])
    expected_slots = torch.tensor([slots.get(pair, -1) for pair in range(chosen.numel())])
    return [
        count_wrong("offsets", offsets, torch.tensor(ends)),
        count_wrong("by_size", by_size, torch.tensor(largest_first)),
        count_wrong("pair_of_slot", pair_of_slot, _padded(pairs, pair_of_slot)),
        count_wrong("token_of_slot", token_of_slot, _padded(pairs, pair_of_slot) // top_k),
        count_wrong("slot_of_pair", slot_of_pair.flatten(), expected_slots),
    ]


def check_dispatch_layout(device: torch.device) -> list[MeasuredError]:
    """Checks the layout that csrc/kernels/dispatch_layout/dispatch_layout.h defines.

    One rank has more tokens that qualify for the fixed chunk than that chunk has slots.
    """
    tokens, top_k, experts, ranks, own_rank, fixed_slots, max_choices = 171, 3, 4, 4, 1, 64, 1
    chosen, weights = random_choices(tokens, experts * ranks, top_k, skew=2.0), torch.rand(tokens, top_k)
    with poisoned_memory():
        slots_of_token, token_of_slot, routing, remainder_counts = kernels.dispatch_layout(
            chosen.to(device), weights.to(device), 0, experts, ranks, own_rank, fixed_slots, max_choices
        )
    numbers = torch.stack([(chosen % experts + 1) * (chosen // experts == rank) for rank in range(ranks)])
    fixed, remainder = list[tuple[int, int]](), list[tuple[int, int]]()
    expected_counts = torch.zeros(ranks, 2)
    for rank in sorted(set(range(ranks)) - {own_rank}):
        counts = numbers[rank].count_nonzero(1)
        eligible = _aligned(torch.where((counts > 0) & (counts <= max_choices))[0].tolist())
        rest = eligible[fixed_slots:] + _aligned(torch.where(counts > max_choices)[0].tolist())
        fixed += [(token, rank) for token in (eligible + [-1] * fixed_slots)[:fixed_slots]]
        remainder += [(token, rank) for token in rest]
        expected_counts[rank] = torch.tensor(
            [len(rest), sum(int(counts[token]) for token in rest if token >= 0)]
        )
    sends = fixed + remainder
    expected_slots, expected_routing = (
        torch.full((tokens, ranks), -1),
        torch.zeros(len(token_of_slot), 2 * top_k),
    )
    for slot, (token, rank) in enumerate(sends):
        if token >= 0:
            expected_slots[token, rank] = slot
            expected_routing[slot] = torch.cat([weights[token], numbers[rank, token]])
    return [
        count_wrong("slots_of_token", slots_of_token, expected_slots),
        count_wrong("token_of_slot", token_of_slot, _padded([token for token, _ in sends], token_of_slot)),
        count_wrong("routing", routing, expected_routing),
        count_wrong("counts", remainder_counts, expected_counts),
    ]


def check_pixels(
    device: torch.device, dtype: torch.dtype, patch: int = 16, stored_frames: int = 1
) -> list[MeasuredError]:
    pixels = torch.randint(256, (37, 3, stored_frames, patch * patch), dtype=torch.uint8)
    means, deviations = torch.tensor([122.8, 116.7, 104.1]), torch.tensor([68.5, 66.6, 70.3])
    expected = ((pixels - means[:, None, None]) / deviations[:, None, None]).expand(-1, -1, 2, -1)
    with poisoned_memory():
        found = kernels.normalize_pixels(
            pixels.flatten(1).to(device), means.tolist(), deviations.tolist(), 2, patch, dtype
        )
    return [count_wrong("pixels", found, expected.flatten(1).to(dtype))]


def dropped_ones(device: torch.device, rate: float) -> Tensor:
    """Returns a 4,096 x 64 matrix of ones after LoRA's dropout."""
    eye = torch.eye(64, device=device)
    segment = ops.Segment(0 * eye, None, ops.Adapter(eye, eye, 1.0, rate))
    return ops.linear(torch.ones(4096, 64, device=device), [segment])


def check_dropout(device: torch.device) -> list[MeasuredError]:
    with poisoned_memory():
        kept = (dropped_ones(device, 0.25) * 0.75).cpu()
    # The fraction of a column that is kept has a standard deviation of 0.007.
    worst = float((kept.mean(0) - 0.75).abs().max().nan_to_num(torch.inf))
    return [
        count_wrong("mask", kept.round(decimals=4), (kept > 0.5).float()),
        MeasuredError("mask", "worst column's distance from the keep rate", worst, 0.04),
    ]
