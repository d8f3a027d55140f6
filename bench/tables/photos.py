"""The table of image preprocessing."""

from tables.markdown import table
from tables.runs import find, latest

# Each method's label, and the method of Tigon's that it is compared with.
_METHODS = {
    "decoding alone": ("Decoding alone, which all pay", None),
    "Tigon, full size": ("Tigon, at full size", None),
    "transformers, full size": ("transformers' processor, at full size", "Tigon, full size"),
    "Tigon, limited": ("Tigon, within the default `image_max_pixels`", None),
    "Pillow then transformers, limited": (
        "Pillow, then the processor, as in LLaMA-Factory",
        "Tigon, limited",
    ),
    "transformers, limited": (
        "The processor given that limit (one resize, so other pixels)",
        "Tigon, limited",
    ),
}


def milliseconds() -> str:
    """CPU time from a JPEG file to patches, for each size of photo."""
    results = latest("photos", ("size", "method"))
    sizes = list(dict.fromkeys(result["size"] for result in results))

    def time(size: str, method: str, baseline: str | None) -> str:
        own = find(results, size=size, method=method)["milliseconds"]
        if baseline is None:
            return f"{own:.1f}"
        return f"{own:.1f} ({own / find(results, size=size, method=baseline)['milliseconds']:.1f}x)"

    rows = [
        [label, *(time(size, method, baseline) for size in sizes)]
        for method, (label, baseline) in _METHODS.items()
    ]
    return table(["Milliseconds", *sizes], rows)
