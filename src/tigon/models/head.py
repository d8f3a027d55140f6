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
from tigon.models.passes import PASS, Arguments, Pass, PassOutputs
from tigon.models.patch.adapters import active_copy, is_lora, segment_of
from tigon.models.patch.early_loss import with_early_copy
from tigon.models.patch.modules import (
    has_own_hooks,
    is_linear,
    is_patched,
    is_wrapped_since,
    patch,
    weight_of,
)
from tigon.models.patch.padding import call, calling_with, runs_user_code
from tigon.models.patch.stock_call import begin_pass, returns_dict
from tigon.models.patch.transformers_compat import (
    CACHE,
    MULTIMODAL_BALANCE_FOLLOWS_CONFIG,
    has_field,
    stock_output,
)
from tigon.models.spec import ModelSpec
from tigon.models.stacks import StackOutput, reading_labelled_rows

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


def language_model(self: Any, spec: ModelSpec, arguments: Arguments) -> Any:
    """The model's `forward`. Tigon's own passes get PassOutputs, and all others a transformers output."""
    if arguments.get("temperature") is not None:
        arguments = _with_next_tokens(arguments)
    current = begin_pass(self, spec, arguments)
    if current.stock is None:
        return _own_pass(self, spec, current, arguments.get("num_items_in_batch"))
    if current.context.needs_router_loads and _adds_balance_loss(spec, arguments):
        top_k = _router_setting(self, spec, "num_experts_per_tok")
        current = current.replace(stock=current.stock.replace(balance_top_k=top_k))
    return _stock_call(self, spec, current, arguments)


def _own_pass(self: Any, spec: ModelSpec, current: Pass, num_items: int | None) -> PassOutputs:
    stack: StackOutput = getattr(self, spec.backbone)(**{PASS: reading_labelled_rows(self, spec, current)})
    outputs, targets = stack.pass_outputs(), current.batch.targets
    if outputs.outgoing or targets is None:
        return outputs
    head, hidden = getattr(self, spec.head), stack.last_hidden_state
    if current.temperature is not None:
        log_probs, entropy = _token_scores(head, hidden, targets, current, current.temperature)
        return outputs.replace(log_probs=log_probs, entropy=entropy)
    if current.wants_log_probs:
        return outputs.replace(log_probs=_log_probs(head, hidden, targets, current))
    total, correct = _cross_entropy(head, hidden, targets, current)
    return outputs.replace(loss=_mean(total, num_items, len(targets)), correct=correct)


def _stock_call(self: Any, spec: ModelSpec, current: Pass, arguments: Arguments) -> Any:
    backbone, head, embeds = (
        getattr(self, spec.backbone),
        getattr(self, spec.head),
        arguments.get("inputs_embeds"),
    )
    targets = current.batch.targets
    # Trainer asks to skip the logits in evaluation even if it has kept the labels for a loss of its own.
    skips_logits = targets is not None and _skips_logits(self, arguments)
    stack: StackOutput = backbone(
        inputs_embeds=None if embeds is None else current.padding.remove(embeds),
        **{PASS: reading_labelled_rows(self, spec, current) if skips_logits else current},
    )
    hidden = stack.last_hidden_state
    outputs = {} if PASS in arguments else stack.stock_fields(current)
    if targets is not None:
        outputs |= _loss_fields(head, hidden, targets, current, arguments)
    if not skips_logits:
        outputs["logits"] = head(_kept(current.padding.restore(hidden), arguments.get("logits_to_keep", 0)))
    if stack.router_loads and PASS not in arguments and _adds_balance_loss(spec, arguments):
        # transformers pools the layers' tokens first.
        outputs["aux_loss"] = balance_loss([torch.stack(stack.router_loads).mean(0)], current.batch.tokens)
        if "loss" in outputs:
            coefficient = _router_setting(self, spec, "router_aux_loss_coef")
            outputs["loss"] = outputs["loss"] + coefficient * outputs["aux_loss"]
    if (loss := outputs.get("loss")) is not None and loss.requires_grad:
        outputs["loss"] = with_early_copy(loss)

    output: Any = MoeCausalLMOutputWithPast if spec.has_experts else CausalLMOutputWithPast
    if spec.multimodal:
        output = stock_output(self, "CausalLMOutputWithPast")
    if current.cache is not None and has_field(output, "rope_deltas"):
        outputs["rope_deltas"] = backbone.rope_deltas
    return (ExtendedOutput if outputs.keys() & {"token_accuracy", "log_probs"} else output)(**outputs)


def _skips_logits(self: Any, arguments: Arguments) -> bool:
    """Whether a call with labels returns no logits."""
    if (asked := arguments.get("skip_logits")) is not None:
        return bool(asked)
    # In a tuple, the next field would take the place of missing logits.
    keeps_logits = vars(self).get(KEEPS_LOGITS) or not returns_dict(self, arguments)
    return arguments.get("temperature") is not None or (self.training and not keeps_logits)


def _loss_fields(
    head: Any, hidden: Tensor, targets: ops.Targets, current: Pass, arguments: Arguments
) -> dict[str, Tensor]:
    """The fields of a transformers output that come from the labels."""
    if arguments.get("temperature") is not None:
        scores = _token_scores(head, hidden, targets, current, _temperature(arguments))
        rows = (ops.select_rows(each[:, None], targets.rows.reversed()) for each in scores)
        log_probs, entropy = (current.padding.restore(each)[..., 0] for each in rows)
        return {"log_probs": log_probs, "entropy": entropy}
    if arguments.get("use_token_scaling"):
        current = current.replace(batch=_weighted_by_probability(head, hidden, targets, current))
    total, correct = _cross_entropy(head, hidden, targets, current)
    fields = {"loss": _mean(total, arguments.get("num_items_in_batch"), len(targets))}
    if arguments.get("return_token_accuracy"):
        fields["token_accuracy"] = correct / max(1, len(targets))
    return fields


