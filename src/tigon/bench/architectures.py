"""Cuts the benchmarks' models down to fewer layers."""

from tigon.models.architectures import Architecture

_SMALL_VOCABULARY = 1024


def with_text_layers(architecture: Architecture, layers: int) -> Architecture:
    """Returns a multimodal architecture with that many text layers."""
    return {**architecture, "text_config": {**architecture["text_config"], "num_hidden_layers": layers}}


def with_one_layer(architecture: Architecture) -> Architecture:
    """Keeps one text layer of each kind and two vision blocks at full width, with a small vocabulary."""
    text = {"num_hidden_layers": 1, "vocab_size": _SMALL_VOCABULARY}
    if "vision_config" not in architecture:
        return architecture | text
    if "linear_num_key_heads" in architecture["text_config"]:
        text |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    markers = [name for name in architecture if name.endswith("_token_id")]
    first_marker = _SMALL_VOCABULARY - len(markers)
    return {
        **architecture,
        **{name: first_marker + index for index, name in enumerate(markers)},
        "text_config": architecture["text_config"] | text,
        # The tower's first block is traced apart from the rest.
        "vision_config": architecture["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0]},
    }
