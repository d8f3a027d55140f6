"""Recipes are the published layouts, are valid for their models, and stand in for a config."""

import re
from functools import cache
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.plans import resolved_on_the_cpu
from support.recipes import small_run_alone, tiny_model
from support.runs import trainer_state
from tigon.checkpoint import hub
from tigon.cli import app
from tigon.cli.train import train
from tigon.config.load import read_config
from tigon.config.recipes import RECIPES, find_recipe
from tigon.errors import TigonError

# Megatron-Bridge's layouts of April 2026: the number of GPUs; the tensor, pipeline, virtual pipeline and
# expert sizes; the micro and global batch; and, for an uneven pipeline, the first and last stage's layers.
PUBLISHED = {
    "qwen3-vl-30b-gb300": (8, 1, 1, 1, 8, 8, 512),
    "qwen3-vl-30b-gb200": (8, 1, 1, 1, 8, 4, 512),
    "qwen3-vl-30b-b200": (8, 1, 1, 1, 8, 1, 512),
    "qwen3-vl-30b-h100": (16, 1, 2, 12, 8, 1, 512),
    "qwen3-vl-235b-gb300": (64, 1, 1, 1, 64, 1, 1024),
    "qwen3-vl-235b-gb200": (64, 1, 8, 1, 8, 2, 1024, 10, 12),
    "qwen3-vl-235b-b200": (64, 1, 8, 4, 8, 1, 1024),
    "qwen3-vl-235b-h100": (256, 2, 8, 4, 32, 1, 1024),
    "qwen3.5-vl-35b-gb300": (8, 1, 1, 1, 8, 8, 512),
    "qwen3.5-vl-35b-b300": (8, 1, 1, 1, 8, 8, 512),
    "qwen3.5-vl-35b-gb200": (8, 1, 1, 1, 8, 4, 512),
    "qwen3.5-vl-35b-b200": (8, 1, 1, 1, 8, 1, 512),
    "qwen3.5-vl-35b-h100": (16, 1, 2, 12, 8, 1, 512),
    "qwen3.5-vl-122b-gb300": (32, 1, 1, 1, 32, 2, 1024),
    "qwen3.5-vl-122b-b300": (32, 1, 1, 1, 32, 2, 1024),
    "qwen3.5-vl-122b-gb200": (32, 1, 4, 1, 8, 1, 1024),
    "qwen3.5-vl-122b-b200": (32, 1, 4, 4, 8, 1, 1024),
    "qwen3.5-vl-122b-h100": (128, 2, 8, 4, 16, 1, 1024),
    "qwen3.5-vl-397b-gb300": (64, 1, 1, 1, 64, 1, 1024),
    "qwen3.5-vl-397b-b300": (64, 1, 1, 1, 64, 1, 1024),
    "qwen3.5-vl-397b-gb200": (64, 1, 8, 1, 8, 1, 1024),
    "qwen3.5-vl-397b-b200": (64, 1, 8, 4, 8, 1, 1024),
    "qwen3.5-vl-397b-h100": (256, 2, 8, 4, 32, 1, 1024),
}

config_of_model = cache(hub.model_config_named)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: pytest.fail(f"fetched {name}"))
    monkeypatch.chdir(tmp_path)


def config_of(name, *overrides):
    return read_config(Path(name), overrides)[0]


def layout_of(config, gpus):
    return resolved_on_the_cpu(config, config_of_model(config.model_name_or_path), gpus).layout


def printed(*arguments):
    return CliRunner().invoke(app, ["recipe", *arguments], catch_exceptions=False).stdout


def test_the_table_is_the_published_one():
    expected = {}
    for name, layout in PUBLISHED.items():
        gpu = name.rpartition("-")[2]
        for precision in ("bf16", "fp8") if gpu == "h100" else ("bf16", "fp8", "mxfp8"):
            expected[f"{name}-{precision}"] = (gpu, precision, *layout)

    def row(name, recipe):
        c = config_of(name)
        sizes = c.tensor_parallel_size, c.pipeline_parallel_size, c.virtual_pipeline_size
        batches = c.micro_batch_size, c.global_batch_size
        ends = c.pipeline_layers[::2]
        return recipe.gpu, c.precision, recipe.gpus, *sizes, c.expert_parallel_size, *batches, *ends

    assert {name: row(name, recipe) for name, recipe in RECIPES.items()} == expected


