"""Qwen3-VL, dense and MoE: Qwen3 with M-RoPE and a vision tower that also feeds the first text layers."""

from dataclasses import replace

from tigon.models.families import qwen3
from tigon.models.spec import Experts, ModelSpec, Norm, Tower

QWEN3_VL = ModelSpec(
    model_type="qwen3_vl",
    head_class="Qwen3VLForConditionalGeneration",
    norm=Norm(classes=("Qwen3VLTextRMSNorm",)),
    mixers=(qwen3.ATTENTION,),
    tower=Tower(deepstack_mergers="deepstack_merger_list"),
    mrope_section=(24, 20, 20),
    text_path="model.language_model",
)

QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    head_class="Qwen3VLMoeForConditionalGeneration",
    norm=Norm(classes=("Qwen3VLMoeTextRMSNorm",)),
    experts=Experts(),
)
