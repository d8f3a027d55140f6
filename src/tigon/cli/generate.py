"""`tigon generate`: the arguments. The body is in generate_command.py."""

from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import Overrides, plain_console
from tigon.errors import TigonError


def generate(
    model: Annotated[
        str,
        typer.Argument(
            help="A model or adapter: its folder, its name on the hub, or a YAML config that names it."
        ),
    ],
    overrides: Overrides = None,
    prompt: Annotated[
        str | None, typer.Option(help="The question to answer. Without it, set dataset=NAME.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image for the prompt; repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video for the prompt; repeatable.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write every completion to this new JSON Lines file.")
    ] = None,
) -> None:
    """Ask a model or an adapter a question, or score its answers on a dataset.

    Example: tigon generate saves/sft --prompt "What is this?" --image cat.png
    """
    from tigon.generate.settings import read_generate_config

    if (image or video) and prompt is None:
        raise TigonError("--image and --video go with a question. Give it as --prompt.")
    if output and output.expanduser().exists():
        raise TigonError(f"--output: {output} exists. Remove it, or choose another name.")
    config = read_generate_config(model, overrides or (), has_prompt=prompt is not None)

    from tigon.cli.generate_command import GenerateCommand

    command = GenerateCommand(config, output and output.expanduser(), plain_console(stderr=True).print)
    if prompt is None:
        command.score_dataset()
    else:
        command.ask(prompt, image or (), video or ())