@pytest.mark.parametrize("name", [name for name in RECIPES if name.endswith("-bf16")])
def test_a_layout_works_for_the_real_model_and_keeps_its_global_batch(name):
    config = config_of(name)
    layout = layout_of(config, RECIPES[name].gpus)
    size, accumulation = config.split_global_batch(layout.data)
    assert size * accumulation * layout.data == (512 if re.search("-3[05]b", name) else 1024)
    layers = config_of_model(config.model_name_or_path).get_text_config().num_hidden_layers
    stages = layout.stages(layers)
    assert all(stages) and [layer for stage in stages for layer in stage] == list(range(layers))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_everything_and_prints_as_the_same_config(name):
    config = config_of(name)
    assert config.method is None and config.train_from_scratch and config.step_precision == "bf16"
    assert not (
        config.freeze_vision_tower or config.freeze_multi_modal_projector or config.freeze_language_model
    )
    assert (config.cutoff_len, config.context_parallel_size, config.data_shard_size) == (4096, 1, "auto")
    twin = config_of(f"{name.rpartition('-')[0]}-bf16", f"precision={config.precision}")
    assert config.model_dump(exclude={"output_dir"}) == twin.model_dump(exclude={"output_dir"})
    Path("printed.yaml").write_text(printed(name))
    assert config_of("printed.yaml") == config


@pytest.mark.parametrize(
    ("overrides", "gpus", "step"),
    [
        ([], 64, (2, 64)),
        ([], 128, (2, 32)),
        (["micro_batch_size=4"], 64, (4, 32)),
        (["per_device_train_batch_size=1"], 64, (1, 128)),
        (["tensor_parallel_size=2"], 64, (2, 128)),
        (["pipeline_parallel_size=2"], 64, (2, 16)),
        (["virtual_pipeline_size=8"], 64, (2, 64)),
        (["global_batch_size=64"], 64, (2, 4)),
    ],
)
def test_accumulation_follows_overrides_and_the_number_of_processes(overrides, gpus, step):
    config = config_of("qwen3-vl-235b-gb200-bf16", *overrides)
    assert config.split_global_batch(layout_of(config, gpus).data) == step
    assert config.micro_batch_size == config.per_device_train_batch_size


def test_what_depends_on_an_override_goes_with_it():
    assert config_of("qwen3-vl-235b-gb200-bf16", "pipeline_parallel_size=8").pipeline_layers == (
        10,
        "auto",
        12,
    )
    assert config_of("qwen3-vl-235b-gb200-bf16", "pipeline_parallel_size=4").pipeline_layers == ()
    assert config_of("qwen3-vl-30b-h100-bf16", "pipeline_parallel_size=1").virtual_pipeline_size == 1
    real = config_of("qwen3-vl-30b-h100-bf16", "dataset=mine.jsonl")
    assert (real.force_router_balance, real.benchmark_marks, real.save_strategy) == (False, [], "steps")


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (
            [],
            24,
            r"global_batch_size \(512\) is not a multiple of 24 data-parallel ranks x a micro-batch of 1",
        ),
        (["gradient_accumulation_steps=1"], 8, "takes 64 rounds .* but gradient_accumulation_steps is 1"),
    ],
)
def test_a_global_batch_that_cannot_be_kept_is_refused(overrides, ranks, message):
    with pytest.raises(TigonError, match=message):
        config_of("qwen3-vl-30b-b200-bf16", *overrides).split_global_batch(ranks)


def test_a_printed_recipe_trains_with_its_global_batch_on_one_process(tmp_path):
    Path("printed.yaml").write_text(printed("qwen3-vl-30b-b200-bf16"))
    train(Path("printed.yaml"), small_run_alone(tiny_model(tmp_path), "out", micro_batch_size=1, max_steps=1))
    assert trainer_state(Path("out"))["num_input_tokens_seen"] == 8 * 32


def test_a_file_wins_over_a_recipe_but_a_folder_does_not():
    Path("qwen3-vl-30b-h100-bf16").write_text("model_name_or_path: mine\ndataset: d\noutput_dir: out")
    Path("qwen3-vl-30b-b200-bf16").mkdir()
    assert config_of("qwen3-vl-30b-h100-bf16").model_name_or_path == "mine"
    assert config_of("qwen3-vl-30b-b200-bf16").is_mock


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("qwen3-vl-30b-h100", "Did you mean qwen3-vl-30b-h100-bf16?"),
        ("qwen3vl-235b-gb200-fp8", "Did you mean qwen3-vl-235b-gb200-fp8?"),
        ("qwen3-vl-30b-h100-mxfp8", "The H100 has no MXFP8."),
    ],
)
def test_a_near_miss_gets_a_suggestion(name, advice):
    assert find_recipe(name) is None
    for command in (config_of, printed):
        with pytest.raises(TigonError, match=re.escape(advice)):
            command(name)


def test_the_list_and_the_manual_have_every_recipe():
    rows = printed().partition("\n\n")[0]
    listed = [line.split() for line in rows.splitlines()[1:]]
    assert [f"{cells[0]}-{precision}" for cells in listed for precision in cells[8:]] == list(RECIPES)
    assert rows in (Path(__file__).parents[2] / "docs/recipes.md").read_text()
