"""LLaMA-Factory and Trainer keys that Tigon does not act on.

A key that leaves the trained weights as they would be is accepted, and the run says that it had no
effect. A key that asks for different training is refused, unless its value turns the feature off.
"""

from dataclasses import dataclass

_REASONS_FOR_NO_EFFECT = {
    "training runs on one device": "deepspeed fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap "
    "ddp_timeout ddp_find_unused_parameters ddp_backend local_rank",
    "Tigon's own kernels always run": "flash_attn enable_liger_kernel use_liger_kernel use_v1_kernels "
    "use_unsloth torch_compile tf32",
    "no code from the model's folder is run": "trust_remote_code",
    "the model's own chat template is used": "template",
    "the key recompute decides what is repeated": "disable_gradient_checkpointing "
    "gradient_checkpointing_kwargs use_reentrant_gc",
    "batches have no padding to save": "group_by_length",
    "data is tokenised at each start, with no cache": "overwrite_cache preprocessing_num_workers "
    "preprocessing_batch_size dataloader_pin_memory dataloader_prefetch_factor remove_unused_columns",
    "datasets cannot hold video yet": "video_max_pixels video_min_pixels video_fps video_maxlen",
    "weights are always saved as safetensors": "save_safetensors",
    "tokens are always counted": "include_num_input_tokens_seen",
    "steps are logged at logging_steps": "logging_first_step",
    "stage is sft": "pref_beta pref_loss pref_ftx dpo_label_smoothing simpo_gamma ref_model",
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


_PACKING = Unsupported(
    "filling rows up to cutoff_len",
    advice="Set it to false and raise per_device_train_batch_size: batches have no padding either way",
)
_EVALUATION = Unsupported("evaluation")
_MIXING = Unsupported("interleaving datasets", ("concat",))
_FP8 = Unsupported("FP8", advice="Remove the key and set bf16: true")
_ADDED_TOKENS = Unsupported("adding tokens")

UNSUPPORTED = {
    "do_train": Unsupported("a run without training", _ON, "Set it to true"),
    "packing": _PACKING,
    "neat_packing": _PACKING,
    "do_predict": _EVALUATION,
    "eval_dataset": _EVALUATION,
    "val_size": _EVALUATION,
    "predict_with_generate": _EVALUATION,
    "mix_strategy": _MIXING,
    "interleave_probs": _MIXING,
    "fp8": _FP8,
    "fp8_backend": _FP8,
    "fp8_enable_fsdp_float8_all_gather": _FP8,
    "add_tokens": _ADDED_TOKENS,
    "add_special_tokens": _ADDED_TOKENS,
    "resize_vocab": _ADDED_TOKENS,
    "fp16": Unsupported("fp16 training", advice="Remove the key and set bf16: true"),
    "optim": Unsupported("an optimizer other than AdamW", ("adamw_torch", "adamw_torch_fused")),
    "adapter_name_or_path": Unsupported("loading an adapter", advice="Merge it in with tigon export"),
    "pissa_init": Unsupported("PiSSA"),
    "quantization_bit": Unsupported("quantisation"),
    "train_from_scratch": Unsupported("training from random weights"),
    "rope_scaling": Unsupported("changing RoPE here", advice="Set it in the model's config.json"),
    "model_revision": Unsupported("choosing a revision", ("main",), "Download it and give its folder"),
    "cache_dir": Unsupported("choosing the download folder here", advice="Set HF_HUB_CACHE instead"),
    "tokenized_path": Unsupported("a tokenised cache"),
    "streaming": Unsupported("streaming"),
    "dataloader_drop_last": Unsupported("dropping an epoch's last batch"),
    "train_on_prompt": Unsupported("loss on the prompt"),
    "mask_history": Unsupported("loss on the last reply alone"),
    "default_system": Unsupported("a default system prompt", advice="Put a system turn in the rows"),
    "enable_thinking": Unsupported("overriding how the chat template treats reasoning", _ON),
    "preserve_thinking": Unsupported("overriding how the chat template treats reasoning"),
    "tool_format": Unsupported("training on tool calls"),
    "use_dft_loss": Unsupported("the DFT loss"),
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
