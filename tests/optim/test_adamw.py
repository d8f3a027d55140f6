"""Fused clipping and AdamW, against torch's in fp64."""

import pytest
import torch
from torch.nn import Parameter

from support.bounds import assert_tensors_match
from tigon.optim.adamw import AdamW

# Each row has a shape, a learning rate and a weight decay. The sizes are ragged for any vector or chunk.
LAYOUT = [
    ((1,), 1e-2, 0.0),
    ((7,), 2e-2, 0.0),
    ((33, 65), 1e-2, 0.5),
    ((3, 5, 8), 3e-2, 0.1),
    ((70_001,), 1e-2, 0),
]


class Pair:
    """Our optimizer on a device and torch's on the CPU, fed the same gradients."""

    def __init__(
        self, device, dtype=torch.float32, *, layout=LAYOUT, max_grad_norm=1.0, master_weights=False
    ):
        self.generator = torch.Generator().manual_seed(0)
        self.max_grad_norm = max_grad_norm
        self.start = [(0.1 * torch.randn(shape, generator=self.generator)).to(dtype) for shape, *_ in layout]
        self.ours = [Parameter(weight.to(device, copy=True)) for weight in self.start]
        self.theirs = [Parameter(weight.double()) for weight in self.start]
        self.rates = [rate for _, rate, _ in layout]
        self.optimizer = AdamW(
            [(p, rate, decay) for p, (_, rate, decay) in zip(self.ours, layout, strict=True)],
            master_weights=master_weights,
            betas=(0.8, 0.95),
            epsilon=1e-4,
            max_grad_norm=max_grad_norm,
        )
        groups = [{"params": [p], "weight_decay": row[2]} for p, row in zip(self.theirs, layout, strict=True)]
        self.reference = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-4)

    def step(self, scale=1.0, lr_factor=1.0, without=()):
        """Steps both, and checks that they agree on the norm."""
        for index, (ours, theirs) in enumerate(zip(self.ours, self.theirs, strict=True)):
            gradient = (scale * torch.randn(ours.shape, generator=self.generator)).to(ours.dtype)
            if index not in without:
                ours.grad, theirs.grad = gradient.to(ours.device, copy=True), gradient.double()
        for group, rate in zip(self.reference.param_groups, self.rates, strict=True):
            group["lr"] = rate * lr_factor
        expected = torch.nn.utils.clip_grad_norm_(self.theirs, self.max_grad_norm or float("inf"))
        self.reference.step()
        self.reference.zero_grad()
        norm = self.optimizer.step(lr_factor)
        assert norm.device == self.ours[0].device
        assert norm.item() == pytest.approx(expected.item(), rel=1e-5)

    def assert_same_moves(self):
        """A move is a tenth of its weight or less, so it shows the weight's rounding ten times larger."""
        ours, theirs = (
            {index: p.detach().cpu().double() - self.start[index] for index, p in enumerate(parameters)}
            for parameters in (self.ours, self.theirs)
        )
        assert_tensors_match(ours, theirs, bound=2e-5)

    def snapshot(self):
        return [parameter.detach().clone() for parameter in self.ours]


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("max_grad_norm", [1.0, 0.0], ids=["clipped", "unclipped"])
def test_fp32_follows_torch(max_grad_norm, master_weights, device):
    pair = Pair(device, max_grad_norm=max_grad_norm, master_weights=master_weights)
    # The norms lie on both sides of the limit: Adam would hide a clipping factor that never changes.
    for scale, lr_factor in [(1.0, 0.5), (1e-3, 1.0), (10.0, 1.0), (2e-3, 0.0), (0.1, 0.25)]:
        pair.step(scale, lr_factor)
    pair.assert_same_moves()


def test_hundreds_of_parameters_share_one_norm(device):
    pair = Pair(device, layout=[((16 + index,), 1e-2, 0.1) for index in range(700)])
    pair.step()
    pair.step(1e-3)
    pair.assert_same_moves()


def test_a_step_clears_the_gradients(device):
    pair = Pair(device)
    pair.step()
    assert [index for index, p in enumerate(pair.ours) if p.grad is not None and p.grad.any()] == []


def test_a_parameter_without_a_gradient_is_left_alone(device):
    pair = Pair(device)
    pair.step()
    before = pair.snapshot()
    pair.ours[2].grad = None
    pair.step(without={2})
    assert [torch.equal(*both) for both in zip(pair.ours, before, strict=True)] == [i == 2 for i in range(5)]


def test_bias_correction_counts_each_parameters_own_steps(device):
    pair = Pair(device)
    for without in ({2, 3}, {2}, (), ()):
        pair.step(without=without)
    pair.assert_same_moves()


