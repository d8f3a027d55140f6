"""The data as the planner sees it: how much a micro-batch of any size holds, typically and at most."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tigon.data.batching.shared_prefixes import common_prefix
from tigon.data.batching.windows import BatchItem
from tigon.data.examples import Example, MediaTokens
from tigon.models.prefixes import sharing_pays
from tigon.plan.shapes import BatchShape


class _Prefix(NamedTuple):
    """The mean size of what samples have in common."""

    tokens: float = 0.0
    patches: float = 0.0
    patch_pairs: float = 0.0


class _Sharing(NamedTuple):
    """The shared prefixes that the planner counts. Any others depend on the shuffle."""

    within_item: _Prefix = _Prefix()  # the prompt of a pair
    between_items: _Prefix = _Prefix()  # a prompt with several completions, or a system prompt
    group: float = math.inf  # how many items in a row have the latter in common


_NO_SHARING = _Sharing()


class Lengths:
    """The shapes of a dataset's batch items, which are samples, pairs or packed rows."""

    def __init__(self, items: Iterable[BatchShape], sharing: _Sharing = _NO_SHARING) -> None:
        table = np.array(list(items), dtype=np.int64)
        self._table, self._means, self._sharing = table, table.mean(0), sharing
        self._descending = -np.sort(-table, axis=0)
        # The standard deviation of an item's tokens, over their mean.
        self.variation = float(table[:, 0].std() / self._means[0])

    @classmethod
    def of(
        cls, items: Sequence[BatchItem], patches_per_token: int, media_tokens: MediaTokens | None = None
    ) -> "Lengths":
        groups = [[example for entry in item for example in entry.item] for item in items]
        firsts = [group[0] for group in groups]
        common = firsts[0].ids[: common_prefix(firsts)]
        if media_tokens:  # Equal ids stand for different media.
            common = common[: np.append(common == media_tokens.start, True).argmax()]
        within = [
            _prompt_of(group, patches_per_token)
            if len(item) == 1 and len(group) == 2
            else _Prefix((len(group) - 1) * len(common))
            for item, group in zip(items, groups, strict=True)
        ]
        sharing = _Sharing(_Prefix(*np.mean(within, 0)), _Prefix(len(common)))
        return cls((_shape_of(group, patches_per_token) for group in groups), sharing)

    def completed(self, tokens: int, generations: int = 1) -> "Lengths":
        """Returns the lengths of the same prompts, each followed by that many labelled tokens."""
        mean, sharing = BatchShape(*self._means), self._sharing
        if generations > 1:
            prompt = _Prefix(mean.tokens - 1, mean.patches, mean.patch_pairs)
            sharing = _Sharing(between_items=prompt, group=generations)
        completed = (
            each._replace(
                tokens=each.tokens + tokens, attention_pairs=(each.tokens + tokens) ** 2 // 2, labelled=tokens
            )
            for each in self._shapes()
        )
        return Lengths(completed, sharing)

    def unshared(self) -> "Lengths":
        return Lengths(self._shapes())

    def typical(self, size: int) -> BatchShape:
        """Returns the shape of a micro-batch of `size` mean items, which share what they can."""
        whole, (within, between, group) = self._shape(self._means * size), self._sharing
        repeats = size - max(1, math.ceil(size / group))
        tokens, patches, pairs = (round(size * a + repeats * b) for a, b in zip(within, between, strict=True))
        if not sharing_pays(whole.tokens, tokens):
            return whole
        return whole._replace(
            shared_tokens=tokens, patches=whole.patches - patches, patch_pairs=whole.patch_pairs - pairs
        )

    def largest(self, size: int) -> BatchShape:
        """Returns an upper bound on a micro-batch of `size` whole items, taken separately for each field."""
        unseen = max(0, size - len(self._descending))
        return self._shape(self._descending[:size].sum(0) + unseen * self._means)

    def _shapes(self) -> Iterable[BatchShape]:
        return (BatchShape(*row) for row in self._table.tolist())

    def _shape(self, sums: Iterable[float]) -> BatchShape:
        largest = BatchShape(*self._descending[0].tolist())
        return BatchShape(*map(round, sums))._replace(max_frame_patches=largest.max_frame_patches)


def _prompt_of(pair: Sequence[Example], patches_per_token: int) -> _Prefix:
    tokens, first = common_prefix(pair), _shape_of(pair[:1], patches_per_token)
    has_all_media = tokens > sum(pair[0].frames) and pair[0].frames == pair[1].frames
    return _Prefix(tokens, first.patches, first.patch_pairs) if has_all_media else _Prefix(tokens)


def _shape_of(examples: Sequence[Example], patches_per_token: int) -> BatchShape:
    frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
    return BatchShape.of(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames)
