"""Runs and exports change only what Tigon wrote."""

import random
import shutil
from contextlib import suppress

import pytest

from support.folders import contents, killed_at, put
from support.runs import LORA, assert_same_tensors, saved_steps, trainer_state
from tigon.checkpoint.serving import merged_files
from tigon.cli.export import export
from tigon.errors import TigonError

OVERWRITE = {"overwrite_output_dir": True}


def export_to(runs, folder, *overrides):
    config = put(runs.folder / "export.yaml", f"model_name_or_path: {runs.inputs / 'model'}")
    export(config, [f"export_dir={folder}", *overrides])


def forget_manifests(folder):
    """Makes the folder what a version without manifests left."""
    for path in list(folder.rglob(".tigon-*")):
        path.unlink()
    if (folder / ".unfinished").exists():
        put(folder / ".unfinished", "")


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "model.safetensors", "adapter_config.json", "trainer_log.jsonl", ".unfinished"),
        *("tigon_config.yaml", "all_results.json", "training_loss.png", "checkpoint-2", "checkpoint-1/notes"),
    ],
)
def test_a_file_in_the_way_refuses_the_run_before_it_trains(runs, name):
    put(runs.folder / "out" / name)
    with pytest.raises(TigonError, match=f"{name.split('/')[0]} is in the way"):
        runs.train(max_steps=2, plot_loss=True, **OVERWRITE)
    assert (contents(runs.folder / "out"), runs.batches) == ({name: b"mine"}, [])


@pytest.mark.parametrize("has_manifests", [True, False])
def test_overwriting_removes_the_earlier_run_and_nothing_else(runs, has_manifests):
    out = runs.train(max_steps=3, save_steps=1, val_size=2, do_eval=True)
    if not has_manifests:
        forget_manifests(out)
    names = (
        "model_best.safetensors checkpoint-2023/notes checkpoint-3/scores superseded-1/notes .saving/notes"
    )
    mine = {name: put(out / name).read_bytes() for name in (*names.split(), "training_loss.png")}
    shutil.copytree(out / "checkpoint-2", out / "checkpoint-99")
    mine |= contents(out, "checkpoint-99/**/*")
    with pytest.raises(TigonError, match="checkpoint-3/scores is in the way"):
        runs.train(max_steps=3, **OVERWRITE)
    runs.train(max_steps=1, save_total_limit=1, **LORA, **OVERWRITE)
    assert mine.items() <= contents(out).items()
    assert contents(out).keys() - mine.keys() == contents(runs.train("fresh", max_steps=1, **LORA)).keys()
    assert_same_tensors(out / "checkpoint-1", runs.folder / "fresh")


@pytest.mark.parametrize("key", ["model_name_or_path", "ref_model", "ref_model_adapters"])
def test_a_model_that_the_run_reads_is_never_overwritten(runs, key):
    out = runs.train(max_steps=1)
    pairs = put(runs.folder / "pairs.jsonl", '{"prompt": "Q", "chosen": "a", "rejected": "b"}')
    (links := runs.folder / "links").mkdir()
    for file in out.glob("*.*"):
        (links / file.name).symlink_to(file)
    before = contents(out)
    for model in (out, links, out / "checkpoint-1"):
        with pytest.raises(TigonError, match=key):
            runs.train(stage="dpo", dataset=pairs, **{key: model}, **OVERWRITE)
    assert contents(out) == before


def test_neither_the_model_nor_files_that_appear_during_a_run_are_lost(runs):
    settings, out = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1}, runs.folder / "out"
    names = ["config.json", "checkpoint-2/notes", "trainer_log.jsonl"]
    with pytest.raises(TigonError, match=r"saved in .*unpublished-2"):
        runs.train(during=lambda _, n: n == 1 and [put(out / name) for name in names], **settings)
    assert [(out / name).read_text() for name in names] == ["mine"] * 3
    assert trainer_state(out / "unpublished-1")["global_step"] == 2
    assert_same_tensors(out / "unpublished-2", runs.train("unbroken", **settings))


def test_save_total_limit_leaves_what_the_user_put_in_a_checkpoint(runs):
    out = runs.stop(1, max_steps=2)
    put(out / "checkpoint-1/scores/mmlu.json")
    runs.train(max_steps=2, save_total_limit=1)
    assert contents(out / "checkpoint-1") == {"scores/mmlu.json": b"mine"}


def test_a_checkpoint_whose_state_the_user_edited_is_kept(runs):
    checkpoint = runs.stop(1, max_steps=2) / "checkpoint-1"
    put(state := checkpoint / "trainer_state.json", state.read_text() + "\n")
    before = contents(checkpoint)
    runs.train(max_steps=2, save_total_limit=1)
    assert contents(checkpoint) == before


