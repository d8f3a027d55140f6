"""`tigon export`: checks the export folder, and writes a model or an adapter that a server can load."""

from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import Overrides
from tigon.runtime.terminal import plain_console


def export(
    source: Annotated[
        Path,
        typer.Argument(help="A run's folder, a checkpoint, any adapter or model, or a YAML export config."),
    ],
    overrides: Overrides = None,
) -> None:
    """Write a trained model in a form that a server can load.

    --export_format is merged (the default), fp8, or vllm or sglang for the adapter alone.

    Example: tigon export saves/my-lora --export_format fp8
    """
    from tigon.config.load import read_export_config
    from tigon.runtime.publishing import locked
    from tigon.train.file_conflicts import check_no_model_in
    from tigon.train.preflight import check_output_dir

    settings, no_effect = read_export_config(source, overrides or ())
    folder, say = settings.folder, plain_console().print
    with locked(folder, "export_dir"):
        check_output_dir(folder, overwrite=settings.overwrite_output_dir, key="export_dir")
        for key, reason in no_effect.items():
            say(f"{key} has no effect: {reason}.")

        from tigon.checkpoint.serving import export as exporting

        settings = exporting.with_base_model(settings)
        check_no_model_in(settings, folder, "export_dir")
        exporting.export(settings, say)
