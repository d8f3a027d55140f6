"""ms-swift: `--use_liger_kernel` selects Tigon. Run as a module, this prints the plug-in's path."""

from functools import wraps
from pathlib import Path
from typing import Any

from tigon.errors import TigonError

# ms-swift puts a plug-in's folder first on sys.path, where the files beside this one would hide packages.
PLUGIN = Path(__file__).parent / "plugins/tigon_swift.py"
_EQUIVALENT_FORWARDS = (
    # These run the tower once for all media, and on a dummy image under DeepSpeed.
    "swift.model.models.qwen._compat_qwen3_vl_mixed_data.<locals>.forward",
    "swift.model.models.qwen._patch_deepstack_process.<locals>._deepstack_process",
    # These keep no graph of a frozen tower, drop keywords and cast a result.
    "swift.model.patcher.patch_frozen_module.<locals>.frozen_forward",
    "swift.model.models.qwen._patch_qwen3_vl_vision_kwargs.<locals>.forward",
    "swift.model.models.qwen.patch_Qwen3VLMoeTextExperts_dtype.<locals>.forward",
    # Without sequence parallelism, this only keeps packed samples apart.
    "swift.model.models.qwen._patch_qwen3_5_linear_attention_sequence_parallel.<locals>"
    ".patch_gated_delta_net.<locals>.sp_linear_forward",
)


def adapt_trainers(mixin: Any) -> None:
    """Makes ms-swift's trainers check their settings before they train with Tigon."""
    from tigon.models.patch.modules import accept_as_stock

    train = mixin.SwiftMixin.train

    @wraps(train)
    def check_and_train(self: Any, *positional: Any, **named: Any) -> Any:
        if self.args.use_liger_kernel:
            _require_supported(self.template)
            _unwrap_lora_factors(self.model)
        return train(self, *positional, **named)

    accept_as_stock(*_EQUIVALENT_FORWARDS)
    mixin.SwiftMixin.train = check_and_train


def _require_supported(template: Any) -> None:
    if template.sequence_parallel_size > 1:
        raise TigonError(
            "Tigon cannot run ms-swift's sequence parallelism: each rank would attend to its own tokens "
            "only. Drop --sequence_parallel_size or --use_liger_kernel, or use `tigon train` with "
            "context_parallel_size."
        )
    # The other tasks hook the text model's output and expect padded rows, but Tigon passes packed tokens.
    if template.task_type != "causal_lm":
        raise TigonError(
            f"Tigon runs ms-swift's causal_lm task, not {template.task_type}. Drop --use_liger_kernel."
        )


def _unwrap_lora_factors(model: Any) -> None:
    """Removes ms-swift's device_map wrappers from the LoRA factors, so that they can be fused.

    Its Liger switch rules out a device_map anyway.
    """
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__name__", None) == "keep_device_forward":
            del module.forward, module.forward_origin


if __name__ == "__main__":
    print(PLUGIN)
