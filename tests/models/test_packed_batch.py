"""`pack_samples` gives each sample the positions that it would have alone."""

from dataclasses import replace

import pytest
import torch

from support.accelerated import pack
from support.chats import chat, image, mixed_chats, video
from support.families import build, make_config
from support.hosts.layouts import stock_positions
from tigon.errors import TigonError


def test_text_positions_restart_at_each_sample():
    batch = pack([chat(3), chat(1), chat(4).keeping_labels(2)], make_config("llama"))
    assert batch.positions.dtype == torch.int32
    assert batch.positions.tolist() == [[0, 1, 2, 0, 0, 1, 2, 3]]
    assert (batch.tokens, list(batch.sample_lengths), list(batch.frame_lengths)) == (8, [3, 1, 4], [])


def test_the_first_label_of_a_sample_is_not_counted():
    assert pack([chat(3), chat(1), chat(4).keeping_labels(2)], make_config("llama")).labelled == 2 + 0 + 2


def test_multimodal_positions_are_those_of_each_sample_alone():
    model, chats = build("qwen3_vl"), mixed_chats("qwen3_vl")
    batch = pack(chats, model.config)
    assert batch.positions.dtype == torch.int32
    assert batch.positions.tolist() == torch.cat([stock_positions(model, c) for c in chats], dim=1).tolist()
    assert (batch.tokens, list(batch.sample_lengths)) == (73, [23, 13, 37])
    assert sorted(batch.frame_lengths) == [16, 16, 24, 36]


def test_each_video_frame_takes_positions_of_its_own():
    chats = [chat(1, video(2, 4, 4), image(4, 6), 1), chat(video(3, 4, 4), 1)]
    # Time, row and column in base 36. A frame: timestamp, start marker, 2 x 2 tokens, end marker.
    table = """
        000
        111 222   333 334 343 344   555
        666 777   888 889 898 899   aaa
        bbb       ccc ccd cce cdc cdd cde   fff
        ggg

        000 111   222 223 232 233   444
        555 666   777 778 787 788   999
        aaa bbb   ccc ccd cdc cdd   eee
        fff
    """
    expected = [[int(digit, 36) for digit in token] for token in table.split()]
    batch = pack(chats, make_config("qwen3_vl"))
    assert batch.positions.T.tolist() == expected
    assert sorted(batch.frame_lengths) == [16] * 5 + [24]


@pytest.mark.parametrize("field", ["input_ids", "labels"])
def test_an_id_outside_the_vocabulary_is_named(field):
    corrupted = replace(chat(3), **{field: torch.tensor([5, 777, 6])})
    with pytest.raises(TigonError, match="777"):
        pack([chat(4), corrupted], make_config("llama"))


def test_an_image_may_not_borrow_the_tokens_of_another_samples_image():
    small, large = chat(2, image(4, 6), 3), chat(2, image(6, 6), 3)
    with pytest.raises(TigonError, match=r"\b[69]\b"):
        pack([replace(small, media=large.media), replace(large, media=small.media)], make_config("qwen3_vl"))
