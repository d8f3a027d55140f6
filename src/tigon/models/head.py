"""The outermost forward pass: the head, the loss and the router's balance loss."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from tigon import ops
from tigon.errors import TigonError
from tigon.models.adapters import active_copy, is_lora, segment_of
from tigon.models.families import FAMILIES
from tigon.models.modules import has_own_hooks, is_linear, is_patched, patch, weight_of
from tigon.models.passes import PASS, Arguments, Pass, begin_pass
from tigon.models.peers import Peers
from tigon.models.stacks import stock_output


def language_model(self: Any, arguments: Arguments) -> Any:
    current = begin_pass(self, arguments)
    embeds = arguments.get("inputs_embeds")
    hidden = self.model(
        inputs_embeds=None if embeds is None else current.padding.remove(embeds), **{PASS: current}
    )[0]
    if current.outgoing:
        return CausalLMOutputWithPast()
    outputs = {} if PASS in arguments else current.stock_outputs()

    targets = current.batch.targets
    skip_logits = arguments.get("skip_logits")
    if skip_logits and targets is None:
        raise TigonError("skip_logits needs labels or shift_labels, or there would be nothing to return.")
    if targets is not None and current.wants_log_probs:
        current.log_probs = _log_probs(self.lm_head, hidden, targets, current.peers)
    elif targets is not None:
        total, current.correct = _cross_entropy(self.lm_head, hidden, targets, current)
        outputs["loss"] = _mean(total, arguments.get("num_items_in_batch"), len(targets))
    if skip_logits is None:
        skip_logits = targets is not None and self.training
    if not skip_logits:
        keep = arguments.get("logits_to_keep", 0)
        outputs["logits"] = self.lm_head(
            current.padding.restore(hidden)[:, slice(-keep, None) if isinstance(keep, int) else keep]
        )
    if current.loads and PASS not in arguments:
        # transformers pools the layers' tokens first.
        outputs["aux_loss"] = balance_loss([torch.stack(current.loads).mean(0)], current.batch.tokens)
        if targets is not None:
            outputs["loss"] = (
                outputs["loss"] + self.config.get_text_config().router_aux_loss_coef * outputs["aux_loss"]
            )

    family = FAMILIES[self.config.model_type]
    if family.multimodal:
        return stock_output(self, "CausalLMOutputWithPast")(
            **outputs, rope_deltas=None if current.cache is None else self.model.rope_deltas
        )
    return (MoeCausalLMOutputWithPast if family.has_experts else CausalLMOutputWithPast)(**outputs)


def output_projection(self: Any, input: Tensor, targets: ops.Targets | None = None, **options: Any) -> Any:
    """`lm_head.forward`. The fused loss runs inside it, where a sharded head has been gathered."""
    if targets is None:
        return torch.nn.functional.linear(input, self.weight, self.bias)
    if peers := options.pop("log_probs_among", None):
        return peers.log_probs(input, weight_of(self), targets, options["smoothing"])
    return ops.linear_cross_entropy(input, weight_of(self), targets, **options)


def balance_loss(loads: Sequence[Tensor], tokens: int) -> Tensor:
    """The mean over layers of experts x sum_e (share of tokens that chose e) x (mean probability of e)."""
    chosen, probability = (torch.stack(list(loads)) / tokens).unbind(1)
    return (chosen.detach() * probability).sum(1).mean() * chosen.shape[1]


def _mean(total: Tensor, count: Tensor | int | None, labelled: int) -> Tensor:
    """Divides by the host's count of labels if it gave one. With no labels the loss is 0, not NaN."""
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp_min(1)
    return total / max(labelled if count is None else count, 1)


def _is_fused(head: Any) -> bool:
    if not (is_linear(head) or is_patched(head)) or has_own_hooks(head) or head.bias is not None:
        return False
    patch(head, output_projection)  # Resizing the vocabulary makes a new head.
    return True


def _log_probs(
    head: Any, hidden: Tensor, targets: ops.Targets, peers: Peers, smoothing: float = 0.0
) -> Tensor:
    if _is_fused(copy := active_copy(head)):
        return cast(Tensor, copy(hidden, targets=targets, log_probs_among=peers, smoothing=smoothing))
    logits = head(ops.select_rows(hidden, targets.rows)).float()
    return -torch.nn.functional.cross_entropy(logits, targets.tokens.long(), reduction="none")


def _cross_entropy(head: Any, hidden: Tensor, targets: ops.Targets, current: Pass) -> tuple[Tensor, Tensor]:
    head, weights = active_copy(head), current.batch.label_weights
    if current.peers.ways > 1:
        losses = -_log_probs(head, hidden, targets, current.peers, current.label_smoothing)
        # No rank sees the largest logit.
        return _weighted_sum(losses, weights, targets), losses.new_full((), torch.nan)
    options: dict[str, Any] = {"label_smoothing": current.label_smoothing, "token_weights": weights}
    if is_lora(head) and (segment := segment_of(head)) is not None and segment.bias is None:
        return ops.linear_cross_entropy(hidden, segment.weight, targets, adapter=segment.adapter, **options)
    if _is_fused(head):
        loss, correct = head(hidden, targets=targets, **options)
        return loss, correct
    logits, tokens = head(ops.select_rows(hidden, targets.rows)).float(), targets.tokens.long()
    losses = torch.nn.functional.cross_entropy(
        logits, tokens, reduction="none", label_smoothing=current.label_smoothing
    )
    return _weighted_sum(losses, weights, targets), (logits.argmax(-1) == tokens).sum().float()


def _weighted_sum(losses: Tensor, weights: Tensor | None, targets: ops.Targets) -> Tensor:
    return (losses if weights is None else losses * weights[targets.rows.index]).sum()
