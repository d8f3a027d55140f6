"""Builds the row encoder for a config and a model."""

from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tigon.config.schema import TrainConfig
from tigon.data.examples import MediaTokens, RowEncoder
from tigon.data.form import DataForm
from tigon.data.formats.columns import ColumnSettings
from tigon.data.media.encoder import MediaEncoder, MediaLimits
from tigon.data.mock import MockEncoder, MockMediaEncoder, mock_shape
from tigon.data.templates.template import TemplateOptions, make_template
from tigon.data.templates.truncation import Truncation
from tigon.models.families import spec_of

_MEDIA_TOKEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


def make_encoder(
    config: TrainConfig,
    form: DataForm,
    folder: Path,
    model_config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
) -> RowEncoder:
    """`config` must already have the prompt settings that the model was trained with."""
    media: MediaEncoder | None = None
    tokens = None
    shape = mock_shape(model_config, config.cutoff_len, config.image_max_pixels) if config.is_mock else None
    if spec_of(model_config).multimodal:
        limits = MediaLimits(**{name: getattr(config, name) for name in vars(MediaLimits())})
        media = (
            MockMediaEncoder(model_config, limits, shape)
            if shape
            else MediaEncoder(folder, model_config, limits)
        )
        tokens = MediaTokens(*(getattr(model_config, name) for name in _MEDIA_TOKEN_IDS))
    options = _template_options(config, form)
    # Mock samples are drawn as ids, and their tokenizer is empty.
    template = (
        make_template(tokenizer, TemplateOptions())
        if shape
        else make_template(tokenizer, options, tokens or ())
    )
    if form is not DataForm.DOCUMENT and not (config.reads_cache or shape):
        template.require_chats()
    truncation = Truncation(
        config.cutoff_len, config.template is not None, config.mask_history, config.overlong_samples == "skip"
    )
    vocabulary = spec_of(model_config).dims(model_config).vocab_size
    kind = MockEncoder if shape else RowEncoder
    columns = ColumnSettings(config.columns or {}, config.ignore_columns)
    return kind(
        form,
        template,
        tokenizer,
        vocabulary,
        truncation,
        media,
        tokens,
        columns,
        config.box_format == "tokens",
    )


def _template_options(config: TrainConfig, form: DataForm) -> TemplateOptions:
    return TemplateOptions(
        name=config.template,
        default_system=config.default_system,
        tool_format=config.tool_format,
        enable_thinking=config.enable_thinking,
        preserve_thinking=config.preserve_thinking
        if "preserve_thinking" in config.model_fields_set
        else None,
        reasoning_effort=config.reasoning_effort,
        mask_history=config.mask_history,
        train_on_prompt=config.train_on_prompt and form is DataForm.CHAT,
        ignore_empty_think=config.ignore_empty_think and form is DataForm.CHAT,
        last_reply_only=form is DataForm.PAIR,
        cutoff_len=config.cutoff_len,
    )
