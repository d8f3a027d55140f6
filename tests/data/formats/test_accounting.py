"""Every filled key of a row is read, is listed as metadata, or refuses the row."""

import json

import pytest

from tigon.data.formats.accounting import Accounting
from tigon.data.formats.chats import parse_chat, parse_document, parse_pair, parse_prompt
from tigon.data.formats.columns import Columns, ColumnSettings, RowFormat
from tigon.errors import TigonError

ASKED, ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
CHAT = {"messages": [ASKED, ANSWERED]}
PLAIN = {"question": "Why?", "answer": "So."}


def read(row, columns=None, ignored=(), folder=None, row_format=None):
    """The texts of the row's turns, and its metadata keys."""
    accounting = Accounting(ColumnSettings(columns or {}, ignored), [folder] if folder else [])
    return [turn.text for turn in parse_chat(row, row_format, accounting).turns], accounting.metadata


@pytest.mark.parametrize(
    ("row", "key", "prompt", "question"),
    [
        (PLAIN | {"instruction": "Be brief."}, "question", "instruction,question", "Be brief.\nWhy?"),
        (
            {"prompt": "In French:", "query": "Hi", "response": "So."},
            "prompt",
            "query,prompt",
            "Hi\nIn French:",
        ),
        (PLAIN | {"choices": ["Cod", "Cat"]}, "choices", "question,choices", "Why?\nCod\nCat"),
        (PLAIN | {"choices": [4, 5]}, "choices", "question,choices", "Why?\n4\n5"),
        (
            PLAIN | {"choices": {"text": ["Cod", "Cat"], "label": ["A", "B"]}},
            *("choices", "question,choices", "Why?\nA: Cod\nB: Cat"),
        ),
        (PLAIN | {"Passage": "It is blue."}, "Passage", "question,Passage", "Why?\nIt is blue."),
        (PLAIN | {"option_a": 7}, "option_a", "question,option_a", "Why?\n7"),
        (PLAIN | {"symptoms": "cough"}, "symptoms", "question,symptoms", "Why?\ncough"),
        (PLAIN | {"source": "Es ist blau."}, "source", "question,source", "Why?\nEs ist blau."),
        ({"question": "Why?", "source": "Ja", "target": "So."}, "source", "question,source", "Why?\nJa"),
        (PLAIN | {"target_lang": "French"}, "target_lang", "question,target_lang", "Why?\nFrench"),
    ],
)
def test_content_refuses_the_row_and_both_remedies_work(row, key, prompt, question):
    with pytest.raises(TigonError) as refusal:
        read(row)
    assert f'`columns: {{prompt: "{prompt}"}}`' in str(refusal.value)
    assert f"`ignore_columns: {key}`" in str(refusal.value)
    assert read(row, {"prompt": prompt}) == ([question, "So."], ())
    assert read(row, ignored=(key,))[1] == (key,)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (CHAT | {"input": "More"}, "input"),
        (CHAT | {"history": [["Hi", "Hello"]]}, "history"),
        (CHAT | {"output": "Because."}, "output"),
        (CHAT | {"conversations": [{"from": "human", "value": "Else"}]}, "conversations"),
        (CHAT | {"objects": {"bbox": [[1, 2, 3, 4]]}}, "objects"),
        (CHAT | {"image_url": "https://example.com/1"}, "image_url"),
        (CHAT | {"file": "missing.png"}, "file"),
        (CHAT | {"scan": {"bytes": b"png"}}, "scan"),
        (CHAT | {"chat_template_kwargs": {"response_prefix": "Well"}}, "response_prefix"),
        *(
            (CHAT | {key: [1]}, key)
            for key in ("margin", "teacher_prompt", "negative_messages", "ref_audios")
        ),
        ({"messages": [{"role": "system", "content": "S"}, ASKED, ANSWERED], "system": "Other"}, "system"),
        ({"messages": [ASKED | {"context": "C"}, ANSWERED]}, "context"),
        ({"messages": [ASKED | {"loss_weight": 1.0}, ANSWERED]}, "loss_weight"),
        ({"messages": [ASKED | {"audio": "a.wav"}, ANSWERED]}, "audio"),
        ({"messages": [ASKED, ANSWERED | {"images": ["a.png"]}]}, "images"),
        ({"messages": [ASKED, ANSWERED | {"mask": True}]}, "mask"),
        (
            {"messages": [ASKED | {"content": [{"type": "text", "text": "Q", "image": "a.png"}]}, ANSWERED]},
            "image",
        ),
        ({"messages": [ASKED | {"content": [{"image": "a.png", "caption": "Cat"}]}, ANSWERED]}, "caption"),
        ({"messages": [ASKED | {"content": [{"image": "a.png", "nframes": 2}]}, ANSWERED]}, "nframes"),
        ({"messages": [ASKED, ANSWERED | {"tool_calls": [{"name": "f", "kwargs": {"a": "b"}}]}]}, "kwargs"),
        ({"query": "<ref-object>", "response": "A", "objects": {"ref": ["a"], "caption": "Cat"}}, "caption"),
        (CHAT | {"video": "a.mp4", "fps": 30}, "fps"),
    ],
)
def test_a_key_that_cannot_be_read_is_refused_by_name_until_it_is_ignored(row, key):
    with pytest.raises(TigonError, match=f"`{key}`.*`ignore_columns: {key}`"):
        read(row)
    assert [listed.rpartition(".")[2] for listed in read(row, ignored=(key,))[1]] == [key]


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "a-1", "source": "GPT-4 Comparison Data", "category": "Open QA", "split": "train"},
        {"prompt_id": "f0e3", "prompt": "Why?", "score": "4.5", "helpfulness": 3, "is_valid": True},
        {"modelName": "m", "lang": "zh", "topic": "数学", "tags": ["a", "b"], "Unnamed: 0": "12"},
        {"metadata": {"note": "Any text at all, even a sentence."}, "url": "https://example.com/a"},
        {"text": "### Instruction:\nWhy?\n\n### Response:\nSo."},
        {"solution": "5", "data_source": "geo", "reward_model": {"ground_truth": "5"}, "channel": "math"},
        {"image_id": "17", "num_tokens": 9, "label": 2},
    ],
)
@pytest.mark.parametrize("row", [CHAT, {"instruction": "Why?", "output": "So."}])
def test_metadata_is_listed_and_the_row_trains(row, columns):
    texts, listed = read(row | columns | {"passage": "", "choices": None})
    assert (texts, sorted(listed)) == (["Why?", "So."], sorted(columns))


