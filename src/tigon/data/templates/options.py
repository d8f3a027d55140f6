"""The settings that decide how a chat is written out, and which of it carries loss."""

from dataclasses import dataclass, replace

from tigon.data.formats.turns import Chat


@dataclass(frozen=True)
class TemplateOptions:
    """The settings that choose a chat template and decide which tokens carry loss."""

    name: str | None = None  # One of LLaMA-Factory's templates, or None for the model's own.
    default_system: str | None = None
    tool_format: str | None = None
    enable_thinking: bool | None = True
    preserve_thinking: bool | None = None  # None leaves these two to the template.
    reasoning_effort: str | None = None
    mask_history: bool = False
    train_on_prompt: bool = False
    ignore_empty_think: bool = False
    last_reply_only: bool = False  # For preference pairs: all before the last reply is one prompt.
    cutoff_len: int | None = None  # A far longer text is abridged to the part that can be kept.

    def for_chat(self, chat: Chat) -> "TemplateOptions":
        """Returns these options, overridden by those that the chat's row sets."""
        options = self
        if chat.enable_thinking is not None:
            options = replace(options, enable_thinking=chat.enable_thinking)
        if chat.preserve_thinking is not None:
            options = replace(options, preserve_thinking=chat.preserve_thinking)
        return options

    def trains(self, chat: Chat, index: int) -> bool:
        """Whether the reply that is turn `index` of the chat carries loss."""
        if self.last_reply_only:
            return sum(turn.role == "assistant" for turn in chat.turns[index:]) <= chat.compared_replies
        is_masked = self.mask_history and index < len(chat.turns) - 1
        return chat.turns[index].weight > 0 and not is_masked
