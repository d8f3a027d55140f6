"""A small Qwen3-VL-MoE with random weights, saved with a tokenizer and processor like a released one."""

from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import Qwen2Tokenizer, Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

from tigon.data.media.stock_processor import image_processor_class
from tigon.demo.images import SIDE
from tigon.models.architectures import MEDIA_TOKENS

_END_OF_TURN = "<|im_end|>"
_CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {%- set media = '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' %}
            {{- part.text if part.type == 'text' else media }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()


def save_untrained_model(folder: Path, texts: Iterable[str], seed: int, init_std: float = 0.02) -> None:
    """Saves the model in `folder`. Its tokenizer encodes any text, with one token per word of `texts`."""
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        ["user", "assistant", *texts],
        vocab_size=512,
        new_special_tokens=["<|im_start|>", _END_OF_TURN, *MEDIA_TOKENS.values()],
        show_progress=False,
    )
    tokenizer.eos_token = _END_OF_TURN
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)

    image_processor_class()(
        size={"shortest_edge": SIDE**2, "longest_edge": SIDE**2},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    ).save_pretrained(folder)

    config = Qwen3VLMoeConfig(
        text_config={
            "vocab_size": -(-len(tokenizer) // 64) * 64,
            "initializer_range": init_std,
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 48,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [6, 5, 5]},
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "initializer_range": init_std,
            "depth": 2,
            "hidden_size": 64,
            "num_heads": 2,
            "intermediate_size": 128,
            "out_hidden_size": 64,
            "num_position_embeddings": (SIDE // 16) ** 2,
            "deepstack_visual_indexes": [0],
        },
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in MEDIA_TOKENS.items()},
    )
    torch.manual_seed(seed)
    Qwen3VLMoeForConditionalGeneration(config).save_pretrained(folder)
