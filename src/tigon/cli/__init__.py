"""The `tigon` command. Each command imports torch only once its arguments have been checked."""

import io
import sys
from typing import Annotated

import typer

from tigon.cli import bench, data, demo, doctor, evaluate, export, generate, plan, profile, recipe, run, train
from tigon.errors import TigonError
from tigon.runtime.allocator import prefer_expandable_segments
from tigon.runtime.terminal import printable
from tigon.versions import installed_version, require_supported

app = typer.Typer(
    help="Train Qwen3-VL, Qwen3.5, Qwen3 and Llama close to the GPU's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# A command that takes a config reads every unknown option as one of the config's keys.
_TAKES_KEYS = {"ignore_unknown_options": True}
_TRAIN, _PREPARE, _MEASURE = "Train and use a model", "Prepare a run", "Measure speed"

app.command(rich_help_panel=_TRAIN, context_settings=_TAKES_KEYS)(train.train)
app.command("eval", rich_help_panel=_TRAIN, context_settings=_TAKES_KEYS)(evaluate.evaluate)
app.command(rich_help_panel=_TRAIN, context_settings=_TAKES_KEYS)(export.export)
app.command(rich_help_panel=_TRAIN, context_settings=_TAKES_KEYS)(generate.generate)
app.command(rich_help_panel=_TRAIN, context_settings={"allow_interspersed_args": False})(run.run)
app.command(rich_help_panel=_PREPARE, context_settings=_TAKES_KEYS)(doctor.doctor)
app.command(rich_help_panel=_PREPARE)(demo.demo)
app.command(rich_help_panel=_PREPARE)(recipe.recipe)
app.command(rich_help_panel=_PREPARE, context_settings=_TAKES_KEYS)(data.data)
app.command(rich_help_panel=_PREPARE, context_settings=_TAKES_KEYS)(plan.plan)
app.command(rich_help_panel=_MEASURE, context_settings=_TAKES_KEYS)(profile.profile)
app.command(rich_help_panel=_MEASURE)(bench.bench)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"tigon {installed_version('tigon') or '(not installed, so of unknown version)'}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print Tigon's version and exit."
        ),
    ] = False,
) -> None:
    # `doctor` reports versions itself, and `recipe` imports neither torch nor transformers.
    if context.invoked_subcommand not in ("doctor", "recipe") and "--help" not in sys.argv:
        require_supported()


def main() -> None:
    """Runs the command line, and reports bad input as one line without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Another trainer's allocator is left alone: vLLM's memory pool refuses this setting.
    if sys.argv[1:2] != ["run"]:
        prefer_expandable_segments()
    try:
        app(prog_name="tigon")
    except (TigonError, OSError) as error:
        # Anything else is a defect in Tigon, and its traceback is what a report needs.
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
