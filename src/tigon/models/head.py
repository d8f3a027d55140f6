"""The outermost forward pass: the head, the loss and the router's balance loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast
from transformers.utils.generic import ModelOutput

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Arguments, Pass, begin_pass, returns_dict
from tigon.models.patch.adapters import active_copy, is_lora, segment_of
from tigon.models.patch.modules import (
    has_own_hooks,
    is_linear,
    is_patched,
    is_wrapped_since,
    patch,
    weight_of,
)
from tigon.models.patch.padding import call, calling_with, runs_user_code
from tigon.models.patch.transformers_compat import (
    CACHE,
    MULTIMODAL_BALANCE_FOLLOWS_CONFIG,
    has_field,
    stock_output,
)
from tigon.models.spec import FAMILIES

# What a trainer may ask for beyond transformers' own arguments.
EXTRA_ARGUMENTS = ("return_token_accuracy", "use_token_scaling", "temperature")
KEEPS_LOGITS = "_tigon_keeps_logits"


@dataclass
class ExtendedOutput(ModelOutput):
    """The fields of any family's output, and those that trainers read from a fused loss."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    if CACHE == "cache":
        cache: Any = None
    else:
        past_key_values: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: None = None
    rope_deltas: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None


def language_model(self: Any, arguments: Arguments) -> Any:
    if scores_tokens := arguments.get("temperature") is not None:
        arguments = _with_next_tokens(arguments)
    current = begin_pass(self, arguments)
    if current.needs_load and current.from_stock_call and _adds_balance_loss(self, arguments):
        current.balance_top_k = _router_setting(self, "num_experts_per_tok")
    embeds = arguments.get("inputs_embeds")
    hidden = self.model(
        inputs_embeds=None if embeds is None else current.padding.remove(embeds), **{PASS: current}
    )[0]
    if current.outgoing:
        return CausalLMOutputWithPast()
    outputs = {} if PASS in arguments else current.stock_outputs()

    targets = current.batch.targets
    # Trainer asks to skip them in evaluation even if it has kept the labels back, for a loss of its own.
    skip_logits = False if targets is None else arguments.get("skip_logits")
    if targets is not None and scores_tokens:
        scores = _token_scores(self.lm_head, hidden, targets, current, _temperature(arguments))
        rows = (ops.select_rows(each[:, None], targets.rows.reversed()) for each in scores)
        outputs["log_probs"], outputs["entropy"] = (current.padding.restore(each)[..., 0] for each in rows)
    elif targets is not None and current.temperature is not None:
        current.log_probs, current.entropy = _token_scores(
            self.lm_head, hidden, targets, current, current.temperature
        )
    elif targets is not None and current.wants_log_probs:
        current.log_probs = _log_probs(self.lm_head, hidden, targets, current)
    elif targets is not None:
        if arguments.get("use_token_scaling"):
            current.batch = _weighted_by_probability(self.lm_head, hidden, targets, current)
        total, current.correct = _cross_entropy(self.lm_head, hidden, targets, current)
        if arguments.get("return_token_accuracy"):
            outputs["token_accuracy"] = current.correct / max(1, len(targets))
        outputs["loss"] = _mean(total, arguments.get("num_items_in_batch"), len(targets))
    if skip_logits is None:
        # In a tuple, the next field would take the place of missing logits.
        keeps_logits = vars(self).get(KEEPS_LOGITS) or not returns_dict(self, arguments)
        skip_logits = scores_tokens or (self.training and not keeps_logits)
    if not skip_logits:
        keep = arguments.get("logits_to_keep", 0)
        outputs["logits"] = self.lm_head(_kept(current.padding.restore(hidden), keep))
    if current.loads and PASS not in arguments and _adds_balance_loss(self, arguments):
        # transformers pools the layers' tokens first.
        outputs["aux_loss"] = balance_loss([torch.stack(current.loads).mean(0)], current.batch.tokens)
        if "loss" in outputs:
            outputs["loss"] = (
                outputs["loss"] + _router_setting(self, "router_aux_loss_coef") * outputs["aux_loss"]
            )

    family = FAMILIES[self.config.model_type]
    output: Any = MoeCausalLMOutputWithPast if family.has_experts else CausalLMOutputWithPast
    if family.multimodal:
        output = stock_output(self, "CausalLMOutputWithPast")
    if current.cache is not None and has_field(output, "rope_deltas"):
        outputs["rope_deltas"] = self.model.rope_deltas
    return (ExtendedOutput if outputs.keys() & {"token_accuracy", "log_probs"} else output)(**outputs)


def output_projection(self: Any, input: Tensor, targets: ops.Targets | None = None, **options: Any) -> Any:
    """`lm_head.forward`. The fused loss runs inside it, where a sharded head has been gathered."""
    if targets is None:
        return torch.nn.functional.linear(input, self.weight, self.bias)
    if "temperature" in options:
        return tuple(ops.linear_log_probs(input, weight_of(self), targets, **options))
    if peers := options.pop("log_probs_among", None):
        return peers.log_probs(input, weight_of(self), targets, options["smoothing"])
    return ops.linear_cross_entropy(input, weight_of(self), targets, **options)


def balance_loss(loads: Sequence[Tensor], tokens: int) -> Tensor:
    """The mean over layers of experts x sum_e (share of tokens that chose e) x (mean probability of e)."""
    chosen, probability = (torch.stack(list(loads)) / tokens).unbind(1)
    return (chosen.detach() * probability).sum(1).mean() * chosen.shape[1]


