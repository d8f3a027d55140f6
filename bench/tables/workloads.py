"""Tables of DPO, GRPO, one rank of a larger job, and other commands."""

from tables.markdown import cell, rounded, table
from tables.runs import RESULTS, Result, find, latest, read_runs

_SYSTEMS = {"tigon": "Tigon", "trl": "TRL"}
_ONE_RANK = ("workload", "ranks", "kernel_path")
_LINK_GIGABYTES = 300  # This assumes two thirds of an H100's NVLink in one direction.


def _system_of(result: Result) -> str:
    path = result.get("kernel_path")
    return _SYSTEMS[result["system"]] + (f", {path}" if path in ("library", "portable") else "")


def dpo() -> str:
    rows = [
        [
            f"`{result['workload']}`",
            _system_of(result),
            result.get("setting", ""),
            rounded(result["tokens_per_second"]),
            cell(result["peak_memory_gib"], ".1f"),
        ]
        for result in latest("dpo", ("workload", "system", "setting", "kernel_path"))
    ]
    return table(["Workload", "System", "Setting", "Tokens/s", "GiB"], rows, text_columns=3)


def grpo() -> str:
    rows = []
    for result in latest("grpo", ("workload", "system", "kernel_path")):
        floor = result.get("floor_seconds")
        over_floor = result["rollout_seconds"] / floor if floor else result.get("rollout_over_floor")
        seconds = (rounded(result[key]) for key in ("step_seconds", "rollout_seconds"))
        figures = [*seconds, cell(over_floor, ".2f"), cell(result.get("peak_memory_gib"), ".1f")]
        rows.append([f"`{result['workload']}`", _system_of(result), *figures])
    header = ["Workload", "System", "Step, s", "Rollout, s", "Rollout over its floor", "GiB"]
    return table(header, rows, text_columns=2)


def one_rank() -> str:
    rows = [
        [
            f"`{r['workload']}`",
            r.get("kernel_path", "hopper"),
            str(r["ranks"]),
            rounded(r["tokens_per_second"]),
            f"{r['peak_memory_gib']:.1f}",
        ]
        for r in latest("one_rank", _ONE_RANK)
    ]
    return table(["Workload", "Kernel path", "Ranks", "Tokens/s for each GPU", "GiB"], rows, text_columns=2)


def traffic() -> str:
    """What one rank of 8 would send in a step of `moe-whole`."""
    result = find(latest("one_rank", _ONE_RANK), workload="moe-whole", ranks=8, kernel_path=None)
    rows = [
        [collective, rounded(gigabytes), f"{gigabytes / _LINK_GIGABYTES:.2f}"]
        for collective, gigabytes in result["gigabytes_sent"].items()
    ]
    return table(["Collective", "GB a step", f"Seconds, predicted at {_LINK_GIGABYTES} GB/s"], rows)


def generation() -> str:
    rows = [
        [
            str(r["bits"]),
            "rank 16" if r["adapter"] else "none",
            rounded(r["tokens_per_second"]),
            f"{r['peak_memory_gib']:.1f}",
        ]
        for r in latest("generate", ("bits", "adapter"))
    ]
    return table(["Bits of the base", "Adapter", "Tokens/s", "GiB"], rows, text_columns=2)


def commands() -> str:
    rows = [[result["task"], f"{result['seconds']} s"] for result in latest("commands", ("task",))]
    return table(["Task", "Measured"], rows)


def sources() -> str:
    """The hardware and the commits behind each results file."""
    rows = []
    for path in sorted(RESULTS.glob("*.json")):
        runs = read_runs(path.stem)
        hardware, commits = (
            ", ".join(dict.fromkeys(run[key] for run in runs)) for key in ("hardware", "commit")
        )
        rows.append([f"[{path.name}](../bench/results/{path.name})", hardware, commits])
    return table(["File", "Hardware", "Commits, oldest first"], rows, text_columns=3)