def test_a_step_without_any_gradient_has_norm_zero(device):
    pair = Pair(device)
    before = pair.snapshot()
    assert pair.optimizer.step().item() == 0
    torch.testing.assert_close(pair.snapshot(), before, rtol=0, atol=0)


@pytest.mark.parametrize("max_grad_norm", [1.0, 0.0], ids=["clipped", "unclipped"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_step_with_a_non_finite_gradient_leaves_no_trace(value, max_grad_norm, device):
    pair = Pair(device, max_grad_norm=max_grad_norm)
    pair.step()
    before = pair.snapshot()
    for parameter in pair.ours:
        parameter.grad = torch.ones_like(parameter)
    pair.ours[-1].grad[-1] = value
    assert not pair.optimizer.step().isfinite()
    torch.testing.assert_close(pair.snapshot(), before, rtol=0, atol=0)
    pair.step()
    pair.assert_same_moves()


def test_bf16_weights_are_their_fp32_masters_rounded(device):
    pair = Pair(device, torch.bfloat16, master_weights=True)
    for _ in range(30):
        pair.step(lr_factor=0.01)
    for ours, theirs in zip(pair.ours, pair.theirs, strict=True):
        assert ours.dtype == torch.bfloat16
        torch.testing.assert_close(ours.detach().cpu().double(), theirs.detach(), rtol=2**-8, atol=1e-6)


def test_stochastic_rounding_follows_torch_within_bf16(device):
    pair = Pair(device, torch.bfloat16, layout=LAYOUT[2:])
    for scale in (1.0, 1e-3, 10.0):
        pair.step(scale)
    assert_tensors_match(dict(enumerate(pair.ours)), dict(enumerate(pair.theirs)), bound=2**-7)


def descend_from_one(device, steps, rate, *, count=1, **options):
    """Trains `count` tensors of 4,096 bf16 weights, which start at 1 and always have gradient 1."""
    weights = [Parameter(torch.ones(4096, dtype=torch.bfloat16, device=device)) for _ in range(count)]
    optimizer = AdamW([(weight, rate, 0.0) for weight in weights], **options)
    for _ in range(steps):
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    return torch.stack(weights).detach().float().cpu()


def test_master_weights_add_up_steps_too_small_for_bf16(device):
    weights = descend_from_one(device, 1000, 1e-5, master_weights=True)
    assert weights.unique().tolist() == [torch.tensor(0.99).bfloat16().item()]


def test_stochastic_rounding_adds_up_steps_too_small_for_bf16(device):
    weights = descend_from_one(device, 1000, 1e-5, master_weights=False)
    assert weights.mean().item() == pytest.approx(0.99, abs=0.001)
    # Independent draws make each weight's drops, of 2^-8, a Poisson count. Repeated draws spread far wider.
    assert weights.std().item() == pytest.approx((0.01 * 2**-8) ** 0.5, rel=0.2)


def test_stochastic_rounding_depends_on_the_seed_and_the_parameter_alone(device):
    first, again, other = (
        descend_from_one(device, 3, 1e-3, count=2, master_weights=False, seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])


def values_with_ties(device):
    ties = torch.tensor([0x3F808000, 0x3F818000, 0x3F807FFF, 1], dtype=torch.int32).view(torch.float32)
    return torch.cat([ties, -ties, torch.randn(1001)]).to(device)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_a_weight_starts_as_the_cast_of_its_master(stored, device):
    master = values_with_ties(device).to(stored)
    weight = master.bfloat16()
    optimizer = AdamW([(weight, 0.0, 0.0)], master_weights=True, initial_masters={weight: master})
    weight.grad = torch.ones_like(weight)
    optimizer.step()

    (held,) = optimizer.state()[weight].values["master"]
    assert torch.equal(weight, master.bfloat16())
    assert (held.read().view(torch.int32) - master.float().view(torch.int32)).abs().max() == 1


def test_a_master_is_split_and_joined_without_loss(device):
    master = values_with_ties(device)
    weight = master.bfloat16()
    optimizer = AdamW([(weight, 0.0, 0.0)], master_weights=True)
    optimizer.state()[weight].values["master"][0].copy_(master)
    weight.grad = torch.ones_like(weight)
    optimizer.step()

    (held,) = optimizer.state()[weight].values["master"]
    assert torch.equal(held.read(), master)
    assert weight[:3].tolist() == [1 + 2**-7, 1 + 2**-6, 1]
    assert ((weight - master).abs() == (master.bfloat16() - master).abs()).all()
