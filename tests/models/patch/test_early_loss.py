"""A loss answers Trainer's checks from its copy on the host, and otherwise behaves as a plain tensor."""

import copy
import math
import pickle

import pytest
import torch

from tigon.models.patch.early_loss import EarlyLoss, with_early_copy


def early_loss(value=3.0, device="cpu"):
    return with_early_copy(torch.tensor(value, device=device, requires_grad=True) * 1)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(3.0, (False, False)), (math.nan, (True, False)), (-math.inf, (False, True)), (3e38, (False, True))],
)
def test_the_checks_follow_scaling(value, expected, device):
    loss = early_loss(value, device)
    loss *= 4
    loss = loss / 2
    (loss / 2).backward()
    checks = torch.isnan(loss.detach()), torch.isinf(loss.detach())
    assert all(type(check) is EarlyLoss for check in checks)
    assert tuple(map(bool, checks)) == expected == tuple(check.item() for check in checks)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda loss: loss.detach().mul_(math.nan),
        lambda loss: loss.detach().fill_(math.nan),
        lambda loss: loss.data.fill_(math.nan),
        lambda loss: (loss.detach().mul_(2), loss.data.fill_(math.nan)),
        lambda loss: torch.full((), math.nan, out=loss.detach()),
    ],
)
def test_a_change_through_an_alias_is_seen(spoil):
    loss = early_loss()
    detached = loss.detach()
    spoil(loss)
    assert torch.isnan(detached) and torch.isnan(loss)


@pytest.mark.parametrize(
    "use",
    [
        repr,
        "{:.2f}".format,
        copy.deepcopy,
        lambda loss: pickle.loads(pickle.dumps(loss)),
        lambda loss: torch.stack([loss, loss]).tolist(),
        lambda loss: torch.stack(type("Losses", (list,), {})([loss, loss])).tolist(),
        lambda loss: (loss * torch.ones(2)).tolist(),
        lambda loss: torch.compile(lambda x: x.exp() + x, backend="eager")(loss),
    ],
)
def test_any_other_use_gives_what_a_plain_tensor_gives(use):
    result, expected = use(early_loss().detach()), use(torch.tensor(3.0))
    assert type(result) is type(expected) and result == expected
