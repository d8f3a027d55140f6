"""Tables of whole training steps."""

from tables.markdown import bold, cell, rounded, table
from tables.runs import Result, distinct, find, latest, read_runs, select

_GENERAL = {
    "tigon": "Tigon",
    "transformers": "transformers",
    "liger": "Liger",
    "torch.compile": "torch.compile",
}
NAMES = _GENERAL | {"unsloth": "Unsloth", "liger+sonicmoe": "Liger + SonicMoE", "liger+fla": "Liger + FLA"}
HEADLINE = {
    "doc-lora": "Qwen3-VL-8B, LoRA on documents",
    "moe-full": "Qwen3-VL-30B-A3B, 8 layers",
    "moe-lora": "Qwen3-VL-30B-A3B, whole, LoRA",
    "hybrid-moe": "Qwen3.5-35B-A3B, 4 layers",
    "vl-dense": "Qwen3-VL-4B",
    "llama-1b": "Llama-3.2-1B",
}
_VARIANTS = ("fresh_shapes", "host", "fp8", "precision", "kernel_path", "held_sms")


def steps(**variant: object) -> list[Result]:
    """Returns the current results of one variant of the cases. What is not named has its default."""
    results = latest("training", ("workload", "system", *_VARIANTS))
    return select(results, **dict.fromkeys(_VARIANTS) | variant)


def as_defined(workload: str) -> list[Result]:
    """Returns every system's current result on a workload, with the kind of shapes that defines it."""
    return select(steps(), workload=workload) or select(steps(fresh_shapes=True), workload=workload)


def speed(results: list[Result], workload: str, system: str = "tigon") -> str:
    return rounded(find(results, workload=workload, system=system).get("tokens_per_second"))


def best_peer(results: list[Result], workload: str) -> list[str]:
    """Returns the speed and the name of the fastest peer, or two empty cells."""
    if not (best := _fastest_peer(select(results, workload=workload))):
        return ["", ""]
    return [rounded(best["tokens_per_second"]), NAMES.get(best["system"], best["system"])]


def _fastest_peer(results: list[Result]) -> Result:
    peers = (result for result in results if result["system"] != "tigon")
    return max(peers, key=lambda result: result["tokens_per_second"], default={})


def headline() -> str:
    """Tokens a second of Tigon, and of the fastest peer on each workload."""
    rows = []
    for workload, model in HEADLINE.items():
        results = as_defined(workload)
        ratio = (
            find(results, system="tigon")["tokens_per_second"] / _fastest_peer(results)["tokens_per_second"]
        )
        rows.append([model, bold(speed(results, workload)), *best_peer(results, workload), f"{ratio:.1f}x"])
    return table(["Model", "Tigon", "Best peer", "Which", "Speed-up"], rows)


def overview() -> str:
    """Each workload as it is defined, beside the fastest peer that has been measured on it."""
    rows = []
    for workload in sorted(distinct(select(steps() + steps(fresh_shapes=True), system="tigon"), "workload")):
        results = as_defined(workload)
        ours = find(results, workload=workload, system="tigon")
        shares = (
            ours.get("share_of_limit") or _share_of_limit(ours),
            ours.get("profile", {}).get("busy_share"),
        )
        peer_speed, peer = best_peer(results, workload)
        figures = [bold(speed(results, workload)), *(cell(share, ".0%") for share in shares)]
        rows.append([f"`{workload}`", *figures, cell(ours.get("peak_memory_gib"), ".1f"), peer_speed, peer])
    return table(["Workload", "Tokens/s", "Of the limit", "GPU busy", "GiB", "Best peer", "Which"], rows)


def _share_of_limit(result: Result) -> float | None:
    limit = result.get("limit_tokens_per_second")
    return limit and result["tokens_per_second"] / limit