@pytest.mark.parametrize("has_manifests", [True, False])
def test_a_requeued_run_resumes_although_it_overwrites(runs, has_manifests):
    settings = {"max_steps": 4, **OVERWRITE}
    unbroken = runs.train("unbroken", **settings)
    runs.train(max_steps=1)
    out = runs.stop(2, run_name="first", **settings)
    if not has_manifests:
        forget_manifests(out)
        put(out / ".saving/model.safetensors", "half")
    runs.batches.clear()
    runs.train(run_name="second", **settings)
    assert_same_tensors(out, unbroken)
    assert (len(runs.batches), saved_steps(out)) == (2, [2, 4])
    assert not [*out.glob("superseded-*"), *out.glob(".saving")]
    runs.train(**settings)  # A finished run starts anew.
    assert len(runs.batches) == 2 + 4


@pytest.mark.parametrize("change", [{"resume_from_checkpoint": False}, {"learning_rate": 0.5}])
def test_another_config_or_a_refusal_to_resume_starts_anew(runs, change):
    runs.stop(1, max_steps=2, **OVERWRITE)
    assert saved_steps(runs.train(max_steps=2, **OVERWRITE, **change)) == [2]
    assert len(runs.batches) == 1 + 2


def test_a_requeue_on_changed_data_says_how_to_start_anew(runs):
    rows = shutil.copyfile(runs.inputs / "rows.json", runs.folder / "rows.json")
    runs.stop(1, dataset=rows, **OVERWRITE)
    rows.write_text(rows.read_text().replace("Say", "Name"))
    with pytest.raises(TigonError, match="set resume_from_checkpoint: false"):
        runs.train(dataset=rows, **OVERWRITE)


def test_evaluation_data_alone_is_evaluated_at_the_end(runs):
    out = runs.train(
        max_steps=1, eval_dataset=put(runs.folder / "e.jsonl", '{"prompt": "Q", "response": "1"}')
    )
    assert "eval_loss" in (out / "eval_results.json").read_text()


def test_an_export_keeps_out_other_exports_and_runs_and_a_run_keeps_out_exports(runs, monkeypatch):
    out, write_files, refusals = runs.folder / "out", merged_files.write_files, []

    def intrude(*_):
        for command in (lambda: export_to(runs, out, "overwrite_output_dir=true"), runs.train):
            with pytest.raises(TigonError, match="another Tigon command is writing"):
                command()
            refusals.append(command)

    runs.train(max_steps=1, during=intrude)
    monkeypatch.setattr(merged_files, "write_files", lambda *given: (write_files(*given), intrude()))
    export_to(runs, out, "overwrite_output_dir=true")
    assert len(refusals) == 4
    assert_same_tensors(out, runs.inputs / "model")


def test_an_export_replaces_only_a_model_of_tigons_and_a_run_never_an_export(runs):
    mine = shutil.copytree(runs.inputs / "model", runs.folder / "mine")
    with pytest.raises(TigonError, match="is in the way"):
        export_to(runs, mine, "overwrite_output_dir=true")
    assert contents(mine) == contents(runs.inputs / "model")
    export_to(runs, out := runs.folder / "out", "export_size=0.0001")
    export_to(runs, out, "overwrite_output_dir=true")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    with pytest.raises(TigonError, match="is in the way"):
        runs.train(**OVERWRITE)


@pytest.mark.parametrize("seed", range(4))
def test_no_file_of_the_users_changes_over_runs_kills_and_exports(runs, seed):
    rng, out, mine = random.Random(seed), runs.folder / "out", {}
    names = """config.json model.safetensors model_best.safetensors adapter_config.json vocab.json
    trainer_log.jsonl tigon_config.yaml eval_results.json all_results.json training_loss.png completions.jsonl
    checkpoint-1/notes checkpoint-2/config.json checkpoint-3/training_state/notes checkpoint-2023/notes
    superseded-1/notes superseded-1/checkpoint-1/notes unpublished-1/notes .saving/a .removing/a .saved/a"""

    def meddle(*_):
        if rng.random() < 0.4:
            name = rng.choice(names.split())
            mine[name] = put(out / name, f"mine {rng.random()}").read_bytes()

    for _ in range(8):
        meddle()
        settings = {"max_steps": rng.randint(2, 3), "save_steps": 1, "save_total_limit": rng.randint(1, 2)}
        settings |= rng.choice([{}, LORA]) | rng.choice([{}, OVERWRITE, OVERWRITE, OVERWRITE])
        settings |= rng.choice([{}, {}, {"resume_from_checkpoint": rng.random() < 0.5}])
        action = rng.choice(["train", "train", "kill", "kill", "export"])
        try:
            with killed_at(rng.randrange(120) if action == "kill" else 10**9):
                if action == "export":
                    export_to(runs, rng.choice([out, out / "checkpoint-9"]), "overwrite_output_dir=true")
                else:
                    runs.train(during=lambda _, n: n == 1 and meddle(), **settings)
            is_blocked = False
        except TigonError as error:
            is_blocked = "in the way" in str(error)
        assert mine.items() <= contents(out).items()
        if is_blocked:  # The user does as told, so that later turns get further.
            for name in mine:
                (out / name).unlink()
                with suppress(OSError):
                    (out / name).parent.rmdir()
            mine.clear()
