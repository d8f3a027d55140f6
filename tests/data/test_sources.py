import json

import pytest

from tigon.data.chats import parse_chat
from tigon.data.sources import find_sources
from tigon.errors import TigonError


def register(folder, entry):
    (folder / "rows.json").write_text("[]")
    (folder / "dataset_info.json").write_text(json.dumps({"chats": entry}))


def test_a_path_is_tried_as_given_and_under_dataset_dir(tmp_path):
    (tmp_path / "parts").mkdir()
    files = tuple(tmp_path / "parts" / name for name in ("a.jsonl", "b.json"))
    for file in (*files, tmp_path / "parts" / "notes.txt", tmp_path / "parts" / "._b.json"):
        file.touch()
    single, folder = find_sources([str(files[1]), "parts"], tmp_path)
    assert (single.files, folder.files) == (files[1:], files)


def test_an_entry_renames_columns_and_tags(tmp_path):
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    columns = {"messages": "log", "images": "photos"}
    register(tmp_path, {"file_name": "rows.json", "formatting": "sharegpt", "columns": columns, "tags": tags})
    (source,) = find_sources(["chats"], tmp_path)
    row = {"log": [{"who": "me", "said": "Q"}, {"who": "it", "said": "A"}], "photos": ["a.png"]}
    chat = parse_chat(row, source.row_format)
    assert ([turn.text for turn in chat.turns], chat.images) == (["Q", "A"], ("a.png",))


@pytest.mark.parametrize(("extra", "question"), [({}, "Q\nI"), ({"columns": {"prompt": "instruction"}}, "Q")])
def test_listing_columns_turns_off_those_left_out(tmp_path, extra, question):
    register(tmp_path, {"file_name": "rows.json", **extra})
    (source,) = find_sources(["chats"], tmp_path)
    row = {"instruction": "Q", "input": "I", "output": "A"}
    assert parse_chat(row, source.row_format).turns[0].text == question


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rows.json", "must be an object"),
        ({"hf_hub_url": "some/set"}, "Only local files"),
        ({"file_name": "gone.json"}, "gone.json does not exist"),
        ({"file_name": "rows.json", "ranking": True}, "`ranking` is not supported"),
        ({"file_name": "rows.json", "formatting": "openai"}, "'openai' is not supported"),
        ({"file_name": "rows.json", "columns": {"videos": "videos"}}, "`videos` is not supported"),
        ({"file_name": "rows.json", "columns": ["prompt"]}, "`columns` must be an object"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, entry, message):
    register(tmp_path, entry)
    with pytest.raises(TigonError, match=f"dataset_info.json, entry 'chats': .*{message}"):
        find_sources(["chats"], tmp_path)


def test_an_unknown_name_gets_a_suggestion(tmp_path):
    with pytest.raises(TigonError, match="set dataset_dir"):
        find_sources(["chat"], tmp_path)
    register(tmp_path, {"file_name": "rows.json"})
    with pytest.raises(TigonError, match="Did you mean 'chats'"):
        find_sources(["chat"], tmp_path)
