"""Every kind of layout among the recipes, scaled down, trains as one process does."""

from pathlib import Path

import pytest

from support.parallel.clusters import log_of
from support.recipes import small_run, small_run_alone, tiny_model, train_as_a_rank
from support.runs import trainer_state
from tigon.cli.train import train
from tigon.config.recipes import RECIPES
from tigon.models.architectures import find_architecture

SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "virtual_pipeline_size",
    "expert_parallel_size",
    "micro_batch_size",
)


def scaled_down(recipe):
    """Returns the processes, the family and the layout. Every recipe has several data-parallel ranks."""
    settings = recipe.settings
    layout = {key: min(2, settings[key]) for key in SIZES}
    if "pipeline_layers" in settings:
        layout["pipeline_layers"] = "1,auto,4"
    ranks = 2 * layout["tensor_parallel_size"] * layout["pipeline_parallel_size"]
    return ranks, find_architecture(settings["model_name_or_path"])["model_type"], tuple(layout.items())


KINDS = sorted({scaled_down(r): name for name, r in RECIPES.items() if r.precision == "bf16"}.items())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Returns a function that gives a family's model, and its log from one process in fp32."""
    folder = tmp_path_factory.mktemp("alone")

    def get(family):
        model, out = tiny_model(folder, family), folder / f"{family}-out"
        if not out.exists():
            train(Path("qwen3-vl-30b-b200-bf16"), small_run_alone(model, out, precision="fp32"))
        return model, log_of(out)

    return get


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), KINDS, ids=[name for _, name in KINDS])
def test_a_layout_scaled_down_gives_the_loss_of_one_process(pool, alone, tmp_path, kind, name):
    ranks, family, layout = kind
    model, expected = alone(family)

    pool(ranks).run(
        train_as_a_rank, name, small_run(model, tmp_path / "32", precision="fp32", **dict(layout))
    )
    assert len(expected) == 2
    for ours, theirs in zip(log_of(tmp_path / "32"), expected, strict=True):
        assert ours == pytest.approx({figure: theirs[figure] for figure in ours}, rel=1e-4)
    assert trainer_state(tmp_path / "32")["num_input_tokens_seen"] == 2 * 8 * 32

    # The recipe's own precision draws other initial weights, but any untrained ones give about this loss.
    pool(ranks).run(train_as_a_rank, name, small_run(model, tmp_path / "16", max_steps=1, **dict(layout)))
    (step,) = log_of(tmp_path / "16")
    assert step["loss"] == pytest.approx(expected[0]["loss"], rel=1e-2) and step["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), KINDS, ids=[name for _, name in KINDS])
def test_its_fp8_forms_train_as_its_bf16_form_does(pool, tmp_path, kind, name):
    ranks, family, layout = kind
    model = tiny_model(tmp_path, family, moe_intermediate_size=32)
    narrow = [precision for precision in ("fp8", "mxfp8") if name.replace("bf16", precision) in RECIPES]
    for precision in ("bf16", *narrow):
        overrides = small_run(model, tmp_path / precision, **dict(layout))
        pool(ranks).run(train_as_a_rank, name.replace("bf16", precision), overrides)
    for precision in narrow:
        for ours, plain in zip(log_of(tmp_path / precision), log_of(tmp_path / "bf16"), strict=True):
            assert ours["loss"] != plain["loss"] and ours["loss"] == pytest.approx(plain["loss"], rel=1e-2)
            assert ours["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.1)
