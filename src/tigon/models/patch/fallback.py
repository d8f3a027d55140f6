"""Decides when one level of a model runs transformers' forward pass in place of Tigon's.

A level that falls back calls the next with transformers' arguments, and that level decides again.
"""

from enum import Enum, auto
from typing import Any

from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING

from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL
from tigon.models.passes import PASS, Arguments
from tigon.models.patch.caches import UnfilledCache
from tigon.models.patch.modules import (
    has_own_hooks,
    is_patched,
    is_stock_function,
    is_wrapped_by_user,
    overridden_method,
    packages_of,
)
from tigon.models.patch.stock_call import setting
from tigon.models.patch.transformers_compat import can_fill, given_cache, require_kept_state, vision_rotary_of
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.rotary import is_customised
from tigon.models.spec import ModelSpec, Tower

# transformers hands these on to its attention functions.
_ATTENTION_ARGUMENTS = ("sliding_window", "softcap", "s_aux", "position_bias")
# These replace what the tower computes from its grids. Levels above it take them with a prefix.
_TOWER_ARGUMENTS = (
    *("position_ids", "cu_seqlens", "interp_indices", "interp_weights"),
    *("bilinear_indices", "bilinear_weights"),
)
_MEDIA_ARGUMENTS = tuple(f"{kind}_{name}" for kind in ("image", "video") for name in _TOWER_ARGUMENTS)
_MULTIMODAL_METHODS = (
    *("get_image_features", "get_video_features", "get_placeholder_mask"),
    *("get_rope_index", "get_vision_position_ids", "compute_3d_position_ids"),
)


class Level(Enum):
    """The modules that can be called with transformers' arguments, from the outermost inwards."""

    MODEL = auto()
    MULTIMODAL = auto()  # the backbone that holds the next two
    TEXT = auto()
    TOWER = auto()


def needs_stock(module: Any, level: Level, spec: ModelSpec, arguments: Arguments) -> bool:
    """Whether this call asks for something that only transformers' forward pass of the level does."""
    if PASS in arguments:
        return False
    if (
        setting(arguments, module.config, "output_attentions")
        or isinstance(setting(arguments, module.config, "output_hidden_states"), list | tuple | set)
        or customisation(module, level, spec)
    ):
        return True
    if level is Level.TOWER:
        return _has_any(arguments, _TOWER_ARGUMENTS)
    if isinstance(cache := given_cache(arguments), UnfilledCache):
        raise TigonError(f"This cache is empty, because {cache.reason}")
    has_head, is_text_stack = level is Level.MODEL, level is Level.TEXT
    if cache is not None and is_text_stack:
        given = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
        require_kept_state(module, cache, next((each.shape[1] for each in given if each is not None), 0))
    return (
        (cache is not None and not can_fill(cache, module))
        or bool(arguments.get("mm_encoder_outputs"))
        or (has_head and arguments.get("ignore_index", IGNORED_LABEL) != IGNORED_LABEL)
        or _has_any(arguments, _ATTENTION_ARGUMENTS)
        or (not is_text_stack and _has_any(arguments, _MEDIA_ARGUMENTS))
    )


def customisation(module: Any, level: Level, spec: ModelSpec) -> str | None:
    """What a user has done to this level, or to one below it, that only transformers' code would honour."""
    if not is_stock_function(type(module).forward):
        return f"{type(module).__name__} has a forward pass of its own"
    if level is Level.MODEL:
        if _has_own_loss(module):
            return "the loss function has been replaced"
        return _in_stack(getattr(module, spec.backbone), Level.MULTIMODAL if spec.tower else Level.TEXT, spec)
    if level is Level.TEXT or spec.tower is None:
        return None
    if level is Level.TOWER:
        return _in_tower(module, spec.tower)
    return (
        _replaced(module, *_MULTIMODAL_METHODS)
        or _in_stack(getattr(module, spec.text_name), Level.TEXT, spec)
        or _in_stack(getattr(module, spec.tower.name), Level.TOWER, spec)
    )


def _has_any(arguments: Arguments, names: tuple[str, ...]) -> bool:
    return any(arguments.get(name) is not None for name in names)


def _has_own_loss(model: Any) -> bool:
    """The property `loss_function` is not read, because it logs a warning for some stock models."""
    registered: Any = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", LOSS_MAPPING["ForCausalLM"])
    return (
        "_loss_function" in vars(model)
        or type(model).loss_function is not PreTrainedModel.loss_function
        or getattr(registered, "__name__", None) != "ForCausalLMLoss"
        or not all(package.startswith("transformers.") for package in packages_of(registered))
    )


def _in_stack(wrapper: Any, level: Level, spec: ModelSpec) -> str | None:
    """Tigon passes a stack packed tokens and none of the call's arguments, which a hook on it would miss.

    The vision tower may have hooks, because it takes and returns packed patches in transformers too.
    """
    stack = unwrapped_block(wrapper)
    is_hooked = level is not Level.TOWER and (has_own_hooks(wrapper) or has_own_hooks(stack))
    if is_hooked or not is_patched(stack) or is_wrapped_by_user(stack):
        return f"{type(stack).__name__} has a hook or has been replaced"
    return customisation(stack, level, spec)


def _in_tower(tower: Any, names: Tower) -> str | None:
    expected = {
        "num_grid_per_side": int(tower.config.num_position_embeddings**0.5),
        "spatial_merge_size": tower.config.spatial_merge_size,
        "interpolation_mode": "bilinear",
        "interpolation_align_corners": True,
    }
    for name, value in expected.items():
        if getattr(tower, name, value) != value:
            return f"the vision tower's {name} has been changed"
    if not all(is_patched(unwrapped_block(block)) for block in getattr(tower, names.blocks)):
        return "a block of the vision tower has been replaced"
    if is_customised(vision_rotary_of(tower)):
        return "the vision tower's rotary embedding has a hook or has been replaced"
    return _replaced(tower, "rot_pos_emb", "fast_pos_embed_interpolate")


def _replaced(module: Any, *methods: str) -> str | None:
    name = overridden_method(module, *methods)
    return name and f"{type(module).__name__}.{name} has been replaced"
