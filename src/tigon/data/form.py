"""The forms in which rows can be read. Each training objective declares the one that it needs."""

from enum import Enum, auto


class DataForm(Enum):
    CHAT = auto()  # A conversation whose replies carry loss.
    PAIR = auto()  # A chosen and a rejected reply to the same prompt.
    PROMPT = auto()  # A conversation up to the reply that the model is to generate.
    DOCUMENT = auto()  # Plain text, all of which carries loss.
