import json

import pytest

from tigon.data.formats.chats import Chat, Turn, boxes_of, parse_chat, parse_document, parse_pair, with_boxes
from tigon.data.formats.turns import Document, ToolCall
from tigon.errors import TigonError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


QUESTION, REPLY, SYSTEM = said("user", "Q"), said("assistant", "A"), said("system", "S")
SHOWN = said("user", "<image>Q")
SHAREGPT = [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]
TEXT_PART = {"type": "text", "text": "Q"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, SHOWN, REPLY], "images": ["a.png"]},
        {"messages": [SYSTEM, SHOWN, REPLY], "system": "S", "images": "a.png"},
        {"messages": json.dumps([SYSTEM, SHOWN, REPLY]), "images": '["a.png"]', "videos": "", "tools": ""},
        {"conversations": SHAREGPT, "system": "S", "image": "a.png", "id": 7, "videos": None},
        {"instruction": "<image>Q", "input": "", "output": "A", "system": "S", "images": ["a.png"]},
        {"query": "<image>Q", "response": "A", "system": "S", "images": [{"bytes": None, "path": "a.png"}]},
        {"Instruction": "<image>Q", "OUTPUT": "A", "System": "S", "Images": "a.png"},
        {"messages": [said("System", "S"), said(" USER", "<image>Q"), REPLY], "images": "a.png"},
        {"prompt": [SYSTEM, SHOWN], "completion": [REPLY], "images": ["a.png"]},
        {"messages": [SYSTEM, said("user", [{"type": "image"}, TEXT_PART]), REPLY], "images": ["a.png"]},
        *(
            {"messages": [SYSTEM, said("user", [part, TEXT_PART]), said("assistant", [{"text": "A"}])]}
            for part in (
                {"type": "image", "image": "a.png", "text": None},
                {"type": "image", "url": "a.png"},
                {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}},
                {"type": "input_image", "image_url": "a.png"},
            )
        ),
    ],
)
def test_every_row_format_gives_the_same_chat(row):
    turns = (Turn("system", "S"), Turn("user", "<image>Q"), Turn("assistant", "A"))
    assert parse_chat(row) == Chat(turns, ("a.png",))


def test_alpaca_history_comes_first_and_the_input_joins_the_instruction():
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]], "images": None}
    assert [turn.text for turn in parse_chat(row).turns] == ["Hi", "Hello", "Add.\n1 2", "3"]


