"""The `tigon` command. Each command imports torch only once its arguments have been checked."""

import io
import os
import sys

import typer

from tigon.cli import bench, data, demo, export, train
from tigon.errors import TigonError

app = typer.Typer(
    help="Train Qwen3-VL, Qwen3 and Llama close to the GPU's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Unknown options are a config's keys.
app.command(context_settings={"ignore_unknown_options": True})(train.train)
app.command(context_settings={"ignore_unknown_options": True})(export.export)
app.command(context_settings={"ignore_unknown_options": True})(data.data)
app.command()(demo.demo)
app.command()(bench.bench)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Batches change size at every step, and fixed segments would leave gaps that the memory plan ignores.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        app(prog_name="tigon")
    except (TigonError, OSError) as error:
        # Anything else is a defect in Tigon, and its traceback is what a report needs.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
