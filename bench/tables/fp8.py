"""Tables of FP8's speed and accuracy."""

from statistics import fmean

from tables.markdown import bold, cell, table
from tables.runs import distinct, find, latest, read_runs, select
from tables.training import best_peer, steps
from tables.training import speed as speed_of


def speed() -> str:
    """FP8's speed, and its gain over bf16 in the latest run that measured both."""
    gains = {}
    for run in read_runs("training"):
        ours = select(
            run["results"],
            system="tigon",
            host=None,
            precision=None,
            kernel_path=None,
            held_sms=None,
            error=None,
        )
        for fp8 in select(ours, fp8=True):
            bf16 = find(ours, workload=fp8["workload"], fresh_shapes=fp8.get("fresh_shapes"), fp8=None)
            if bf16:
                gains[fp8["workload"]] = (
                    fp8.get("gain") or fp8["tokens_per_second"] / bf16["tokens_per_second"]
                )
    results = steps(fp8=True, fresh_shapes=True) + steps(fp8=True)
    rows = [
        [
            f"`{workload}`",
            bold(speed_of(results, workload)),
            f"{gain:.2f}x",
            cell(find(results, workload=workload, system="tigon").get("peak_memory_gib"), ".1f"),
            *best_peer(results, workload),
        ]
        for workload, gain in gains.items()
    ]
    return table(["Workload", "Tokens/s", "Over bf16", "GiB", "Best peer in FP8", "Which"], rows)


def convergence() -> str:
    results = latest("convergence", ("model", "precision", "seed"))
    seeds, rows = distinct(results, "seed"), []
    for model, name in (("dense", "Dense"), ("moe", "MoE")):
        bf16, fp8 = (
            [find(results, model=model, precision=precision, seed=seed)["held_out_loss"] for seed in seeds]
            for precision in ("bf16", "fp8")
        )
        changes = [f"{ours:.3f} ({ours / base - 1:+.1%})" for ours, base in zip(fp8, bf16, strict=True)]
        rows.append([f"{name}, bf16", *(f"{loss:.3f}" for loss in bf16), _range_over_mean(bf16)])
        rows.append([f"{name}, FP8", *changes, _range_over_mean(fp8)])
    return table(["Held-out loss", *(f"Seed {seed}" for seed in seeds), "Range over the mean"], rows)


def _range_over_mean(losses: list[float]) -> str:
    return f"{(max(losses) - min(losses)) / fmean(losses):.1%}"


def pretrained() -> str:
    forms = {"bf16_loss": ".3f", "loss": ".3f", "median_cosine": ".2f", "worst_cosine": ".2f"}
    rows = [
        [r["model"], *(format(r[key], form) for key, form in forms.items()), f"{r['worst_gemm_error']:.1%}"]
        for r in select(latest("pretrained", ("model", "format")), format="fp8")
    ]
    return table(
        ["Model", "Loss in bf16", "In FP8", "Median cosine", "Worst cosine", "Worst GEMM error"], rows
    )


def tuning() -> str:
    results = latest("fp8_tuning", ("model", "evaluated_in"))
    rows = [[r["model"], r["evaluated_in"], f"{r['held_out_loss']:.3f}"] for r in results]
    return table(["Model", "Evaluated in", "Held-out loss"], rows, text_columns=2)


def on_library_path() -> str:
    """FP8 on torch's scaled GEMM, beside bf16 on the same path."""
    bf16, fp8 = steps(kernel_path="library"), steps(kernel_path="library", fp8=True)
    rows = []
    for result in fp8:
        workload = result["workload"]
        gain = result["tokens_per_second"] / find(bf16, workload=workload)["tokens_per_second"]
        rows.append([f"`{workload}`", bold(speed_of(fp8, workload)), f"{gain:.2f}x"])
    return table(["Workload", "Tokens/s", "Over bf16"], rows)