def test_metadata_of_messages_pairs_and_documents_is_listed():
    assert read({"messages": [ASKED | {"name": "ann", "weight": 0}, ANSWERED]})[1] == ("message.name",)
    accounting = Accounting()
    pair = {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, ANSWERED | {"content": "No."}]}
    parse_pair(pair | CHAT | {"prompt": "Why?", "score_chosen": 8.0}, None, accounting)
    assert accounting.metadata == ("messages", "prompt", "score_chosen")
    accounting = Accounting()
    parse_document(
        {"text": "T", "title": "On tides", "dump": "CC-1", "file_path": "s3://a/b.gz"}, None, accounting
    )
    assert accounting.metadata == ("title", "dump", "file_path")
    with pytest.raises(TigonError, match='prompt: "text,summary"'):
        parse_document({"text": "T", "summary": "S"})


@pytest.mark.parametrize("key", ["image_path", "id", "source"])
def test_a_column_that_names_existing_media_is_never_metadata(tmp_path, key):
    (tmp_path / "p.jpg").write_bytes(b"jpg")
    row = PLAIN | {key: "p.jpg"}
    for row_format in (None, RowFormat(Columns(prompt="question", response="answer"))):
        with pytest.raises(TigonError, match=f'`{key}` names media.*images"?: "{key}"'):
            read(row, folder=tmp_path, row_format=row_format)
    with pytest.raises(TigonError, match="names media"):
        parse_prompt(row, None, "", Accounting(None, [tmp_path]))
    with pytest.raises(TigonError, match="names media"):
        read(row | {"image": "other.jpg"}, folder=tmp_path)
    assert read(row, {"images": key}, folder=tmp_path) == (["<image>Why?", "So."], ())
    assert read(row | {"image": "p.jpg"}, folder=tmp_path) == (["<image>Why?", "So."], (key,))


def test_of_two_filled_spellings_of_a_column_neither_is_dropped():
    with pytest.raises(TigonError, match="`Question` is not read"):
        read(PLAIN | {"Question": "How?"})