def output_projection(self: Any, input: Tensor, targets: ops.Targets | None = None, **options: Any) -> Any:
    """The head's `forward`. The fused loss runs inside it, because a sharded head is gathered only there."""
    if targets is None:
        return torch.nn.functional.linear(input, self.weight, self.bias)
    if "temperature" in options:
        return tuple(ops.linear_log_probs(input, weight_of(self), targets, **options))
    if parallel := options.pop("parallel", None):
        return parallel.log_probs(input, weight_of(self), targets, options["smoothing"])
    return ops.linear_cross_entropy(input, weight_of(self), targets, **options)


def balance_loss(loads: Sequence[Tensor], tokens: int) -> Tensor:
    """The mean over layers of experts x sum_e (share of tokens that chose e) x (mean probability of e)."""
    chosen, probability = (torch.stack(list(loads)) / tokens).unbind(1)
    return (chosen.detach() * probability).sum(1).mean() * chosen.shape[1]


def _adds_balance_loss(spec: ModelSpec, arguments: Arguments) -> bool:
    """Whether a call that returns the routers' logits also adds their balance loss."""
    follows_config = not spec.multimodal or MULTIMODAL_BALANCE_FOLLOWS_CONFIG
    return spec.has_experts and (follows_config or bool(arguments.get("output_router_logits")))


def _router_setting(model: Any, spec: ModelSpec, name: str) -> Any:
    """transformers' text models copy the router's settings when built. Multimodal ones read the config."""
    return getattr(model.config.text_config if spec.multimodal else model, name)


def _kept(hidden: Tensor, keep: int | Tensor) -> Tensor:
    """The positions that `logits_to_keep` selects."""
    if isinstance(keep, int):
        return hidden[:, -keep:]
    if keep.dim() == 1:
        return hidden[:, keep]
    # Newer releases of transformers let each row keep positions of its own.
    return hidden[keep] if keep.dtype == torch.bool else hidden.take_along_dim(keep[..., None], 1)


def _mean(total: Tensor, count: Tensor | int | None, labelled: int) -> Tensor:
    """Divides by the trainer's count of labels if it gave one. With no labels the loss is 0, not NaN."""
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp_min(1)
    return total / max(labelled if count is None else count, 1)


def _is_fused(head: Any) -> bool:
    """Whether the loss can run inside the head. If it can, the head is patched for that."""
    is_plain = is_linear(head) or (is_patched(head) and not is_wrapped_since(head))
    if not is_plain or has_own_hooks(head) or head.bias is not None:
        return False
    patch(head, output_projection)  # Resizing the vocabulary makes a new head.
    return True


def _target_logits(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> Tensor:
    """The fp32 logits of the labelled rows, from a head that has to be called."""
    if current.stock is not None and runs_user_code(head):
        with calling_with(current.padding):
            return ops.select_rows(call(head, hidden), targets.rows).float()
    return cast(Tensor, head(ops.select_rows(hidden, targets.rows)).float())


def _log_probs(
    head: Any, hidden: Tensor, targets: ops.Targets, current: Pass, smoothing: float = 0.0
) -> Tensor:
    if _is_fused(copy := active_copy(head)):
        parallel = current.context.parallel
        return cast(Tensor, copy(hidden, targets=targets, parallel=parallel, smoothing=smoothing))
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
    """The batch with each label weighted by its own probability, as DFT asks.

    This pass and the fused loss together take no more GEMMs than log-probabilities with a gradient would.
    """
    probabilities = _log_probs(head, hidden, targets, current).exp()
    weights = ops.select_rows(probabilities[:, None], targets.rows.reversed())[:, 0]
    return replace(current.batch, label_weights=weights)


def _cross_entropy(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> tuple[Tensor, Tensor]:
    """The summed loss, and the number of labels that had the largest logit."""
    head, weights, smoothing = active_copy(head), current.batch.label_weights, current.context.label_smoothing
    if current.context.parallel.tp_size > 1:
        losses = -_log_probs(head, hidden, targets, current, smoothing)
        # With a split vocabulary no rank knows the largest logit, so the accuracy is unknown.
        return _weighted_sum(losses, weights, targets), losses.new_full((), torch.nan)
    options: dict[str, Any] = {"label_smoothing": smoothing, "token_weights": weights}
    if is_lora(head) and (segment := segment_of(head)) is not None and segment.bias is None:
        return ops.linear_cross_entropy(hidden, segment.weight, targets, adapter=segment.adapter, **options)
    if _is_fused(head):
        loss, correct = head(hidden, targets=targets, **options)
        return loss, correct
    logits, tokens = _target_logits(head, hidden, targets, current), targets.tokens.long()
    losses = torch.nn.functional.cross_entropy(logits, tokens, reduction="none", label_smoothing=smoothing)
    return _weighted_sum(losses, weights, targets), (logits.argmax(-1) == tokens).sum().float()


def _weighted_sum(losses: Tensor, weights: Tensor | None, targets: ops.Targets) -> Tensor:
    return (losses if weights is None else losses * weights[targets.rows.index]).sum()
