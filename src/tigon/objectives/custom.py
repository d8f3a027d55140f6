"""A user's own loss: a function of the labels' log-probabilities, which needs no full logits."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.models.batch import PackedBatch
from tigon.models.parallel_context import ParallelContext

REFERENCE = "reference_log_probs"
_KEYWORDS = ("labels", "lengths", REFERENCE)


class CustomLoss:
    """Calls the function with a whole micro-batch's values, and with the keywords that it names."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        try:
            signature = inspect.signature(
                function.forward if isinstance(function, torch.nn.Module) else function
            )
            self.keywords = [name for name in _KEYWORDS if name in signature.parameters]
            signature.bind(None, **dict.fromkeys(self.keywords))
        except (TypeError, ValueError) as error:
            raise TigonError(
                f"loss must be a function of log_probs, and then of any of {', '.join(_KEYWORDS)} ({error})."
            ) from None
        if isinstance(function, torch.nn.Module) and any(p.requires_grad for p in function.parameters()):
            raise TigonError("loss has parameters, which no optimizer would update. Freeze them.")

    def __call__(
        self,
        log_probs: Tensor,
        batch: PackedBatch,
        parallel: ParallelContext,
        *,
        by_pair: bool = False,
        reference: Tensor | None = None,
    ) -> Tensor:
        """Returns a loss for each label, or for each pair. All ranks that share the batch get the same."""
        assert batch.targets is not None
        lengths = list(batch.labels_per_sample)
        local = {"labels": batch.targets.tokens.long(), REFERENCE: reference}
        given: dict[str, object] = {"lengths": lengths} if "lengths" in self.keywords else {}
        for name, values in local.items():
            if name in self.keywords and values is not None:
                given[name] = parallel.gather_labels(values, sum(lengths))
        losses = self._function(parallel.gather_labels(log_probs, sum(lengths)), **given)

        count, what = (len(lengths) // 2, "pair") if by_pair else (sum(lengths), "labelled token")
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise TigonError(
                f"loss must return one value for each {what}, of shape [{count}], but returned {found}. "
                "Do not reduce it: Tigon takes the mean over the whole step."
            )
        if log_probs.requires_grad and not losses.requires_grad:
            raise TigonError("loss returned values that have no gradient. Compute them from log_probs.")
        return losses.to(log_probs.dtype)
