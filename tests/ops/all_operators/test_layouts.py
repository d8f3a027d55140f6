"""Operators accept strided and unaligned views, and do not modify their inputs."""

import pytest
import torch
import torch.nn.functional as F

from tigon.reference.catalogue import SMALL
from tigon.reference.compare import differentiate, leaves

from ..compare import BF16, FP32, assert_matches_plain


def _within_wider_rows(x):
    return F.pad(x, (8, 16), value=torch.nan)[..., 8:-16]


def _one_element_in(x):
    return F.pad(x.flatten(), (1, 1), value=torch.nan)[1:-1].view(x.shape)


def _every_other_element(x):
    return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0]


LAYOUTS = {"wider_rows": _within_wider_rows, "unaligned": _one_element_in, "stepped": _every_other_element}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
def test_views_match_plain(device, name, layout, dtype):
    case = SMALL[name](device, dtype)
    # On a GPU, the rotation refuses unaligned weights.
    contiguous = case.parameters if (name, layout) == ("attention", "unaligned") else ()
    ours = case.ours
    case.ours = lambda **inputs: ours(
        **{k: x if k in contiguous else LAYOUTS[layout](x) for k, x in inputs.items()}
    )
    assert_matches_plain(case)


@pytest.mark.parametrize("name", SMALL)
def test_a_broadcast_gradient_is_read_as_a_dense_one(device, name):
    case = SMALL[name](device, BF16)

    def gradients(upstream):
        inputs = leaves(case)
        outputs = [result for result in case.ours(**inputs).values() if result.requires_grad]
        return torch.autograd.grad(outputs, list(inputs.values()), [upstream(output) for output in outputs])

    torch.testing.assert_close(gradients(lambda t: t.new_ones(()).expand_as(t)), gradients(torch.ones_like))


@pytest.mark.parametrize("name", SMALL)
def test_inputs_are_not_changed(device, name):
    case = SMALL[name](device, BF16)
    before = {key: tensor.clone() for key, tensor in case.inputs.items()}
    differentiate(case.ours, leaves(case))
    torch.testing.assert_close(case.inputs, before, rtol=0, atol=0)
