"""LLaMA-Factory and Trainer keys that Tigon does not act on.

A key that leaves the trained weights as they would be is accepted, and the run says that it had no
effect. A key that asks for different training is refused, unless its value turns the feature off.
"""

from dataclasses import dataclass

_REASONS_FOR_NO_EFFECT = {
    "data_shard_size and expert_parallel_size shard the model, and auto picks them by what fits": (
        "deepspeed fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap"
    ),
    "a run that is stuck ends after stall_timeout": "ddp_timeout",
    "every rank always reduces every gradient": "ddp_find_unused_parameters ddp_bucket_cap_mb "
    "ddp_broadcast_buffers ddp_static_graph",
    "the environment variable LOCAL_RANK sets it": "local_rank",
    "Tigon's own kernels always run": "flash_attn enable_liger_kernel use_liger_kernel use_v1_kernels "
    "use_unsloth liger_kernel_config torch_compile torch_compile_backend torch_compile_mode tf32 fp8_backend",
    "shards are gathered in bf16, and quantised where they are used": "fp8_enable_fsdp_float8_all_gather",
    "no code from the model's folder is run": "trust_remote_code",
    "the key recompute decides what is recomputed": "disable_gradient_checkpointing "
    "gradient_checkpointing_kwargs use_reentrant_gc",
    "batches have no padding to save": "group_by_length length_column_name sortish_sampler "
    "ignore_pad_token_for_loss",
    "only tokenized_path caches tokens": "overwrite_cache",
    "the loader sizes its own work": "preprocessing_batch_size dataloader_pin_memory "
    "dataloader_prefetch_factor dataloader_persistent_workers dataloader_multiprocessing_context "
    "dataloader_in_order remove_unused_columns",
    "weights are always saved as safetensors": "save_safetensors",
    "quantised weights keep their scales in bf16, which costs a quarter of a bit": "double_quantization",
    "tokens are always counted": "include_num_input_tokens_seen",
    "steps are logged at logging_steps": "logging_first_step",
    "Tigon plans its own memory": "use_unsloth_gc low_cpu_mem_usage offload_folder torch_empty_cache_steps "
    "auto_find_batch_size quantization_device_map use_cache use_kv_cache skip_memory_metrics",
    "evaluation keeps no logits": "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
    "batch_eval_metrics prediction_loss_only",
    "norms and the loss are always summed in fp32": "upcast_layernorm upcast_lmhead_output",
    "evaluation runs in the precision of training": "bf16_full_eval",
    "the model's fast tokenizer is always used": "use_fast_tokenizer",
    "output_dir is shared by all ranks": "data_shared_file_system",
    "Tigon prints its own progress and summary": "log_level log_level_replica log_on_each_node disable_tqdm "
    "logging_nan_inf_filter print_param_status include_effective_tokens_per_second include_tokens_per_second",
    "a signal always saves a checkpoint": "enable_jit_checkpoint",
    "it belongs to a feature that is off": """
        galore_target galore_rank galore_update_interval galore_scale galore_proj_type galore_layerwise
        apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj apollo_proj_type
        apollo_scale_type apollo_layerwise apollo_scale_front badam_mode badam_start_block badam_switch_mode
        badam_switch_interval badam_update_ratio badam_mask_mode badam_verbose pissa_iter pissa_convert
        oft_rank oft_block_size oft_target module_dropout asft_alpha eaft_alpha swanlab_project
        swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key swanlab_logdir swanlab_lark_secret
        swanlab_lark_webhook_url hub_strategy hub_always_push
        profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps
        profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack
    """,
    "it belongs to a stage that Tigon does not run": """
        kto_chosen_weight kto_rejected_weight ppo_buffer_size ppo_epochs ppo_score_norm ppo_target
        ppo_whiten_rewards reward_model_type
    """,
}
NO_EFFECT = {key: reason for reason, keys in _REASONS_FOR_NO_EFFECT.items() for key in keys.split()}

_OFF = ("false", "no", "off", "0", "0.0", "none", "", "[]", "{}")
_ON = ("true", "yes", "on", "1")


@dataclass(frozen=True)
class Unsupported:
    """A feature that Tigon lacks. Null and the `accepted` values ask for what Tigon does anyway."""

    feature: str
    accepted: tuple[str, ...] = _OFF
    advice: str = "Remove the key"

    def accepts(self, value: object) -> bool:
        return value is None or str(value).lower() in self.accepted


def is_switched_off(key: str, value: object) -> bool:
    """Whether a key that Tigon does not know plainly asks for nothing.

    `false` alone does not show that: `freeze_vit: false` asks for the vision tower to train.
    """
    return value is None or (key.startswith(("use_", "enable_")) and str(value).lower() in _OFF)


UNSUPPORTED = {
    "do_train": Unsupported("a run without training", _ON, "Set it to true, or use tigon generate"),
    "do_predict": Unsupported(
        "a separate prediction pass", advice="Set do_eval and predict_with_generate, or use tigon generate"
    ),
    "num_beams": Unsupported("beam search", ("1",)),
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
    "eval_num_beams": Unsupported("beam search", ("1",)),
    "generation_num_beams": Unsupported("beam search", ("1",)),
    "length_penalty": Unsupported("beam search", ("1", "1.0")),
    "skip_special_tokens": Unsupported("keeping special tokens in completions", _ON),
    "average_tokens_across_devices": Unsupported("a mean of each rank's mean loss", _ON),
    "train_sampling_strategy": Unsupported(
        "another sampler", ("random",), "Remove it, or set disable_shuffling"
    ),
    "init_special_tokens": Unsupported("initialising tokens from descriptions", ("noise_init",)),
    "infer_backend": Unsupported("generating with another engine", ("huggingface",)),
    "infer_dtype": Unsupported("choosing the dtype here", ("auto",), "Set precision instead"),
    "hf_hub_token": Unsupported("a token in the config", advice="Set HF_TOKEN, or run `hf auth login`"),
}
# Each of these turns on a feature that Tigon lacks, and is accepted at its off value.
_SWITCHES = {
    "another optimizer": "use_galore use_apollo use_badam use_adam_mini use_muon "
    "optim_args optim_target_modules",
    "another loss": "use_asft_loss use_eaft_loss pref_bco_weight ld_alpha",
    "changing the model's layers": "use_llama_pro shift_attn mixture_of_depths",
    "another training backend": "use_mca use_megatron_bridge use_hyper_parallel use_kt use_ray "
    "accelerator_config parallelism_config",
    "this kind of evaluation": "compute_accuracy eval_on_each_dataset eval_delay "
    "fp16_full_eval include_for_metrics generation_config generation_max_length",
    "early stopping": "early_stopping_steps",
    "a reward model": "reward_model reward_model_adapters reward_model_quantization_bit",
    "a quantised reference model": "ref_model_quantization_bit",
    "another model's processor option": "image_do_pan_and_scan crop_to_patches use_audio_in_video",
    "this change to the tokenizer": "split_special_tokens new_special_tokens_config",
    "an adapter's subfolder": "adapter_folder",
    "SwanLab": "use_swanlab",
    "profiling within tigon train": "enable_torch_profiler profile_modules debug",
    "this way of saving and resuming": "save_on_each_node ignore_data_skip "
    "restore_callback_states_from_checkpoint",
}
UNSUPPORTED |= {key: Unsupported(feature) for feature, keys in _SWITCHES.items() for key in keys.split()}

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
