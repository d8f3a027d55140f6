"""`tigon generate`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tigon.cli.train import Overrides
from tigon.errors import TigonError


def generate(
    model: Annotated[
        str,
        typer.Argument(
            help="A model's or an adapter's folder, a name on the hub, or a YAML file that names one."
        ),
    ],
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="A question to answer. Or give dataset=...")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image for the prompt; repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video for the prompt; repeatable.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new JSON Lines file for every completion.")] = None,
) -> None:
    """Ask a model or an adapter a question, or score its answers on a dataset. It takes a config's keys."""
    from tigon.generate.settings import read_generate_config

    if (image or video) and prompt is None:
        raise TigonError("--image and --video go with a question. Give it as --prompt.")
    if output and output.expanduser().exists():
        raise TigonError(f"--output: {output} exists. Remove it, or choose another name.")
    config = read_generate_config(model, overrides or (), has_prompt=prompt is not None)

    from tigon.cli.generate_command import GenerateCommand

    notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    asking = GenerateCommand(config, output and output.expanduser(), notes.print)
    if prompt is None:
        asking.score_dataset()
    else:
        asking.ask(prompt, image or (), video or ())
