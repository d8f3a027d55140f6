"""GRPO's loss: random inputs, the call to Tigon and the plain call."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tigon.ops.policy import Experience, policy_loss
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import normal


def plain_policy_loss(
    log_probs: Tensor,
    entropy: Tensor,
    reference: Tensor | None,
    experience: Experience,
    terms: Sequence[float],
) -> tuple[Tensor, Tensor]:
    low, high, dual, kl_weight, entropy_weight, by_sequence = terms
    lengths, counted = experience.cu_seqlens.diff().long(), experience.weights != 0
    old = log_probs.detach() if experience.old is None else experience.old
    log_ratio = (log_probs - old).clamp(-20, 20)
    if by_sequence:
        parts = zip(
            *(each.split(lengths.tolist()) for each in (log_probs.detach() - old, counted)), strict=True
        )
        means = torch.stack([part[mask].sum() / mask.sum().clamp_min(1) for part, mask in parts])
        log_ratio = (means.repeat_interleave(lengths) + log_probs - log_probs.detach()).clamp(max=10)
    ratio, advantage = log_ratio.exp(), experience.advantages.to(log_probs.dtype).repeat_interleave(lengths)
    unclipped = -advantage * ratio
    policy = torch.maximum(unclipped, -advantage * ratio.clamp(1 - low, 1 + high))
    if dual:
        policy = torch.where(advantage < 0, torch.minimum(policy, -advantage * dual), policy)
    distance = (log_probs * 0 if reference is None else reference - log_probs).clamp(-20, 20)
    kl = (distance.exp() - distance - 1).clamp(-10, 10)
    corrected = policy if experience.corrections is None else experience.corrections * policy
    loss = (experience.weights * (corrected + kl_weight * kl - entropy_weight * entropy)).sum()
    metrics = torch.stack([kl, entropy, policy != unclipped, (old - experience.sampled).abs()])
    return loss, metrics.detach()[:, counted].sum(1)


def policy_case(
    device: torch.device,
    _: torch.dtype,
    lengths: Sequence[int],
    terms: Sequence[float] = (0.2, 0.28, 3.0, 0.05, 0.01, False),
    spread: float = 1.0,
) -> Case:
    """Builds a case, always in fp32. `spread` is how far the log-probabilities have moved."""

    def near(values: Tensor, scale: float) -> Tensor:
        return values + normal(device, torch.float32, len(values), scale=scale)

    tokens = sum(lengths)
    log_probs = -normal(device, torch.float32, tokens).abs()
    old, reference = near(log_probs, spread), near(log_probs, spread) if terms[3] else None
    experience = Experience(
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        torch.randn(len(lengths)),
        near(old, 0.1),
        torch.rand(tokens) * (torch.rand(tokens) > 0.2),
        old,
        torch.rand(tokens) + 0.5,
    ).to(device)

    def ours(log_probs: Tensor, entropy: Tensor) -> Tensors:
        return dict(
            zip(
                ("loss", "metrics"),
                policy_loss(log_probs, entropy, reference, experience, terms),
                strict=True,
            )
        )

    def plain(log_probs: Tensor, entropy: Tensor) -> Tensors:
        results = plain_policy_loss(log_probs, entropy, reference, experience, terms)
        return dict(zip(("loss", "metrics"), results, strict=True))

    return Case(ours, plain, {"log_probs": log_probs, "entropy": torch.rand(tokens).to(device)})
