"""LLaMA-Factory and Trainer keys that Tigon does not act on.

A key that leaves the trained weights as they would be is accepted, and the run says that it had no
effect. A key that asks for different training is refused, unless its value turns the feature off.
"""

from dataclasses import dataclass

_REASONS_FOR_NO_EFFECT = {
    "data_shard_size and expert_parallel_size divide the model, and auto picks them by what fits": (
        "deepspeed fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap"
    ),
    "a run that is stuck ends after stall_timeout": "ddp_timeout",
    "every rank always reduces every gradient": "ddp_find_unused_parameters",
    "the variable LOCAL_RANK says that": "local_rank",
    "Tigon's own kernels always run": "flash_attn enable_liger_kernel use_liger_kernel use_v1_kernels "
    "use_unsloth torch_compile tf32 fp8_backend",
    "shards are gathered in bf16, and quantised where they are used": "fp8_enable_fsdp_float8_all_gather",
    "no code from the model's folder is run": "trust_remote_code",
    "the key recompute decides what is repeated": "disable_gradient_checkpointing "
    "gradient_checkpointing_kwargs use_reentrant_gc",
    "batches have no padding to save": "group_by_length",
    "only tokenized_path caches tokens": "overwrite_cache",
    "the loader sizes its own work": "preprocessing_batch_size dataloader_pin_memory "
    "dataloader_prefetch_factor remove_unused_columns",
    "weights are always saved as safetensors": "save_safetensors",
    "quantised weights keep their scales in bf16, which costs a quarter of a bit": "double_quantization",
    "tokens are always counted": "include_num_input_tokens_seen",
    "steps are logged at logging_steps": "logging_first_step",
}
NO_EFFECT = {key: reason for reason, keys in _REASONS_FOR_NO_EFFECT.items() for key in keys.split()}

_OFF = ("false", "no", "off", "0", "0.0")
_ON = ("true", "yes", "on", "1")


@dataclass(frozen=True)
class Unsupported:
    """A feature that Tigon lacks. Null, and the `accepted` values, ask for what it does anyway."""

    feature: str
    accepted: tuple[str, ...] = _OFF
    advice: str = "Remove the key"

    def accepts(self, value: object) -> bool:
        return value is None or str(value).lower() in self.accepted


UNSUPPORTED = {
    "do_train": Unsupported("a run without training", _ON, "Set it to true, or use tigon generate"),
    "do_predict": Unsupported(
        "a separate prediction pass", advice="Set do_eval and predict_with_generate, or use tigon generate"
    ),
    "num_beams": Unsupported("beam search", ("1",)),
    "repetition_penalty": Unsupported("a repetition penalty", ("1", "1.0")),
    "fp16": Unsupported("fp16 training", advice="Remove the key and set bf16: true"),
    "optim": Unsupported("an optimizer other than AdamW", ("adamw_torch", "adamw_torch_fused")),
    "create_new_adapter": Unsupported(
        "a new adapter on top of another", advice="Merge the old one in with tigon export"
    ),
    "pissa_init": Unsupported("PiSSA"),
    "quantization_method": Unsupported("a method other than blockwise rounding", ("bnb", "bitsandbytes")),
    "quantization_type": Unsupported("a 4-bit format other than NF4", ("nf4",)),
    "rope_scaling": Unsupported("changing RoPE here", advice="Set it in the model's config.json"),
    "model_revision": Unsupported("choosing a revision", ("main",), "Download it and give its folder"),
    "cache_dir": Unsupported("choosing the download folder here", advice="Set HF_HUB_CACHE instead"),
    "dataloader_drop_last": Unsupported("dropping an epoch's last batch"),
    "neftune_noise_alpha": Unsupported("NEFTune"),
    "logging_strategy": Unsupported("logging other than by steps", ("steps",)),
    "push_to_hub": Unsupported("uploading the model"),
}

EXPORT_NO_EFFECT = {
    "template": "the model's own chat template is copied",
    "trust_remote_code": NO_EFFECT["trust_remote_code"],
    "finetuning_type": "the adapter says what it is",
    "export_device": "merging runs on the CPU",
}
EXPORT_UNSUPPORTED = {
    "export_legacy_format": Unsupported("saving pickles"),
    "export_quantization_bit": Unsupported("quantisation"),
    "export_hub_model_id": Unsupported("uploading the model"),
}
