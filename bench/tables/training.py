"""Tables of whole training steps."""

from tables.markdown import bold, rounded, table
from tables.runs import Result, find, latest

_PEERS = {"transformers": "transformers", "liger": "Liger", "torch.compile": "torch.compile"}
_HEADLINE = {
    "moe-full": "Qwen3-VL-30B-A3B, 8 layers",
    "moe-lora": "Qwen3-VL-30B-A3B, whole, LoRA",
    "vl-dense": "Qwen3-VL-4B",
    "llama-1b": "Llama-3.2-1B",
}


def headline() -> str:
    """Tokens a second of Tigon and the three peers that `--peers` runs."""
    results = latest(
        "training", ("workload", "system", "fresh_shapes", "host", "fp8", "precision", "kernel_path")
    )

    def speed(workload: str, system: str) -> str:
        plain = dict.fromkeys(("fresh_shapes", "host", "fp8", "precision", "kernel_path"))
        result: Result = find(results, workload=workload, system=system, **plain)
        return rounded(result["tokens_per_second"])

    rows = [
        [model, bold(speed(workload, "tigon")), *(speed(workload, peer) for peer in _PEERS)]
        for workload, model in _HEADLINE.items()
    ]
    return table(["Model", "Tigon", *_PEERS.values()], rows)
