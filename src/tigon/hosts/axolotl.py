"""Axolotl: the switches of its Liger plug-in select Tigon."""

import sys
from functools import wraps
from typing import Any

from tigon.errors import TigonError

_SWITCHES = (
    "liger_rope",
    "liger_rms_norm",
    "liger_rms_norm_gated",
    "liger_layer_norm",
    "liger_glu_activation",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
)
# These compute the same as the blocks that Tigon fuses. Axolotl turns the LoRA ones on by itself.
_AXOLOTL_KERNELS = (
    "lora_mlp_kernel",
    "lora_qkv_kernel",
    "lora_o_kernel",
    "lora_embedding_kernel",
    "fused_attn_kernel",
    "tiled_mlp",
)
_PARALLEL_SIZES = ("context_parallel_size", "tensor_parallel_size", "expert_parallel_size")
_DIFFERENT_MATHS = ("scaling_softmax", "liger_use_token_scaling")
# With sample packing these keep Qwen3.5's samples apart, as Tigon's layers do.
_EQUIVALENT_FORWARDS = (
    "axolotl.monkeypatch.models.qwen3_5.modeling._patched_decoder_forward",
    "axolotl.monkeypatch.models.qwen3_5.modeling._make_qwen3_5_gated_delta_forward.<locals>.patched_forward",
)


def adapt_loader(module: Any) -> None:
    """Accelerates the finished model, so that whatever Axolotl did to it is checked and reported."""
    from tigon.liger.patching import apply_to_instance
    from tigon.models.patch.guards import accept_attention
    from tigon.models.patch.modules import accept_as_stock

    load = module.ModelLoader.load

    @wraps(load)
    def load_and_accelerate(self: Any) -> Any:
        settings = self.cfg
        if not any(settings.get(name) for name in _SWITCHES):
            return load(self)
        _require_supported(settings)
        if redundant := [name for name in _AXOLOTL_KERNELS if settings.get(name)]:
            print(
                f"Tigon fuses whole layers, so it turns off Axolotl's {', '.join(redundant)}", file=sys.stderr
            )
            settings.update(dict.fromkeys(redundant, False))
        model, adapter = load(self)
        apply_to_instance(model, fused_linear_cross_entropy=bool(settings.liger_fused_linear_cross_entropy))
        return model, adapter

    accept_as_stock(*_EQUIVALENT_FORWARDS)
    # These are other kernels for plain attention. Sample packing turns one on by itself.
    accept_attention("axolotl.monkeypatch.attention.")
    module.ModelLoader.load = load_and_accelerate


def disable_liger_plugin(module: Any) -> None:
    """Disables the plug-in's own patching, which builds Qwen3.5 from Liger modules that Tigon lacks."""
    module.LigerPlugin.pre_model_load = lambda *_: None


def _require_supported(settings: Any) -> None:
    """Refuses settings that act in transformers' attention and experts or in Liger's loss.

    Tigon calls none of those, so the settings would be silently ignored.
    """
    found = [name for name in _PARALLEL_SIZES if (settings.get(name) or 1) > 1]
    found += [name for name in _DIFFERENT_MATHS if settings.get(name)]
    if found:
        raise TigonError(
            f"Tigon cannot run Axolotl's {found[0]}: {settings[found[0]]}. Remove it, or the liger_ switches."
        )
