"""Evaluates a saved model. Stock transformers generates the answers, to show that it loads the result."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tigon.data.media.stock_processor import image_processor_class
from tigon.demo.images import QUESTION, ShapeImage

_MAX_ANSWER_TOKENS = 6
_ROWS_SHOWN = 8
_SYMBOLS = {"circle": "●", "square": "■", "triangle": "▲", "cross": "✚"}


class Task(NamedTuple):
    """A question that is asked of every image, and the function that gives its right answer."""

    question: str
    answer_to: Callable[[ShapeImage], str]


NAME_THE_SHAPE = Task(QUESTION, lambda sample: sample.answer)


def generate_answers(
    model_folder: Path, samples: Sequence[ShapeImage], task: Task = NAME_THE_SHAPE
) -> list[str]:
    """Returns the model's greedy answer for each image."""
    # transformers' annotations allow neither `generate` on this class nor images in a chat.
    model: Any = AutoModelForImageTextToText.from_pretrained(model_folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(model_folder)
    processor = image_processor_class().from_pretrained(model_folder)
    images = processor([sample.image for sample in samples], return_tensors="pt")

    # The images have one size, so one prompt serves them all.
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": task.question}]}
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    placeholder = tokenizer.convert_ids_to_tokens(model.config.image_token_id)
    image_tokens = int(images["image_grid_thw"][0].prod()) // processor.merge_size**2
    prompt_ids = tokenizer.encode(prompt.replace(placeholder, placeholder * image_tokens))
    ids = torch.tensor([prompt_ids] * len(samples))

    generated = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=(ids == model.config.image_token_id).int(),
        **images,
        max_new_tokens=_MAX_ANSWER_TOKENS,
        do_sample=False,
    )
    answers: list[str] = tokenizer.batch_decode(generated[:, len(prompt_ids) :], skip_special_tokens=True)
    return answers


def show_results(
    console: Console,
    samples: Sequence[ShapeImage],
    before: Sequence[str],
    after: Sequence[str],
    task: Task = NAME_THE_SHAPE,
) -> None:
    """Prints a few answers from before and after training, and the accuracy over all of them."""
    table = Table("Held-out image", "Before training", "After training", title=f'"{task.question}"')
    truths = list(map(task.answer_to, samples))
    for sample, *answers in list(zip(samples, before, after, strict=True))[:_ROWS_SHOWN]:
        symbol = "" if console.options.ascii_only else f"{_SYMBOLS[sample.shape]} "
        drawn = Text.assemble((symbol, sample.colour), f"{sample.colour} {sample.shape}")
        table.add_row(drawn, *(_styled_answer(answer, task.answer_to(sample)) for answer in answers))
    console.print()
    console.print(table)
    console.print(
        f"Right answers on {len(samples)} held-out images: "
        f"{_accuracy(before, truths):.1%} before, [bold]{_accuracy(after, truths):.1%} after[/bold]"
    )


def _styled_answer(answer: str, truth: str) -> Text:
    # An untrained model writes arbitrary bytes, and some of those would steer the terminal.
    printable = "".join(c if c.isascii() and c.isprintable() else "?" for c in answer)
    return Text(printable, style="bold" if answer == truth else "dim")


def _accuracy(answers: Sequence[str], truths: Sequence[str]) -> float:
    return sum(answer == truth for answer, truth in zip(answers, truths, strict=True)) / len(truths)
