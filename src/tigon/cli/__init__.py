"""The `tigon` command. Each command imports torch only once its arguments have been checked."""

import io
import os
import sys

import typer

from tigon.cli import bench, data, demo, doctor, export, generate, plan, profile, recipe, run, train
from tigon.errors import TigonError
from tigon.runtime.terminal import printable
from tigon.versions import require_supported

app = typer.Typer(
    help="Train Qwen3-VL, Qwen3.5, Qwen3 and Llama close to the GPU's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Unknown options are a config's keys.
app.command(context_settings={"ignore_unknown_options": True})(train.train)
app.command(context_settings={"ignore_unknown_options": True})(export.export)
app.command(context_settings={"ignore_unknown_options": True})(data.data)
app.command(context_settings={"ignore_unknown_options": True})(generate.generate)
app.command(context_settings={"ignore_unknown_options": True})(plan.plan)
app.command(context_settings={"ignore_unknown_options": True})(profile.profile)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(recipe.recipe)
app.command()(doctor.doctor)
app.command()(demo.demo)
app.command()(bench.bench)


@app.callback()
def _check_versions(context: typer.Context) -> None:
    # The doctor reports versions itself, and the others here import neither library.
    if context.invoked_subcommand not in ("doctor", "recipe") and "--help" not in sys.argv:
        require_supported()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Another trainer's allocator is left alone: vLLM's memory pool refuses this setting.
    if "PYTORCH_ALLOC_CONF" not in os.environ and sys.argv[1:2] != ["run"]:
        # Batches change size at every step, and fixed segments would leave gaps that the memory plan ignores.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        app(prog_name="tigon")
    except (TigonError, OSError) as error:
        # Anything else is a defect in Tigon, and its traceback is what a report needs.
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
