"""The losses of `tigon.liger` as their papers write them: on full logits, a sample at a time."""

import inspect
import math
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import sigmoid

from tigon import liger


def formula_of(case):
    """Takes the arguments that the loss takes."""
    parameters = inspect.signature(getattr(liger, f"LigerFusedLinear{case.kind}Loss")).parameters
    settings = {name: parameter.default for name, parameter in parameters.items()} | case.settings
    formulas = {"CrossEntropy": _cross_entropy, "DPO": _dpo, "GRPO": _grpo, "KTO": _kto, "ORPO": _orpo}
    formulas |= {"CPO": _cpo, "SimPO": _cpo}
    return partial(formulas[case.kind], SimpleNamespace(**settings))


def _logits(hidden, weight, bias):
    logits = F.linear(hidden, weight, bias)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _log_probs(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.clamp_min(0)[..., None])[..., 0]


def _cross_entropy(s, lin_weight, _input, target, bias=None):
    logits, counts = _logits(_input, lin_weight, bias), target != s.ignore_index
    weights = torch.ones(len(lin_weight)) if s.ce_weight is None else s.ce_weight
    weights = weights.to(logits)
    losses = F.cross_entropy(
        logits,
        target,
        weights,
        ignore_index=s.ignore_index,
        reduction="none",
        label_smoothing=s.label_smoothing,
    )
    z_losses = s.lse_square_scale * logits.logsumexp(-1) ** 2 * counts
    if s.reduction == "mean":
        losses, z_losses = losses / weights[target[counts]].sum(), z_losses / counts.sum()
    scale = _log_probs(logits, target).exp().detach() if s.use_token_scaling else 1
    reduce = (lambda each: each) if s.reduction == "none" else torch.sum
    accuracy = (logits.argmax(-1) == target)[counts].double().mean()
    return SimpleNamespace(
        loss=reduce(scale * (losses + z_losses)),
        z_loss=reduce(scale * z_losses) if s.return_z_loss else None,
        token_accuracy=accuracy if s.return_token_accuracy else None,
    )


def _pair_loss(s, won, lost):
    """Of the two replies' log-ratios."""
    beta, noise, x = s.beta, s.label_smoothing, s.beta * (won - lost)
    p, gate = sigmoid(x), sigmoid(x / s.discopop_tau)
    return {
        "sigmoid": lambda: -p.log(),
        "hinge": lambda: (1 - x).clamp_min(0),
        "exo_pair": lambda: p * (p / (1 - noise)).log() + (1 - p) * ((1 - p) / noise).log(),
        "nca_pair": lambda: (
            -sigmoid(beta * won).log() - (sigmoid(-beta * won) * sigmoid(-beta * lost)).log() / 2
        ),
        "robust": lambda: (noise * (1 - p).log() - (1 - noise) * p.log()) / (1 - 2 * noise),
        "bco_pair": lambda: -(sigmoid(beta * won) * sigmoid(-beta * lost)).log(),
        "sppo_hard": lambda: (won - 1 / (2 * beta)) ** 2 + (lost + 1 / (2 * beta)) ** 2,
        "apo_zero": lambda: 1 - sigmoid(beta * won) + sigmoid(beta * lost),
        "apo_down": lambda: sigmoid(beta * won) + 1 - p,
        "discopop": lambda: gate / x.exp() - (1 - gate) * p.log(),
    }[s.loss_type]()


def _scores(s, logits, target):
    reduce = torch.mean if getattr(s, "average_log_prob", True) else torch.sum
    rows = zip(_log_probs(logits, target), target != s.ignore_index, strict=True)
    return torch.stack([reduce(row[kept]) for row, kept in rows])


def _pairs(s, logits, target, nll_target=None):
    """Each row's score, the chosen rows' NLL, and the metrics that every loss on pairs has."""
    pairs, policy = len(target) // 2, _scores(s, logits, target)
    labels = (target if nll_target is None else nll_target)[:pairs]
    nll = -_log_probs(logits[:pairs], labels)[labels != s.ignore_index].mean() * s.compute_nll_loss
    return policy, nll, (*policy.chunk(2), logits[:pairs].mean(), logits[pairs:].mean(), nll)


def _dpo(s, lin_weight, _input, target, bias=None, ref_input=None, ref_weight=None, ref_bias=None):
    ratios, nll, metrics = _pairs(s, _logits(_input, lin_weight, bias), target)
    if s.use_ref_model:
        ratios = ratios - _scores(s, _logits(ref_input, ref_weight, ref_bias), target)
    losses = [_pair_loss(s, won, lost) for won, lost in zip(*ratios.chunk(2), strict=True)]
    return sum(losses) / len(losses) + s.alpha * nll, (*metrics, *(s.beta * ratios).chunk(2))


