"""Importing this registers `attn_implementation="tigon"` and `experts_implementation="tigon"`."""

# ruff: noqa: E402
from tigon.versions import require_supported

require_supported()

from typing import Any

from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

NAME = "tigon"

# Under `tigon run` this loads as soon as transformers' models do, which may be halfway through importing
# Tigon's own. So the rest of Tigon is imported only on a call.


def _attention(*arguments: Any, **options: Any) -> Any:
    from tigon.hosts.registered_attention import attention

    return attention(*arguments, **options)


def _mask(**given: Any) -> Any:
    from tigon.hosts.registered_attention import sample_id_mask

    return sample_id_mask(**given)


def _experts(*arguments: Any, **options: Any) -> Any:
    from tigon.hosts.registered_experts import experts

    return experts(*arguments, **options)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
ExpertsInterface.register(NAME, _experts)
