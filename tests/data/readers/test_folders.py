import gzip
import json

import datasets
import pytest
from PIL import Image

from support.data.jobs import chat_row, write_rows
from tigon.data.readers.folders import list_files
from tigon.data.readers.sources import find_sources
from tigon.errors import TigonError


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("{}")
    return root


def listed(folder, *splits):
    return [str(file.relative_to(folder)) for file in list_files(folder, splits or ["train"]).files]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "validation.jsonl"],
        ["my_train_1.jsonl", "train2.jsonl", "dev-set.jsonl", "a.eval.jsonl"],
        ["train/a.jsonl", "train/b.jsonl", "val/a.jsonl", "testing/deep/a.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
        ["latest.jsonl", "contest.jsonl", "devices.jsonl", "more/interval.jsonl"],
    ],
)
def test_splits_are_those_of_the_datasets_library(tmp_path, names):
    folder = folder_of(tmp_path / "set", *names)
    patterns = datasets.data_files.get_data_patterns(str(folder))
    expected = datasets.data_files.DataFilesDict.from_patterns(patterns, base_path=str(folder))
    for split, files in expected.items():
        assert [str(folder / name) for name in listed(folder, str(split))] == sorted(files)


def test_a_folder_trains_on_all_but_its_other_splits_and_says_so(opened, tmp_path):
    (folder := tmp_path / "set/more").mkdir(parents=True)
    for name in ("train", "test", "validation", "more/part2"):
        write_rows(folder.parent / f"{name}.jsonl", [chat_row(name, "A")])
    (folder.parent / "train2.jsonl.gz").write_bytes(gzip.compress(json.dumps(chat_row("gz", "A")).encode()))
    (folder.parent / "rest.zip").touch()
    job = opened(dataset=folder.parent, eval_dataset=folder.parent)
    assert [entry.origin.file.name for entry in job.entries] == [
        "part2.jsonl",
        "train.jsonl",
        "train2.jsonl.gz",
    ]
    assert [unit[0].origin.file.name for unit in job.data.evaluation.checked] == ["validation.jsonl"]
    assert "test split, which is left out: test.jsonl" in job.said and "1 .zip" in job.said


def test_a_folder_without_the_split_is_refused(tmp_path):
    with pytest.raises(TigonError, match=r"no train split, but only test: test\.jsonl"):
        listed(folder_of(tmp_path / "a", "test.jsonl"))
    with pytest.raises(TigonError, match="no validation or test split"):
        listed(folder_of(tmp_path / "b", "train.jsonl", "extra.jsonl"), "validation", "test")
    assert listed(folder_of(tmp_path / "test", "a.jsonl"), "validation", "test") == ["a.jsonl"]


def test_an_entry_chooses_a_split_of_its_folder(tmp_path):
    folder_of(tmp_path / "set", "train.jsonl", "test.jsonl")
    (tmp_path / "dataset_info.json").write_text('{"a": {"file_name": "set", "split": "test"}}')
    assert find_sources(["a"], tmp_path)[0].files == (tmp_path / "set/test.jsonl",)


def test_runs_caches_and_circular_links_within_a_folder_are_no_data(tmp_path):
    folder = folder_of(tmp_path, "a.jsonl", "out/trainer_state.json", "cache/tigon.json", ".git/b.json")
    (folder / "again").symlink_to(folder)
    assert listed(folder) == ["a.jsonl"]


def test_a_saved_dataset_gives_only_its_own_training_files(tmp_path):
    rows = datasets.Dataset.from_list([{"text": "A"}])
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "B"})
    assert len(list(tmp_path.glob("train/*.arrow"))) == 2
    assert listed(tmp_path) == ["train/data-00000-of-00001.arrow"]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_subfolder_finds_its_own_media(opened, tmp_path, streaming):
    for name in "ab":
        (folder := tmp_path / "set" / name).mkdir(parents=True)
        Image.new("RGB", (64, 64)).save(folder / "1.png")
        write_rows(folder / "rows.jsonl", [chat_row("<image>", "A", images=["1.png"])])
    job = opened(dataset=tmp_path / "set", streaming=streaming, max_steps=1)
    assert [entry.item[0].images for entry in job.entries] == [
        (tmp_path / "set" / n / "1.png",) for n in "ab"
    ]
