"""How chats are cut to `cutoff_len`, and how documents are split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tigon.errors import TigonError


class Exchange(NamedTuple):
    """The token counts of a prompt and its reply."""

    prompt: int
    reply: int
    has_media: bool = False
    system: int = 0  # The first tokens of the prompt, which are kept even if the exchange is not.


@dataclass(frozen=True)
class Truncation:
    """The rule by which a chat is cut to `cutoff_len`."""

    cutoff_len: int
    cuts_prompts: bool = False  # As LLaMA-Factory does, though never one that holds media.
    keeps_last: bool = False  # Earlier exchanges go first.
    skips: bool = False  # A chat that does not fit is refused instead.

    def fit(self, exchanges: Sequence[Exchange]) -> list[tuple[int, int]]:
        """Returns how many tokens to keep from the start of each prompt and each reply."""
        if self.skips and (tokens := sum(each.prompt + each.reply for each in exchanges)) > self.cutoff_len:
            raise TigonError(
                f"the chat has {tokens:,} tokens, above cutoff_len={self.cutoff_len}. Raise cutoff_len, or "
                "set overlong_samples: truncate."
            )
        kept = [(0, 0)] * len(exchanges)
        kept[0] = exchanges[0].system, 0
        budget = self.cutoff_len - exchanges[0].system
        for index in range(len(exchanges))[:: -1 if self.keeps_last else 1]:
            prompt, reply, has_media, system = exchanges[index]
            budget += system
            if self.cuts_prompts and not has_media and budget > 0:
                kept[index] = _share(prompt, reply, budget)
            elif prompt < budget:
                kept[index] = prompt, min(reply, budget - prompt)
            else:
                break
            budget -= sum(kept[index])
        return kept


def _share(prompt: int, reply: int, budget: int) -> tuple[int, int]:
    """A side that needs under half the budget stays whole. Otherwise both shrink in proportion."""
    if 2 * reply >= budget:
        reply = min(
            reply, budget - prompt if 2 * prompt < budget else int(budget * (reply / (prompt + reply)))
        )
    return min(prompt, budget - reply), reply


def split_document(ids: NDArray[np.int32], cutoff_len: int) -> list[NDArray[np.int32]]:
    """Each piece starts on the last token of the one before, so all but the first are predicted."""
    if len(ids) < 2:
        raise TigonError("the text is empty.")
    if cutoff_len < 2:
        raise TigonError("cutoff_len=1 leaves nothing to predict. Raise cutoff_len.")
    return [ids[start : start + cutoff_len] for start in range(0, len(ids) - 1, cutoff_len - 1)]
