"""`tigon data`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tigon.cli.train import ConfigFile, Overrides


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, help="How many samples of each dataset to print.")] = 2,
    save_images: Annotated[
        Path | None,
        typer.Option(help="A folder for those samples' images as the model sees them, with their boxes."),
    ] = None,
    decode: Annotated[
        bool, typer.Option(help="Decode every image and video, and not only read its header.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line for every sample.")] = False,
) -> None:
    """Check a config's data, and show it as the model sees it."""
    from tigon.config.load import read_config
    from tigon.train.preflight import sources_of

    # Nothing is saved, so the config need not say where.
    settings, _ = read_config(config, [*(overrides or ()), "output_dir=unused"])
    sources = sources_of(settings)

    from tigon.cli.data_report import Inspection

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=as_json)
    Inspection(
        settings, console, show=0 if as_json else show, images=save_images, decode=decode, as_json=as_json
    ).run(sources)
