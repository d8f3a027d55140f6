"""The arguments of ms-swift's Megatron backend: those of `megatron sft`, `pt` and `rlhf`."""

from typing import Literal

from tigon.config.dialects import megatron, swift_conversions, trainer
from tigon.config.dialects.megatron import MEGATRON
from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    OFF,
    ON,
    ONE,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.swift import SHARED_CONVERSIONS, SWIFT
from tigon.config.dialects.swift_conversions import TunerType
from tigon.config.dialects.trl import prompts_in
from tigon.config.keys.types import Count, Names


def _method(tuner_type: TunerType = "full", lr: float | None = None) -> Settings:
    """Sets `finetuning_type` and `learning_rate`, whose default is 1e-5 for `full`, and 1e-4 for `lora`."""
    return swift_conversions.method(tuner_type) | ({} if lr is None else {"learning_rate": lr})


def _targets(
    target_modules: Names = ("all-linear",),
    freeze_llm: bool = False,
    freeze_vit: bool = True,
    freeze_aligner: bool = True,
) -> Settings:
    """As in ms-swift, but `all-linear` also adapts the routed experts."""
    if "all-linear" in target_modules and not freeze_llm:
        target_modules = (*target_modules, "gate_proj", "down_proj")
    return swift_conversions.targets(target_modules, freeze_llm, freeze_vit, freeze_aligner)


def _batch(
    global_batch_size: Count = 16, rlhf_type: str | None = None, num_generations: Count = 8
) -> Settings:
    """The default is 16. Under GRPO, a batch of completions becomes a batch of prompts."""
    is_grpo = rlhf_type == "grpo"
    return {
        "global_batch_size": prompts_in(global_batch_size, num_generations) if is_grpo else global_batch_size
    }


