"""`tigon train`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

ConfigFile = Annotated[Path, typer.Argument(help="A YAML file with LLaMA-Factory's keys.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that win over the file's.")
]


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on chats, text or preferences. Any key may also be given as --key value."""
    from tigon.train.config_file import read_config
    from tigon.train.preflight import preflight

    settings, no_effect = read_config(config, overrides or ())
    sources = preflight(settings)

    from tigon.train import run

    # Paths and dataset names are printed as they are: never wrapped, never read as markup.
    run.train(
        settings, sources, no_effect, Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    )
