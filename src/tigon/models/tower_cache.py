"""The outputs of a frozen vision tower's blocks, kept so that a step's passes compute each frame once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tigon.models.batch import Patches

# The limit is fixed, so that a run's rounding does not depend on its machine's memory.
_MAX_BYTES = 2**32

Frames = dict[Hashable, list[Tensor]]  # Each frame's states, by its key.


class TowerCache:
    """Holds each frame's states in host memory, where they take nothing from the activations.

    `towers` must have equal frozen weights up to their mergers, and run no collectives.
    """

    def __init__(self, towers: Sequence[nn.Module] = ()) -> None:
        self._towers = towers
        self._frames: Frames | None = None
        self._bytes = 0

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Frames are kept until the outermost of these contexts ends."""
        if self._frames is not None:
            yield
            return
        self._frames, self._bytes = {}, 0
        try:
            yield
        finally:
            self._frames = None

    @property
    def is_keeping(self) -> bool:
        return self._frames is not None and bool(self._towers)

    def states(
        self, tower: nn.Module, patches: Patches, compute: Callable[[Patches], list[Tensor]]
    ) -> list[Tensor]:
        """Returns compute(patches), but passes it only the frames that have not been seen."""
        keys, kept = patches.frame_keys, self._frames
        if kept is None or not keys or tower not in self._towers:
            return compute(patches)
        found = {key: kept[key] for key in keys if key in kept}
        missing = {key: index for index, key in enumerate(keys) if key not in kept}
        if missing:
            unseen = patches if len(missing) == len(keys) else patches.select(list(missing.values()))
            states = compute(unseen)
            parts = (state.split(list(unseen.frame_lengths)) for state in states)
            computed = {key: frame for key, *frame in zip(missing, *parts, strict=True)}
            self._keep(kept, computed, found)
            found |= computed
            if unseen is patches:
                return states
        return [
            _joined(parts, patches.pixels.device) for parts in zip(*map(found.__getitem__, keys), strict=True)
        ]

    def _keep(self, kept: Frames, computed: Frames, in_use: Frames) -> None:
        """Adds frames in place of the newest ones, since every pass of a step begins with the oldest."""
        needed = sum(map(_pinned_bytes, computed.values()))
        for key in [key for key in reversed(kept) if key not in in_use]:
            if self._bytes + needed <= _MAX_BYTES:
                break
            self._bytes -= _pinned_bytes(kept.pop(key))
        for key, frame in computed.items():
            if self._bytes + _pinned_bytes(frame) <= _MAX_BYTES:
                # Later copies back are on the same stream, so nothing waits for these.
                kept[key] = [state.to("cpu", non_blocking=True, copy=True) for state in frame]
                self._bytes += _pinned_bytes(frame)


def _pinned_bytes(frame: Sequence[Tensor]) -> int:
    """torch rounds each pinned block up to a power of two."""
    return sum(1 << (state.nbytes - 1).bit_length() for state in frame)


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    lengths = list(map(len, parts))
    whole = torch.empty(sum(lengths), parts[0].shape[1], dtype=parts[0].dtype, device=device)
    for place, part in zip(whole.split(lengths), parts, strict=True):
        place.copy_(part, non_blocking=True)
    return whole
