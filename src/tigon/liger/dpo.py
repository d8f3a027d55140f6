"""The head fused with DPO and its variants."""

import math

from torch import Tensor, nn
from torch.nn.functional import softplus

from tigon.errors import TigonError
from tigon.liger.head import Head, require_one_of
from tigon.liger.replies import Pairs

_LOSS_TYPES = (
    *("sigmoid", "hinge", "exo_pair", "nca_pair", "robust"),
    *("bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"),
)


class LigerFusedLinearDPOLoss(nn.Module):
    """DPO from hidden states, without ever holding all logits.

    Nothing is compiled and Tigon sizes its own chunks, so `compiled` and `chunk_size` have no effect.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
    ) -> None:
        super().__init__()
        require_one_of("loss_type", loss_type, _LOSS_TYPES)
        if loss_type == "exo_pair" and not 0 < label_smoothing < 1:
            raise TigonError(f"label_smoothing is {label_smoothing}, but exo_pair needs it between 0 and 1.")
        if loss_type == "robust" and not 0 <= label_smoothing < 0.5:
            raise TigonError(
                f"label_smoothing is {label_smoothing}, but robust needs it from 0 to below 0.5."
            )
        self.ignore_index, self.loss_type, self.beta = ignore_index, loss_type, beta
        self.compute_nll_loss, self.alpha = compute_nll_loss, alpha
        self.use_ref_model, self.average_log_prob = use_ref_model, average_log_prob
        self.label_smoothing, self.discopop_tau = label_smoothing, discopop_tau

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and its metrics. The chosen rows come first, and `target` is already shifted.

        The metrics are the chosen and the rejected rows' log-probabilities, their mean logits over all
        positions, the NLL term, and their rewards.
        """
        head = Head(lin_weight, bias)
        pairs = Pairs(head, _input, target, self.ignore_index, averaged=self.average_log_prob)
        ratios = pairs.log_ratios(ref_input, ref_weight, ref_bias) if self.use_ref_model else pairs.scores()
        rewards, nll = (self.beta * ratios).chunk(2), pairs.chosen_nll(self.compute_nll_loss)
        return self._pair_losses(*rewards).mean() + self.alpha * nll, pairs.metrics(nll, *rewards)

    def _pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Returns each pair's loss from its two rewards. softplus(-x) is -log(sigmoid(x))."""
        margin, flipped = chosen - rejected, self.label_smoothing
        match self.loss_type:
            case "hinge":
                return (1 - margin).relu()
            case "exo_pair":
                return -(
                    margin.sigmoid() * (softplus(-margin) + math.log1p(-flipped))
                    + (-margin).sigmoid() * (softplus(margin) + math.log(flipped))
                )
            case "nca_pair":
                return softplus(-chosen) + (softplus(chosen) + softplus(rejected)) / 2
            case "robust":
                return ((1 - flipped) * softplus(-margin) - flipped * softplus(margin)) / (1 - 2 * flipped)
            case "bco_pair":
                return softplus(-chosen) + softplus(rejected)
            case "sppo_hard":
                return ((chosen - 0.5).square() + (rejected + 0.5).square()) / self.beta**2
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margin).sigmoid()
            case "discopop":
                gate = (margin / self.discopop_tau).sigmoid()
                return (1 - gate) * softplus(-margin) + gate * (-margin).exp()
            case _:
                return softplus(-margin)