def _schedule(
    lr_decay_style: Literal["cosine", "linear", "constant"] = "cosine", min_lr: float = 0
) -> Settings:
    """Sets `lr_scheduler_type`, with `min_lr` as the rate at which it ends."""
    if lr_decay_style == "constant":
        return {"lr_scheduler_type": "constant_with_warmup"}
    if not min_lr:
        return {"lr_scheduler_type": lr_decay_style}
    if lr_decay_style == "linear":
        return {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": min_lr}}
    return {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": min_lr}}


def _pipeline_ends(
    decoder_first_pipeline_num_layers: Count | None = None,
    decoder_last_pipeline_num_layers: Count | None = None,
) -> Settings:
    """Sets `pipeline_layers`."""
    stages = (decoder_first_pipeline_num_layers, "auto", decoder_last_pipeline_num_layers)
    given = [stage for stage in stages if stage]
    return {"pipeline_layers": given} if len(given) > 1 else {}


def _fp8(fp8_format: Literal["e4m3", "hybrid"] | None = None, fp8_recipe: str | None = None) -> Settings:
    """Sets `precision` to `fp8` with Tigon's own scaling, or to `mxfp8` for that recipe."""
    return {"precision": "mxfp8" if fp8_recipe == "mxfp8" else "fp8"} if fp8_format else {}


def _routing_replay(router_replay_mode: Literal["disabled", "R3"] = "disabled") -> Settings:
    """`R3` sets `replay_routing`."""
    return {"replay_routing": True} if router_replay_mode == "R3" else {}


MEGATRON_SWIFT = Dialect(
    "Megatron-SWIFT",
    {**SWIFT.rules, **MEGATRON.rules}
    | renamed(
        train_iters="max_steps",
        lr_warmup_iters="warmup_steps",
        lr_warmup_fraction="warmup_ratio",
        clip_grad="max_grad_norm",
        adam_eps="adam_epsilon",
        no_save_optim="save_only_model",
        tensorboard_dir="logging_dir",
        wandb_exp_name="run_name",
    )
    | no_effect(
        {
            trainer.OWN_KERNELS: "attention_backend vit_attn_impl bias_dropout_fusion "
            "gradient_accumulation_fusion cross_entropy_fusion_impl optimizer_cuda_graph bridge_backend "
            "linear_decoupled_in_proj apply_query_key_layer_scaling te_rng_tracker",
            trainer.OWN_SHARDING: "use_megatron_fsdp strict_fsdp_dtensor_load "
            "data_parallel_sharding_strategy",
            trainer.OWN_RECOMPUTE: "vit_gradient_checkpointing_kwargs",
            trainer.OWN_MEMORY: "manual_gc manual_gc_steps manual_gc_eval use_cpu_initialization "
            "offload_bridge",
            trainer.OWN_LOADER: "data_sharding sequence_packing_scheduler",
            trainer.NO_PADDING: "mlp_padding_free",
            trainer.OWN_PROGRESS: "tensorboard_queue_size",
            megatron.OWN_OVERLAP: "batch_p2p_comm align_param_gather align_grad_reduce cp_comm_type "
            "cp_partition_mode overlap_param_gather_with_optimizer_step nccl_comm_warmup moe_enable_deepep "
            "microbatch_group_size_per_vp_stage skip_megatron_init",
            megatron.OWN_PRECISION: "use_precision_aware_optimizer main_grads_dtype main_params_dtype "
            "exp_avg_dtype exp_avg_sq_dtype attention_softmax_in_fp32 fp8_param_gather fp8_amax_history_len "
            "fp8_amax_compute_algo",
            megatron.HF_CHECKPOINTS: "no_save_rng async_save use_persistent_ckpt_worker save_missing_weights "
            "dist_ckpt_save_pre_mcore_014 dist_ckpt_optim_fully_reshardable "
            "distrib_optim_fully_reshardable_mem_efficient",
            "a run that starts from a model never loads its training state": "no_load_optim no_load_rng",
            "tigon export merges an adapter": "merge_lora",
            "it belongs to another model family": "engram_tokenizer_map dsa_indexer_loss_coeff "
            "dsa_indexer_use_sparse_loss apply_dsa_kernel_fusion csa_dense_mode use_fused_mhc "
            "mhc_recompute_layer_num",
            FEATURE_IS_OFF: """
                lr_wsd_decay_style lr_wsd_decay_iters start_weight_decay end_weight_decay sgd_momentum
                muon_momentum muon_split_qkv muon_use_nesterov muon_scale_mode muon_fp32_matmul_prec
                muon_coefficient_type muon_num_ns_steps muon_tp_mode muon_extra_scale_factor
                muon_scalar_optimizer muon_lr muon_min_lr fp4_recipe fp4_param_gather mtp_loss_scaling_factor
                mtp_decoder_input_detach mtp_shared_weights
            """,
            trainer.OTHER_STAGE: "calculate_KL",
        }
    )
    | unsupported(
        {
            megatron.MEGATRON_CHECKPOINT: "mcore_model mcore_adapter mcore_ref_model mcore_ref_adapter",
            megatron.RAW_OPTIONS: "megatron_extra_kwargs",
            Unsupported("resuming Megatron's training state", ON, "Remove the key"): "finetune",
            Unsupported(
                "initialising the weights this way", advice="Set train_from_scratch"
            ): "perform_initialization data_parallel_random_init",
            Unsupported("this way of splitting a pipeline", advice="Set pipeline_layers"): (
                "pipeline_model_parallel_layout"
            ),
            "a warm-up that starts above 0": "lr_warmup_init",
            "a decay that ends before the run does": "lr_decay_iters",
            Unsupported("a schedule for the weight decay", ("constant",)): "weight_decay_incr_style",
            "weight decay on the QK-norm": "apply_wd_to_qk_layernorm",
            Unsupported("evaluating a part of the held-out data", ("-1",)): "eval_iters",
            Unsupported("another load-balancing loss", ("aux_loss",)): "moe_router_load_balancing_type",
            "the router's z-loss": "moe_z_loss_coeff",
            "training multi-token prediction": "mtp_num_layers",
            Unsupported("this name for the size", ONE, "Set context_parallel_size"): "sequence_parallel_size",
            "FP4 training": "fp4_format",
            "loading a model without its tower": "language_model_only",
            Unsupported("naming the project here", OFF, "Set WANDB_PROJECT instead"): "wandb_project",
        }
    ),
    (
        _method,
        _targets,
        _batch,
        _schedule,
        _pipeline_ends,
        _fp8,
        _routing_replay,
        *MEGATRON.conversions,
        *SHARED_CONVERSIONS,
    ),
    SWIFT.defaults,
    SWIFT.nested,
)
