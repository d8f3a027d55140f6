"""Llama: grouped-query attention and a gated MLP."""

from tigon.models.spec import Axis, Mixer, MixerKind, ModelSpec, Norm, Projection

ATTENTION = Mixer(
    MixerKind.ATTENTION,
    name="self_attn",
    inputs=(
        Projection("q_proj", Axis.OUTPUT),
        Projection("k_proj", Axis.OUTPUT),
        Projection("v_proj", Axis.OUTPUT),
    ),
    output=Projection("o_proj", Axis.INPUT),
)

LLAMA = ModelSpec(
    model_type="llama",
    head_class="LlamaForCausalLM",
    norm=Norm(classes=("LlamaRMSNorm",)),
    mixers=(ATTENTION,),
)
