import pytest

from tigon.data.chats import Chat, Turn, parse_chat
from tigon.errors import TigonError

QUESTION = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, QUESTION, REPLY], "images": ["a.png"]},
        {"messages": [SYSTEM, QUESTION, REPLY], "system": "loses to the message", "images": "a.png"},
        {"conversations": SHAREGPT, "system": "S", "image": "a.png", "id": 7, "videos": None},
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "images": ["a.png"]},
    ],
)
def test_every_row_format_gives_the_same_chat(row):
    turns = (Turn("system", "S"), Turn("user", "Q"), Turn("assistant", "A"))
    assert parse_chat(row) == Chat(turns, ("a.png",))


def test_alpaca_history_comes_first_and_the_input_joins_the_instruction():
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]], "images": None}
    assert [turn.text for turn in parse_chat(row).turns] == ["Hi", "Hello", "Add.\n1 2", "3"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", "must be a JSON object"),
        ({"prompt": "Q"}, "its keys are 'prompt'"),
        ({"messages": "Q"}, "must be a list"),
        ({"messages": []}, "the turns are: none"),
        ({"messages": [QUESTION]}, "the turns are: user"),
        ({"messages": [QUESTION, QUESTION, REPLY, REPLY]}, "must alternate"),
        ({"messages": [QUESTION, {"role": "tool", "content": "A"}]}, "message 2 has the role 'tool'"),
        ({"messages": [QUESTION, {"role": "assistant"}]}, "message 2 has no `content`"),
        ({"messages": [QUESTION, REPLY | {"content": None}]}, "must be a string, not None"),
        ({"messages": [QUESTION, REPLY | {"content": "\ud83d"}]}, "surrogate"),
        ({"messages": [QUESTION, REPLY | {"loss": False}]}, "`loss`, which is not supported"),
        ({"messages": [QUESTION, REPLY], "videos": ["a.mp4"]}, "`videos` is not supported"),
        ({"messages": [QUESTION, REPLY], "images": [3]}, "each path in `images`"),
        ({"messages": [QUESTION, REPLY], "label": False}, "`label` is false, which marks a reply to avoid"),
        ({"messages": [QUESTION | {"content": [{"type": "image"}]}, REPLY]}, "one string with <image>"),
        ({"instruction": "Q"}, "has no `output`"),
        ({"instruction": "Q", "output": "A", "history": ["Hi"]}, "pairs"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, message):
    with pytest.raises(TigonError, match=message):
        parse_chat(row)
