"""The head fused with GRPO and its variants."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.liger.head import Head, require_one_of

_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")  # PPO's loss, each averaged in its own way
_TOKEN_LEVEL_ONLY = ("cispo", "sapo", "vespo")
# VESPO's bounds on the logarithms of its ratios, and on its rate.
_MIN_LOG, _MAX_LOG, _MIN_RATE = math.log(1e-8), 20.0, 1e-4


class LigerFusedLinearGRPOLoss(nn.Module):
    """GRPO from hidden states, without ever holding all logits.

    Nothing is compiled and Tigon sizes its own chunks, so `compiled` and `chunk_size` have no effect.
    """

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
    ) -> None:
        super().__init__()
        require_one_of("loss_type", loss_type, (*_CLIPPED, *_TOKEN_LEVEL_ONLY))
        require_one_of("importance_sampling_level", importance_sampling_level, ("token", "sequence"))
        if importance_sampling_level == "sequence" and loss_type in _TOKEN_LEVEL_ONLY:
            raise TigonError(f"loss_type {loss_type} needs importance_sampling_level='token'.")
        if loss_type == "dr_grpo" and not max_completion_length:
            raise TigonError("loss_type dr_grpo needs max_completion_length.")
        for name, value in {
            "sapo_temperature_pos": sapo_temperature_pos,
            "sapo_temperature_neg": sapo_temperature_neg,
            "temperature": temperature,
            "delta": delta,
        }.items():
            if value is not None and not value > 0:
                raise TigonError(f"{name} is {value}, but must be above 0.")
        self.loss_type, self.max_completion_length = loss_type, max_completion_length
        self.importance_sampling_level, self.temperature = importance_sampling_level, temperature
        self.epsilon_low, self.epsilon_high, self.delta = epsilon_low, epsilon_high, delta
        self.beta, self.use_ref_model = beta, use_ref_model
        self.use_bias_correction_kl = use_bias_correction_kl
        self.sapo_temperature_pos, self.sapo_temperature_neg = sapo_temperature_pos, sapo_temperature_neg
        self.vespo_k_pos, self.vespo_lambda_pos = vespo_k_pos, vespo_lambda_pos
        self.vespo_k_neg, self.vespo_lambda_neg = vespo_k_neg, vespo_lambda_neg

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and its metrics. `attention_mask` marks the tokens that carry a loss.

        The metrics are the mean KL divergence, unless `beta` is 0, and the fraction of clipped tokens.
        """
        if attention_mask.dim() != 2:
            raise TigonError(f"attention_mask has shape {list(attention_mask.shape)}, not [rows, tokens].")
        rows, shape = len(attention_mask), tuple(attention_mask.shape)
        _require_shape("selected_token_ids", selected_token_ids, shape)
        _require_shape("advantages", advantages, (rows,))
        _require_shape("ref_per_token_logps", ref_per_token_logps, shape)
        _require_shape("old_per_token_logps", old_per_token_logps, shape)
        _require_shape("vllm_is_ratio", vllm_is_ratio, shape, (rows, 1), (rows,))
        mask, advantages = attention_mask.float(), advantages.detach().float()[:, None]
        correction = None if vllm_is_ratio is None else vllm_is_ratio.detach().float().reshape(rows, -1)

        by_token = self.importance_sampling_level == "token"
        # Liger's LUSPO averages any term that varies by token over all positions, the masked ones too.
        is_scored = (mask != 0) | (self.loss_type == "luspo" and (by_token or self.beta != 0))
        head = Head(lin_weight, bias)
        targets = head.targets(_input, selected_token_ids, is_scored)
        log_probs = head.log_probs(_input, targets, self.temperature)

        def log_ratio_to(other: Tensor | None) -> Tensor:
            """Zeroes masked positions, since what trainers leave there must not reach an exponential."""
            return (log_probs - (log_probs if other is None else other).detach().float()).where(is_scored, 0)

        reference = ref_per_token_logps if self.use_ref_model else None
        if self.use_ref_model and reference is None:
            if ref_input is None or ref_weight is None:
                raise TigonError(
                    "use_ref_model is True, so the loss needs ref_per_token_logps, or ref_input and "
                    "ref_weight."
                )
            with torch.no_grad():
                reference = Head(ref_weight, ref_bias).log_probs(ref_input, targets, self.temperature)

        log_ratios = log_ratio_to(old_per_token_logps)
        ratios = (log_ratios if by_token else _row_means(log_ratios, mask)).exp()
        if self.loss_type == "vespo":
            losses = -self._vespo_weights(log_ratios, mask, advantages, correction) * advantages * log_probs
        else:
            losses = -self._surrogate(ratios, log_probs, advantages) * (
                1 if correction is None else correction
            )
        measured = [self._is_clipped(ratios, advantages)]
        if self.beta:
            excess = log_ratio_to(reference)
            divergence = ((-excess).expm1() + excess) * (ratios if self.use_bias_correction_kl else 1)
            losses = losses + self.beta * divergence
            measured.insert(0, divergence.detach())
        metrics = tuple((each * mask).sum() / mask.sum().clamp_min(1) for each in measured)
        return self._mean(losses, mask, num_items_in_batch), metrics

    def _surrogate(self, ratios: Tensor, log_probs: Tensor, advantages: Tensor) -> Tensor:
        if self.loss_type == "cispo":
            return ratios.detach().clamp_max(self.epsilon_high) * advantages * log_probs
        if self.loss_type == "sapo":
            sharpness = torch.where(advantages > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
            return 4 / sharpness * (sharpness * (ratios - 1)).sigmoid() * advantages
        clipped = ratios.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        capped = ratios if self.delta is None else ratios.clamp_max(self.delta)
        return torch.minimum(capped * advantages, clipped * advantages)

    @torch.no_grad()
    def _vespo_weights(
        self, log_ratios: Tensor, mask: Tensor, advantages: Tensor, correction: Tensor | None
    ) -> Tensor:
        """Returns w^k exp(rate (1 - w)), for the ratio w of a whole completion."""
        log_ratio = (log_ratios.clamp(-_MAX_LOG, _MAX_LOG) * mask).sum(1, keepdim=True)
        if correction is not None:
            log_ratio += correction.log().clamp(_MIN_LOG, _MAX_LOG).sum(1, keepdim=True)
        log_ratio = log_ratio.clamp(_MIN_LOG, _MAX_LOG)
        power = torch.where(advantages >= 0, self.vespo_k_pos, self.vespo_k_neg)
        rate = torch.where(advantages >= 0, self.vespo_lambda_pos, self.vespo_lambda_neg)
        return (power * log_ratio - rate.clamp_min(_MIN_RATE) * log_ratio.expm1()).exp().nan_to_num(0, 0)

    def _is_clipped(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        if self.loss_type in _CLIPPED:
            is_low, is_high = ratios < 1 - self.epsilon_low, ratios > 1 + self.epsilon_high
            return (is_low & (advantages < 0)) | (is_high & (advantages > 0))
        return (ratios > self.epsilon_high) & (advantages > 0) & (self.loss_type == "cispo")

    def _mean(self, losses: Tensor, mask: Tensor, tokens_on_all_ranks: Tensor | float | None) -> Tensor:
        if self.loss_type in ("grpo", "sapo"):
            return _row_means(losses, mask).mean()
        if self.loss_type == "luspo":
            return (losses * mask.sum(1, keepdim=True)).mean()
        total = (losses * mask).sum()
        if self.loss_type == "bnpo":
            return total / mask.sum().clamp_min(1)
        if self.loss_type == "dr_grpo":
            assert self.max_completion_length is not None
            return total / (len(mask) * self.max_completion_length)
        return total / _tokens_per_rank(mask, tokens_on_all_ranks).clamp_min(1)


def _row_means(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)


def _tokens_per_rank(mask: Tensor, on_all_ranks: Tensor | float | None) -> Tensor:
    """Returns the mean count. Trainers average the ranks' gradients, so it weighs all tokens alike."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if on_all_ranks is None:
        on_all_ranks = mask.sum()
        if ranks > 1:
            dist.all_reduce(on_all_ranks)
    return torch.as_tensor(on_all_ranks).to(mask) / ranks


def _require_shape(name: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise TigonError(
            f"{name} has shape {list(tensor.shape)}, but attention_mask needs it to be {wanted}."
        )
