"""JSON files are read in any Unicode encoding, and a broken one is named with its cause."""

import json

import pytest

from tigon.errors import TigonError
from tigon.runtime.files import MAX_NESTING, parse_json, read_json_object


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_object_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\n"name": "café 猫"\n}\n', encoding=encoding, newline="\r\n")
    assert read_json_object(tmp_path / "a.json") == {"name": "café 猫"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"text": "caf\xe9"}\n', "line 2: not UTF-8"),
        (b'\n{\n"a" 1}', "line 3, column 5: not valid JSON"),
        (b"[" * 100_000, "cannot be read as JSON"),
        (b"[]", "must hold one JSON object"),
    ],
    ids=["latin-1", "typo", "endless-nesting", "array"],
)
def test_a_broken_file_is_named_with_the_place_and_cause(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(TigonError, match=f"a.json.*{message}"):
        read_json_object(tmp_path / "a.json")


def test_nesting_is_limited_by_depth_and_not_by_brackets():
    deepest = "[" * MAX_NESTING + '"{["' + "]" * MAX_NESTING
    assert parse_json(deepest, "it") == json.loads(deepest)
    with pytest.raises(TigonError, match="it is nested more than 64 levels deep"):
        parse_json(f"[{deepest}]", "it")