def test_media_are_listed_in_the_order_of_their_markers():
    parts = [
        {"type": "text", "text": "<image><video>"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
        {"type": "video", "video": ["1.jpg", "2.jpg"]},
    ]
    messages = [said("user", parts), said("assistant", "<image> is a tag"), said("tool", "<image>"), REPLY]
    chat = parse_chat({"messages": messages, "images": ["a.png", b"last"], "video": "a.mp4"})
    assert (chat.images, chat.videos) == (("a.png", b"png", b"last"), ("a.mp4", ("1.jpg", "2.jpg")))


ARGUMENTS = {"city": "北京", "days": 2}
CALL = {"name": "weather", "arguments": ARGUMENTS}
CALL_WITH_TEXT = CALL | {"arguments": json.dumps(ARGUMENTS)}


@pytest.mark.parametrize(
    "calling",
    [
        [said("assistant", None, tool_calls=[{"type": "function", "function": CALL}] * 2)],
        [{"role": "assistant", "tool_calls": [{"id": "1", "function": CALL_WITH_TEXT}, CALL]}],
        [said("tool_call", json.dumps(CALL)), said("tool_call", CALL_WITH_TEXT)],
        [said("assistant", ""), said("tool_call", json.dumps([CALL, CALL_WITH_TEXT]))],
        [said("function_call", "\n".join([f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"] * 2))],
    ],
)
@pytest.mark.parametrize("tools", [[{"name": "w"}], '[{"type": "function", "function": {"name": "w"}}]'])
def test_calls_are_parsed_once_from_text_or_objects(calling, tools):
    results = [said("tool", "晴"), said("tool_response", {"sky": "晴"})]
    chat = parse_chat({"messages": [QUESTION, *calling, *results, REPLY], "tools": tools})
    assert chat.turns[1:4] == (
        Turn("assistant", "", calls=(ToolCall("weather", ARGUMENTS),) * 2),
        Turn("tool", "晴"),
        Turn("tool", '{"sky": "晴"}'),
    )
    assert chat.tools == ({"type": "function", "function": {"name": "w"}},)


@pytest.mark.parametrize(
    ("keys", "weight"),
    [({"loss": None}, 1), ({"loss": False}, 0), ({"loss": True, "loss_scale": 2.5}, 2.5), ({"weight": 0}, 0)],
)
def test_a_reply_may_weigh_its_loss(keys, weight):
    assert parse_chat({"messages": [QUESTION, REPLY | keys]}).turns[1].weight == weight


WORSE = said("assistant", "B")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SHOWN], "chosen": REPLY, "rejected": WORSE},
        {"instruction": "<image>Q", "chosen": "A", "rejected": "B"},
        {"prompt": "<image>\nQ", "chosen": "A", "rejected": "B"},
        {"prompt": [SHOWN], "chosen": [REPLY], "rejected": [WORSE]},
        {"chosen": [SHOWN, REPLY], "rejected": [SHOWN, WORSE]},
        {"messages": [SHOWN, REPLY], "rejected_response": "B"},
        {"query": "<image>Q", "response": "A", "rejected_response": "B"},
        {"messages": [SHOWN, REPLY], "rejected_messages": [SHOWN, WORSE]},
    ],
)
def test_every_preference_format_gives_the_same_pair(row):
    row = row | {"image": "a.png"}
    chats = (Chat((Turn("user", "<image>Q"), Turn("assistant", text)), ("a.png",)) for text in "AB")
    assert parse_pair(row) == tuple(chats)
    with pytest.raises(TigonError, match="set stage: dpo"):
        parse_chat(row)


def test_a_pair_may_differ_in_its_images():
    pair = parse_pair({"messages": [SHOWN, REPLY], "images": ["a.png"], "rejected_images": ["b.png"]})
    assert [chat.images for chat in pair] == [("a.png",), ("b.png",)]


def test_a_row_of_another_stage_is_refused():
    with pytest.raises(TigonError, match="stage dpo needs `chosen` and `rejected`"):
        parse_pair({"messages": [QUESTION, REPLY]})
    with pytest.raises(TigonError, match="use stage sft"):
        parse_document({"messages": [QUESTION, REPLY]})
    with pytest.raises(TigonError, match="stage pt reads `text`"):
        parse_document({"instruction": "Q", "output": "A"})


@pytest.mark.parametrize("row", [{"text": "A", "url": "u"}, {"content": "A"}, {"messages": [REPLY]}])
def test_every_document_format_gives_the_same_text(row):
    assert parse_document(row) == Document("A")


def grounded(reply, **objects):
    return {"query": "<image><image>Find <ref-object>", "response": reply, "images": ["a", "b"]} | {
        "objects": {"ref": ["cats"], **objects}
    }


def test_boxes_are_scaled_to_a_thousand_by_their_own_image():
    reply = '<bbox> [{"bbox_2d": <bbox>, "label": "<ref-object>"}]'
    row = grounded(reply, ref=["cats", "<bbox>"], bbox=[[64, 12], [10, 20.5, 201, 50]], image_id=[0, 1])
    chat, sizes = parse_chat(row), [(640, 480), (200, 100)]
    assert boxes_of(chat, sizes) == [(0, "cats", (100, 25, 100, 25)), (1, "<bbox>", (50, 205, 1000, 500))]
    filled = with_boxes(chat, sizes)
    assert [turn.text for turn in filled.turns] == [
        "<image><image>Find cats",
        '[100, 25] [{"bbox_2d": [50, 205, 1000, 500], "label": "<bbox>"}]',
    ]
    assert chat.has_boxes and not filled.has_boxes


def test_boxes_may_be_shares_but_must_lie_in_their_image():
    chat = parse_chat(grounded("<bbox>", bbox=[[0, 0.25, 0.5, 1]], bbox_type="norm1"))
    assert with_boxes(chat, [(7, 9)] * 2).turns[1].text == "[0, 250, 500, 1000]"
    as_tokens = with_boxes(chat, [(7, 9)] * 2, as_tokens=True)
    assert as_tokens.turns[1].text == "<|box_start|>(0,250),(500,1000)<|box_end|>"
    with pytest.raises(TigonError, match="outside its image of 64 x 96"):
        with_boxes(parse_chat(grounded("<bbox>", bbox=[[0, 0, 96, 64]])), [(64, 96)] * 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", "must be a JSON object"),
        ({"body": "Q"}, "its keys are 'body'"),
        ({"text": "Q"}, "needs `stage: pt`"),
        ({"messages": "Q"}, "must be a list"),
        ({"messages": []}, "the turns are: none"),
        ({"messages": [QUESTION]}, "the turns are: user"),
        ({"messages": [QUESTION, QUESTION, REPLY, REPLY]}, "must alternate"),
        ({"messages": [QUESTION, said("ai", "A")]}, "message 2 has the role 'ai'"),
        ({"messages": [QUESTION, {"role": "assistant"}]}, "message 2 has no `content`"),
        ({"messages": [QUESTION, said("assistant", None)]}, "must be a string, not None"),
        ({"messages": [QUESTION, said("assistant", "\ud83d")]}, "surrogate"),
        (
            {"messages": [QUESTION, said("tool_call", {"name": "f", "arguments": {"a": "\ud800"}})]},
            "surrogate",
        ),
        ({"messages": [QUESTION, said("tool_call", "{'name': 'f'}")]}, "call in message 2 is not valid JSON"),
        ({"messages": [QUESTION, said("tool_call", {"name": "f", "arguments": "a=1"})]}, "a JSON object"),
        ({"messages": [QUESTION, REPLY | {"loss": "no"}]}, "true or false"),
        ({"messages": [QUESTION, REPLY | {"loss_scale": -1}]}, "a number from 0"),
        ({"messages": [QUESTION, said("assistant", "<image>")], "images": ["a.png"]}, "1 image.* 0 <image>"),
        ({"messages": [SHOWN, REPLY, SHOWN, REPLY], "images": "a.png"}, "1 image.* 2 <image>"),
        ({"messages": [SHOWN, REPLY], "images": [3]}, "each entry of `images`"),
        ({"messages": [SHOWN, REPLY], "images": ["data:image/png;base64,?"]}, "valid base64"),
        ({"messages": [QUESTION, REPLY], "audios": ["a.wav"]}, "has `audios`"),
        ({"messages": [said("user", [{"type": "input_audio"}]), REPLY]}, "part of type 'audio'"),
        ({"messages": [QUESTION, said("assistant", [{"type": "image"}])]}, "only a user or a tool"),
        ({"messages": [QUESTION, REPLY], "label": False}, "`label` is false, which marks a reply to avoid"),
        ({"instruction": "Q"}, "has no `output`"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "`context` is not read"),
        ({"question": "Q", "answer": "4", "solution": "2 + 2"}, "`solution` is not read.*response"),
        ({"instruction": "Q", "output": "A", "history": ["Hi"]}, "pairs"),
        (grounded("<bbox>"), "0 `bbox` but the turns have 1"),
        (grounded("<bbox>", bbox=[[1, 2, 3]]), r"must be \[x1"),
        (grounded("<bbox>", bbox=[[9, 9, 2, 2]]), "ends before it starts"),
        (grounded("<bbox>", bbox=[[1, 2]], image_id=[2]), "on image 2"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, message):
    with pytest.raises(TigonError, match=message):
        parse_chat(row)
