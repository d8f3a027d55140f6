"""Adds the JSON lines of a `tigon bench` run to bench/results. Run bench/render.py afterwards."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from tables.runs import Result, append_run

_TOPICS = {"predictions": "planner", "sft": "dpo"}


def topic_of(line: Result) -> str:
    """Returns the name of the results file that a line belongs in."""
    if "operator" in line:
        return "operators"
    if "ranks" in line:
        return "one_rank"
    if "fresh_shapes" in line:
        return "training"
    name: str = line["workload"].partition("-")[0]
    return _TOPICS.get(name, name)


def _without_kernels(line: Result) -> Result:
    """A profile's list of kernels is long, and no table reads it."""
    if line.get("profile"):
        return line | {"profile": {key: value for key, value in line["profile"].items() if key != "kernels"}}
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path, help="a file with the output of `tigon bench --json`")
    parser.add_argument("--commit", required=True, help="the commit that was measured")
    parser.add_argument("--command", required=True, help="the command that printed the lines")
    parser.add_argument("--versions", required=True, nargs="+", metavar="PACKAGE=VERSION")
    parser.add_argument("--method", default="As docs/benchmarks.md describes.", help="anything unusual")
    parser.add_argument("--hardware", help="by default, the device that the lines name")
    arguments = parser.parse_args()
    if wrong := [each for each in arguments.versions if "=" not in each]:
        parser.error(f"{wrong[0]} is not of the form PACKAGE=VERSION")

    by_topic = defaultdict(list)
    for line in map(json.loads, arguments.lines.read_text(encoding="utf-8").splitlines()):
        by_topic[topic_of(line)].append(_without_kernels(line))
    for topic, results in by_topic.items():
        run = {
            "hardware": arguments.hardware or results[0]["gpu"].removeprefix("NVIDIA "),
            "versions": dict(each.split("=", 1) for each in arguments.versions),
            "commit": arguments.commit,
            "command": arguments.command,
            "method": arguments.method,
            "results": results,
        }
        append_run(topic, run)
        print(f"Added {len(results)} results to {topic}.json")


if __name__ == "__main__":
    main()
