"""What `tigon profile` writes, leaves alone, compares and refuses."""

import json
import sys
from html.parser import HTMLParser

import pytest

from support.data.jobs import write_rows
from support.parallel import clusters
from support.parallel.ranks import fork_context
from support.profiles import UNLABELLED, causes, read_profile, write_config
from tigon.cli import main
from tigon.cli.profile import profile
from tigon.errors import TigonError

MARKUP = "<img src=x onerror=alert(1)>[bold]&amp;{{ 7 * 7 }}\"'<script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_it_writes_its_files_and_nothing_else(inputs, tmp_path, capsys, monkeypatch):
    data = tmp_path / f"{MARKUP}.jsonl"
    data.write_text((inputs / "short.jsonl").read_text())
    # A run that `train` would try to resume.
    state = tmp_path / "out/checkpoint-3/trainer_state.json"
    state.parent.mkdir(parents=True)
    state.write_text("not JSON")
    config = write_config(inputs, tmp_path, dataset=data, tokenized_path=tmp_path / "out/cache")
    before, folder = set(tmp_path.rglob("*")), tmp_path / MARKUP

    arguments = ["profile", config, "--steps", 2, "--output", folder, "--json", "--pure_bf16", "seed=1"]
    monkeypatch.setattr(sys, "argv", ["tigon", *map(str, arguments)])
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    with pytest.raises(SystemExit, match="0"):
        main()

    files = {folder / name for name in ("profile.html", "profile.json", "trace.json", ".tigon-profile.json")}
    assert set(tmp_path.rglob("*")) == before | files | {folder}
    assert state.read_text() == "not JSON"
    profile = json.loads(capsys.readouterr().out)
    assert profile == read_profile(folder)
    assert (profile["version"], len(profile["steps"]), profile["subject"]["precision"]) == (1, 2, "pure_bf16")
    names = {event["name"] for event in json.loads((folder / "trace.json").read_text())["traceEvents"]}
    assert {"part: attention", "part: experts", "tigon::adamw_step"} <= names

    page = Page(folder / "profile.html")
    assert page.text.count(str(data)) == 2, "in the heading and in the run summary"
    assert "svg" in page.tags and not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "url(" not in page.text and "@import" not in page.text


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_aux_loss_coef": 0.1, "label_smoothing_factor": 0.1, "freeze_vision_tower": False},
        {"finetuning_type": "lora", "recompute": "layer", "use_dft_loss": True},
    ],
)
def test_compare_runs_the_same_batches(tmp_path, settings, capsys):
    folder = clusters.write_inputs(tmp_path)  # It has text, images and video.
    config = clusters.write_config(folder, tmp_path / "out", per_device_train_batch_size=3, **settings)
    profile(config, output=tmp_path / "profile", steps=2, compare=True)
    on, off = read_profile(tmp_path / "profile")["comparison"].values()
    assert off["loss"] == pytest.approx(on["loss"], rel=1e-5)
    assert all(side["parts"][name]["seconds"] for side in (on, off) for name in ("vision", "experts", "loss"))
    assert bool(off["parts"]["attention"]["repeated_seconds"]) == ("recompute" in settings)
    assert "Kernels off" in capsys.readouterr().out
    assert "Kernels off and on" in Page(tmp_path / "profile/profile.html").text


def test_compare_takes_preferences(tigon_profile, tmp_path):
    rows = [{"prompt": "Say", "chosen": "a" * n, "rejected": "bc" * n} for n in range(1, 9)]
    profile = tigon_profile(
        dataset=write_rows(tmp_path / "pairs.jsonl", rows), stage="dpo", pref_ftx=1, compare=True, steps=1
    )
    on, off = profile["comparison"].values()
    assert off["loss"] == pytest.approx(on["loss"], rel=1e-5)


@pytest.mark.timed
def test_a_benchmark_is_marked_and_advised_in_its_own_keys(tigon_profile):
    profile = tigon_profile(
        dataset="mock",
        cutoff_len=32,
        force_router_balance=True,
        global_batch_size=2,
        micro_batch_size=1,
        steps=1,
    )
    assert "mock data and forced router balance" in profile["notes"][0]
    assert "micro_batch_size" in profile["findings"][causes(profile).index("tiny batch")]["change"]


@pytest.mark.parametrize("layout", ["expert_parallel_size", "pipeline_parallel_size"])
@pytest.mark.timed
def test_on_two_ranks(inputs, tmp_path, layout):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, layout: 2}
    config = write_config(inputs, tmp_path, model_name_or_path=inputs / "collapsed", **settings)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": clusters.free_port()}
    ranks = [
        fork_context().Process(
            target=clusters.profile_as_a_rank,
            args=(shared | {"RANK": rank}, [config, "--steps=1", f"--output={tmp_path}/{rank}"]),
            daemon=True,
        )
        for rank in range(2)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(240)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    assert not (tmp_path / "1").exists() and not (tmp_path / "out").exists()
    profile = read_profile(tmp_path / "0")
    assert len(profile["ranks"]) == 2 and profile["parts"]["communication"]["seconds"] > 0
    tokens, samples = profile["tokens_per_step"], 4 if layout == "expert_parallel_size" else 2
    loads = [sum(load) for load in profile["expert_load"].values()]
    assert loads == [2 * tokens, 2 * (tokens - samples * UNLABELLED)]
    skew = profile["findings"][causes(profile).index("skewed routing")]
    assert (skew["estimated_speedup"] > 1) == (layout == "expert_parallel_size")


def test_it_refuses_before_it_loads(inputs, tmp_path, monkeypatch):
    config = write_config(inputs, tmp_path, model_name_or_path=tmp_path / "absent")
    with pytest.raises(TigonError, match="lies in output_dir"):
        profile(config, output=tmp_path / "out/profile")
    with pytest.raises(TigonError, match="--output: cannot write"):
        profile(config, output=config)
    with pytest.raises(TigonError, match="does not load a ref_model"):
        profile(config, ["stage=dpo", "ref_model=other"], tmp_path / "profile", compare=True)
    with pytest.raises(TigonError, match="cannot force"):
        profile(config, ["dataset=mock", "force_router_balance=true"], tmp_path / "profile", compare=True)
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    with pytest.raises(TigonError, match="runs on one process"):
        profile(config, output=tmp_path / "profile", compare=True)
    assert list(tmp_path.iterdir()) == [config]
