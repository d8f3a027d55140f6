"""The keys that choose the model and which of its parameters train."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tigon.config.keys.types import Count, Fraction, Integer, Names, Positive, Section


def _four_or_eight(value: object) -> object:
    if str(value).lower() in ("none", "false", "no", "off", "0", "0.0"):
        return None
    if str(value) not in ("4", "8"):
        raise ValueError("it must be 4 or 8")
    return value


class ModelKeys(Section):
    """Model

    The guide is docs/training.md.
    """

    model_name_or_path: Annotated[str, Field(min_length=1)]
    """A local folder or a name on the Hugging Face hub, with safetensors weights and a tokenizer."""
    adapter_name_or_path: str | None = None
    """A LoRA adapter to continue training, which brings its own rank, targets and scale. Several may be
    listed; see docs/lora.md#several-adapters."""
    allow_other_base: bool = False
    """Load an adapter, or resume a checkpoint, on other base weights than it was trained on. See
    docs/lora.md#the-base-model."""
    train_from_scratch: bool = False
    """Start from random weights. This needs `finetuning_type: full`; see
    docs/training.md#pretraining."""
    add_tokens: Names | None = None
    """Tokens to add to the tokenizer. See docs/training.md#adding-tokens."""
    add_special_tokens: Names | None = None
    """Special tokens to add to the tokenizer."""
    resize_vocab: bool = False
    """Grow the embedding and the LM head to fit the tokenizer. Adding tokens implies this."""


class MethodKeys(Section):
    """What trains

    The guide is docs/training.md#choosing-what-trains.
    """

    stage: Literal["sft", "pt", "dpo", "grpo"] = "sft"
    """The objective: `sft` on chats, `pt` on plain text, `dpo` on pairs of replies, or `grpo` on prompts
    with rewards."""
    finetuning_type: Literal["lora", "full", "freeze"] = "lora"
    """`lora` trains adapters, `full` trains all weights that are not frozen, and `freeze` trains only some
    layers."""
    freeze_vision_tower: bool = True
    """Freeze the patch embedding, the position table, the vision blocks and the deepstack mergers."""
    freeze_multi_modal_projector: bool = True
    """Freeze the merger, which projects the vision tower's output into the language model."""
    deepstack_is_projector: bool = False
    """Freeze the deepstack mergers and set their learning rate with the merger, instead of with the tower."""
    freeze_language_model: bool = False
    """Freeze the language model and its LM head."""
    freeze_trainable_layers: Integer = 2
    """Under `freeze`, n trains the last n text layers, and -n trains the first n."""
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ("all",)
    """Under `freeze`, the parts of those layers that train, such as `self_attn` or `mlp`."""
    freeze_extra_modules: Names | None = None
    """Under `freeze`, other modules to train, such as `embed_tokens,lm_head`."""


class LoraKeys(Section):
    """LoRA

    These keys apply under `finetuning_type: lora`. The guide is docs/lora.md.
    """

    lora_target: Annotated[Names, Field(min_length=1)] = ("all",)
    """The projections that get adapters. See docs/lora.md#targets."""
    lora_rank: Annotated[Count, Field(le=4096)] = 8
    """The adapters' rank, up to 4,096. Multiples of 8 are fastest."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. If unset, alpha is twice the rank."""
    lora_dropout: Fraction = 0.0
    """Dropout on each adapter's input, experts included. For experts it costs extra passes over memory."""
    use_rslora: bool = False
    """Scale by alpha / sqrt(rank) instead (rsLoRA)."""
    use_dora: bool = False
    """Train DoRA adapters. They run as PEFT's own, slower layers, and not on routed experts."""
    loraplus_lr_ratio: Positive | None = None
    """The learning rate of the B matrices, as a multiple of that of the A matrices (LoRA+)."""
    additional_target: Names | None = None
    """Modules that train in full and are saved with the adapter, such as `embed_tokens,lm_head`."""
    quantization_bit: Annotated[int | None, BeforeValidator(_four_or_eight)] = None
    """Store the frozen weights in `8` or `4` bits. See docs/quantizing.md."""
