"""ms-swift's draws. tests/hosts/test_swift_commands.py compares whole runs with ms-swift itself."""

from collections import Counter

import pytest

from tigon.data.swift_order import swift_rows
from tigon.errors import TigonError


def test_each_dataset_gives_its_count_and_holds_out_its_own_share():
    training, evaluation = swift_rows([40, 10], [30, 25], 0.1, seed=42)
    assert Counter(evaluation >= 40) == {False: 3, True: 1}
    assert Counter(training >= 40) == {False: 27, True: 24}
    assert not set(training) & set(evaluation)
    repeats = Counter(training.tolist())
    assert {repeats[row] for row in repeats if row < 40} == {1}
    assert {repeats[row] for row in repeats if row >= 40} == {2, 3}


def test_a_dataset_must_keep_a_row():
    with pytest.raises(TigonError, match="no row to train on"):
        swift_rows([40, 1], [40, 1], 0.1, seed=42)
