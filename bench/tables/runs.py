"""Reads and writes the recorded runs in bench/results."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"

Run = dict[str, Any]
Result = dict[str, Any]

# A key that is missing, null or false counts as the same as one that has its default.
_DEFAULTS = {"precision": "pure_bf16", "kernel_path": "hopper", "held_sms": 0}


def read_runs(topic: str) -> list[Run]:
    """Returns the runs of one results file, oldest first."""
    runs: list[Run] = json.loads((RESULTS / f"{topic}.json").read_text(encoding="utf-8"))
    return runs


def append_run(topic: str, run: Run) -> None:
    """Adds a run to a results file, which keeps one result a line so that its diffs stay small."""

    def formatted(run: Run) -> str:
        head = [
            f"    {json.dumps(key)}: {json.dumps(value)}," for key, value in run.items() if key != "results"
        ]
        results = ",\n".join(f"      {json.dumps(result)}" for result in run["results"])
        return "\n".join(["  {", *head, '    "results": [', results, "    ]", "  }"])

    path = RESULTS / f"{topic}.json"
    runs = ",\n".join(map(formatted, [*(read_runs(topic) if path.exists() else ()), run]))
    path.write_text(f"[\n{runs}\n]\n", encoding="utf-8")


def latest(topic: str, identity: Sequence[str]) -> list[Result]:
    """Returns the current results of a topic, in the order in which they were first measured.

    Results that agree on every key of `identity` are merged, and each figure keeps its latest value.
    """
    current: dict[tuple[object, ...], Result] = {}
    for run in read_runs(topic):
        for result in run["results"]:
            if not result.get("error"):
                merged = current.setdefault(tuple(_value(result, key) for key in identity), {})
                merged |= {key: value for key, value in result.items() if value is not None}
    return list(current.values())


def select(results: Sequence[Result], **wanted: object) -> list[Result]:
    """Returns the results that have the wanted values. None asks for a key's default."""
    return [each for each in results if all(_value(each, key) == _value(wanted, key) for key in wanted)]


def find(results: Sequence[Result], **wanted: object) -> Result:
    """Returns the last result that has the wanted values, or an empty one if there is none."""
    return next(reversed(select(results, **wanted)), {})


def distinct(results: Sequence[Result], key: str) -> list[Any]:
    """Returns the values that a key takes, in the order in which they first occur."""
    return list(dict.fromkeys(result.get(key) for result in results))


def _value(result: Result, key: str) -> object:
    value = result.get(key)
    return None if value is False or value == _DEFAULTS.get(key) else value
