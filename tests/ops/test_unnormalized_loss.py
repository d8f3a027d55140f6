"""The loss whose GEMM exponentiates the logits."""

import pytest
import torch

from support.bounds import relative_error
from support.trace import OperatorTrace
from tigon import ops
from tigon.ops import loss as loss_module
from tigon.ops.library import kernel_path, kernels
from tigon.reference.cases.loss import loss_case, random_labels
from tigon.reference.compare import differentiate, leaves
from tigon.reference.inputs import normal

from .compare import BF16, FP32, assert_matches_plain


@pytest.fixture(autouse=True)
def _on_hopper_or_the_cpu(device, monkeypatch):
    """The CPU takes this operator only if it is told that it has Hopper's GEMM."""
    if device.type == "cpu":
        monkeypatch.setattr(loss_module, "_has_exp_gemm", lambda rows: True)
    elif kernel_path(device) != "hopper":
        pytest.skip("Only Hopper's GEMM exponentiates.")


def _case(device, rows=300, width=64, vocabulary=1008, dtype=BF16, **options):
    return loss_case(
        device, dtype, random_labels(rows, vocabulary, 0.1), width, vocabulary, chunk_rows=100, **options
    )


def _results(case, frozen=()):
    with OperatorTrace() as trace:
        results = differentiate(case.ours, leaves(case, frozen))
    return results, trace.calls["tigon::unnormalized_cross_entropy"] == 1


@pytest.mark.parametrize(("width", "vocabulary"), [(8, 1), (72, 203), (576, 1029)])
@pytest.mark.parametrize("frozen", [(), ("hidden",), ("weight",)])
def test_matches_plain(device, width, vocabulary, frozen):
    case = _case(device, 300, width, vocabulary, token_weights=torch.linspace(0, 2, 300, device=device))
    assert _results(case, frozen)[1]
    assert_matches_plain(case, frozen)


def test_matches_plain_in_fp32(device):
    if device.type != "cpu":
        pytest.skip("Hopper's GEMM takes bf16.")
    assert_matches_plain(_case(device, dtype=FP32))


@pytest.mark.parametrize("scale", [0.0, 1e-3, 30.0])
def test_nearly_equal_logits_and_far_apart_ones_match_plain(device, scale):
    case = _case(device, vocabulary=5003)
    case.inputs["hidden" if scale == 0 else "weight"] *= scale
    assert_matches_plain(case)


@pytest.mark.parametrize("offset", [-3000, -19, -17, 77, 79, 3000])
def test_logits_at_and_past_the_default_shifts_range_give_the_plain_loss(device, offset):
    """Only every third row has the offset, so a chunk mixes both kinds of shift."""
    hidden, weight = (torch.randint(-1, 2, (rows, 8), device=device).to(BF16) for rows in (48, 300))
    hidden[:, 0], hidden[:, 3:], weight[:, 0] = 0, 0, 1
    hidden[::3, 0] = offset
    labels = random_labels(48, 300).to(device)
    targets = ops.select_targets(labels, 300).to(device)
    loss = ops.linear_cross_entropy(hidden, weight.requires_grad_(), targets, chunk_rows=20).loss
    loss.backward()

    logits = (hidden.double() @ weight.double().T).to(BF16).double().detach().requires_grad_()
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(weight.grad, logits.grad.T @ hidden.double()) < 2**-7


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_loss(device, value):
    case = _case(device)
    case.inputs["hidden"][0, 0] = value
    assert not _results(case)[0]["loss"].isfinite()


def test_a_padding_row_adds_nothing_and_a_target_past_the_head_gives_nan(device):
    hidden, weight = normal(device, BF16, 3, 16), normal(device, BF16, 32, 16)
    tokens = torch.tensor([31, -1, 32], dtype=torch.int32, device=device)
    results, grad_hidden, _ = kernels.unnormalized_cross_entropy(hidden, weight, tokens, None, 2, True, True)
    assert results[0, 0] > 0 and not results[1].any() and results[2, 0].isnan()
    assert grad_hidden[0].any() and not grad_hidden[1].any()


def test_memory_holds_one_chunk(device):
    if device.type == "cpu":
        pytest.skip("Only CUDA's allocator records its peak.")
    case = _case(device, 1000, 16, 65536)
    _results(case)  # torch allocates its GEMMs' workspaces once.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _results(case)
    assert torch.cuda.max_memory_allocated() - before < 2 * 100 * 65536 * BF16.itemsize


def test_the_gradients_of_a_calibrated_head_are_not_biased(device):
    """A few tokens are frequent, and labels follow the model, so the rows' gradients nearly cancel."""
    rows, vocabulary = 2048, 8192 if device.type == "cpu" else 65536
    hidden, weight = normal(device, BF16, rows, 32), normal(device, BF16, vocabulary, 32, scale=0.25)
    hidden[:, 0], weight[:, 0] = 8, -torch.arange(2, vocabulary + 2, device=device).log() / 6
    probabilities = (hidden.float() @ weight.float().T).to(BF16).float().softmax(1)
    labels = torch.multinomial(probabilities, 1)[:, 0]
    targets = ops.select_targets(labels, vocabulary).to(device)
    inputs = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
    ops.linear_cross_entropy(*inputs, targets, chunk_rows=1024).loss.backward()

    grad_logits = probabilities
    grad_logits[torch.arange(rows, device=device), labels] -= 1
    for ours, plain in zip(
        inputs, (grad_logits @ weight.float(), grad_logits.T @ hidden.float()), strict=True
    ):
        sampling_noise = plain.norm()  # This is the expected norm of a sum of independent rows.
        assert (ours.grad - plain).sum(0).norm() < 0.05 * sampling_noise
