import json
from pathlib import Path

import pytest

from tigon.data.formats.chats import parse_chat, parse_document, parse_pair
from tigon.data.readers.rows import stream_rows
from tigon.data.readers.sources import HubDataset, find_sources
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
    row = {"log": [{"who": "me", "said": "<image>"}, {"who": "it", "said": "A"}], "photos": ["a.png"]}
    chat = parse_chat(row, source.row_format)
    assert ([turn.text for turn in chat.turns], chat.images) == (["<image>", "A"], ("a.png",))


@pytest.mark.parametrize(
    ("extra", "question"), [({}, "Q\nI"), ({"columns": {"prompt": "instruction", "response": "output"}}, "Q")]
)
def test_listing_columns_turns_off_those_left_out(tmp_path, extra, question):
    register(tmp_path, {"file_name": "rows.json", **extra})
    (source,) = find_sources(["chats"], tmp_path)
    row = {"instruction": "Q", "input": "I", "output": "A"}
    assert parse_chat(row, source.row_format).turns[0].text == question


def test_listing_tags_turns_off_those_left_out(tmp_path):
    tags = {"role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt"}
    register(tmp_path, {"file_name": "rows.json", "formatting": "sharegpt", "tags": tags})
    (source,) = find_sources(["chats"], tmp_path)
    with pytest.raises(TigonError, match=r"the role 'system'.*`tags` must list every role"):
        parse_chat({"conversations": [{"from": "system", "value": "S"}]}, source.row_format)


def test_openai_formatting_needs_no_columns_or_tags(tmp_path):
    register(tmp_path, {"file_name": "rows.json", "formatting": "openai", "num_samples": 7})
    (source,) = find_sources(["chats"], tmp_path)
    row = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}
    assert parse_chat(row, source.row_format) == parse_chat(row)
    assert source.num_samples == 7


def test_the_hub_comes_before_other_places(tmp_path):
    register(tmp_path, {"hf_hub_url": "a/b", "ms_hub_url": "c/d", "file_name": "gone", "subset": "en"})
    assert find_sources(["chats"], tmp_path)[0].hub == HubDataset("a/b", "en", "train")
    assert find_sources(["a/b"], Path("ONLINE"))[0].hub == HubDataset("a/b")


@pytest.mark.parametrize(
    ("name", "parse", "count"),
    [
        ("identity", parse_chat, 91),
        ("alpaca_en_demo", parse_chat, 999),
        ("glaive_toolcall_en_demo", parse_chat, 300),
        ("mllm_demo", parse_chat, 6),
        ("mllm_video_demo", parse_chat, 3),
        ("dpo_en_demo", parse_pair, 300),
        ("c4_demo", parse_document, 300),
        ("wiki_demo", parse_document, 30),
    ],
)
def test_a_demo_set_reads_the_same_by_its_entry_and_by_its_keys(shared, name, parse, count):
    (source,) = find_sources([name], shared / "data/llamafactory/data")
    rows = [row for _, row in stream_rows(source)]
    assert len(rows) == count
    assert [parse(row, source.row_format) for row in rows] == [parse(row) for row in rows]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rows.json", "must be an object"),
        ({}, "neither a `file_name` nor an `hf_hub_url`"),
        ({"ms_hub_url": "a/b"}, "`ms_hub_url` is not supported"),
        ({"om_hub_url": "a/b"}, "`om_hub_url` is not supported"),
        ({"script_url": "loader", "file_name": "rows.json"}, "`script_url` is not supported"),
        ({"cloud_file_name": "s3://bucket/rows.json"}, "`cloud_file_name` is not supported"),
        ({"file_name": "gone.json"}, "gone.json does not exist"),
        ({"filename": "rows.json"}, "Did you mean `file_name`"),
        ({"file_name": "rows.json", "split": "test"}, "`split` selects from a hub dataset"),
        ({"file_name": "rows.json", "num_samples": 0.5}, "positive whole number"),
        ({"file_name": "rows.json", "ranking": "false"}, "true or false"),
        ({"file_name": "rows.json", "ranking": True}, "must name `chosen` and `rejected`"),
        ({"file_name": "rows.json", "formatting": "chatml"}, "alpaca, sharegpt or openai"),
        ({"file_name": "rows.json", "columns": {"videos": "videos"}}, "must name `prompt`"),
        ({"file_name": "rows.json", "columns": {"image": "photo"}}, "Did you mean `images`"),
        ({"file_name": "rows.json", "columns": ["prompt"]}, "`columns` must be an object"),
        ({"file_name": "rows.json", "formatting": "sharegpt", "tags": {}}, "`tags` must name `role_tag`"),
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


def test_a_name_may_ask_for_a_part_or_for_a_hub_dataset(tmp_path):
    (tmp_path / "b#2").mkdir()
    for name in ("a.jsonl", "b#2/rows.jsonl"):
        (tmp_path / name).write_text("{}")
    names = ["a.jsonl#7", "a.jsonl%50", "b#2", "hf::org/set:part#3"]
    sources = find_sources(names, tmp_path)
    assert [source.rows_to_draw(10) for source in sources] == [7, 5, None, 3]
    assert (sources[3].hub.name, sources[3].hub.subset) == ("org/set", "part")
    with pytest.raises(TigonError, match=r"'missing\.jsonl' is not a file"):
        find_sources(["missing.jsonl#7"], tmp_path)
