"""Upper bounds on the size of a micro-batch, from the rows that were read before training."""

from collections.abc import Callable, Sequence
from heapq import nlargest
from itertools import chain

from tigon.data.batching.windows import BatchItem
from tigon.data.examples import Example
from tigon.metrics.flops import Counts


def largest_micro_batch(items: Sequence[BatchItem], size: int, patches_per_token: int) -> Counts:
    """Bounds a micro-batch of `size` by the items with the most labels, tokens and media."""

    def largest_by(amount: Callable[[Example], int]) -> list[Example]:
        groups = ([example for entry in item for example in entry.item] for item in items)
        return list(chain.from_iterable(nlargest(size, groups, key=lambda group: sum(map(amount, group)))))

    return Counts(
        sum(example.labelled for example in largest_by(lambda example: example.labelled)),
        [len(example.ids) for example in largest_by(lambda example: len(example.ids))],
        [
            count * patches_per_token
            for example in largest_by(lambda e: sum(e.frames))
            for count in example.frames
        ],
    )


def largest_completion_batch(
    prompts: Sequence[BatchItem], size: int, patches_per_token: int, new_tokens: int
) -> Counts:
    """Bounds a micro-batch of `size` completions, which may all have the largest prompt."""
    prompt = largest_micro_batch(prompts, 1, patches_per_token)
    (tokens,) = prompt.sample_lengths
    return Counts(size * new_tokens, [tokens + new_tokens] * size, list(prompt.frame_lengths) * size)
