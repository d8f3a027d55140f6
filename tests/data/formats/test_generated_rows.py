"""Each text and image of a generated row reaches the sample, or is listed, or the row is refused."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
from PIL import Image

from support.data.jobs import Opened, chat_row, write_rows
from tigon.data.form import DataForm
from tigon.data.media.encoder import files_of
from tigon.data.readers.sources import Source
from tigon.errors import TigonError

ROWS = 150
IMAGES = 40
METADATA_KEYS = ["id", "source", "category", "lang"]
CONTENT_KEYS = [
    *("passage", "choices", "context", "notes", "question", "prompt", "input", "output", "response"),
    *("system", "history", "text", "reasoning", "caption"),
]
MEDIA_KEYS = ["image", "images", "image_path", "file_name", "id"]


class RowMaker:
    """Gives every text and every image a name of its own, and remembers the key that holds it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.texts, self.images = {}, {}
        self.is_noisy = self.random.random() < 0.6

    def text(self, key=None):
        self.texts[text := f"w{len(self.texts)}x"] = key
        return text

    def image(self, key=None):
        self.images[name := f"{len(self.images)}.png"] = key
        return name

    def with_extras(self, fields, chance):
        """Adds keys that may be metadata, empty, content or media."""
        while self.random.random() < chance:
            kinds = [METADATA_KEYS, None, *([CONTENT_KEYS, MEDIA_KEYS] * self.is_noisy)]
            keys = self.random.choice(kinds)
            if (key := self.random.choice(keys or CONTENT_KEYS + MEDIA_KEYS)) in fields:
                continue
            if keys is None:
                fields[key] = self.random.choice(["", None])
            else:
                fields[key] = self.image(key) if keys is MEDIA_KEYS else self.text(key)
        return dict(self.random.sample(list(fields.items()), len(fields)))

    def content(self, style, role):
        if style in ("openai", "sharegpt"):
            return self.text()
        text_key, image_key = ("value", "value") if style == "llama-factory" else ("text", "image")
        parts = [{"type": "text", text_key: self.text()}]
        if role == "user" and self.random.random() < 0.4:
            parts.insert(self.random.randrange(2), {"type": "image", image_key: self.image()})
        return [self.with_extras(part, 0.1) for part in parts]

    def message(self, style, role):
        content = self.content(style, role)
        if style == "sharegpt":
            return self.with_extras({"from": {"user": "human"}.get(role, "gpt"), "value": content}, 0.1)
        return self.with_extras({"role": role, "content": content}, 0.1)

    def messages(self, style, ends_on_reply):
        roles = ["user", "assistant"] * self.random.randint(1, 2)
        return [self.message(style, role) for role in (roles if ends_on_reply else roles[:-1])]

    def cell(self, value):
        """A list as JSON holds it, or as a CSV cell does."""
        return self.random.choice([lambda same: same, json.dumps, repr])(value)

    def row(self, form):
        style = self.random.choice(["openai", "sharegpt", "parts", "llama-factory"])
        asking = self.random.choice(["instruction", "query", "prompt", "question", "problem"])
        answering = self.random.choice(["output", "response", "completion", "answer"])
        forms = {
            "chat": lambda: {"messages": self.cell(self.messages(style, True))},
            "columns": lambda: {asking: self.text(asking), answering: self.text(answering)},
            "history": lambda: forms["columns"]() | {"history": self.cell([[self.text(), self.text()]])},
            "exchanges": lambda: {
                "conversation": [self.with_extras({"human": self.text(), "assistant": self.text()}, 0.2)]
            },
            "completion": lambda: {
                "prompt": self.cell(self.messages(style, False)),
                "completion": self.cell([self.message(style, "assistant")]),
            },
            "pair": lambda: {asking: self.text(asking), "chosen": self.text(), "rejected": self.text()},
            "whole chats": lambda: {
                key: self.cell(self.messages(style, True)) for key in ("chosen", "rejected")
            },
            "rejected response": lambda: forms["chat"]() | {"rejected_response": self.text()},
            "prompt": lambda: {
                "prompt": self.cell(self.messages(style, False)),
                "answer": self.text("answer"),
            },
            "document": lambda: {"text": self.text("text")},
        }
        return self.with_extras(forms[form](), 0.6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    for number in range(IMAGES):
        Image.new("RGB", (64, 64)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def encoder_for(folder, small_model):
    @cache
    def encoder(is_pair):
        row = {"prompt": "Q", "chosen": "A", "rejected": "B"} if is_pair else chat_row("Q", "A")
        dataset = write_rows(folder / f"{is_pair}.jsonl", [row])
        return Opened(
            model_name_or_path=small_model, dataset=dataset, stage="dpo" if is_pair else "sft"
        ).encoder

    forms = {"sft": DataForm.CHAT, "dpo": DataForm.PAIR, "grpo": DataForm.PROMPT, "pt": DataForm.DOCUMENT}
    return lambda stage: replace(encoder(stage == "dpo"), form=forms[stage])


@pytest.mark.parametrize(
    ("stage", "form"),
    [
        *(("sft", form) for form in ("chat", "columns", "history", "exchanges", "completion")),
        *(("dpo", form) for form in ("pair", "whole chats", "rejected response")),
        *(("grpo", form) for form in ("prompt", "columns")),
        ("pt", "document"),
    ],
)
def test_nothing_in_a_row_is_lost(encoder_for, folder, stage, form):
    encoder, source, refused = encoder_for(stage), Source("rows", (), None, (folder,)), 0
    for seed in range(ROWS):
        maker = RowMaker(seed)
        row = maker.row(form)
        try:
            examples = [example for item in encoder.encode(row, source) for example in item]
        except TigonError:
            if not maker.is_noisy:
                raise
            refused += 1
            continue
        seen = "".join(encoder.text_of(example.ids.tolist()) for example in examples)
        listed = {key.rpartition(".")[2] for key in examples[0].metadata}
        for_reward = examples[0].question.extra_info.values() if stage == "grpo" else ()
        for text, key in maker.texts.items():
            is_metadata = key in listed and key in [*METADATA_KEYS, "answer"]
            assert text in seen or is_metadata or text in for_reward, (row, text)
        shown = {file.name for example in examples for image in example.images for file in files_of(image)}
        assert shown == maker.images.keys(), row
    assert 0 < refused < ROWS / 2
