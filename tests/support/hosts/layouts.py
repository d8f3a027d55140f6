"""The ways in which a host puts chats into one call of a transformers model."""

from itertools import accumulate

import torch
from torch.nn.utils.rnn import pad_sequence

from support.chats import IGNORED, MEDIA_KEYS
from support.families import IMAGE_TOKEN, VIDEO_TOKEN


def _rows(tensors, fill, side="right"):
    return pad_sequence(tensors, batch_first=True, padding_value=fill, padding_side=side)


def _with_media(inputs, chats):
    for key in MEDIA_KEYS:
        if tensors := [chat.media[key] for chat in chats if key in chat.media]:
            inputs[key] = torch.cat(tensors)
    if any(chat.media for chat in chats):
        ids = inputs["input_ids"]
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN) + 2 * (ids == VIDEO_TOKEN)
    return inputs


def one_row(chats):
    """The chats end to end, with nothing to mark their boundaries."""
    inputs = {
        "input_ids": torch.cat([chat.input_ids for chat in chats])[None],
        "labels": torch.cat([chat.labels for chat in chats])[None],
    }
    return _with_media(inputs, chats)


def padded(chats, side="right"):
    # As collators do, it hides each first label, which stock would predict from the padding on its left.
    labels = [torch.cat([torch.tensor([IGNORED]), chat.labels[1:]]) for chat in chats]
    inputs = {
        "input_ids": _rows([chat.input_ids for chat in chats], 0, side),
        "labels": _rows(labels, IGNORED, side),
        "attention_mask": _rows([torch.ones_like(chat.input_ids) for chat in chats], 0, side),
    }
    return _with_media(inputs, chats)


def numbered(chats):
    """Two padded rows, the second holding only the last chat; the mask numbers each row's chats from 1."""
    rows = [chats[:-1], chats[-1:]]
    numbers = [[torch.full((len(chat),), n) for n, chat in enumerate(row, start=1)] for row in rows]
    inputs = {
        "input_ids": _rows([one_row(row)["input_ids"][0] for row in rows], 0),
        "labels": _rows([one_row(row)["labels"][0] for row in rows], IGNORED),
        "attention_mask": _rows([torch.cat(row) for row in numbers], 0),
    }
    return _with_media(inputs, chats)


def stock_positions(model, chat):
    """[3, tokens]: the time, row and column that a stock multimodal model gives a chat on its own."""
    if not chat.media:
        return torch.arange(len(chat)).expand(3, -1)
    inputs = one_row([chat])
    grids = {key: inputs.get(key) for key in ("image_grid_thw", "video_grid_thw")}
    return model.model.get_rope_index(inputs["input_ids"], inputs["mm_token_type_ids"], **grids)[0][:, 0]


def packed(chats, model):
    """One row whose positions restart at each chat: 2-D for text, four rows for a multimodal `model`."""
    positions = torch.cat([torch.arange(len(chat)) for chat in chats])[None]
    if hasattr(model.config, "vision_config"):
        spatial = torch.cat([stock_positions(model, chat) for chat in chats], dim=1)
        positions = torch.cat([positions, spatial])[:, None]
    return one_row(chats) | {"position_ids": positions}


def cumulative_lengths(chats):
    """The boundary arguments of transformers' flattening collator."""
    ends = torch.tensor([0, *accumulate(map(len, chats))], dtype=torch.int32)
    longest = max(map(len, chats))
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


# Each takes the chats and a stock model.
LAYOUTS = {
    "right_padded": lambda chats, model: padded(chats),
    "left_padded": lambda chats, model: padded(chats, "left"),
    "numbered_mask": lambda chats, model: numbered(chats),
    "restarting_positions": packed,
    "cumulative_lengths": lambda chats, model: one_row(chats) | cumulative_lengths(chats),
    "flattening_collator": lambda chats, model: packed(chats, model) | cumulative_lengths(chats),
}


def without(inputs, *keys):
    return {key: value for key, value in inputs.items() if key not in keys}


def on(device, inputs):
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
