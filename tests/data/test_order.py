from itertools import chain, islice

from tigon.data.order import SampleOrder


def epoch_orders(seed):
    order = SampleOrder(samples=23, micro_batch_size=4, accumulation_steps=2, seed=seed)
    steps = iter(order)
    return [
        [index for step in islice(steps, order.steps_per_epoch) for index in chain(*step.micro_batches)]
        for _ in range(2)
    ]


def test_an_epoch_ends_with_a_short_step_and_drops_nothing():
    steps = list(islice(SampleOrder(samples=5, micro_batch_size=2, accumulation_steps=2, seed=None), 3))
    assert [step.micro_batches for step in steps] == [[[0, 1], [2, 3]], [[4]], [[0, 1], [2, 3]]]
    assert [(step.number, step.epoch) for step in steps] == [(1, 2 / 3), (2, 1), (3, 1 + 2 / 3)]


def test_each_epoch_is_a_new_permutation_fixed_by_the_seed():
    first, second = epoch_orders(seed=0)
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert epoch_orders(seed=0) == [first, second] != epoch_orders(seed=7)
