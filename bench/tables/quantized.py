"""The table of LoRA on a quantised base."""

from tables.markdown import cell, rounded, table
from tables.runs import find, latest


def speed_and_loss() -> str:
    """The 30B's memory and speed at each width, beside the loss of two small pretrained models."""
    losses = latest("pretrained", ("model", "format"))
    models = list(dict.fromkeys(result["model"] for result in losses))
    rows = [
        [
            "Not quantised" if result["bits"] == 16 else f"{result['bits']} bits",
            cell(result.get("allowed_gib"), ".0f"),
            cell(result["peak_memory_gib"], ".1f"),
            rounded(result["tokens_per_second"]),
            *(
                cell(find(losses, model=m, format=f"{result['bits']} bits").get("loss"), ".3f")
                for m in models
            ),
        ]
        for result in latest("quantized", ("bits",))
    ]
    header = ["Base weights", "GiB allowed", "GiB used", "Tokens a second"]
    return table([*header, *(f"Loss of {model}" for model in models)], rows)