def test_a_registered_dataset_lists_the_columns_that_it_does_not_name():
    row_format = RowFormat(Columns(prompt="question", response="answer"))
    assert read(PLAIN | {"passage": "P."}, row_format=row_format) == (["Why?", "So."], ("passage",))


def test_other_columns_reach_the_reward_but_half_a_question_does_not_pass():
    row, accounting = PLAIN | {"tests": ["assert f()"], "nums": [1, 2]}, Accounting()
    assert parse_prompt(row, None, "", accounting)[1].columns == row and accounting.metadata == ()
    assert parse_prompt(row | {"answer": "out.png"}, None, "")[1].ground_truth == "out.png"
    with pytest.raises(TigonError, match="question,choices"):
        parse_prompt(row | {"choices": ["Cod"]}, None, "")
    ignoring = Accounting(ColumnSettings(ignored=("choices",)))
    assert parse_prompt(row | {"choices": ["Cod"]}, None, "", ignoring)[1].extra_info["choices"] == ["Cod"]


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_an_empty_cell_never_beats_a_filled_one(empty):
    row = dict.fromkeys(("messages", "instruction", "output", "system", "images", "Question"), empty)
    assert read(row | PLAIN) == (["Why?", "So."], ())


@pytest.mark.parametrize(
    "row",
    [
        *(PLAIN | {"answer": empty} for empty in ("", " \n", None)),
        {"messages": [ASKED, ANSWERED | {"content": ""}, ASKED, ANSWERED]},
        PLAIN | {"question": ""},
    ],
)
def test_an_empty_reply_or_question_is_refused(row):
    with pytest.raises(TigonError, match="is empty"):
        read(row)


@pytest.mark.parametrize("label", [0, 0.0, "0", False, "False", -1])
def test_a_reply_that_is_marked_as_bad_is_not_taught(label):
    with pytest.raises(TigonError, match=r"reply to avoid.*ignore_columns: label"):
        read(PLAIN | {"label": label})
    assert read(PLAIN | {"label": label}, ignored=("label",)) == (["Why?", "So."], ("label",))


def test_the_text_to_classify_is_not_taken_for_the_reply():
    row = {"instruction": "Classify.", "text": "Great", "label": "positive"}
    with pytest.raises(TigonError, match="response: NAME"):
        read(row)
    assert read(row, {"query": "text", "response": "label"}) == (["Classify.\nGreat", "positive"], ())


@pytest.mark.parametrize("write", [json.dumps, repr, lambda value: repr(value).replace("}, {", "}\n {")])
def test_messages_in_text_cells_are_unpacked(write):
    row = {"prompt": write([ASKED, ANSWERED, ASKED]), "completion": write([ANSWERED])}
    assert read(row)[0] == ["Why?", "So."] * 2
    assert read({"messages": write([ASKED, ANSWERED]), "images": write(["a.png"])})[0] == [
        "<image>Why?",
        "So.",
    ]
    pair = parse_pair(
        {"chosen": write([ASKED, ANSWERED]), "rejected": write([ASKED, ANSWERED | {"content": "No"}])}
    )
    assert [[turn.text for turn in chat.turns] for chat in pair] == [["Why?", "So."], ["Why?", "No"]]


@pytest.mark.parametrize(
    "reply", ['{"role": "user", "id": 3}', '[{"name": "Ada"}]', "[1, 2]", json.dumps([ASKED, ANSWERED])]
)
def test_a_reply_in_json_stays_text(reply):
    assert read(PLAIN | {"answer": reply})[0] == ["Why?", reply]


def test_a_mapping_applies_to_the_rows_that_have_its_columns():
    columns = {"prompt": "q", "response": "why,a"}
    assert read({"Q": "Why?", "why": "Hm.", "a": 0}, columns) == (["Why?", "Hm.\n0"], ())
    assert read(CHAT, columns) == read(PLAIN, columns) == (["Why?", "So."], ())
    pair = {"prompt": "Why?", "chosen": "So.", "rejected": "No."}
    assert read(pair, {"response": "chosen"}, ("rejected",)) == (["Why?", "So."], ("rejected",))
    with pytest.raises(TigonError, match="'question' is no role"):
        ColumnSettings({"question": "prompt"})
