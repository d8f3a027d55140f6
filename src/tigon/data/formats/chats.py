"""A row in any format as a chat, a pair of chats, a prompt or a document.

Each parser reads a row in `row_format` or, without one, in the format that its keys show. It refuses a row
whose content it would drop, and leaves the other keys that it did not read in `accounting.metadata`.
"""

from collections.abc import Sequence
from dataclasses import replace

from tigon.data.formats.accounting import Accounting, Cells
from tigon.data.formats.boxes import boxes_of, has_markers, with_boxes
from tigon.data.formats.chat_reader import ChatReader
from tigon.data.formats.columns import ANSWER_COLUMNS, RARE_ANSWER_COLUMNS, REJECTED_COLUMNS, RowFormat
from tigon.data.formats.messages import Message, check_markers, plain_message
from tigon.data.formats.turns import Chat, Document, RewardInputs, Turn
from tigon.data.formats.values import is_given, keys_of, unpacked
from tigon.errors import TigonError

__all__ = [
    "Chat",
    "RowFormat",
    "Turn",
    "boxes_of",
    "check_markers",
    "parse_chat",
    "parse_document",
    "parse_pair",
    "parse_prompt",
    "with_boxes",
    "without_reply",
]

_APPROVALS = ("true", "1", "1.0")
_REJECTIONS = (
    "false",
    "0",
    "0.0",
    "-1",
    "-1.0",
    "no",
    "bad",
    "rejected",
    "undesirable",
    "incorrect",
    "wrong",
)


def parse_chat(
    row: object, row_format: RowFormat | None = None, accounting: Accounting | None = None
) -> Chat:
    cells = Cells(row, row_format, accounting)
    if cells.format.ranking:
        raise TigonError(
            "the row holds a chosen and a rejected reply. To train on them, set stage: dpo. To train on the "
            "chosen one alone, map it with `columns: {response: chosen}` and name the other in "
            "`ignore_columns`."
        )
    reader = ChatReader(cells)
    chat = reader.chat(_dialogue(cells, reader))
    _check_verdict(cells)
    _check_replies([turn for turn in chat.turns if turn.weight or turn.beginnings], "a reply")
    cells.finish([chat])
    return chat


def parse_pair(
    row: object, row_format: RowFormat | None = None, accounting: Accounting | None = None
) -> tuple[Chat, Chat]:
    """The chat that ends on the chosen reply, and the one that ends on the rejected reply."""
    cells = Cells(row, row_format, accounting)
    if row_format and not row_format.ranking:
        raise TigonError('stage dpo needs pairs, but the entry in dataset_info.json lacks "ranking": true.')
    columns = cells.columns
    first, second = ChatReader(cells), ChatReader(cells, is_rejected=True)
    if columns.chosen and columns.rejected:
        chosen, rejected = first.ending_on(columns.chosen), second.ending_on(columns.rejected)
    elif any(is_given(cells.row.get(key)) for key in REJECTED_COLUMNS):
        chosen = rejected = _dialogue(cells, first)
        if is_given(cells.row.get("rejected_messages")):
            rejected = second.messages_in("rejected_messages")
        elif is_given(cells.row.get("rejected_response")):
            # As in ms-swift, it stands for all that follows the last question, calls and results included.
            asked = [index for index, message in enumerate(chosen) if message.turn.role == "user"]
            rejected = chosen[: asked[-1] + 1 if asked else -1] + second.reply("rejected_response")
    else:
        raise TigonError(
            "stage dpo needs `chosen` and `rejected`, `rejected_response` or `rejected_messages`, but the "
            f"row has none that is filled; its keys are {keys_of(cells.given)}."
        )
    better, worse = first.chat(chosen), second.chat(rejected)
    cells.finish([better, worse])
    return _compared(better, worse, "the chosen reply"), _compared(worse, better, "the rejected reply")


def parse_prompt(
    row: object, row_format: RowFormat | None, source: str, accounting: Accounting | None = None
) -> tuple[Chat, RewardInputs]:
    """The chat, with its last reply left empty. If the row has that reply, it may serve as the answer.

    A chat with boxes keeps its reply until they have been written in. `without_reply` then removes it.
    """
    cells = Cells(row, row_format, accounting)
    reader, columns = ChatReader(cells), cells.columns
    messages = reader.prompt()
    reply = messages.pop().turn if messages and messages[-1].turn.role == "assistant" else None
    truth = _ground_truth(cells, reader, reply)
    marked = truth if isinstance(truth, str) and has_markers(truth) else reply.text if reply else ""
    chat = reader.chat([*messages, plain_message("assistant", marked)], has_reward=True)
    cells.finish([chat], has_reward=True)

    roles = (columns.messages, columns.prompt, columns.images, columns.videos)
    used = {cells.spelling(key) for names in roles for key in cells.names(names)}
    others = {key: value for key, value in cells.given.items() if key not in used}
    extra = others if (own := cells.row.get("extra_info")) is None else unpacked(own, "`extra_info`")
    source = str(cells.row.get("data_source") or source)
    question = RewardInputs(source, truth, extra, cells.given, is_conversation=not cells.has_plain_question)
    return (chat, question) if chat.has_boxes else without_reply(chat, question, marked)


