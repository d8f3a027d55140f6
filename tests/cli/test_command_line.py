"""The `tigon` command's help, its version, and its one-line errors, none of which imports torch."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

CONFIG = "model_name_or_path: ./model\nfinetuning_type: full\ndataset: rows.json\noutput_dir: out\n"


@pytest.fixture
def tigon(tmp_path):
    """Runs the command in a new process, in which importing any module in `without` fails."""
    (tmp_path / "run.yaml").write_text(CONFIG)
    (tmp_path / "rows.json").write_text('[{"messages": []}]')
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))

    def run(*arguments, without=("torch", "transformers"), **environment):
        program = f"import sys; sys.modules.update(dict.fromkeys({without})); import tigon.cli as c; c.main()"
        return subprocess.run(
            [sys.executable, "-c", program, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": search_path} | environment,
            capture_output=True,
            text=True,
            check=False,
        )

    return run


def assert_refused(result, message):
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    assert message in result.stderr


def test_help_lists_the_commands_without_importing_torch(tigon):
    result = tigon("--help")
    assert result.returncode == 0
    assert all(command in result.stdout for command in ("train", "data", "export", "demo", "bench"))


def test_version_is_printed_without_importing_torch(tigon):
    result = tigon("--version")
    assert (result.returncode, result.stdout) == (0, f"tigon {metadata.version('tigon')}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train gone.yaml", "Cannot read gone.yaml"),
        ("train run.yaml learning_rte=1", "Did you mean learning_rate?"),
        ("train run.yaml seed 1", "key=value"),
        ("train --model_name_or_path m --output_dir o --dataset rows.json --sed 1", "Did you mean seed?"),
        ("train run.yaml dataset=gone.json", "'gone.json' is not a file"),
        ("train run.yaml output_dir=.", "already holds files"),
        ("train run.yaml output_dir=rows.json/out", "cannot write to rows.json/out"),
        ("train run.yaml dataset=~no-one/rows.json media_dir=~no-one", "'~no-one/rows.json' is not a file"),
        ("demo --output-dir rows.json", "rows.json is a file"),
        ("demo --output-dir .", "already holds files"),
    ],
)
def test_bad_input_gets_one_line_without_importing_torch(tigon, arguments, message):
    assert_refused(tigon(*arguments.split()), message)


@pytest.mark.slow
def test_half_of_torchruns_variables_are_refused(tigon):
    assert_refused(tigon("train", "run.yaml", without=(), WORLD_SIZE="8"), "but RANK is not")


def test_a_missing_model_gets_one_line(tigon):
    assert_refused(tigon("train", "run.yaml", without=(), HF_HUB_OFFLINE="1"), "./model is not a folder")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_learns_with_no_network_and_no_optional_package(tigon, tmp_path):
    result = tigon(
        "demo", "--output-dir", "kept", without=("torchvision", "tensorboard", "wandb"), HF_HUB_OFFLINE="1"
    )
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", result.stdout).groups())
    assert before < 10
    assert after >= 95
    assert (tmp_path / "kept/trained/model.safetensors").is_file()
