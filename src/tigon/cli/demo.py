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
        typer.Option(help="A new folder in which to keep the pictures, the config and both models."),
    ] = None,
    grpo: Annotated[bool, typer.Option("--grpo", help="Teach it colours by rewards alone.")] = False,
) -> None:
    """Teach a small Qwen3-VL-MoE to name coloured shapes. Needs no GPU and no download."""
    if output_dir is not None and output_dir.is_file():
        raise TigonError(f"--output-dir {output_dir} is a file. Choose a new folder.")

    console = Console(highlight=False)
    place = nullcontext(output_dir) if output_dir else tempfile.TemporaryDirectory()
    with place as folder, locked(Path(folder), "--output-dir"):
        if not all(map(is_bookkeeping, Path(folder).iterdir())):
            raise TigonError(f"--output-dir {output_dir} already holds files. Choose a new folder.")
        console.print("Drawing pictures, and building a small Qwen3-VL-MoE with random weights.")
        (_teach_by_rewards if grpo else _teach_by_answers)(Path(folder), console)


def _teach_by_answers(folder: Path, console: Console) -> None:
    from tigon.demo.lesson import prepare_lesson
    from tigon.demo.quiz import answer_quiz, show_results

    lesson = prepare_lesson(folder)
    before = answer_quiz(lesson.untrained, lesson.unseen)
    _train(lesson.config, console)
    show_results(console, lesson.unseen, before, answer_quiz(lesson.trained, lesson.unseen))


def _teach_by_rewards(folder: Path, console: Console) -> None:
    from tigon.demo.quiz import answer_quiz, show_results
    from tigon.demo.rewarded import COLOURING, prepare_rewarded_lesson

    lesson = prepare_rewarded_lesson(folder)
    console.print("First it learns the colours' names from random answers, so that it can guess.")
    _train(lesson.guessing, console)
    _train(lesson.rewarded, console)
    before, after = (answer_quiz(model, lesson.unseen, COLOURING) for model in (lesson.before, lesson.after))
    show_results(console, lesson.unseen, before, after, COLOURING)


def _train(config: Path, console: Console) -> None:
    console.print(f"\n$ tigon train {config}", style="bold", markup=False, soft_wrap=True)
    train(config)
