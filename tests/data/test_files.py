import json

import pytest

from tigon.data.files import read_rows
from tigon.errors import TigonError

# U+2028 ends a line for str.splitlines, but not in JSON Lines.
ROWS = [{"text": "café 猫"}, {"text": "one\u2028row"}]
LAYOUTS = {
    "array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines": "\n \n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_read_the_same_however_the_file_was_saved(tmp_path, layout, encoding, newline):
    path = tmp_path / "rows.json"
    path.write_text(f"\n{LAYOUTS[layout]}\n\n", encoding=encoding, newline=newline)
    assert [row for _, row in read_rows(path)] == ROWS


def test_json_lines_are_numbered_as_an_editor_numbers_them(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("{}\n\n{}\n")
    assert [str(origin) for origin, _ in read_rows(path)] == [f"{path}, row 1", f"{path}, row 3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n{"text": "caf\xe9"}\n', "line 2: not UTF-8"),
        ("{}\n".encode("utf-16-le"), "line 1: not UTF-8"),
        (b'{}\n\n{"text": \n', "line 3, column 9: not valid JSON"),
        (b'\n[\n{},\n{"a" 1}\n]', "line 4, column 6: not valid JSON"),
        (b'{\n"data": []\n}', "one whole row on each line"),
        (b"[" * 100_000, "line 1: cannot be read as JSON"),
    ],
    ids=["latin-1", "unmarked-utf-16", "cut-line", "array-typo", "wrapped-array", "endless-nesting"],
)
def test_a_broken_file_is_named_with_the_place_and_cause(tmp_path, content, message):
    path = tmp_path / "rows.json"
    path.write_bytes(content)
    with pytest.raises(TigonError, match=f"rows.json.*{message}"):
        list(read_rows(path))
