"""Megatron's arguments, as LLaMA-Factory's two Megatron backends and Megatron-SWIFT take them."""

from tigon.config.dialects.rules import (
    ONE,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import OWN_KERNELS, OWN_RECOMPUTE, OWN_SHARDING, TOKEN_MEAN

OWN_OVERLAP = "Tigon schedules its own communication"
OWN_PRECISION = "the key precision decides the dtypes"
HF_CHECKPOINTS = "models are always saved in transformers' format"
MEGATRON_CHECKPOINT = Unsupported("a Megatron checkpoint", advice="Convert it to transformers' format")
RAW_OPTIONS = "passing options straight to Megatron"


def _offload(optimizer_cpu_offload: bool = False) -> Settings:
    """Sets `offload: optimizer`."""
    return {"offload": "optimizer"} if optimizer_cpu_offload else {}


MEGATRON = Dialect(
    "Megatron",
    renamed(
        tensor_model_parallel_size="tensor_parallel_size",
        pipeline_model_parallel_size="pipeline_parallel_size",
        virtual_pipeline_model_parallel_size="virtual_pipeline_size",
        expert_model_parallel_size="expert_parallel_size",
        moe_aux_loss_coeff="moe_aux_loss_coef",
    )
    | no_effect(
        {
            "tensor parallelism always splits the tokens between its GEMMs": "sequence_parallel",
            OWN_SHARDING: "use_distributed_optimizer",
            OWN_RECOMPUTE: "recompute_granularity recompute_method recompute_num_layers recompute_modules "
            "moe_layer_recompute distribute_saved_activations",
            "the planner splits the pipeline, unless pipeline_layers does": (
                "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split"
            ),
            OWN_KERNELS: "bias_activation_fusion apply_rope_fusion masked_softmax_fusion "
            "cross_entropy_loss_fusion moe_grouped_gemm moe_permute_fusion transformer_impl",
            OWN_OVERLAP: "overlap_param_gather overlap_grad_reduce overlap_p2p_comm delay_grad_reduce "
            "tp_comm_overlap moe_token_dispatcher_type moe_shared_expert_overlap variable_seq_lengths "
            "ddp_average_in_collective ddp_bucket_size",
            OWN_PRECISION: "accumulate_allreduce_grads_in_fp32 moe_router_dtype",
            "the experts have no capacity, so no token is dropped": "moe_expert_capacity_factor "
            "moe_pad_expert_input_to_capacity moe_token_drop_policy",
            "the optimizer's state is offloaded whole, or not at all": "optimizer_offload_fraction",
            "a step whose gradient is not finite is always skipped": "check_for_nan_in_loss_and_grad",
        }
    )
    | unsupported(
        {
            TOKEN_MEAN: "calculate_per_token_loss",
            Unsupported("an optimizer other than AdamW", ("adam",)): "optimizer",
            Unsupported("tensor parallelism within experts", ONE): "expert_tensor_parallel_size",
        }
    ),
    (_offload,),
)
