"""A Trainer script with its Liger switch on runs on Tigon under `tigon run`, to the same results."""

import json
from pathlib import Path

import pytest

from support.hosts.environments import environment
from support.hosts.hosted import UNPATCHED, assert_patched, assert_same_curve

SCRIPT = Path(__file__).parent / "scripts/trainer_alone.py"


def train(inputs, folder, arguments, **options):
    command = ("python", SCRIPT, inputs, json.dumps(arguments))
    output = environment("trainer").run(*command, cwd=folder, tigon=True, **options)
    return output, json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def switch_off(inputs, tmp_path_factory):
    return train(inputs, tmp_path_factory.mktemp("stock"), {})


def test_with_the_switch_off_it_says_so_at_the_first_step_and_at_the_end(switch_off):
    output, _ = switch_off
    assert output.count(UNPATCHED) == 2 and output.index(UNPATCHED) < output.index("'loss'")


@pytest.mark.parametrize(("liger", "switches"), [(False, None), (True, {"swiglu": False})])
def test_it_trains_evaluates_generates_and_saves_as_stock(liger, switches, switch_off, inputs, tmp_path):
    arguments = {"use_liger_kernel": True, "liger_kernel_config": switches, "gradient_checkpointing": liger}
    (output, ours), (_, stock) = train(inputs, tmp_path, arguments, liger=liger), switch_off
    assert_patched(output)
    assert ("no effect: swiglu=False" in output) == bool(switches)
    assert_same_curve(ours["log"], stock["log"], ("loss", "grad_norm", "eval_loss"))
    assert stock["made_logits"] and not ours["made_logits"]
    assert ours["loss_only"]["eval_loss"] == pytest.approx(ours["with_metrics"]["eval_loss"], rel=1e-6)
    assert ours["with_metrics"]["eval_accuracy"] == stock["with_metrics"]["eval_accuracy"]
    assert ours["generated"] == stock["generated"] and ours["saved_whole"]
