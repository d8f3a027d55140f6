import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import datasets
import pandas
import pyarrow as pa
import pytest
from pyarrow import parquet

from tigon.data.formats.chats import parse_chat
from tigon.data.readers import text_rows
from tigon.data.readers.rows import open_rows, stream_rows
from tigon.data.readers.sources import find_sources
from tigon.errors import TigonError

# U+2028 and U+0085 end a line for str.splitlines, but not in a dataset.
ROWS = [{"a": "café 猫", "b": 'x, "y"; ]}\\'}, {"a": "one\u2028row\x85", "b": "two\nlines"}]


def as_csv(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["a", "b"], delimiter=delimiter, lineterminator="\n\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


LAYOUTS = {
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "one-line.jsonl": json.dumps(ROWS),
    "lines.json": "\n \n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": as_csv(","),
    "excel.csv": "sep=;\n" + as_csv(";") + ";\n",
    "tabs.tsv": as_csv("\t"),
}


@pytest.fixture(autouse=True)
def offline_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def source_of(path):
    return find_sources([path.name], path.parent)[0]


def read(source):
    """Each row's number and its value or error. Streaming and random access must agree."""
    rows, found = open_rows(source), []
    for index in range(len(rows)):
        try:
            found.append((rows.origin(index), rows[index][1]))
        except TigonError as error:
            found.append((rows.origin(index), f"error: {error}"))
    assert found == [(o, f"error: {r}" if isinstance(r, TigonError) else r) for o, r in stream_rows(source)]
    return [(origin.row, row) for origin, row in found]


def read_bytes(path, content):
    path.write_bytes(content)
    return read(source_of(path))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_read_the_same_however_the_file_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(f"\n{LAYOUTS[name]}\n\n", encoding=encoding, newline=newline)
    assert [row for _, row in read(source_of(tmp_path / name))] == ROWS


@pytest.mark.parametrize("name", ["array.json", "one-line.jsonl", "lines.json", "indented.jsonl"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_and_their_numbers_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, name, newline):
    (tmp_path / name).write_text(LAYOUTS[name], encoding="utf-8", newline=newline)
    expected = read(source_of(tmp_path / name))
    for size in range(4, 70):
        monkeypatch.setattr(text_rows, "_BLOCK_BYTES", size)
        assert read(source_of(tmp_path / name)) == expected


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", ["array.json", "lines.json", "commas.csv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_read_as_plain_ones(tmp_path, name, encoding, suffix):
    content = LAYOUTS[name].encode(encoding)
    packed = COMPRESSORS[suffix](content)
    assert read_bytes(tmp_path / (name + suffix), packed) == read_bytes(tmp_path / name, content)
    with pytest.raises(TigonError, match=f"Cannot (read|unpack) .*{name}"):
        read_bytes(tmp_path / (name + suffix), packed[:-20])


@pytest.mark.parametrize("orient", [None, "records", "index", "split", "table"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_pandas_wrote_gives_its_rows(tmp_path, orient, indent):
    options = {"index": False} if orient == "table" else {}
    pandas.DataFrame(ROWS, index=[7, 3]).to_json(tmp_path / "a.json", orient=orient, indent=indent, **options)
    assert [row for _, row in read(source_of(tmp_path / "a.json"))] == ROWS


def test_a_row_of_objects_is_not_taken_for_a_data_frame(tmp_path):
    pair = {side: {"role": "assistant", "content": side} for side in ("chosen", "rejected")}
    assert read_bytes(tmp_path / "a.json", json.dumps(pair).encode()) == [(1, pair)]
    assert read_bytes(tmp_path / "a.jsonl", b'{"a": {"0": 1}}\n' * 2) == [
        (n, {"a": {"0": 1}}) for n in (1, 2)
    ]


@pytest.mark.parametrize("title", ["My questions\n\n", "Export of May, final;\n;\n", "Sheet 1;\nBy us;\n"])
def test_a_title_above_the_header_is_no_row(tmp_path, title):
    content = f"{title}Question;Answer\nWhy, then?;So\n".encode()
    assert read_bytes(tmp_path / "a.csv", content) == [(4, {"Question": "Why, then?", "Answer": "So"})]


def test_rows_above_one_that_looks_like_a_header_are_kept(tmp_path):
    rows = read_bytes(tmp_path / "a.csv", b"from,to\nFrage,question\n")
    assert rows == [(2, {"from": "Frage", "to": "question"})]


def test_cells_under_no_name_are_kept(tmp_path):
    assert read_bytes(tmp_path / "a.csv", b",text,,\n0,A,note,\n") == [
        (2, {"Unnamed: 0": "0", "text": "A", "Unnamed: 2": "note"})
    ]


def test_a_quote_in_a_plain_tsv_is_text(tmp_path):
    cells = [["Quote him", '"To be'], ["Say hi", '"Hello"'], ["How tall?", 'About 6"']]
    content = "\n".join(map("\t".join, [["instruction", "output"], *cells])).encode()
    assert [list(row.values()) for _, row in read_bytes(tmp_path / "a.tsv", content)] == cells


@pytest.mark.parametrize("cell", ['He said "hi"', '"Hello"', "def f():\n\treturn 1", "a\tb"])
def test_a_tsv_that_quotes_its_cells_is_unquoted(tmp_path, cell):
    pandas.DataFrame([{"query": "Q", "response": cell}]).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert read(source_of(tmp_path / "a.tsv")) == [(2, {"query": "Q", "response": cell})]


def test_a_quote_that_may_join_rows_refuses_a_tsv(tmp_path):
    with pytest.raises(TigonError, match=r"line 4: .*a quote joins lines"):
        read_bytes(tmp_path / "a.tsv", b'query\tresponse\nQ\t"two\nlines"\nQ\t"To be\nQ\t6"\n')


def test_rows_are_numbered_as_an_editor_numbers_lines(tmp_path):
    assert read_bytes(tmp_path / "a.jsonl", b"{}\n\n{}\n\xef\xbb\xbf{}") == [(1, {}), (3, {}), (4, {})]
    assert read_bytes(tmp_path / "a.csv", b'a\n"1\n2"\n\n3') == [(2, {"a": "1\n2"}), (5, {"a": "3"})]
    assert read_bytes(tmp_path / "a.txt", b" A \r\n\r\nB") == [(1, {"text": " A "}), (3, {"text": "B"})]


def test_a_space_after_a_comma_is_kept_unless_the_header_has_one(tmp_path):
    assert read_bytes(tmp_path / "a.csv", b"a,b\n1, 2") == [(2, {"a": "1", "b": " 2"})]
    assert read_bytes(tmp_path / "a.csv", b'a, b\n1, " 2,3"') == [(2, {"a": "1", "b": " 2,3"})]


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.txt"])
def test_an_empty_file_has_no_rows(tmp_path, name):
    assert read_bytes(tmp_path / name, b"") == read_bytes(tmp_path / name, b"\n\n") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": "1"}\n{"a": "caf\xe9"}\n{"a": "3"}', "not UTF-8"),
        ("a.jsonl", b'{"a": "1"}\n{"a": \n{"a": "3"}', "not valid JSON (Expecting value at character 6: "),
        ("a.jsonl", b'{"a": "1"}\n{}{}\n{"a": "3"}', "Extra data"),
        ("a.jsonl", b'{"a": "1"}\n' + b"[" * 100_000 + b'\n{"a": "3"}', "nested more than 64"),
        ("a.json", b'[{"a": "1"}, {"a": "caf\xe9"}, {"a": "3"}]', "not UTF-8"),
        ("a.json", b'[{"a": "1"}, {"a": "\t"}, {"a": "3"}]', "Invalid control character"),
        ("a.csv", b"a\n1\n2,2\n3", "has 2 cell(s), but the header names 1"),
        ("a.csv", b"a\n1\ncaf\xe9\n3", "not UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_row_spoils_only_itself(tmp_path, name, content, message):
    first, bad, last = (row for _, row in read_bytes(tmp_path / name, content))
    assert (first, last) == ({"a": "1"}, {"a": "3"})
    assert message in bad


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "{}\n".encode("utf-16") + b"\x00\xd8", "not UTF-8"),
        ("a.json", b'\n[\n{},\n{"a" 1}\n]', "line 4 .*not valid JSON"),
        ("a.json", b"[\n{}\n{}]", "line 3 .*comma"),
        ("a.json", b"[{},", "ends before its array"),
        ("a.json", b"[{}]\n[{}]", "line 2 .*text follows"),
        ("a.json", b"[" * 100_000, "nested more than 64"),
        ("a.csv", b'a\n1\n"2\n3', "line 3: .*Check its quotes"),
        ("a.csv", b"a,a\n1,2", "two columns are named 'a'"),
        ("a.parquet", b"PAR1 half", "Check that the file is whole"),
        ("a.arrow", b"nothing", "Check that the file is whole"),
    ],
    ids=range(10),
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    for reader in (open_rows, lambda source: list(stream_rows(source))):
        with pytest.raises(TigonError, match=f"{name}.*{message}"):
            reader(source_of(tmp_path / name))


def test_a_row_past_the_size_limit_is_refused_without_being_held(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.writelines([b'{"a": "', *[b"x" * 2**20] * 65, b'"}\n{}'])
    tracemalloc.start()
    (_, large), small = read(source_of(tmp_path / "a.jsonl"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "larger than the limit of 64 MiB" in large
    assert small == (2, {})
    assert peak < 16 * 2**20


@pytest.mark.parametrize(("name", "head", "line"), [("a.jsonl", "", '{"a": 1}\n'), ("a.csv", "a\n", "1\n")])
def test_the_index_takes_about_eight_bytes_a_row(tmp_path, name, head, line):
    (tmp_path / name).write_text(head + line * 20_000)
    source = source_of(tmp_path / name)
    tracemalloc.start()
    rows = open_rows(source)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(rows) == 20_000
    assert held < 10 * len(rows)


def test_a_file_that_changes_during_a_run_is_not_misread(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    rows = open_rows(source_of(tmp_path / "a.txt"))
    (tmp_path / "a.txt").write_text("zero\none\ntwo\n")
    with pytest.raises(TigonError, match="has changed"):
        rows[1]


def test_threads_read_a_folder_of_every_kind_in_any_order(tmp_path):
    expected = [{"text": str(number)} for number in range(200)]
    (folder := tmp_path / "set [1]").mkdir()
    (folder / "0.jsonl").write_text("\n".join(map(json.dumps, expected[:50])))
    (folder / "1.json").write_text("[]")
    parquet.write_table(pa.Table.from_pylist(expected[50:100]), folder / "2.parquet", row_group_size=7)
    for name, new, start in (("3.arrow", pa.ipc.new_file, 100), ("4.arrow", pa.ipc.new_stream, 150)):
        table = pa.Table.from_pylist(expected[start : start + 50])
        with new(str(folder / name), table.schema) as writer:
            writer.write_table(table, max_chunksize=9)
    parquet.write_table(table[:0], folder / "5.parquet")
    assert [row for _, row in read(source_of(folder))] == expected

    rows, order = open_rows(source_of(folder)), random.Random(0).sample(range(200), 200)
    with ThreadPoolExecutor(4) as pool:
        assert [row for _, row in pool.map(rows.__getitem__, order)] == [expected[i] for i in order]
    assert str(rows.origin(51)) == f"{folder / '2.parquet'}, row 2"


def test_a_saved_dataset_keeps_its_images_as_bytes(tmp_path):
    columns = {"query": ["<image>"], "response": ["A"], "image": [{"bytes": b"pixels", "path": "gone.png"}]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    for name in ("saved", "a.parquet"):
        ((_, row),) = read(source_of(tmp_path / name))
        assert parse_chat(row).images == (b"pixels",)


def test_a_hub_dataset_is_read_by_subset_split_and_folder(tmp_path):
    repository = tmp_path / "repository"
    for language in ("en", "zh"):
        (repository / language).mkdir(parents=True)
        for split in ("train", "test"):
            rows = [{"text": f"{language} {split}", "image": {"bytes": b"pixels", "path": None}}]
            dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
            dataset.to_parquet(repository / language / f"{split}.parquet")

    def first_row(**keys):
        (tmp_path / "dataset_info.json").write_text(
            json.dumps({"a": {"hf_hub_url": str(repository), **keys}})
        )
        return read(find_sources(["a"], tmp_path)[0])[0][1]

    assert first_row(folder="zh") == {"text": "zh train", "image": {"bytes": b"pixels", "path": None}}
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "zh")]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert first_row(subset="en", split="test")["text"] == "en test"
    with pytest.raises(TigonError, match=r"validation.*Check its name, subset and split"):
        first_row(subset="en", split="validation")


def test_finding_and_reading_rows_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'datasets', 'pyarrow'}"
    light = "tigon.data.readers.rows, tigon.data.formats.chats"
    code = f"import sys, {light}; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
