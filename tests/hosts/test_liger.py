"""`tigon.liger` against the real Liger."""

import pytest
import torch

from support.bounds import assert_tensors_match
from support.hosts.environments import ROOT, environment
from support.liger.loss_cases import CASES, results
from tigon import liger

# Liger has these off because it lacks the kernel. Tigon fuses whole layers either way.
ON_HERE = {
    "apply_liger_kernel_to_qwen3_vl": "swiglu",
    "apply_liger_kernel_to_qwen3_5": "rope",
    "apply_liger_kernel_to_qwen3_5_moe": "rope",
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("liger")
    environment("trl").run("python", ROOT / "tests/hosts/scripts/beside_liger.py", cwd=folder, liger=True)
    return torch.load(folder / "liger.pt")


@pytest.mark.parametrize("name", liger.__all__)
def test_names_order_and_defaults_are_ligers(real, name):
    ours, theirs = real["signatures"][name]
    assert ours == [(key, kind, "True" if key == ON_HERE.get(name) else value) for key, kind, value in theirs]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.kind != "CrossEntropy"])
def test_loss_metrics_and_gradients_are_ligers(real, name):
    assert_tensors_match(
        results(CASES[name].built_from(liger), CASES[name].arguments()), real["values"][name]
    )
