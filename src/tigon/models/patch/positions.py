"""Reads the boundaries between packed samples from `position_ids`."""

from typing import Literal

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.library import kernels

# Where transformers begins a sample: nowhere, at each position that is a row's lowest, or at each that is
# not one more than the last.
StockRule = Literal["never", "restarts", "gaps"]


def find_samples(
    mask: Tensor,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    has_mask: bool,
    otherwise: StockRule = "never",
) -> tuple[Tensor, Tensor, Tensor]:
    """The real tokens' indices, the inverse mapping, and the samples' lengths. All tensors are on the CPU.

    Positions that count up by one and restart from the row's lowest always mark packed samples. Any others
    are read by `otherwise`, the rule that transformers would follow. `positions` is [axes, rows, width].
    """
    if positions is not None:
        is_marked = cu_seqlens is not None or _numbers_samples(mask)
        starts = _starts(mask != 0, positions, is_marked, has_mask, otherwise)
        positions = (~starts).long()  # The kernel begins a sample at each zero.
    index, inverse, lengths = kernels.find_samples(mask, positions, cu_seqlens)
    return index, inverse, lengths


def _numbers_samples(mask: Tensor) -> bool:
    return bool(((mask != 0) & (mask != mask.amax(1, keepdim=True))).any())


def _starts(
    is_real: Tensor, positions: Tensor, is_marked: bool, has_mask: bool, otherwise: StockRule
) -> Tensor:
    """[rows, width], true where the positions begin a sample. `is_marked` says that something else does."""
    axes = _deciding_axes(positions)
    columns = torch.arange(is_real.shape[1], device="cpu")
    last_real = columns.where(is_real, -1).cummax(1).values
    previous = torch.nn.functional.pad(last_real[:, :-1], (1, 0), value=-1)
    follows = is_real & (previous >= 0)
    steps = axes[0] - axes[0].gather(1, previous.clamp_min(0))
    lowest = axes[0].where(is_real, axes[0].max()).amin(1, keepdim=True)
    restarts = follows & (steps <= 0) & ((axes == lowest).all(0) | (axes == 0).all(0))
    falls_back = bool((restarts & (steps < 0)).any())
    # Positions may count the masked tokens between two real ones. Those of images repeat and skip.
    is_regular = len(axes) > 1 or bool(
        (~follows | restarts | (steps == 1) | (steps == columns - previous)).all()
    )
    if otherwise == "restarts" or (is_regular and (falls_back or not has_mask)):
        return restarts
    if otherwise == "gaps" and not is_marked:
        return follows & (steps != 1)
    if falls_back and not is_marked:
        raise TigonError(
            "position_ids restart, as those of packed samples do, but they also skip or repeat, so it is "
            "unclear where the samples begin. Mark them with cu_seq_lens_q or with a 4-D attention_mask."
        )
    return torch.zeros_like(is_real)


def _deciding_axes(positions: Tensor) -> Tensor:
    """The one axis that counts tokens, or else time, height and width.

    Of four axes, the first should count tokens, but LLaMA-Factory repeats time there.
    """
    if len(positions) != 4:
        return positions
    repeats_time = torch.equal(positions[0], positions[1]) and bool((positions != positions[0]).any())
    return positions[1:] if repeats_time else positions[:1]
