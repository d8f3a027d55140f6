"""Qwen3.5, dense and MoE, with and without its vision tower.

Most layers run the gated delta rule. The others run gated attention, and rotate only a part of each head.
"""

from dataclasses import replace

from tigon.models.families import qwen3
from tigon.models.spec import Axis, Experts, Mixer, MixerKind, ModelSpec, Norm, Projection, Tower

GATED_ATTENTION = replace(qwen3.ATTENTION, kind=MixerKind.GATED_ATTENTION)

DELTA_RULE = Mixer(
    MixerKind.DELTA_RULE,
    name="linear_attn",
    inputs=(
        Projection("in_proj_qkv", Axis.OUTPUT),
        Projection("in_proj_z", Axis.OUTPUT),
        # These gates are small, and too sensitive for low precision.
        Projection("in_proj_b", Axis.OUTPUT, low_precision=False),
        Projection("in_proj_a", Axis.OUTPUT, low_precision=False),
    ),
    output=Projection("out_proj", Axis.INPUT),
)

QWEN3_5_TEXT = ModelSpec(
    model_type="qwen3_5_text",
    head_class="Qwen3_5ForCausalLM",
    norm=Norm(classes=("Qwen3_5RMSNorm",), kind="rms_from_one", eps="eps"),
    mixers=(GATED_ATTENTION, DELTA_RULE),
    mrope_section=(11, 11, 10),
)

QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    head_class="Qwen3_5MoeForCausalLM",
    norm=replace(QWEN3_5_TEXT.norm, classes=("Qwen3_5MoeRMSNorm",)),
    experts=Experts(shared="shared_expert", shared_gate="shared_expert_gate"),
)

# The tower has no deepstack mergers, whatever `deepstack_visual_indexes` in its config says.
QWEN3_5 = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5",
    head_class="Qwen3_5ForConditionalGeneration",
    tower=Tower(),
    text_path="model.language_model",
)

QWEN3_5_MOE = replace(
    QWEN3_5_MOE_TEXT,
    model_type="qwen3_5_moe",
    head_class="Qwen3_5MoeForConditionalGeneration",
    tower=Tower(),
    text_path="model.language_model",
)
