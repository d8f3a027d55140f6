"""The head fused with cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.errors import TigonError
from tigon.liger.head import Head, require_one_of, scatter_to_rows
from tigon.ops.library import compute_dtype
from tigon.ops.loss import softmax_stats


@dataclass
class CrossEntropyOutput:
    """What the loss returns if it was asked for more than the loss itself."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: None = None


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """Cross-entropy that never holds all logits. It always sums in fp32, so `accum_dtype` has no effect."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        require_one_of("reduction", reduction, ("mean", "sum", "none"))
        if not 0 <= label_smoothing <= 1:
            raise TigonError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1.")
        unsupported = {
            "softcap": softcap is not None,
            "return_predicted_tokens": return_predicted_tokens,
            "accum_dtype=torch.float64": accum_dtype == torch.float64,
            "ce_weight with label_smoothing": ce_weight is not None and label_smoothing > 0,
            "return_token_accuracy with reduction='none'": return_token_accuracy and reduction == "none",
        }
        if requested := [name for name, is_requested in unsupported.items() if is_requested]:
            raise TigonError(
                f"Tigon's fused cross-entropy does not have {requested[0]}. Use full logits for it."
            )
        self.ce_weight, self.ignore_index, self.reduction = ce_weight, ignore_index, reduction
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.use_token_scaling = use_token_scaling
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        """Returns the loss. `target` is already shifted, with one id for each row of `_input`."""
        head = Head(lin_weight, bias)
        targets = head.targets(_input, target, target != self.ignore_index)
        hidden = head.inputs(_input).flatten(0, -2)
        if self.lse_square_scale or self.reduction == "none":
            loss, z_loss = self._by_token(head, hidden, targets)
            if self.reduction == "none":
                loss, z_loss = (scatter_to_rows(each, targets).view(target.shape) for each in (loss, z_loss))
            else:
                loss, z_loss = loss.sum(), z_loss.sum()
            with torch.no_grad():
                correct = (
                    ops.linear_cross_entropy(hidden, head.weight, targets).correct
                    if self.return_token_accuracy
                    else None
                )
        else:
            loss, correct = self._summed(head, hidden, targets)
            z_loss = torch.zeros_like(loss)
        if not (self.return_z_loss or self.return_token_accuracy):
            return loss
        return CrossEntropyOutput(
            loss,
            z_loss.detach() if self.return_z_loss else None,
            correct / max(1, len(targets)) if correct is not None and self.return_token_accuracy else None,
        )

    def _summed(self, head: Head, hidden: Tensor, targets: ops.Targets) -> tuple[Tensor, Tensor]:
        """Returns the reduced loss with one GEMM fewer than `_by_token`, which recomputes the logits."""
        weights, divisor = self._class_weights(head, targets)
        if self.use_token_scaling:
            with torch.no_grad():
                weights = weights * ops.linear_log_probs(hidden, head.weight, targets).log_probs.exp()
        total, correct = ops.linear_cross_entropy(
            hidden,
            head.weight,
            targets,
            token_weights=scatter_to_rows(weights, targets),
            label_smoothing=self.label_smoothing,
        )
        return total / divisor, correct

    def _by_token(self, head: Head, hidden: Tensor, targets: ops.Targets) -> tuple[Tensor, Tensor]:
        """Returns each target's loss, and the z-loss's part of that."""
        weights, divisor = self._class_weights(head, targets)
        rows = ops.select_rows(hidden, targets.rows)
        lse, logit, _ = softmax_stats(rows.to(compute_dtype(rows)), head.weight, targets.tokens, 0, 1.0)
        target_logit = (
            logit.lerp(head.mean_logits(rows), self.label_smoothing) if self.label_smoothing else logit
        )
        z_loss = self.lse_square_scale * lse.square()
        if self.reduction == "mean":
            z_loss = z_loss / max(1, len(targets))
        scale = (logit - lse).detach().exp() if self.use_token_scaling else 1.0
        return scale * (weights * (lse - target_logit) / divisor + z_loss), scale * z_loss

    def _class_weights(self, head: Head, targets: ops.Targets) -> tuple[Tensor, Tensor | int]:
        """Returns each target's weight, and the reduction's divisor. A mean of no targets is 0, not NaN."""
        if self.ce_weight is None:
            weights = torch.ones_like(targets.tokens, dtype=torch.float32)
        elif self.ce_weight.shape == (len(head.weight),):
            weights = self.ce_weight.detach().to(targets.tokens.device, torch.float32)[targets.tokens]
        else:
            raise TigonError(
                f"ce_weight has shape {list(self.ce_weight.shape)}, but must be {[len(head.weight)]}."
            )
        return weights, weights.sum() if self.reduction == "mean" and len(targets) else 1
