"""`tigon data`: the arguments. The body is in data_command.py."""

from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import ConfigFile, Overrides
from tigon.runtime.terminal import plain_console


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, help="How many samples of each dataset to print.")] = 2,
    save_images: Annotated[
        Path | None,
        typer.Option(help="Save those samples' images here, as the model sees them, with their boxes."),
    ] = None,
    decode: Annotated[
        bool, typer.Option(help="Decode every image and video, or only read their headers.")
    ] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every sample's tokens and labels as JSON Lines.")
    ] = False,
) -> None:
    """Check a config's data, and show it as the model sees it.

    Example: tigon data sft.yaml --show 5
    """
    from tigon.config.load import read_config
    from tigon.data.readers.sources import sources_of

    # Nothing is saved, so the config need not say where.
    settings, _ = read_config(config, [*(overrides or ()), "output_dir=unused"])
    sources = sources_of(settings)

    from tigon.cli.data_command import DataCommand

    console = plain_console(stderr=as_json)
    DataCommand(
        settings, console, show=0 if as_json else show, images=save_images, decode=decode, as_json=as_json
    ).run(sources)