def without_reply(chat: Chat, question: RewardInputs, unfilled: str) -> tuple[Chat, RewardInputs]:
    """Empties the last reply. Where the question holds its `unfilled` text, it gets the text with boxes."""
    *asked, reply = chat.turns

    def filled(value: object) -> object:
        return reply.text if isinstance(value, str) and value == unfilled else value

    if reply.text != unfilled:
        extra = question.extra_info
        question = replace(
            question,
            ground_truth=filled(question.ground_truth),
            extra_info={key: filled(value) for key, value in extra.items()}
            if isinstance(extra, dict)
            else extra,
            columns={key: filled(value) for key, value in question.columns.items()},
        )
    messages = tuple({"role": turn.role, "content": turn.text} for turn in asked)
    return replace(chat, turns=(*asked, Turn("assistant", ""))), replace(question, messages=messages)


def parse_document(
    row: object, row_format: RowFormat | None = None, accounting: Accounting | None = None
) -> Document:
    cells = Cells(row, row_format, accounting, is_document=True)
    reader = ChatReader(cells, is_document=True)
    if cells.columns.messages:
        messages = reader.messages_in(cells.columns.messages)
        if len(messages) != 1:
            raise TigonError(
                f"a document is one message, but the row has {len(messages)}. For chats, use stage sft."
            )
    elif cells.columns.prompt:
        messages = [plain_message("user", reader.question())]
    else:
        raise TigonError(
            f"stage pt reads `text`, but the row's keys are {keys_of(cells.given)}. Name the column, as in "
            "`columns: {prompt: NAME}`."
        )
    chat = reader.document(messages[0])
    cells.finish([chat])
    return Document(chat.turns[0].text, chat.images, chat.videos)


def _dialogue(cells: Cells, reader: ChatReader) -> list[Message]:
    columns = cells.columns
    if columns.response and not columns.messages:
        return reader.ending_on(columns.response, may_be_chat=columns.response.startswith("chosen"))
    messages = reader.prompt()
    if messages and messages[-1].turn.role == "assistant" and not cells.has_plain_question:
        return messages
    if columns.response:
        return messages + reader.reply(columns.response)
    if columns.messages:
        return messages
    if cells.accounting.is_registered:
        raise TigonError("`columns` in dataset_info.json names no `response`. Name it, or set stage: pt.")
    raise TigonError(
        f"the row has no `output`, `response` or `answer`; its keys are {keys_of(cells.given)}. Name the "
        "reply's column, as in `columns: {response: NAME}`."
    )


def _check_verdict(cells: Cells) -> None:
    """Refuses a reply that a KTO label marks as one to avoid. Any other label is left for the accounting."""
    if (key := cells.columns.kto_tag) is None:
        return
    verdict = str(cells.row.get(key)).strip().lower()
    if verdict in _REJECTIONS:
        name = cells.spelling(key)
        advice = (
            ""
            if cells.accounting.is_registered
            else f", or set `ignore_columns: {name}` if it means something else"
        )
        raise TigonError(
            f"`{name}` is {verdict}, which marks a reply to avoid, but stage sft would teach it. "
            f"Remove such rows{advice}."
        )
    if verdict in _APPROVALS:
        cells.take(key)


def _check_replies(turns: Sequence[Turn], name: str) -> None:
    for turn in turns:
        if turn.role == "assistant" and not (is_given(turn.text) or turn.calls or turn.reasoning):
            raise TigonError(
                f"{name} is empty, which would teach the model to say nothing. Fill it in, or remove the row."
            )


def _compared(chat: Chat, other: Chat, name: str) -> Chat:
    """Marks every reply from where the two chats of a pair part, or else the last, as one to compare."""
    pairs = enumerate(zip(chat.turns[:-1], other.turns, strict=False))
    shared = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
    if shared is None:
        shared = min(len(chat.turns), len(other.turns)) - 1
    replies = [turn for turn in chat.turns[shared:] if turn.role == "assistant"]
    while len(replies) > 1 and not replies[0].weight:
        del replies[0]
    _check_replies(replies, name)
    if any(turn.weight != 1 or turn.beginnings for turn in replies):
        raise TigonError(
            f"{name} has a loss weight, but stage dpo compares whole replies. Remove the weight."
        )
    return replace(chat, compared_replies=len(replies))


def _ground_truth(cells: Cells, reader: ChatReader, reply: Turn | None) -> object:
    rule = unpacked(cells.row.get("reward_model"), "`reward_model`")
    if isinstance(rule, dict) and rule.get("ground_truth") is not None:
        return rule["ground_truth"]
    is_declared = cells.accounting.is_registered or "response" in cells.accounting.settings.columns
    declared = cells.names(cells.columns.response) if is_declared else []
    if len(declared) > 1:
        return reader.reply(",".join(declared))[0].turn.text
    answers = [cells.row.get(key) for key in (*declared, *ANSWER_COLUMNS)]
    for key in (*declared, *ANSWER_COLUMNS, *RARE_ANSWER_COLUMNS):
        cells.take(key)  # An answer may well be the name of a file.
    if reply is not None:
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
        return next(filter(is_given, answers), calls or reply.text)
    answers += [cells.row.get(key) for key in RARE_ANSWER_COLUMNS]
    # An empty cell is no answer, but an empty list can be one, such as of boxes.
    empty = (each for each in answers if isinstance(each, list | dict))
    return next(filter(is_given, answers), next(empty, None))
