"""The outputs of a frozen vision tower's blocks, kept so that a step's passes compute each frame once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tigon.models.batch import Patches

# The limit is fixed, so that a run's rounding does not depend on its machine's memory.
_MAX_BYTES = 2**32


class TowerCache:
    """Holds each frame's states in host memory, where they take nothing from the activations.

    `towers` must have equal frozen weights up to their mergers, and run no collectives.
    """

    def __init__(self, towers: Sequence[nn.Module] = ()) -> None:
        self._towers = towers
        self._frames: dict[Hashable, list[Tensor]] | None = None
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
            for key, *frame in zip(missing, *parts, strict=True):
                found[key] = frame
                self._keep(kept, key, frame)
            if unseen is patches:
                return states
        return [
            _joined(parts, patches.pixels.device) for parts in zip(*map(found.__getitem__, keys), strict=True)
        ]

    def _keep(self, kept: dict[Hashable, list[Tensor]], key: Hashable, frame: list[Tensor]) -> None:
        # Later copies back are on the same stream, so nothing waits for these.
        kept[key] = [state.to("cpu", non_blocking=True, copy=True) for state in frame]
        self._bytes += sum(state.nbytes for state in frame)
        while self._bytes > _MAX_BYTES:
            self._bytes -= sum(state.nbytes for state in kept.pop(next(iter(kept))))


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    lengths = list(map(len, parts))
    whole = torch.empty(sum(lengths), parts[0].shape[1], dtype=parts[0].dtype, device=device)
    for place, part in zip(whole.split(lengths), parts, strict=True):
        place.copy_(part, non_blocking=True)
    return whole