def _cpo(s, lin_weight, _input, target, bias=None):
    policy, nll, metrics = _pairs(s, _logits(_input, lin_weight, bias), target)
    won, lost = (s.beta * policy).chunk(2)
    p, noise = sigmoid(won - lost - getattr(s, "gamma", 0)), s.label_smoothing
    return s.alpha * nll - ((1 - noise) * p.log() + noise * (1 - p).log()).mean(), (*metrics, won, lost)


def _orpo(s, lin_weight, _input, target, bias=None, nll_target=None):
    policy, nll, metrics = _pairs(s, _logits(_input, lin_weight, bias), target, nll_target)
    won, lost = (policy.exp() / (1 - policy.exp())).chunk(2)
    preference = (won / (won + lost)).log().mean()
    more = (*(s.beta * policy).chunk(2), preference, (won / lost).log().mean())
    return nll - s.beta * preference, (*metrics, *more)


def _kto(s, lin_weight, _input, target, preference_labels, bias=None, kl=0.0, **reference):
    logits, good = _logits(_input, lin_weight, bias), preference_labels
    policy = ratios = _scores(s, logits, target)
    if s.use_ref_model:
        head = (reference["ref_weight"], reference.get("ref_bias"))
        ratios = policy - _scores(s, _logits(reference["ref_input"], *head), target)
    values = torch.cat([sigmoid(s.beta * (ratios[good] - kl)), sigmoid(s.beta * (kl - ratios[~good]))])
    metrics = (each[side].sum() for each in (policy, logits, s.beta * ratios) for side in (good, ~good))
    return (1 - values).mean(), tuple(metrics)


def _completion(s, new, old, reference, kept, advantage, correction):
    """Each position's loss, its KL divergence, and whether it is clipped."""
    by_token = s.importance_sampling_level == "token"
    ratio = (new - old if by_token else (new - old)[kept].mean().expand_as(new)).exp()
    clipped = torch.zeros_like(kept)
    if s.loss_type == "vespo":
        k, rate = (
            (s.vespo_k_neg, s.vespo_lambda_neg) if advantage < 0 else (s.vespo_k_pos, s.vespo_lambda_pos)
        )
        whole = (ratio[kept].prod() * correction.prod()).detach()
        gain, correction = whole**k * (max(rate, 1e-4) * (1 - whole)).exp() * new, 1
    elif s.loss_type == "sapo":
        tau = s.sapo_temperature_pos if advantage > 0 else s.sapo_temperature_neg
        gain = 4 * sigmoid(tau * (ratio - 1)) / tau
    elif s.loss_type == "cispo":
        gain, clipped = (
            ratio.detach().clamp_max(s.epsilon_high) * new,
            (ratio > s.epsilon_high) & (advantage > 0),
        )
    elif advantage < 0:
        gain, clipped = ratio.clamp(1 - s.epsilon_low, s.delta or math.inf), ratio < 1 - s.epsilon_low
    else:
        gain, clipped = ratio.clamp_max(1 + s.epsilon_high), (ratio > 1 + s.epsilon_high) & (advantage > 0)
    divergence = (reference - new).exp() - (reference - new) - 1
    divergence = divergence * ratio if s.use_bias_correction_kl else divergence
    return s.beta * divergence - advantage * gain * correction, divergence, clipped


def _grpo(s, _input, lin_weight, selected_token_ids, attention_mask, advantages, bias=None, **more):
    def scores(*head):
        return _log_probs(_logits(*head) / s.temperature, selected_token_ids)

    new, kept = scores(_input, lin_weight, bias), attention_mask.bool()
    reference = more.get("ref_per_token_logps") if s.use_ref_model else new.detach()
    if reference is None:
        reference = scores(more["ref_input"], more["ref_weight"], more.get("ref_bias"))
    old = more.get("old_per_token_logps", new.detach())
    corrections = more.get("vllm_is_ratio", torch.ones_like(advantages))
    rows = zip(new, old, reference, kept, advantages, corrections, strict=True)
    losses, divergence, clipped = map(torch.stack, zip(*(_completion(s, *row) for row in rows), strict=True))
    if s.loss_type in ("grpo", "sapo"):
        loss = sum(row[real].mean() for row, real in zip(losses, kept, strict=True)) / len(kept)
    elif s.loss_type == "luspo":
        loss = sum(row.mean() * real.sum() for row, real in zip(losses, kept, strict=True)) / len(kept)
    elif s.loss_type == "dr_grpo":
        loss = losses[kept].sum() / len(kept) / s.max_completion_length
    else:
        loss = losses[kept].sum() / more.get("num_items_in_batch", kept.sum())
    share = clipped[kept].double().mean()
    return loss, (divergence[kept].mean(), share) if s.beta else (share,)
