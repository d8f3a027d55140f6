"""`tigon demo`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tigon.cli.train import train
from tigon.errors import TigonError
from tigon.runtime.publishing import is_bookkeeping, locked


def demo(
    output_dir: Annotated[
        Path | None,
        typer.Option(help="A new folder in which to keep the images, the config and both models."),
    ] = None,
    grpo: Annotated[bool, typer.Option("--grpo", help="Train with GRPO, from rewards alone.")] = False,
) -> None:
    """Teach a small Qwen3-VL-MoE to name coloured shapes. Needs no GPU and no download."""
    if output_dir is not None and output_dir.is_file():
        raise TigonError(f"--output-dir {output_dir} is a file. Choose a new folder.")

    console = Console(highlight=False)
    place = nullcontext(output_dir) if output_dir else tempfile.TemporaryDirectory()
    with place as folder, locked(Path(folder), "--output-dir"):
        if not all(map(is_bookkeeping, Path(folder).iterdir())):
            raise TigonError(f"--output-dir {output_dir} already holds files. Choose a new folder.")
        console.print("Drawing images, and building a small Qwen3-VL-MoE with random weights.")
        (_run_grpo_demo if grpo else _run_sft_demo)(Path(folder), console)


def _run_sft_demo(folder: Path, console: Console) -> None:
    from tigon.demo.evaluation import generate_answers, show_results
    from tigon.demo.sft import prepare_sft_demo

    files = prepare_sft_demo(folder)
    before = generate_answers(files.untrained, files.held_out)
    _train(files.config, console)
    show_results(console, files.held_out, before, generate_answers(files.trained, files.held_out))


def _run_grpo_demo(folder: Path, console: Console) -> None:
    from tigon.demo.evaluation import generate_answers, show_results
    from tigon.demo.grpo import NAME_THE_COLOUR, prepare_grpo_demo

    files = prepare_grpo_demo(folder)
    console.print("First it learns the colours' names from random answers, so that it can guess.")
    _train(files.warm_start_config, console)
    _train(files.grpo_config, console)
    before, after = (
        generate_answers(model, files.held_out, NAME_THE_COLOUR) for model in (files.before, files.after)
    )
    show_results(console, files.held_out, before, after, NAME_THE_COLOUR)


def _train(config: Path, console: Console) -> None:
    console.print(f"\n$ tigon train {config}", style="bold", markup=False, soft_wrap=True)
    train(config)