def _adds_balance_loss(model: Any, arguments: Arguments) -> bool:
    """Whether a call that returns the routers' logits also adds their balance loss."""
    family = FAMILIES[model.config.model_type]
    follows_config = not family.multimodal or MULTIMODAL_BALANCE_FOLLOWS_CONFIG
    return family.has_experts and (follows_config or bool(arguments.get("output_router_logits")))


def _router_setting(model: Any, name: str) -> Any:
    """transformers' text models copy these when they are built, and its multimodal ones read the config."""
    return getattr(model.config.text_config if FAMILIES[model.config.model_type].multimodal else model, name)


def _kept(hidden: Tensor, keep: int | Tensor) -> Tensor:
    if isinstance(keep, int):
        return hidden[:, -keep:]
    if keep.dim() == 1:
        return hidden[:, keep]
    # Newer releases of transformers let each row keep positions of its own.
    return hidden[keep] if keep.dtype == torch.bool else hidden.take_along_dim(keep[..., None], 1)


def _mean(total: Tensor, count: Tensor | int | None, labelled: int) -> Tensor:
    """Divides by the host's count of labels if it gave one. With no labels the loss is 0, not NaN."""
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp_min(1)
    return total / max(labelled if count is None else count, 1)


def _is_fused(head: Any) -> bool:
    is_plain = is_linear(head) or (is_patched(head) and not is_wrapped_since(head))
    if not is_plain or has_own_hooks(head) or head.bias is not None:
        return False
    patch(head, output_projection)  # Resizing the vocabulary makes a new head.
    return True


def _target_logits(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> Tensor:
    """The fp32 logits of the labelled rows, from a head that has to be called."""
    if current.from_stock_call and runs_user_code(head):
        with calling_with(current.padding):
            return ops.select_rows(call(head, hidden), targets.rows).float()
    return cast(Tensor, head(ops.select_rows(hidden, targets.rows)).float())


def _log_probs(
    head: Any, hidden: Tensor, targets: ops.Targets, current: Pass, smoothing: float = 0.0
) -> Tensor:
    if _is_fused(copy := active_copy(head)):
        return cast(Tensor, copy(hidden, targets=targets, log_probs_among=current.peers, smoothing=smoothing))
    logits = _target_logits(head, hidden, targets, current)
    return -torch.nn.functional.cross_entropy(logits, targets.tokens.long(), reduction="none")


def _with_next_tokens(arguments: Arguments) -> Arguments:
    """As in verl, each position is scored on the id after it, and a row's last on its first."""
    if arguments.get("shift_labels") is not None:
        return arguments
    ids = arguments.get("input_ids") if arguments.get("labels") is None else arguments["labels"]
    if not isinstance(ids, Tensor):
        raise TigonError("temperature asks for log_probs, which need input_ids, labels or shift_labels.")
    return {**arguments, "shift_labels": ids.roll(-1, -1)}


def _temperature(arguments: Arguments) -> float:
    given = arguments["temperature"]
    if (isinstance(given, Tensor) and given.numel() != 1) or not 0 < float(given) < math.inf:
        raise TigonError(f"temperature must be one number above 0, not {given}.")
    return float(given)


def _token_scores(
    head: Any, hidden: Tensor, targets: ops.Targets, current: Pass, temperature: float
) -> Sequence[Tensor]:
    """Each target's log-probability, and the entropy there."""
    if _is_fused(copy := active_copy(head)):
        return cast(Sequence[Tensor], copy(hidden, targets=targets, temperature=temperature))
    every = (_target_logits(head, hidden, targets, current) / temperature).log_softmax(-1)
    return every.gather(1, targets.tokens.long()[:, None])[:, 0], -(every.exp() * every).sum(-1)


@torch.no_grad()
def _weighted_by_probability(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> PackedBatch:
    """DFT. This pass and the fused loss take no more products than log-probabilities with a gradient."""
    probabilities = _log_probs(head, hidden, targets, current).exp()
    weights = ops.select_rows(probabilities[:, None], targets.rows.reversed())[:, 0]
    return replace(current.batch, label_weights=weights)


def _cross_entropy(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> tuple[Tensor, Tensor]:
    head, weights = active_copy(head), current.batch.label_weights
    if current.peers.tp_size > 1:
        losses = -_log_probs(head, hidden, targets, current, current.label_smoothing)
        # No rank sees the largest logit.
        return _weighted_sum(losses, weights, targets), losses.new_full((), torch.nan)
    options: dict[str, Any] = {"label_smoothing": current.label_smoothing, "token_weights": weights}
    if is_lora(head) and (segment := segment_of(head)) is not None and segment.bias is None:
        return ops.linear_cross_entropy(hidden, segment.weight, targets, adapter=segment.adapter, **options)
    if _is_fused(head):
        loss, correct = head(hidden, targets=targets, **options)
        return loss, correct
    logits, tokens = _target_logits(head, hidden, targets, current), targets.tokens.long()
    losses = torch.nn.functional.cross_entropy(
        logits, tokens, reduction="none", label_smoothing=current.label_smoothing
    )
    return _weighted_sum(losses, weights, targets), (logits.argmax(-1) == tokens).sum().float()


def _weighted_sum(losses: Tensor, weights: Tensor | None, targets: ops.Targets) -> Tensor:
    return (losses if weights is None else losses * weights[targets.rows.index]).sum()
