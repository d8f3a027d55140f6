"""`tigon data` shows samples as the model sees them, and fails wherever training would."""

import json
import re

import pytest
from PIL import Image
from typer.testing import CliRunner

from support.data.jobs import chat_row, write_rows
from tigon.cli import app
from tigon.demo.model import save_untrained_model

BOXED = chat_row(
    "<image>Find <ref-object>",
    "<bbox>",
    images=["white.png"],
    objects={"ref": ["it"], "bbox": [[32, 32, 96, 96]]},
)


@pytest.fixture
def tigon_data(tmp_path):
    save_untrained_model(tmp_path / "model", ["Find it"], seed=0)
    Image.new("RGB", (128, 128), "white").save(tmp_path / "white.png")

    def run(rows, *arguments):
        dataset = write_rows(tmp_path / "rows.jsonl", rows)
        (tmp_path / "run.yaml").write_text(f"model_name_or_path: {tmp_path / 'model'}\ndataset: {dataset}")
        return CliRunner().invoke(app, ["data", str(tmp_path / "run.yaml"), *arguments])

    return run


def test_it_shows_labels_statistics_and_boxes(tigon_data, tmp_path):
    result = tigon_data([BOXED, chat_row("Q", "A")], "--save-images", str(tmp_path / "seen"))
    assert result.exit_code == 0
    for expected in (
        "[[[250, 250, 750, 750]<|im_end|>",
        "<|image_pad|> x 4",
        "2 samples",
        "tokens a sample: least",
    ):
        assert expected in result.stdout
    (seen,) = map(Image.open, (tmp_path / "seen").glob("*.png"))
    assert (
        seen.size == (64, 64)
        and seen.getpixel((48, 40)) == (255, 0, 0)
        and seen.getpixel((5, 5)) == (255,) * 3
    )


def test_json_has_a_line_for_each_sample_and_nothing_else(tigon_data):
    result = tigon_data([BOXED, "bad", chat_row("Q", "A")], "--json", "--max_bad_share", "0.5")
    first, second = map(json.loads, result.stdout.splitlines())
    assert (first["image_grid_thw"], second["image_grid_thw"]) == ([[1, 4, 4]], None)
    assert (
        len(second["input_ids"]) == len(second["labels"]) and second["labels"][-1] == second["input_ids"][-1]
    )
    assert "row 2" in result.stderr


def test_it_lists_every_bad_row_and_then_fails_as_training_would(tigon_data):
    result = tigon_data([chat_row("Q", "A"), *["bad"] * 30])
    assert result.stdout.count("skipped /") == 30
    assert "30 of the 31 rows" in str(result.exception)


def test_it_shows_terminal_escapes_as_text(tigon_data):
    result = tigon_data([chat_row("Q\x1b[2J", "A\x9b31m"), {"\x1b]0;x": 1}], "max_bad_share=0.5")
    assert "Q\\x1b[2J" in result.stdout and "A\\x9b31m" in result.stdout
    assert not {"\x1b", "\x9b"} & set(result.stdout)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("do_eval=true", "needs data to evaluate on"),
        ("stage=grpo reward_function=exact_match", "no row has one"),
        ("freeze_language_model=true", "no sample has an image"),
        ("streaming=true max_steps=1 val_size=2", "no rows|leaves none"),
        ("tokenized_path={folder}/white.png", "is a file"),
        ("eval_dataset={folder}/rows.jsonl", "are also evaluation rows"),
    ],
)
def test_it_fails_wherever_training_would_refuse_the_data(tigon_data, tmp_path, settings, message):
    overrides = settings.format(folder=tmp_path).split()
    rows = [chat_row(question, *["A"] * ("grpo" not in settings)) for question in "PQ"]
    assert re.search(message, str(tigon_data(rows, *overrides).exception))
    run = ["train", str(tmp_path / "run.yaml"), f"output_dir={tmp_path / 'out'}", *overrides]
    assert re.search(message, str(CliRunner().invoke(app, run).exception))
