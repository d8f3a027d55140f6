"""Tables of single operators."""

from collections.abc import Mapping

from tables.markdown import cell, rounded, table
from tables.runs import Result, distinct, find, latest, select

Columns = Mapping[str, Mapping[str, str]]  # Each heading maps to the values that select its results.

_EXPERTS: Columns = {
    "Tigon": {"system": "tigon"},
    "transformers": {"system": "transformers"},
    "Liger": {"system": "liger"},
    "Six bare GEMMs": {"system": "six bare GEMMs"},
    "Tigon, portable": {"system": "tigon", "kernel_path": "portable"},
}


def _results_of(operator: str) -> list[Result]:
    """Returns the current results of every operator whose name contains `operator`."""
    results = latest("operators", ("operator", "shape", "system", "kernel_path"))
    return [result for result in results if operator in result["operator"]]


def _milliseconds(operator: str, heading: str, columns: Columns) -> str:
    results, rows = _results_of(operator), []
    names = distinct(results, "operator")
    for name in names:
        for shape in distinct(select(results, operator=name), "shape"):
            found = (
                find(results, operator=name, shape=shape, **{"kernel_path": None, **wanted})
                for wanted in columns.values()
            )
            label = f"{name.capitalize()}, {shape}" if len(names) > 1 else shape
            rows.append(
                [
                    label.replace("1 tokens", "1 token"),
                    *(rounded(result.get("milliseconds")) for result in found),
                ]
            )
    return table([heading, *columns], rows)


def attention() -> str:
    systems = {"Tigon": "tigon", "cuDNN, warm": "cuDNN", "`varlen_attn`": "varlen_attn"}
    return _milliseconds(
        "attention", "Samples x length, heads", {k: {"system": v} for k, v in systems.items()}
    )


def delta_rule() -> str:
    columns = {
        "States kept": {"system": "tigon"},
        "States recomputed": {"system": "tigon, recomputing the states"},
    }
    return _milliseconds("delta rule", "Samples x length, key/value heads", columns)


def loss() -> str:
    systems = {"Tigon": "tigon", "Three bare GEMMs": "three bare GEMMs", "Plain torch": "torch"}
    return _milliseconds("loss", "Tokens, width x vocabulary", {k: {"system": v} for k, v in systems.items()})


def experts() -> str:
    return _milliseconds("experts", "Tokens, routing, width x expert width", _EXPERTS)


def norms() -> str:
    results = select(_results_of("Norm"), system="tigon", kernel_path=None)
    columns = [(phase, rows) for phase in ("forward", "backward") for rows in ("8,192", "32,768")]
    kernels = dict.fromkeys(
        (r["operator"].rpartition(" ")[0], r["shape"].partition(" x ")[2]) for r in results
    )

    def rate(name: str, width: str, phase: str, rows: str) -> str:
        result = find(results, operator=f"{name} {phase}", shape=f"{rows} x {width}")
        return cell(result.get("terabytes_per_second"), ".2f")

    rows = [[f"{name}, {width}", *(rate(name, width, *each) for each in columns)] for name, width in kernels]
    return table(["Norm, width", *(f"{phase.capitalize()}, {n} rows" for phase, n in columns)], rows)


def copies_and_adamw() -> str:
    def rate(result: Result) -> str:
        rates = result.get("terabytes_per_second_range") or [result["terabytes_per_second"]]
        return " to ".join(f"{each:.2f}" for each in rates)

    rows = [
        [
            ", ".join(filter(None, (r["operator"], r.get("shape")))),
            r["system"].replace("tigon", "Tigon"),
            rate(r),
        ]
        for r in _results_of("copy") + _results_of("AdamW")
    ]
    return table(["Operator", "System", "TB/s"], rows, text_columns=2)
