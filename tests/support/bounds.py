"""How close to the fp64 reference a result must be."""

import torch

from tigon.reference.compare import LOW_PRECISION_RATIO

# Relative error of a whole tensor, by norm. Stock in fp32 reaches 6e-6 on these models, and another order
# of summation may double that; a wrong position or a crossed boundary costs more than 1e-2.
FP32_BOUND = 2e-5
FP32_LOSS_BOUND = 1e-5


def _on_cpu(value):
    return torch.as_tensor(value.detach().cpu() if torch.is_tensor(value) else value, dtype=torch.float64)


def relative_error(actual, expected):
    """Infinite for a result that is not finite, or that should be exactly zero and is not."""
    actual, expected = _on_cpu(actual), _on_cpu(expected)
    assert actual.shape == expected.shape, f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    if torch.equal(actual, expected):
        return 0.0
    error = (actual - expected).norm() / expected.norm()
    return error.item() if error.isfinite() else float("inf")


def _errors(actual, expected):
    missing, extra = sorted(expected.keys() - actual.keys()), sorted(actual.keys() - expected.keys())
    assert expected, "the reference holds no tensors"
    assert not missing, f"missing: {missing}"
    assert not extra, f"not in the reference: {extra}"
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def _assert_at_most(errors, bound, measure):
    over = sorted(((error, name) for name, error in errors.items() if error > bound), reverse=True)
    worst = "".join(f"\n  {error:.3g}  {name}" for error, name in over[:12])
    assert not over, f"{measure} is above {bound} for {len(over)} of {len(errors)} tensors:{worst}"


def assert_tensors_match(actual, expected, bound=FP32_BOUND):
    """Both map names to tensors."""
    _assert_at_most(_errors(actual, expected), bound, "the relative error")


def assert_matches(loss, gradients, reference):
    assert_tensors_match({"loss": loss}, {"loss": reference.loss}, FP32_LOSS_BOUND)
    assert_tensors_match(gradients, reference.gradients)


def assert_tensors_as_accurate(actual, stock, expected):
    ours, theirs = _errors(actual, expected), _errors(stock, expected)
    ratios = {name: ours[name] / theirs[name] for name in expected}
    _assert_at_most(ratios, LOW_PRECISION_RATIO, "the error as a multiple of stock's")


def assert_as_accurate(loss, gradients, baseline, reference):
    """`baseline` is stock's result in the same precision."""
    assert_tensors_as_accurate(gradients, baseline.gradients, reference.gradients)
    # The loss is one number, in which stock's errors may cancel by luck: allow three standard errors of it.
    errors = baseline.token_losses - reference.token_losses
    allowed = LOW_PRECISION_RATIO * (errors.mean().abs() + 3 * errors.std() / len(errors) ** 0.5).item()
    error = abs(loss.item() - reference.loss)
    assert error <= allowed, f"the loss is off by {error:.3g}, and {allowed:.3g} is allowed"
