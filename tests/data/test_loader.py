import threading
from contextlib import closing
from itertools import islice

import pytest
import torch
from transformers import LlamaConfig

from tigon.data.loader import STEPS_AHEAD, load_steps
from tigon.data.order import SampleOrder
from tigon.errors import TigonError
from tigon.models.batch import Sample

ORDER = SampleOrder(samples=100, micro_batch_size=2, accumulation_steps=2, seed=None)


def sample_at(index):
    ids = torch.ones(index + 2, dtype=torch.int64)
    return Sample(ids, ids)


def test_steps_arrive_in_order_whatever_the_number_of_decoders():
    loaded = load_steps(islice(ORDER, 5), sample_at, LlamaConfig(), pin=False, decoders=3)
    lengths = [[batch.sample_lengths for batch in batches] for _, batches in loaded]
    assert lengths == [[(n, n + 1), (n + 2, n + 3)] for n in range(2, 22, 4)]


def test_the_loader_runs_a_bounded_distance_ahead_and_stops_with_its_reader():
    taken, reached = [], threading.Event()
    window = 4 * (1 + STEPS_AHEAD)

    def recording(index):
        taken.append(index)
        if len(taken) == window:
            reached.set()
        return sample_at(index)

    with closing(load_steps(ORDER, recording, LlamaConfig(), pin=False)) as loaded:
        next(loaded)
        assert reached.wait(timeout=30)
    assert taken == list(range(window))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tigon-")]


def test_an_error_surfaces_at_the_step_that_it_belongs_to():
    def failing(index):
        if index == 5:
            raise TigonError("bad image")
        return sample_at(index)

    loaded = load_steps(ORDER, failing, LlamaConfig(), pin=False)
    assert next(loaded)[0].number == 1
    with pytest.raises(TigonError, match="bad image"):
        next(loaded)
