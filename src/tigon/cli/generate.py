"""`tigon generate`: the arguments. The body is in generate_command.py."""

from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import Overrides
from tigon.errors import TigonError
from tigon.runtime.terminal import plain_console

_CHAT_TOKENS = 32_768


def generate(
    model: Annotated[
        str,
        typer.Argument(
            help="A model or adapter: its folder, its name on the hub, or a YAML config that names it."
        ),
    ],
    overrides: Overrides = None,
    prompt: Annotated[
        str | None, typer.Option(help="The question to answer. Or give --chat, or dataset=NAME.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Hold a conversation, one line a turn.")] = False,
    image: Annotated[list[Path] | None, typer.Option(help="An image for the prompt; repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video for the prompt; repeatable.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write every completion to this new JSON Lines file.")
    ] = None,
) -> None:
    """Ask a model or an adapter a question, chat with it, or score its answers on a dataset.

    Example: tigon generate saves/sft --prompt "What is this?" --image cat.png
    """
    from tigon.generate.settings import read_generate_config

    has_prompt = chat or prompt is not None
    if (image or video) and not has_prompt:
        raise TigonError("--image and --video go with a question. Give it as --prompt, or add --chat.")
    if output and output.expanduser().exists():
        raise TigonError(f"--output: {output} exists. Remove it, or choose another name.")
    # A conversation soon outgrows the length that the model's rows were cut to.
    defaults = [f"cutoff_len={_CHAT_TOKENS}"] if chat else []
    config = read_generate_config(model, [*defaults, *(overrides or ())], has_prompt=has_prompt)
    if chat and config.num_generations > 1:
        raise TigonError("--chat continues from one reply in each turn. Remove num_generations.")

    from tigon.cli.generate_command import GenerateCommand

    command = GenerateCommand(config, output and output.expanduser(), plain_console(stderr=True).print)
    if chat:
        command.chat(prompt, image or (), video or ())
    elif prompt is None:
        command.score_dataset()
    else:
        command.ask(prompt, image or (), video or ())
