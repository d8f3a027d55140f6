"""LLaMA-Factory: `enable_liger_kernel` selects Tigon, also for the families that its own list lacks."""

from functools import wraps
from typing import Any

from tigon.errors import TigonError

SEQUENCE_PARALLEL = "llamafactory.v1.plugins.model_plugins.parallelization.sequence_parallel"
# Under `flash_attn: fa2` these keep Qwen3.5's packed samples apart, as Tigon's layers do.
_EQUIVALENT_FORWARDS = (
    "llamafactory.model.patcher.patch_qwen3_5_forward.<locals>._patched_decoder_forward",
    "llamafactory.model.patcher.patch_qwen3_5_forward.<locals>._patch_gdn_forward",
)


def adapt_loader(loader: Any) -> None:
    """Accelerates the finished model, so that whatever LLaMA-Factory did to it is checked and reported."""
    from tigon.liger.patching import apply_to_instance
    from tigon.models.families import lookup_spec
    from tigon.models.patch.modules import accept_as_stock

    load = loader.load_model

    @wraps(load)
    def load_model(
        tokenizer: Any,
        model_args: Any,
        finetuning_args: Any,
        is_trainable: bool = False,
        add_valuehead: bool = False,
    ) -> Any:
        loaded = load(tokenizer, model_args, finetuning_args, is_trainable, add_valuehead)
        model = loaded.pretrained_model if add_valuehead else loaded
        # A reference model on other kernels would round differently. A reward model may be of any family.
        if model_args.enable_liger_kernel and (is_trainable or lookup_spec(model)):
            reads_logits = finetuning_args.stage not in ("pt", "sft") or finetuning_args.use_asft_loss
            apply_to_instance(model, fused_linear_cross_entropy=not reads_logits)
        return loaded

    accept_as_stock(*_EQUIVALENT_FORWARDS)
    loader.load_model = load_model
    loader.apply_liger_kernel = lambda *_, **__: None


def guard_sequence_parallel(module: Any) -> None:
    """Refuses the v1 trainer's sequence parallelism, which lives in attention that Tigon never calls."""
    from tigon.models.patch.modules import is_patched

    split = module.SequenceParallelModelPlugin.__call__

    @wraps(split)
    def split_unless_accelerated(self: Any, model: Any, model_args: Any) -> Any:
        if any(map(is_patched, model.modules())):
            raise TigonError(
                "Tigon cannot run LLaMA-Factory's context parallelism: each rank would attend to its own "
                "tokens only. Set cp_size to 1, remove the liger_kernel entry, or use `tigon train` with "
                "context_parallel_size."
            )
        return split(self, model, model_args)

    module.SequenceParallelModelPlugin.__call__ = split_unless_accelerated
