"""Samples that begin alike are dealt into one micro-batch, and the planner counts what they share."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tigon.data.batching.shared_prefixes import common_prefix, deal_together, micro_batches_of
from tigon.data.batching.windows import RowEntry
from tigon.data.examples import Example, MediaTokens
from tigon.plan.lengths import Lengths
from tigon.runtime.files import Origin

START, IMAGE = 1, 2


def example(prompt, reply=(7, 8, 9), frames=()):
    weights = np.arange(len(prompt) + len(reply)) >= len(prompt)
    return Example(np.array([*prompt, *reply], dtype=np.int32), weights, frames=frames)


def item(*examples, medium=0):
    return [RowEntry(Origin(Path("rows"), 0), examples, first_medium=medium)]


def question(page, number):
    return item(example([5, START, *[IMAGE] * 600, 10 + number, 3], frames=(600,)), medium=page)


def tokens(each):
    return sum(entry.tokens for entry in each)


def test_a_prefix_ends_at_a_difference_or_before_a_label():
    assert common_prefix([example([1, 2, 3, 4, 5]), example([1, 2, 9, 4, 5])]) == 2
    assert common_prefix([example([1, 2, 3, 4, 5])] * 2) == 4
    assert common_prefix([example([1, 2, 3], ()), example([1, 2, 3, 4, 5])]) == 3


@pytest.mark.parametrize(("ranks", "size"), [(1, 5), (1, 10), (2, 5), (4, 5), (2, 12)])
def test_questions_about_one_image_stay_together(ranks, size):
    items = [question(page, number) for page in range(1, 9) for number in range(5)]
    random.Random(0).shuffle(items)
    places = deal_together(items, tokens, ranks, size)
    assert len({(each[0].first_medium, place) for each, place in zip(items, places, strict=True)}) == 8
    assert len(set(Counter(places).values())) == 1


@pytest.mark.parametrize("seed", range(20))
def test_every_item_is_dealt_once_and_alike_under_any_paths(seed):
    draw = random.Random(seed)
    pages, ranks, size = (
        draw.choices(range(1, 7), k=draw.randint(24, 50)),
        draw.randint(1, 4),
        draw.randint(4, 8),
    )
    here, there = ([question(sign * page, n) for n, page in enumerate(pages)] for sign in (1, -1))
    places = deal_together(here, tokens, ranks, size)
    assert places == deal_together(there, tokens, ranks, size)
    by_rank = [micro_batches_of(here, places, rank, ranks) for rank in range(ranks)]
    batches = [batch for each in by_rank for batch in each]
    assert sorted(id(each) for batch in batches for each in batch) == sorted(map(id, here))
    assert max(map(len, batches)) <= size and max(map(len, by_rank)) == -(-len(pages) // (ranks * size))


def test_texts_are_grouped_by_what_follows_a_common_system_prompt():
    system = [4] * 900
    items = [item(example([*system, *[20 + n % 2] * 300, 30 + n])) for n in range(6)]
    places = deal_together(items, tokens, 1, 3)
    assert places[::2] == [places[0]] * 3 and places[1::2] == [1 - places[0]] * 3
    assert (
        deal_together([item(example([*system, 30 + n % 2, 30 + n])) for n in range(6)], tokens, 1, 3) is None
    )


def test_groups_are_given_up_where_ranks_would_wait_longer_than_they_save():
    items = [
        question(1, 0),
        question(1, 1),
        item(example([4] * 9000)),
        item(example([5] * 9000)),
        question(2, 0),
    ]
    assert deal_together(items, tokens, 1, 8) and deal_together(items, tokens, 4, 8) is None


def test_steps_with_nothing_to_share_keep_their_order():
    assert deal_together([question(page, 0) for page in range(1, 7)], tokens, 1, 2) is None
    assert (
        deal_together([question(1, 0) + question(2, 0), question(1, 1), question(1, 2)], tokens, 1, 2) is None
    )


def test_the_planner_counts_a_system_prompt_but_no_equal_ids_of_media():
    prompt = [*[4] * 700, START, *[IMAGE] * 600]
    items = [item(example([*prompt, 30 + n], frames=(600,)), medium=n) for n in range(3)]
    lengths = Lengths.of(items, 4, MediaTokens(IMAGE, 0, START, 0))
    assert (lengths.typical(4).shared_tokens, lengths.typical(4).patches) == (3 * 700, 4 * 2400)
    assert lengths.typical(1).shared_tokens == lengths.largest(4).shared_tokens == 0
    assert lengths.unshared().typical(4).shared_tokens == 0


def test_the_planner_counts_the_prompt_of_a_pair_and_of_a_group():
    def page(n, reply):
        return example([30 + n, START, *[IMAGE] * 600, 3], reply, frames=(600,))

    pairs = Lengths.of([item(page(n, [7, 8]), page(n, [9])) for n in range(2)], 4).typical(3)
    assert (pairs.shared_tokens, pairs.patches) == (3 * 602, 3 * 2400)
    groups = Lengths.of([item(page(n, [])) for n in range(2)], 4).completed(50, 4).typical(8)
    assert (groups.tokens, groups.shared_tokens, groups.patches) == (8 * 653, 6 * 602, 2 * 2400)
