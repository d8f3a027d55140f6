import pytest
import torch

from tigon.objectives.grpo import PolicyTerms
from tigon.ops.policy import Experience, policy_loss
from tigon.reference.cases.policy import policy_case

from .compare import FP32, assert_matches_plain

TERMS = {
    "usual": PolicyTerms(),
    "every term": PolicyTerms(0.1, 0.28, 2.0, 0.05, 0.01),
    "no dual clip": PolicyTerms(dual_clip=0.0),
    "by sequence": PolicyTerms(0.05, 0.08, 1.3, 0.05, by_sequence=True),
}


@pytest.mark.parametrize("spread", [0.01, 1.0])
@pytest.mark.parametrize("name", TERMS)
def test_the_loss_and_its_gradient_are_the_formulas(device, name, spread):
    assert_matches_plain(policy_case(device, FP32, [1, 31, 0, 32, 33, 700, 2, 3, 2], TERMS[name], spread))


@pytest.mark.parametrize("by_sequence", [False, True])
def test_log_probabilities_far_apart_reach_the_clamps(device, by_sequence):
    terms = PolicyTerms(kl_weight=1.0, by_sequence=by_sequence)
    ours = assert_matches_plain(policy_case(device, FP32, [1] * 200, terms, spread=30.0))
    assert all(each.isfinite().all() for each in ours.values())


@pytest.mark.parametrize(("weight", "is_finite"), [(1.0, False), (0.0, True)])
def test_a_nan_reaches_the_gradient_unless_its_token_has_no_weight(device, weight, is_finite):
    log_probs = torch.tensor([-1.0, torch.nan], device=device, requires_grad=True)
    experience = Experience(
        torch.tensor([0, 2], dtype=torch.int32),
        torch.ones(1),
        -torch.ones(2),
        torch.tensor([1.0, weight]),
        -torch.ones(2),
    )
    loss, _ = policy_loss(log_probs, torch.ones(2, device=device), None, experience.to(device), PolicyTerms())
    loss.backward()
    assert bool(log_probs.grad.isfinite().all()) == bool(loss.isfinite()) == is_finite