def peers() -> str:
    """Speed and memory of the systems that run every workload, with fixed and with fresh shapes."""

    def figures(result: Result) -> str:
        memory = f" ({result['peak_memory_gib']:.1f})" if "peak_memory_gib" in result else ""
        return rounded(result.get("tokens_per_second")) + memory

    rows = [
        [f"`{workload}`", shapes, *(figures(find(results, workload=workload, system=s)) for s in _GENERAL)]
        for workload in HEADLINE
        for shapes, results in (("fixed", steps()), ("fresh", steps(fresh_shapes=True)))
        if find(results, workload=workload, system="transformers")
    ]
    return table(["Workload", "Shapes", *_GENERAL.values()], rows, text_columns=2)


def variants() -> str:
    """Tigon's speed with one thing changed."""
    fixed = steps()
    columns = {
        "Fresh shapes": [r for r in steps(fresh_shapes=True) if select(fixed, workload=r["workload"])],
        "fp32 master weights": steps(precision="bf16") + steps(precision="bf16", fresh_shapes=True),
    }
    workloads = sorted({result["workload"] for results in columns.values() for result in results})
    rows = [[f"`{name}`", *(speed(results, name) for results in columns.values())] for name in workloads]
    return table(["Tokens/s", *columns], rows)


def paths() -> str:
    """Tigon's speed on each kernel path."""

    def on(path: str) -> list[Result]:
        return steps(kernel_path=path, fresh_shapes=True) + steps(kernel_path=path)

    rows = [
        [f"`{name}`", *(speed(on(path), name) for path in ("hopper", "library", "portable"))]
        for name in sorted(distinct(on("portable") + on("library"), "workload"))
    ]
    return table(["Tokens/s", "Hopper", "Library", "Portable"], rows)


def steadiness() -> str:
    """How much Tigon's steps vary, and how long its first one takes."""
    rows = [
        [f"`{result['workload']}`", f"{result['spread']:.1%}", f"{result['first_step_seconds']:.1f} s"]
        for result in select(steps(), system="tigon")
        if "spread" in result
    ]
    return table(["Workload", "Spread", "First step"], rows)


def settings() -> str:
    """Tigon's speed under settings that `tigon bench` has no option for."""
    rows = [
        [
            f"`{r['workload']}`",
            r["setting"],
            rounded(r["tokens_per_second"]),
            cell(r.get("peak_memory_gib"), ".1f"),
        ]
        for r in latest("settings", ("workload", "setting"))
    ]
    return table(["Workload", "Setting", "Tokens/s", "GiB"], rows, text_columns=2)


def in_trainer() -> str:
    """Tigon and one peer inside transformers' Trainer."""
    rows = []
    for trainer in ("Trainer", "Trainer with ZeRO-3"):
        results = steps(host=trainer, fresh_shapes=True) + steps(host=trainer)
        for workload in sorted(distinct(results, "workload")):
            name, _, short = workload.partition(",")
            label = f"`{name}`" + (short and f",{short}")
            rows.append([trainer, label, bold(speed(results, workload)), *best_peer(results, workload)])
    return table(["Inside", "Workload", "Tigon", "Peer", "Which"], rows, text_columns=2)


def kernels() -> str:
    """The longest groups of kernels in a profiled step on the Hopper path."""
    rows = [
        [
            f"`{result['workload']}`" + ", FP8" * result.get("fp8", False),
            ", ".join(f"{name} {milliseconds}" for name, milliseconds in result["parts"].items()),
            str(result["milliseconds"]),
        ]
        for result in select(latest("kernels", ("workload", "fp8", "kernel_path")), kernel_path=None)
    ]
    return table(["Workload", "Largest parts, ms", "All, ms"], sorted(rows), text_columns=2)


def held_sms() -> str:
    """What holding SMs costs, against the same run's step with none held."""
    rows = {}
    for run in read_runs("training"):
        for held in (result for result in run["results"] if result.get("held_sms")):
            free = find(run["results"], workload=held["workload"], held_sms=None)
            longer = round(100 * (free["tokens_per_second"] / held["tokens_per_second"] - 1))
            speeds = (rounded(each["tokens_per_second"]) for each in (free, held))
            rows[held["workload"], held["held_sms"]] = [*speeds, f"{longer}%"]
    header = ["Workload", "SMs held", "Tokens/s with none", "With those held", "A step is longer by"]
    return table(header, [[f"`{name}`", str(count), *row] for (name, count), row in sorted(rows.items())])
