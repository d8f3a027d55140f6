"""The head fused with the preference losses that need no reference model: CPO, SimPO and ORPO.

Each returns the loss and its metrics, which begin as DPO's do. The chosen rows come first, and `target` is
already shifted. Nothing is compiled and Tigon sizes its own chunks, so `compiled` and `chunk_size` have no
effect.
"""

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from tigon.errors import TigonError
from tigon.liger.head import Head
from tigon.liger.replies import Pairs, Replies
from tigon.objectives.log_probs import log_odds


class LigerFusedLinearCPOLoss(nn.Module):
    """Contrastive preference optimisation: DPO with no reference, plus the chosen replies' NLL."""

    gamma = 0.0  # The margin by which the chosen reward should win.

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing <= 1:
            raise TigonError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1.")
        self.ignore_index, self.beta, self.label_smoothing = ignore_index, beta, label_smoothing
        self.compute_nll_loss, self.alpha = compute_nll_loss, alpha
        self.average_log_prob = average_log_prob

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        head = Head(lin_weight, bias)
        pairs = Pairs(head, _input, target, self.ignore_index, averaged=self.average_log_prob)
        chosen, rejected = (self.beta * pairs.scores()).chunk(2)
        margin = chosen - rejected - self.gamma
        losses = -logsigmoid(margin).lerp(logsigmoid(-margin), self.label_smoothing)
        nll = pairs.chosen_nll(self.compute_nll_loss)
        return losses.mean() + self.alpha * nll, pairs.metrics(nll, chosen, rejected)


class LigerFusedLinearSimPOLoss(LigerFusedLinearCPOLoss):
    """Simple preference optimisation: CPO on mean log-probabilities, with a margin of `gamma`."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, label_smoothing, compute_nll_loss, average_log_prob=True)
        self.gamma = gamma


class LigerFusedLinearORPOLoss(nn.Module):
    """Odds-ratio preference optimisation. Its last metrics are the mean log-sigmoid and log of the ratio."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self.ignore_index, self.beta, self.compute_nll_loss = ignore_index, beta, compute_nll_loss

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`nll_target` replaces `target` in the NLL term, which lets that cover the prompt too."""
        head = Head(lin_weight, bias)
        pairs = Pairs(head, _input, target, self.ignore_index, averaged=True)
        if self.compute_nll_loss and nll_target is not None:
            count = pairs.count
            nll = Replies(head, _input[:count], nll_target[:count], self.ignore_index).nll(count)
        else:
            nll = pairs.chosen_nll(self.compute_nll_loss)
        chosen, rejected = pairs.scores().chunk(2)
        log_ratio = log_odds(chosen) - log_odds(rejected)
        preference = logsigmoid(log_ratio).mean()
        metrics = pairs.metrics(nll, self.beta * chosen, self.beta * rejected, preference, log_ratio.mean())
        return nll - self.beta * preference, metrics
