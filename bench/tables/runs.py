"""Reads the recorded runs in bench/results."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"

Run = dict[str, Any]
Result = dict[str, Any]


def read_runs(topic: str) -> list[Run]:
    """Returns the runs of one results file, oldest first."""
    runs: list[Run] = json.loads((RESULTS / f"{topic}.json").read_text(encoding="utf-8"))
    return runs


def latest(topic: str, identity: Sequence[str]) -> list[Result]:
    """Returns the current results of a topic, in the order in which they were first measured.

    A result replaces any earlier one that agrees with it on every key of `identity`. A missing key, null
    and false all count as the same value.
    """
    current = {}
    for run in read_runs(topic):
        for result in run["results"]:
            if not result.get("error"):
                current[tuple(result.get(key) or None for key in identity)] = result
    return list(current.values())


def find(results: Sequence[Result], **wanted: object) -> Result:
    """Returns the last result that has the wanted values, or an empty one if there is none."""
    for result in reversed(results):
        if all((result.get(key) or None) == (value or None) for key, value in wanted.items()):
            return result
    return {}
