"""The operators whose results must be exact: the sorts of tokens, pixels, and dropout's mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.experts import GROUP_ALIGNMENT
from tigon.ops.library import kernels
from tigon.reference.cases.experts import random_choices
from tigon.reference.compare import Gap, count_wrong
from tigon.reference.poison import poisoned_memory


def _aligned(slots: list[int]) -> list[int]:
    return slots + [-1] * (-len(slots) % GROUP_ALIGNMENT)


def _padded(slots: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor([*slots, *[-1] * (len(like) - len(slots))])


def dispatch_gaps(
    device: torch.device, tokens: int, total: int, top_k: int, first: int, count: int
) -> list[Gap]:
    """`count` of the `total` experts are here, from `first` on."""
    chosen = random_choices(tokens, total, top_k, skew=2.0)
    chosen[5::7] = -1
    with poisoned_memory():
        offsets, slot_of_pair, pair_of_slot, token_of_slot, by_size = kernels.dispatch(
            chosen.to(device), first, count
        )
    pairs, ends = list[int](), [0]
    for expert in range(first, first + count):
        pairs += _aligned(torch.where(chosen.flatten() == expert)[0].tolist())
        ends.append(len(pairs))
    slots = {pair: slot for slot, pair in enumerate(pairs)}
    largest_first = sorted(range(count), key=lambda expert: ends[expert] - ends[expert + 1])
    own_slots = torch.tensor([slots.get(pair, -1) for pair in range(chosen.numel())])
    return [
        count_wrong("offsets", offsets, torch.tensor(ends)),
        count_wrong("by_size", by_size, torch.tensor(largest_first)),
        count_wrong("pair_of_slot", pair_of_slot, _padded(pairs, pair_of_slot)),
        count_wrong("token_of_slot", token_of_slot, _padded(pairs, pair_of_slot) // top_k),
        count_wrong("slot_of_pair", slot_of_pair.flatten(), own_slots),
    ]


def address_gaps(device: torch.device) -> list[Gap]:
    """csrc/kernels/address/address.h has the definition. One peer's light visits overflow the first wave."""
    tokens, top_k, experts, peers, own, lead, light = 171, 3, 4, 4, 1, 64, 1
    chosen, weights = random_choices(tokens, experts * peers, top_k, skew=2.0), torch.rand(tokens, top_k)
    with poisoned_memory():
        seats, riders, tickets, tallies = kernels.address(
            chosen.to(device), weights.to(device), 0, experts, peers, own, lead, light
        )
    numbers = torch.stack([(chosen % experts + 1) * (chosen // experts == peer) for peer in range(peers)])
    first_wave, second_wave = list[tuple[int, int]](), list[tuple[int, int]]()
    waiting = torch.zeros(peers, 2)
    for peer in sorted(set(range(peers)) - {own}):
        counts = numbers[peer].count_nonzero(1)
        lights = _aligned(torch.where((counts > 0) & (counts <= light))[0].tolist())
        rest = lights[lead:] + _aligned(torch.where(counts > light)[0].tolist())
        first_wave += [(token, peer) for token in (lights + [-1] * lead)[:lead]]
        second_wave += [(token, peer) for token in rest]
        waiting[peer] = torch.tensor([len(rest), sum(int(counts[token]) for token in rest if token >= 0)])
    visits = first_wave + second_wave
    own_seats, own_tickets = torch.full((tokens, peers), -1), torch.zeros(len(riders), 2 * top_k)
    for seat, (token, peer) in enumerate(visits):
        if token >= 0:
            own_seats[token, peer] = seat
            own_tickets[seat] = torch.cat([weights[token], numbers[peer, token]])
    return [
        count_wrong("seat_of_visit", seats, own_seats),
        count_wrong("token_of_seat", riders, _padded([token for token, _ in visits], riders)),
        count_wrong("tickets", tickets, own_tickets),
        count_wrong("tallies", tallies, waiting),
    ]


def pixel_gaps(
    device: torch.device, dtype: torch.dtype, patch: int = 16, stored_frames: int = 1
) -> list[Gap]:
    pixels = torch.randint(256, (37, 3, stored_frames, patch * patch), dtype=torch.uint8)
    means, deviations = torch.tensor([122.8, 116.7, 104.1]), torch.tensor([68.5, 66.6, 70.3])
    expected = ((pixels - means[:, None, None]) / deviations[:, None, None]).expand(-1, -1, 2, -1)
    with poisoned_memory():
        found = kernels.normalize_pixels(
            pixels.flatten(1).to(device), means.tolist(), deviations.tolist(), 2, patch, dtype
        )
    return [count_wrong("pixels", found, expected.flatten(1).to(dtype))]


def dropped_ones(device: torch.device, rate: float) -> Tensor:
    """LoRA's dropout of 4,096 x 64 ones."""
    eye = torch.eye(64, device=device)
    segment = ops.Segment(0 * eye, None, ops.Adapter(eye, eye, 1.0, rate))
    return ops.linear(torch.ones(4096, 64, device=device), [segment])


def dropout_gaps(device: torch.device) -> list[Gap]:
    with poisoned_memory():
        kept = (dropped_ones(device, 0.25) * 0.75).cpu()
    # A column's share has a deviation of 0.007.
    stray = float((kept.mean(0) - 0.75).abs().max().nan_to_num(torch.inf))
    return [
        count_wrong("mask", kept.round(decimals=4), (kept > 0.5).float()),
        Gap("mask", "worst column's distance from its share", stray, 0.04),
    ]
