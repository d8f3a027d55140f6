"""The doctor's kernel checks cover every operator, and notice a wrong result."""

import pytest
import torch
from ops.all_operators.test_registration import NOT_TRACED

from support.trace import OperatorTrace
from tigon.ops import loss
from tigon.ops.library import kernels
from tigon.reference.catalogue import checks_for
from tigon.reference.compare import faults_among

CPU = torch.device("cpu")


def test_every_operator_that_computes_on_a_device_is_checked(monkeypatch):
    monkeypatch.setattr(loss, "_has_exp_gemm", lambda rows: True)  # Otherwise only Hopper would reach it.
    with OperatorTrace() as trace:
        for check in checks_for("cpu").values():
            assert check(CPU)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tigon::")}
    assert registered - set(trace.calls) <= {f"tigon::{name}" for name in NOT_TRACED}


def test_each_gpu_path_runs_all_that_the_cpu_does_and_more():
    assert checks_for("cpu").keys() < checks_for("portable").keys() < checks_for("hopper").keys()


def _last_changed(result):
    tensor = result[0] if isinstance(result, tuple) else result
    tensor[(-1,) * tensor.dim()] += 3
    return result


@pytest.mark.parametrize(
    ("operator", "check"),
    [
        ("layer_backward", "attention in bf16"),
        ("rotate", "rotate in bf16"),
        ("delta_step", "delta_step in bf16"),
        ("sort_by_expert", "sort_by_expert"),
        ("dispatch_layout", "dispatch_layout"),
        ("normalize_pixels", "pixels in bf16"),
        ("layer_forward", "dropout"),
        ("quantize", "4 bits from bf16"),
        ("dequantize", "8 bits from fp32"),
        ("gradient_norm", "adamw in bf16"),
    ],
)
def test_one_wrong_element_is_found(monkeypatch, operator, check):
    right = getattr(kernels, operator)
    monkeypatch.setattr(kernels, operator, lambda *arguments: _last_changed(right(*arguments)))
    torch.manual_seed(0)
    assert faults_among(checks_for("cpu")[check](CPU))


@pytest.mark.parametrize(
    ("operator", "check"),
    [
        ("adamw_step", "adamw in fp32"),
        ("adamw_step", "adamw in bf16"),
        ("adamw_step", "adamw with masters"),
        ("experts_wgrad", "chunked_experts in bf16"),
        ("scatter_rows", "gather in fp32"),
    ],
)
def test_a_kernel_that_writes_nothing_is_found(monkeypatch, operator, check):
    monkeypatch.setattr(kernels, operator, lambda *_: None)
    torch.manual_seed(0)
    assert faults_among(checks_for("cpu")[check](CPU))
