"""Stock transformers models of each family, small enough for a CPU, with seeded weights."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tigon.models.families import NORMS

MULTIMODAL = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
HYBRID = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
MOE = ("qwen3_vl_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
# Between them, two of the hybrids have every part. test_qwen3_5.py takes all four.
FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3", "qwen3_moe", "llama", "qwen3_5_moe", "qwen3_5_text")

VOCABULARY = 512
VISION_START, VISION_END, IMAGE_TOKEN, VIDEO_TOKEN = MARKERS = range(508, 512)

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32_768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_HYBRID = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_WIDE_HYBRID = {
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
}
_VISION = {
    "depth": 4,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1, 2],
}

# The head sizes and alignments of the released models, which select the tuned GPU kernels.
_WIDE_TEXT = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 128}
_WIDE_VISION = {"depth": 2, "intermediate_size": 208, "deepstack_visual_indexes": [0]}
_WIDE = {
    "qwen3_vl": ({}, {"hidden_size": 128}),
    "qwen3_vl_moe": ({"moe_intermediate_size": 128}, {"hidden_size": 144}),
    "qwen2": ({}, {}),
    "qwen3": ({}, {}),
    "qwen3_moe": ({"moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 4}, {}),
    "llama": ({"head_dim": 64}, {}),
    "qwen3_5_moe": (_WIDE_HYBRID | {"moe_intermediate_size": 128}, {"hidden_size": 144}),
    "qwen3_5": (_WIDE_HYBRID, {"hidden_size": 144}),
    "qwen3_5_text": (_WIDE_HYBRID, {}),
    "qwen3_5_moe_text": (_WIDE_HYBRID | {"moe_intermediate_size": 128}, {}),
}


def make_config(family, *, wide=False, tied=False, vision=None, **settings):
    """`settings` override the text model's config, and `vision` the tower's."""
    text = copy.deepcopy(_TEXT) | (_EXPERTS if family in MOE else {})
    tower = copy.deepcopy(_VISION)
    if family == "qwen3_moe":
        text["norm_topk_prob"] = True
    if family in HYBRID:
        text |= _HYBRID | ({"shared_expert_intermediate_size": 40} if family in MOE else {})
        text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    if wide:
        text |= _WIDE_TEXT | _WIDE[family][0]
        tower |= _WIDE_VISION | _WIDE[family][1]
        if family in HYBRID:
            text["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    text |= copy.deepcopy(settings)
    if family not in MULTIMODAL:
        return AutoConfig.for_model(family, tie_word_embeddings=tied, **text)
    sixteenth = text["head_dim"] // 16
    sections = [24, 20, 20] if sixteenth == 8 else [4 * sixteenth, 2 * sixteenth, 2 * sixteenth]
    text["rope_parameters"] = {"mrope_section": sections, "mrope_interleaved": True} | text["rope_parameters"]
    return AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=tower | {"out_hidden_size": text["hidden_size"]} | (vision or {}),
        tie_word_embeddings=tied,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE_TOKEN,
        video_token_id=VIDEO_TOKEN,
    )


def build(family, **options):
    """A stock fp32 model on the CPU, in training mode. Equal arguments give equal weights."""
    auto_class = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    return draw_weights(auto_class.from_config(make_config(family, **options), dtype=torch.float32))


def draw_weights(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = _draw(name, parameter.shape, generator)
    for module in model.modules():
        if (norm := NORMS.get(type(module).__name__)) and norm.kind == "rms_from_one":
            module.weight.data -= 1
        elif hasattr(module, "A_log"):
            _condition_delta_rule(module)
    return model.train()


@torch.no_grad()
def _condition_delta_rule(block):
    # Some heads forget within a token, and some remember for hundreds.
    block.A_log += torch.linspace(-6, 2, block.num_v_heads)
    # A query at right angles to its keys reads almost nothing, and the norm then magnifies the rounding until
    # stock in fp32 misses the fp32 bound. So keys lean towards their queries, and the block's voice is soft.
    for weight in (block.in_proj_qkv.weight, block.conv1d.weight):
        queries, keys = weight[: 2 * block.key_dim].chunk(2)
        keys.mul_(0.4).add_(queries, alpha=0.9)
    block.out_proj.weight *= 0.5


def _draw(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:  # Stock's ones and zeros would hide a scale or a bias that is left out.
        return 0.2 * noise + name.endswith("weight")
    inputs = shape[-1] if ".experts." in name else shape[1:].numel()
    # Gives attention scores of unit size. Much smaller ones hide a wrong position, or a look into another
    # sample; larger ones amplify rounding until stock in fp32 misses the fp32 bound.
    return noise / inputs**0.5


@torch.no_grad()
def separate_routing(model):
    """Makes each token's choice of experts independent of rounding; leaves a dense model alone.

    One flipped choice outweighs all other low-precision error, so errors would otherwise compare by luck.
    Here the first channels of the residual stream, one an expert, hold evenly spaced scores that come from
    the embedding, that no layer writes to, and that each router reads in an order of its own.
    """
    if model.config.model_type not in MOE:
        return model
    experts = model.config.get_text_config().num_experts
    scores = torch.linspace(-1, 1, experts)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            parameter /= parameter.std()  # Or the few score channels would decide the error of each norm.
            parameter[:, :experts] = scores[
                torch.rand(len(parameter), experts, generator=generator).argsort()
            ]
        elif name.endswith("mlp.gate.weight"):
            parameter.zero_()
            parameter[torch.randperm(experts, generator=generator), torch.arange(experts)] = 1
        elif name.endswith("post_attention_layernorm.weight"):
            parameter[:experts] = model.config.model_type not in HYBRID
        elif name.endswith("experts.down_proj"):
            parameter[:, :experts] = 0
        elif name.endswith("visual.merger.linear_fc2.bias"):
            parameter[:experts] = scores
        elif name.endswith(
            ("o_proj.weight", "o_proj.bias", "out_proj.weight", "shared_expert.down_proj.weight")
        ) or ("merger" in name and "linear_fc2" in name):
            parameter[:experts] = 0
    return model


def cast_weights(model, dtype):
    """Casts as `from_pretrained(dtype=...)` does: unlike `model.to`, it leaves the rotary buffers in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def round_weights(model, dtype):
    """Keeps the weights in fp32, at values that `dtype` holds exactly."""
    return cast_weights(cast_weights(model, dtype), torch.float32)
