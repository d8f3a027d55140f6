"""The head fused with KTO, which learns from single replies that are marked as good or bad."""

import torch
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.liger.head import Head
from tigon.liger.replies import Replies


class LigerFusedLinearKTOLoss(nn.Module):
    """KTO from hidden states, without ever holding all logits.

    Nothing is compiled and Tigon sizes its own chunks, so `compiled` and `chunk_size` have no effect.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self.ignore_index, self.beta = ignore_index, beta
        self.use_ref_model, self.average_log_prob = use_ref_model, average_log_prob

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and its metrics. `target` is already shifted, and `kl` gets no gradient.

        The metrics are the sums of the log-probabilities, of all logits and of the rewards, each over the
        good rows and then over the bad ones.
        """
        if preference_labels is None or preference_labels.shape != target.shape[:1]:
            raise TigonError(f"preference_labels must say whether each of the {len(target)} rows is good.")
        head, is_good = Head(lin_weight, bias), preference_labels.to(_input.device, torch.bool)
        replies = Replies(head, _input, target, self.ignore_index, averaged=self.average_log_prob)
        scores = replies.scores()
        log_ratios = replies.log_ratios(ref_input, ref_weight, ref_bias) if self.use_ref_model else scores
        gains = self.beta * (log_ratios if kl is None else log_ratios - kl.detach())
        loss = torch.where(is_good, -gains, gains).sigmoid().mean()

        logits = replies.mean_logits() * (target.shape[1] * len(head.weight))
        by_row = (scores.detach(), logits, self.beta * log_ratios.detach())
        return loss, tuple(values.where(side, 0).sum() for values in by_row for side in (is_good, ~is_good))
