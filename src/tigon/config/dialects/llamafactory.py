"""LLaMA-Factory's arguments beyond those that are Tigon's own keys. A config is read this way by default."""

from typing import Literal

from tigon.config.dialects import megatron, trainer
from tigon.config.dialects.megatron import MEGATRON
from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    ON,
    ONE,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import TRAINER
from tigon.config.keys.types import Names

# Only LLaMA-Factory's experimental v1 format has these.
V1_KEYS = ("train_dataset", "dist_config", "peft_config", "kernel_config", "quant_config")


def _swanlab(use_swanlab: bool = False, report_to: Names = ()) -> Settings:
    """Adds `swanlab` to `report_to`."""
    return {"report_to": sorted({*report_to, "swanlab"} - {"none"})} if use_swanlab else {}


def _mixed_precision(mixed_precision: Literal["bf16_mixed", "fp32"] | None = None) -> Settings:
    """`bf16_mixed` sets `bf16`."""
    return {"bf16": True} if mixed_precision == "bf16_mixed" else {}


def _packing(use_packed_sequences: bool = False, sequence_packing: bool = False) -> Settings:
    """Either sets `packing`."""
    return {"packing": True} if use_packed_sequences or sequence_packing else {}


LLAMA_FACTORY = Dialect(
    "LLaMA-Factory",
    {**TRAINER.rules, **MEGATRON.rules}
    | renamed(early_stopping_steps="early_stopping_patience", swanlab_run_name="run_name")
    | no_effect(
        {
            trainer.OWN_SHARDING: "use_mca use_megatron_bridge",
            trainer.OWN_KERNELS: "flash_attn enable_liger_kernel use_v1_kernels use_unsloth fp8_backend",
            "shards are gathered in bf16, and quantised where they are used": (
                "fp8_enable_fsdp_float8_all_gather"
            ),
            "no code from the model's folder is run": "trust_remote_code",
            trainer.OWN_RECOMPUTE: "disable_gradient_checkpointing use_reentrant_gc",
            trainer.NO_PADDING: "ignore_pad_token_for_loss",
            trainer.NO_CACHE: "overwrite_cache",
            trainer.OWN_LOADER: "preprocessing_batch_size",
            trainer.BF16_SCALES: "double_quantization",
            trainer.OWN_MEMORY: "use_unsloth_gc low_cpu_mem_usage offload_folder quantization_device_map "
            "use_kv_cache",
            "norms and the loss are always summed in fp32": "upcast_layernorm upcast_lmhead_output",
            "the model's fast tokenizer is always used": "use_fast_tokenizer",
            "output_dir is shared by all ranks": "data_shared_file_system",
            trainer.OWN_PROGRESS: "print_param_status include_effective_tokens_per_second",
            "each evaluation dataset always gets its own figures": "eval_on_each_dataset",
            "an evaluation always reports its accuracy": "compute_accuracy",
            megatron.HF_CHECKPOINTS: "export_hf_on_finish save_hf_model",
            "only the Hugging Face hub is read": "ms_hub_token om_hub_token",
            "embeddings get no adapters": "loraplus_lr_embedding",
            "it belongs to tigon export": "export_dir export_size export_device export_legacy_format "
            "export_hub_model_id export_quantization_bit export_quantization_dataset "
            "export_quantization_nsamples export_quantization_maxlen",
            trainer.OWN_DECODER: "vllm_maxlen vllm_gpu_util vllm_enforce_eager vllm_max_lora_rank "
            "vllm_config sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend",
            FEATURE_IS_OFF: """
                galore_target galore_rank galore_update_interval galore_scale galore_proj_type
                galore_layerwise apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj
                apollo_proj_type apollo_scale_type apollo_layerwise apollo_scale_front badam_mode
                badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio badam_mask_mode
                badam_verbose pissa_iter pissa_convert oft_rank oft_block_size oft_target module_dropout
                asft_alpha eaft_alpha profiler_output_dir profiler_wait_steps profiler_warmup_steps
                profiler_active_steps profiler_repeat profiler_record_shapes profiler_profile_memory
                profiler_with_stack audio_sampling_rate hyper_parallel_args hyper_parallel_cp_size
                ray_num_workers ray_init_kwargs master_addr master_port kt_config kt_cpu_activation
                kt_weight_path kt_non_expert_weight_path kt_expert_checkpoint_path kt_use_lora_experts
                kt_lora_expert_num kt_lora_expert_intermediate_size
            """,
            trainer.OTHER_STAGE: "kto_chosen_weight kto_rejected_weight ppo_buffer_size ppo_epochs "
            "ppo_score_norm ppo_target ppo_whiten_rewards reward_model_type",
        }
    )
    | unsupported(
        {
            trainer.NO_BEAMS: "num_beams eval_num_beams length_penalty",
            Unsupported(
                "a limit on a prompt and its completion together",
                advice="Set cutoff_len to limit samples, or max_new_tokens to limit completions",
            ): "max_length",
            Unsupported(
                "a new adapter on top of another", advice="Merge the old one in with tigon export"
            ): "create_new_adapter",
            trainer.ONLY_BLOCKWISE: "quantization_method",
            trainer.ONLY_NF4: "quantization_type",
            trainer.NO_ROPE_SCALING: "rope_scaling",
            trainer.NO_REVISION: "model_revision",
            trainer.SWANLAB_SETUP: "swanlab_project swanlab_workspace swanlab_mode swanlab_api_key "
            "swanlab_logdir swanlab_lark_secret swanlab_lark_webhook_url",
            Unsupported("keeping special tokens in completions", ON): "skip_special_tokens",
            Unsupported("initialising tokens from descriptions", ("noise_init",)): "init_special_tokens",
            Unsupported("generating with another engine", ("huggingface",)): "infer_backend",
            Unsupported("choosing the dtype here", ("auto",), "Set precision instead"): "infer_dtype",
            Unsupported(
                "a token for downloads in the config", advice="Set HF_TOKEN, or run `hf auth login`"
            ): "hf_hub_token",
            Unsupported("launching with Ray", advice="Remove the key, and set NNODES"): "use_ray",
            Unsupported("the KTransformers backend", advice="Remove it, and see offload"): "use_kt",
            "the HyperParallel backend": "use_hyper_parallel",
            megatron.MEGATRON_CHECKPOINT: "megatron_pretrained_checkpoint",
            megatron.RAW_OPTIONS: "extra_config additional_configs",
            "PiSSA": "pissa_init",
            "the GaLore optimizer": "use_galore",
            "the APOLLO optimizer": "use_apollo",
            "the BAdam optimizer": "use_badam",
            "the Adam-mini optimizer": "use_adam_mini",
            "the Muon optimizer": "use_muon",
            "the ASFT loss": "use_asft_loss",
            "the EAFT loss": "use_eaft_loss",
            "the BCO loss": "pref_bco_weight",
            Unsupported("LD-DPO", ("none", *ONE)): "ld_alpha",
            "LLaMA Pro": "use_llama_pro",
            "LongLoRA's shifted attention": "shift_attn",
            "mixture-of-depths": "mixture_of_depths",
            "a reward model": "reward_model reward_model_adapters reward_model_quantization_bit",
            "a quantised reference model": "ref_model_quantization_bit",
            "another model's processor option": "image_do_pan_and_scan crop_to_patches use_audio_in_video",
            "this change to the tokenizer": "split_special_tokens new_special_tokens_config",
            "an adapter's subfolder": "adapter_folder",
            Unsupported(
                "profiling within tigon train", advice="Use tigon profile"
            ): "enable_torch_profiler profile_modules",
        }
    ),
    (*TRAINER.conversions, *MEGATRON.conversions, _swanlab, _mixed_precision, _packing),
)
