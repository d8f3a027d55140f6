"""The model card of a run and of an export, and uploads to a stand-in for the hub."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from PIL import Image

from support.exports import exported
from support.folders import contents, put
from support.hub_server import READ_TOKEN, TOKEN, Repository, stand_in_hub
from support.runs import LORA
from tigon import TigonError
from tigon.checkpoint.serving import model_card
from tigon.cli.export import export
from tigon.metrics.results import draw_curve


@pytest.fixture(autouse=True)
def with_plots(runs, monkeypatch):
    monkeypatch.setattr(model_card, "draw_curve", draw_curve)


@pytest.fixture
def hub():
    with stand_in_hub() as hub:
        yield hub


def commands_in(card):
    blocks = re.findall(r"```sh\n(.*?)```", card.replace("\\\n", ""), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def test_a_runs_card_has_its_settings_and_plot_and_commands_that_work(runs):
    system = "Be brief\n```\n<script>"
    out = runs.train("my run", max_steps=4, default_system=system, image_max_pixels=8192, **LORA)
    card = (out / "README.md").read_text()
    assert "\n````yaml\n" in card and "lora_target:" in card and "| `global_step` | 4 |" in card
    assert ModelCard(card).data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "image-text-to-text",
        "tags": ["tigon"],
    }
    assert "(loss.png)" in card and Image.open(out / "loss.png").width > 100

    commands = commands_in(card)
    exports = [command[2:] for command in commands if command[0] == "tigon"]
    for source, *overrides in exports:
        export(Path(source), overrides)
    cards = [(runs.folder / f"my run-{form}/README.md").read_text() for form in ("merged", "vllm", "sglang")]
    serving = [command for each in cards for command in commands_in(each)]
    assert len(exports) == 3 and serving == [command for command in commands if command[0] != "tigon"]
    assert all("| `global_step` | 4 |" in each and "Be brief" in each for each in cards)
    assert {"--chat-template", "--mm-processor-kwargs"} < set(serving[2])


def test_a_readme_that_the_user_wrote_stays_and_a_card_goes_with_its_model(runs, capsys):
    out = runs.train(max_steps=1, **LORA)
    runs.train(max_steps=1, overwrite_output_dir=True)
    assert f"vllm serve {out}\n" in (out / "README.md").read_text()
    put(out / "README.md")
    runs.train(max_steps=1, overwrite_output_dir=True)
    exported(runs.inputs / "model", "merged", f"export_dir={out}", "overwrite_output_dir=true")
    assert (out / "README.md").read_text() == "mine" and not (out / "loss.png").exists()
    assert capsys.readouterr().out.count("No model card is written") == 2


def test_a_card_has_no_secret(runs):
    url = "s3://me:SECRET-2@bucket/a?sig=SECRET-3"
    out = runs.train(max_steps=1, hub_token="SECRET-1", run_name=url)
    (out / "tigon_config.yaml").write_text(
        (out / "tigon_config.yaml").read_text() + "reward_kwargs: {key: SECRET-4}\n"
    )
    for folder in (out, exported(out)):
        card = (folder / "README.md").read_text()
        assert "run_name: " in card and "SECRET" not in card


def test_a_run_uploads_its_model_and_card_to_a_private_repository_and_nothing_else(
    runs, hub, capsys, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    put(runs.folder / "out/notes.txt")
    out = runs.train(max_steps=2, push_to_hub=True, hub_token=TOKEN, overwrite_output_dir=True, **LORA)
    repository, saved = hub.repositories["owner/out"], contents(out)
    files = repository.branches["main"]
    assert repository.private and files.items() <= saved.items()
    assert files.keys() == {
        *("README.md", "loss.png", "adapter_config.json", "adapter_model.safetensors", "tigon_base.json"),
        *{path.name for path in (runs.inputs / "model").iterdir()} - {"config.json", "model.safetensors"},
    }
    assert b"hf download owner/out --local-dir out\n" in files["README.md"]
    printed = capsys.readouterr().out
    assert f"Uploaded to {hub.url}/owner/out" in printed
    assert TOKEN not in printed and not any(TOKEN.encode() in data for data in saved.values())


def test_an_export_replaces_the_earlier_model_on_its_branch_and_keeps_other_files(runs, hub):
    earlier = {"model.safetensors": b"old", "adapter_config.json": b"{}", "LICENSE": b"mine"}
    hub.repositories["org/name"] = repository = Repository(False, {"main": dict(earlier)})
    options = [f"export_dir={runs.folder / 'out'}", "export_size=0.001", "export_hub_model_id=org/name"]
    with pytest.raises(TigonError, match="org/name exists and is public"):
        exported(runs.inputs / "model", "merged", *options, "hub_private_repo=true")
    exported(runs.inputs / "model", "merged", *options, "hub_revision=v2")
    files = repository.branches["v2"]
    assert repository.branches["main"] == earlier and not repository.private
    assert files == contents(runs.folder / "out", "[!.]*") | {"LICENSE": b"mine"}
    assert b"vllm serve org/name --revision v2\n" in files["README.md"]


@pytest.mark.parametrize(
    ("token", "cause"), [("unknown", "Invalid credentials"), (READ_TOKEN, "may only read")]
)
def test_a_bad_token_stops_a_run_before_its_first_step(runs, hub, token, cause):
    hub.repositories["org/name"] = Repository(True)
    with pytest.raises(TigonError, match=f"push_to_hub: cannot write to org/name .*{cause}") as refused:
        runs.train(push_to_hub=True, hub_model_id="org/name", hub_token=token)
    assert not runs.batches and token not in str(refused.value)


def test_a_failed_upload_keeps_the_model_and_says_how_to_try_again(runs, hub):
    hub.refuses_commits = True
    model = shutil.copytree(runs.inputs / "model", runs.folder / "model")
    with pytest.raises(TigonError, match=r"quota is used up.* run: hf upload owner/model-merged") as failed:
        exported(model, "merged", "push_to_hub=true", "hub_private_repo=false")
    included = re.findall(r"--include=(\S+)", str(failed.value))
    assert sorted(contents(runs.folder / "model-merged", "[!.]*")) == included
    assert not hub.repositories["owner/model-merged"].private
