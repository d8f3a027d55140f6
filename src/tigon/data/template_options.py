"""The settings that decide how a chat is written out, and which of it carries loss."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TemplateOptions:
    name: str | None = None  # One of LLaMA-Factory's templates, or None for the model's own.
    default_system: str | None = None
    tool_format: str | None = None
    enable_thinking: bool | None = True
    preserve_thinking: bool = False
    mask_history: bool = False
    train_on_prompt: bool = False
    last_reply_only: bool = False  # For preference pairs: all before the last reply is one prompt.
