"""Qwen3, dense and MoE: Llama's layer with a norm on each head's queries and keys."""

from dataclasses import replace

from tigon.models.families import llama
from tigon.models.spec import Experts, ModelSpec, Norm

ATTENTION = replace(llama.ATTENTION, qk_norm=True)

QWEN3 = ModelSpec(
    model_type="qwen3",
    head_class="Qwen3ForCausalLM",
    norm=Norm(classes=("Qwen3RMSNorm",)),
    mixers=(ATTENTION,),
)

QWEN3_MOE = ModelSpec(
    model_type="qwen3_moe",
    head_class="Qwen3MoeForCausalLM",
    norm=Norm(classes=("Qwen3MoeRMSNorm",)),
    mixers=(ATTENTION,),
    experts=Experts(),
)
