"""Runs tests/hosts/scripts/trl_trainings.py, and compares what it wrote."""

import json

import pytest

from support.hosts.environments import ROOT
from support.hosts.hosted import assert_same_curve

SCRIPT = ROOT / "tests/hosts/scripts/trl_trainings.py"
_METRICS = ("grad_norm", "eval_loss", "mean_token_accuracy", "aux_loss", "logps/chosen", "logps/rejected")


def train(host, folder, inputs, mode, names, launcher=("python",), **options):
    """Each training's `logs` and `passes` by its name, and what was printed."""
    output = host.run(*launcher, SCRIPT, inputs, mode, *names, cwd=folder, **options)
    return json.loads((folder / "results.json").read_text()), output


def _curve(run, key):
    return [log[key] for log in run["logs"] if key in log]


def assert_same_training(actual, expected):
    logged = [key for key in (*_METRICS, "reward") if _curve(actual, key) and _curve(expected, key)]
    assert "grad_norm" in logged
    assert_same_curve(actual["logs"], expected["logs"], logged)
    if "reward" not in logged:
        assert_same_curve(actual["logs"], expected["logs"], ["loss"])
        return
    # GRPO's loss and divergence are differences of terms near 1, so fp32 rounds them by a fixed amount.
    for key in ("loss", "kl"):
        assert _curve(expected, key), f"{key} is not logged"
        assert _curve(actual, key) == pytest.approx(_curve(expected, key), rel=1e-4, abs=1e-6), key


def assert_all_on_tigon(actual, stock):
    """Every pass that the stock run took, of the policy, the reference and the rollouts' prompts."""
    assert not [kind for kind in actual["passes"] if kind.endswith("on stock")], actual["passes"]
    assert sum(actual["passes"].values()) == sum(stock["passes"].values()) > 0
