"""Qwen's tokenizer with Llama 3's special tokens added, so that it serves every template."""

from functools import cache

from transformers import AutoTokenizer

MEDIA_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_LLAMA_TOKENS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")


@cache
def _load(shared):
    tokenizer = AutoTokenizer.from_pretrained(shared / "models/Qwen3-VL-tokenizer")
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    tokenizer.add_tokens(list(_LLAMA_TOKENS), special_tokens=True)
    return tokenizer


def tokenizer_with(shared, template):
    """`template` is the name of a published chat template, the text of one, or None."""
    tokenizer = _load(shared)
    if template and template.isidentifier():
        template = (shared / f"models/chat_templates/{template}.jinja").read_text()
    tokenizer.chat_template = template
    return tokenizer


def media_ids(tokenizer):
    return tokenizer.convert_tokens_to_ids(list(MEDIA_TOKENS))
