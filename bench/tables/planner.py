"""The tables of the planner's errors, as they were when each setting was measured."""

from tables.markdown import table
from tables.runs import Result, latest

# The settings that are not workloads of `tigon bench`.
_DESCRIPTIONS = {
    "vl-2b-tiny": "Fitted: 16 x 698 tokens, master weights",
    "vl-8b-lora": "Held out: LoRA, 4 x 3,156 tokens",
    "vl-32b-short": "Held out: 4 layers, 4 x 1,792 tokens, master weights",
    "llama-8b-long": "Held out: 1 x 16,384 tokens, recomputing",
    "hybrid-27b": "Held out: 8 layers, 2 x 8,192 tokens",
    "moe-235b": "Held out: 2 layers, 4 x 4,096 tokens",
}
_FIGURES = ("Measured GiB", "Error", "Measured s", "Error", "`auto` over the best")


def in_bf16() -> str:
    """Memory and step time in bf16, with what each setting is."""
    rows = ([_name(r), _DESCRIPTIONS.get(r["setting"], "Fitted"), *_figures(r)] for r in _results(fp8=False))
    return table(["Setting", "Use", *_FIGURES], rows, text_columns=2)


def in_fp8() -> str:
    """Memory and step time of the same settings in FP8."""
    return table(["Setting", *_FIGURES], ([_name(r), *_figures(r)] for r in _results(fp8=True)))


def _results(fp8: bool) -> list[Result]:
    return [result for result in latest("planner", ("setting", "fp8")) if result["fp8"] == fp8]


def _name(result: Result) -> str:
    return f"`{result['setting']}`"


def _figures(result: Result) -> list[str]:
    gib, seconds = result["measured_gib"], result["measured_seconds"]
    return [
        f"{gib:.2f}",
        f"{result['predicted_gib'] / gib - 1:+z.1%}",
        f"{seconds:.3f}",
        f"{result['predicted_seconds'] / seconds - 1:+z.1%}",
        f"{result['auto_over_best'] - 1:+.1%}",
    ]
