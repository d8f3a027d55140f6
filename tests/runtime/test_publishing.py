"""The lock and the publishing routine, without a model."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from support.folders import Killed, contents, killed_at, put
from support.object_store import mount
from tigon.errors import TigonError
from tigon.runtime import digests, storage
from tigon.runtime.publishing import (
    Publisher,
    draft_in,
    draft_of_folder,
    locked,
    new_folder,
    publish_folder,
    recover_folder,
)
from tigon.runtime.storage import is_incomplete


@pytest.fixture(autouse=True)
def _no_flushes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=["disk", "object store"])
def any_storage(request, tmp_path, monkeypatch):
    if request.param == "object store":
        mount(tmp_path, patch=monkeypatch, cache_seconds=0)


def publish(folder, files, writer="train"):
    publisher = Publisher(folder, writer)
    with locked(folder, "key"), draft_in(folder) as draft:
        for name, text in files.items():
            put(draft / name, text)
        return publisher.publish(draft, publisher.owned())


def model(version, shards):
    names = ["config.json", "model.safetensors.index.json", *(f"model-{n}.safetensors" for n in shards)]
    return dict.fromkeys(names, version) | {"tokenizer.json": "the same in both"}


def visible(folder):
    return {name: data.decode() for name, data in contents(folder, "[!.]*").items()}


def test_a_kill_at_any_point_of_publishing_a_model_never_leaves_a_mixture(tmp_path, any_storage):
    old, new, outcomes = model("old", "123"), model("new", "12"), []
    for fatal in itertools.count():
        publish(out := tmp_path / str(fatal), old)
        with killed_at(fatal) as failed:
            publish(out, new)
        assert visible(out) in (old, new) or "model.safetensors.index.json" not in visible(out)
        with locked(out, "key"):
            outcomes.append(visible(out))
        assert {path.name for path in out.iterdir()} == {*outcomes[-1], ".tigon-train.json"}
        assert Publisher(out, "train").owned().keys() == outcomes[-1].keys()
        if not failed:
            break
    undone = outcomes.count(old)
    assert outcomes == [old] * undone + [new] * (len(outcomes) - undone)
    assert 0 < undone < len(outcomes) - 10


def test_copies_that_a_kill_has_cut_short_are_made_again(tmp_path, monkeypatch):
    def copy_half(source, target):
        target.write_bytes(source.read_bytes()[:2])
        if next(copies) == fatal:
            raise Killed
        target.unlink()
        copy(source, target)

    mount(tmp_path, patch=monkeypatch, cache_seconds=0)
    copy, new = storage.copy, model("new", "1")
    for fatal in range(len(new) + 1):  # The last copy is the manifest's.
        publish(out := tmp_path / str(fatal), model("old", "12"))
        copies = itertools.count()
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(storage, "copy", copy_half)
            publish(out, new)
        assert any(out.glob(".tigon-draft-*"))
        with locked(out, "key"):
            assert (visible(out), Publisher(out, "train").owned().keys()) == (new, new.keys())


def test_a_folder_that_is_saved_moved_and_removed_is_whole_or_marked_after_any_kill(tmp_path, any_storage):
    files = {"first": "1", "model.safetensors": "2", "state/tensors": "3"}
    for fatal in itertools.count():
        (out := tmp_path / str(fatal)).mkdir()
        with killed_at(fatal) as failed:
            with draft_of_folder(out / "a", "writer", files) as draft:
                for name, text in files.items():
                    put(draft / name, text)
                publish_folder(draft, out / "a", "writer")
            Publisher(out / "a", "writer").move_to(out / "b", "first")
            Publisher(out / "b", "writer").discard("first")
        for folder in (out / "a", out / "b"):
            whole = {name: text.encode() for name, text in files.items()}
            assert is_incomplete(folder) or contents(folder, "**/[!.]*") in (whole, {})
            recover_folder(folder)
            assert contents(folder).keys() in ({*files, ".tigon-writer.json"}, set())
        if not failed:
            break
    assert fatal > 20 and not list(out.iterdir())


@pytest.mark.parametrize("seed", range(8))
def test_no_file_of_the_users_changes_and_no_result_is_lost(tmp_path, seed):
    rng, out, mine = random.Random(seed), tmp_path / "out", {}
    names = ["a", "b", "c", "sub/d", "model.safetensors"]
    for turn in range(25):
        action = rng.choice(["write", "delete", "copy", "publish", "publish", "kill", "kill"])
        files = {name: f"{turn} {name}" for name in rng.sample(names, rng.randint(1, 3))}
        if action == "write":
            name = rng.choice(names)
            mine[name] = put(out / name, f"mine {turn}").read_bytes()
        elif action == "delete":
            for name in mine:
                (out / name).unlink()
            mine.clear()
        elif action == "copy" and out.exists():
            out = shutil.copytree(out, tmp_path / str(turn), copy_function=shutil.copyfile)
        elif action == "kill":
            with killed_at(rng.randrange(20)):
                publish(out, files)
        elif action == "publish":
            place = publish(out, files)
            assert {name: (place / name).read_text() for name in files} == files
            assert (place == out) == (not mine.keys() & files.keys())
        assert mine.items() <= contents(out).items()


def test_links_and_a_manifest_that_points_outside_own_nothing(tmp_path):
    publish(out := tmp_path / "out", {"a": "text"})
    (out / "a").rename(outside := tmp_path / "a")
    (out / "a").symlink_to(outside)
    manifest = Publisher(out, "train").manifest
    digest = json.loads(manifest.read_text())["files"]["a"]
    manifest.write_text(json.dumps({"files": dict.fromkeys(["a", "../a", str(outside)], digest)}))
    assert publish(out, {"b": "new"}) == out
    assert (out / "a").is_symlink() and outside.read_text() == "text"


def test_a_large_file_is_told_from_another_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_WHOLE_DIGEST_BYTES", 5000)
    publish(tmp_path, {"weights": "0" * 10**7})
    assert list(Publisher(tmp_path, "train").owned()) == ["weights"]
    put(tmp_path / "weights", "0" * 5 * 10**6 + "1" * 10**5 + "0" * 49 * 10**5)
    assert not Publisher(tmp_path, "train").owned()


def test_the_lock_keeps_out_this_process_and_others_and_leaves_nothing(tmp_path):
    out = tmp_path / "new/out"
    program = "import sys, pathlib, tigon.runtime.publishing as p\n"
    program += "with p.locked(pathlib.Path(sys.argv[1]), 'k'): pass"
    with locked(out, "key"):
        with pytest.raises(TigonError, match="another Tigon command is writing"), locked(out, "key"):
            pass
        other = subprocess.run(
            [sys.executable, "-c", program, out], capture_output=True, text=True, check=False
        )
        assert "another Tigon command is writing" in other.stderr
    assert not list(tmp_path.iterdir())


def test_a_log_grows_on_any_storage(tmp_path, any_storage):
    with locked(tmp_path, "key"):
        (publisher := Publisher(tmp_path, "train")).write("log", b"1\n", is_log=True)
        for line in (b"2\n", b"3\n"):
            publisher.append("log", line)
    assert visible(tmp_path) == {"log": "1\n2\n3\n"}


def test_a_new_folder_appears_whole_and_never_over_a_file(tmp_path, any_storage):
    with new_folder(tmp_path / "a", "cache", "key") as first, new_folder(tmp_path / "b", "cache", "key"):
        put(first / "train/data", "rows")
        assert not (tmp_path / "a").exists()
    assert (tmp_path / "a/train/data").read_text() == "rows"
    with pytest.raises(TigonError, match="saved in .*unpublished-1"):  # noqa: SIM117, PT012, RUF043
        with new_folder(tmp_path / "c", "cache", "key") as draft:
            put(draft / "data", "rows")
            put(tmp_path / "c/data")
    assert [(tmp_path / name / "data").read_text() for name in ("c", "unpublished-1")] == ["mine", "rows"]
