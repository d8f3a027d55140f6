"""How chats are cut to `cutoff_len`, and how documents are split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tigon.errors import TigonError


class Exchange(NamedTuple):
    prompt: int
    reply: int
    has_media: bool = False
    system: int = 0  # The first tokens of the prompt, which are kept even if the exchange is not.


@dataclass(frozen=True)
class Truncation:
    cutoff_len: int
    cuts_prompts: bool = False  # As LLaMA-Factory does, though never one that holds media.
    keeps_last: bool = False  # Earlier exchanges go first.

    def fit(self, exchanges: Sequence[Exchange]) -> list[tuple[int, int]]:
        """How many first tokens of each prompt and each reply to keep."""
        kept = [(0, 0)] * len(exchanges)
        kept[0] = exchanges[0].system, 0
        room = self.cutoff_len - exchanges[0].system
        for index in range(len(exchanges))[:: -1 if self.keeps_last else 1]:
            prompt, reply, has_media, system = exchanges[index]
            room += system
            if self.cuts_prompts and not has_media and room > 0:
                kept[index] = _share(prompt, reply, room)
            elif prompt < room:
                kept[index] = prompt, min(reply, room - prompt)
            else:
                break
            room -= sum(kept[index])
        return kept


def _share(prompt: int, reply: int, room: int) -> tuple[int, int]:
    """A side that needs under half the room stays whole. Otherwise both shrink in proportion."""
    if 2 * reply >= room:
        reply = min(reply, room - prompt if 2 * prompt < room else int(room * (reply / (prompt + reply))))
    return min(prompt, room - reply), reply


def split_document(ids: NDArray[np.int32], cutoff_len: int) -> list[NDArray[np.int32]]:
    """Each piece starts on the last token of the one before, so all but the first are predicted."""
    if len(ids) < 2:
        raise TigonError("the text is empty.")
    if cutoff_len < 2:
        raise TigonError("cutoff_len=1 leaves nothing to predict. Raise cutoff_len.")
    return [ids[start : start + cutoff_len] for start in range(0, len(ids) - 1, cutoff_len - 1)]
