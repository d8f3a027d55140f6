"""`tigon demo`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tigon.cli.train import train
from tigon.errors import TigonError


def demo(
    output_dir: Annotated[
        Path | None,
        typer.Option(help="A new folder in which to keep the pictures, the config and both models."),
    ] = None,
) -> None:
    """Teach a small Qwen3-VL-MoE to name coloured shapes. Needs no GPU and no download."""
    if output_dir is not None and output_dir.is_file():
        raise TigonError(f"--output-dir {output_dir} is a file. Choose a new folder.")
    if output_dir is not None and output_dir.is_dir() and any(output_dir.iterdir()):
        raise TigonError(f"--output-dir {output_dir} already holds files. Choose a new folder.")

    from tigon.demo.lesson import prepare_lesson
    from tigon.demo.quiz import answer_quiz, show_results

    console = Console(highlight=False)
    with nullcontext(output_dir) if output_dir else tempfile.TemporaryDirectory() as folder:
        console.print("Drawing pictures, and building a small Qwen3-VL-MoE with random weights.")
        lesson = prepare_lesson(Path(folder))
        before = answer_quiz(lesson.untrained, lesson.unseen)
        console.print(f"\n$ tigon train {lesson.config}", style="bold", markup=False, soft_wrap=True)
        train(lesson.config)
        show_results(console, lesson.unseen, before, answer_quiz(lesson.trained, lesson.unseen))
