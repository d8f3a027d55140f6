"""Asks a saved model about pictures. Stock transformers answers, which shows that it can use the result."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tigon.data.media.stock_processor import image_processor_class
from tigon.demo.pictures import QUESTION, Picture

_LONGEST_ANSWER_TOKENS = 6
_ROWS_SHOWN = 8
_SYMBOLS = {"circle": "●", "square": "■", "triangle": "▲", "cross": "✚"}


class Quiz(NamedTuple):
    question: str
    answer_to: Callable[[Picture], str]


NAMING = Quiz(QUESTION, lambda picture: picture.answer)


def answer_quiz(model_folder: Path, pictures: Sequence[Picture], quiz: Quiz = NAMING) -> list[str]:
    # transformers' annotations allow neither `generate` on this class nor images in a chat.
    model: Any = AutoModelForImageTextToText.from_pretrained(model_folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(model_folder)
    processor = image_processor_class().from_pretrained(model_folder)
    images = processor([picture.image for picture in pictures], return_tensors="pt")

    # The pictures have one size, so one prompt serves them all.
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": quiz.question}]}
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    placeholder = tokenizer.convert_ids_to_tokens(model.config.image_token_id)
    image_tokens = int(images["image_grid_thw"][0].prod()) // processor.merge_size**2
    prompt_ids = tokenizer.encode(prompt.replace(placeholder, placeholder * image_tokens))
    ids = torch.tensor([prompt_ids] * len(pictures))

    generated = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=(ids == model.config.image_token_id).int(),
        **images,
        max_new_tokens=_LONGEST_ANSWER_TOKENS,
        do_sample=False,
    )
    answers: list[str] = tokenizer.batch_decode(generated[:, len(prompt_ids) :], skip_special_tokens=True)
    return answers


def show_results(
    console: Console,
    pictures: Sequence[Picture],
    before: Sequence[str],
    after: Sequence[str],
    quiz: Quiz = NAMING,
) -> None:
    table = Table("Unseen picture", "Before training", "After training", title=f'"{quiz.question}"')
    truths = list(map(quiz.answer_to, pictures))
    for picture, *answers in list(zip(pictures, before, after, strict=True))[:_ROWS_SHOWN]:
        symbol = "" if console.options.ascii_only else f"{_SYMBOLS[picture.shape]} "
        drawn = Text.assemble((symbol, picture.colour), f"{picture.colour} {picture.shape}")
        table.add_row(drawn, *(_marked(answer, quiz.answer_to(picture)) for answer in answers))
    console.print()
    console.print(table)
    console.print(
        f"Right answers on {len(pictures)} unseen pictures: "
        f"{_accuracy(before, truths):.1%} before, [bold]{_accuracy(after, truths):.1%} after[/bold]"
    )


def _marked(answer: str, truth: str) -> Text:
    # An untrained model writes arbitrary bytes, and some of those would steer the terminal.
    printable = "".join(c if c.isascii() and c.isprintable() else "?" for c in answer)
    return Text(printable, style="bold" if answer == truth else "dim")


def _accuracy(answers: Sequence[str], truths: Sequence[str]) -> float:
    return sum(answer == truth for answer, truth in zip(answers, truths, strict=True)) / len(truths)
