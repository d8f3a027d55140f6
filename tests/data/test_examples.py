"""From rows to samples: media, cuts and bad rows."""

import base64
import json
import random
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from transformers import Qwen3VLProcessor

from support.data.jobs import Opened, chat_row
from tigon.data.readers.sources import find_sources
from tigon.data.templates.truncation import Exchange, Truncation, split_document
from tigon.errors import TigonError
from tigon.models.batch import pack_samples

IMAGE_TOKENS = 4
GOOD = chat_row("Who?", "Me")


def test_ids_are_those_of_the_models_own_processor(shared, qwen_files):
    data = shared / "data/llamafactory/data"
    samples = Opened(model_name_or_path=qwen_files, dataset="mllm_demo", dataset_dir=data).samples
    processor = Qwen3VLProcessor.from_pretrained(qwen_files)
    for sample, chat in zip(samples, json.loads((data / "mllm_demo.json").read_text()), strict=True):
        text = processor.apply_chat_template(chat["messages"])
        text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        expected = processor(
            text=text, images=[Image.open(data / name) for name in chat["images"]], return_tensors="pt"
        )
        assert torch.equal(sample.input_ids, expected["input_ids"][0])
        assert torch.equal(sample.image_grid_thw, expected["image_grid_thw"])
        replies = "".join(m["content"] + "<|im_end|>\n" for m in chat["messages"] if m["role"] == "assistant")
        assert processor.tokenizer.decode(sample.labels[sample.labels != -100]) == replies


@pytest.mark.parametrize("before", ["", "Look ", "Look:", "Look", "看"])
def test_a_video_is_tokenised_as_if_its_stamps_had_been_in_the_text(opened, qwen_files, before):
    job = opened(
        chat_row(f"{before}<video>What?", "A", videos=[["a.jpg"] * 4]), model_name_or_path=qwen_files
    )
    (sample,) = job.samples
    pads = "<|video_pad|>" * int(sample.video_grid_thw[0, 1:].prod() // 4)
    frames = "".join(f"<{stamp} seconds><|vision_start|>{pads}<|vision_end|>" for stamp in ("0.2", "1.2"))
    text = f"<|im_start|>user\n{before}{frames}What?<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    assert sample.input_ids.tolist() == job.encoder.tokenizer.encode(text)
    assert pack_samples([sample], job.loader.model_config).frame_lengths == (4 * len(pads) // 13,) * 2


@pytest.mark.parametrize("template", [None, "qwen3_vl_nothink"])
def test_no_cutoff_splits_media_or_leaves_a_sample_without_loss(opened, template):
    row = chat_row("<image>Who?", "A cat", "And<video>?", "A dog", images=["a.jpg"], videos=[["a.jpg"] * 2])
    job = opened(row, template=template)
    (whole,), source = job.samples, find_sources([job.config.dataset[0]], job.config.dataset_dir)[0]
    first_reply = int((whole.labels != -100).nonzero()[0])
    for cutoff_len in range(1, len(whole.input_ids) + 1):
        encoder = replace(job.encoder, truncation=replace(job.encoder.truncation, cutoff_len=cutoff_len))
        if cutoff_len <= first_reply:
            with pytest.raises(TigonError, match="Raise cutoff_len"):
                encoder.encode(row, source)
            continue
        ((example,),) = encoder.encode(row, source)
        sample = encoder.sample(example)
        assert torch.equal(sample.input_ids, whole.input_ids[: len(sample.input_ids)])
        assert (sample.labels != -100).sum() == (whole.labels[:cutoff_len] != -100).sum()
        batch = pack_samples([sample], job.loader.model_config)  # It checks tokens against features.
        assert batch.tokens <= cutoff_len and sum(batch.frame_lengths) == 4 * sum(example.frames)


@pytest.mark.parametrize("seed", range(4))
def test_any_cut_fits_and_keeps_prompts_with_media_whole(seed):
    draw = random.Random(seed)
    for _ in range(2000):
        exchanges = [
            Exchange(draw.randint(1, 60), draw.randint(1, 60), draw.random() < 0.3)
            for _ in range(draw.randint(1, 4))
        ]
        rule = Truncation(draw.randint(1, 200), draw.random() < 0.5, draw.random() < 0.5)
        kept = rule.fit(exchanges)
        assert sum(map(sum, kept)) <= rule.cutoff_len
        if sum(prompt + reply for prompt, reply, *_ in exchanges) <= rule.cutoff_len:
            assert kept == [exchange[:2] for exchange in exchanges]
        for (prompt, reply), whole in zip(kept, exchanges, strict=True):
            assert 0 <= prompt <= whole.prompt and 0 <= reply <= whole.reply
            if whole.has_media or not rule.cuts_prompts:
                assert (prompt, reply) == (0, 0) or (prompt == whole.prompt and reply)


@pytest.mark.parametrize(
    ("sizes", "kept"), [((90, 10), (40, 10)), ((10, 90), (10, 40)), ((60, 40), (30, 20))]
)
def test_a_named_template_divides_cutoff_len_as_llamafactory_does(sizes, kept):
    assert Truncation(50, cuts_prompts=True).fit([Exchange(*sizes)]) == [kept]


@pytest.mark.parametrize("length", [2, 9, 10, 11, 19, 20, 1000])
def test_every_token_of_a_document_but_the_first_is_predicted_once(length):
    pieces = split_document(np.arange(length), 10)
    assert np.concatenate([piece[1:] for piece in pieces]).tolist() == list(range(1, length))
    assert all(2 <= len(piece) <= 10 for piece in pieces)


def test_a_pair_is_cut_to_one_prompt(opened):
    row = chat_row("x" * 60, "A", rejected_response="y" * 60)
    chosen, rejected = opened(row, stage="dpo", cutoff_len=50, template="qwen3_vl_nothink").samples
    prompt = int((chosen.labels == -100).sum())
    assert torch.equal(chosen.input_ids[:prompt], rejected.input_ids[:prompt]) and len(rejected.labels) == 50
    assert (rejected.labels == -100).sum() == prompt


def test_loss_scales_reach_the_batch(opened):
    row = chat_row("Q", "A", "Q", "B")
    row["messages"][1]["loss_scale"] = 2.5
    job = opened(row)
    batch = pack_samples(job.samples, job.loader.model_config)
    weights = batch.label_weights[batch.targets.rows.index].tolist()
    assert weights == [2.5] * (len(weights) // 2) + [1] * (len(weights) // 2)


def test_shortened_and_skipped_rows_are_counted_and_named(opened):
    job = opened(GOOD, chat_row("Who?", "x" * 99), chat_row("x" * 99, "Me"), cutoff_len=50, max_bad_share=0.5)
    assert len(job.samples) == 2
    assert (
        "1 shortened to cutoff_len, 1 skipped" in job.said and "rows.jsonl, row 3: no reply fits" in job.said
    )


def test_rows_past_max_samples_are_not_read(opened):
    assert len(opened(GOOD, GOOD, "not a row", max_samples=2).samples) == 2


def test_markers_in_a_reply_and_spelled_media_tokens_stay_text(opened):
    job = opened(chat_row("<image><|image_pad|>", "<image><|vision_start|>", images="a.jpg"))
    (sample,) = job.samples
    assert [(sample.input_ids == token).sum() for token in job.encoder.media_tokens] == [
        IMAGE_TOKENS,
        0,
        1,
        1,
    ]


def test_indexing_decodes_no_image_and_holds_none(opened, tmp_path, monkeypatch):
    Image.effect_noise((1700, 2200), 50).save(tmp_path / "large.jpg", quality=10)
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image) or load(image))
    peaks = []
    for count in (200, 2000):
        tracemalloc.start()
        job = opened(*[chat_row("<image>", "A", images=["large.jpg"])] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert not decoded and len(job.entries) == 2000
    assert (peaks[1] - peaks[0]) / 1800 < 8_000  # bytes a row, which hold its token ids


def test_images_within_rows_are_read_again_rather_than_held(opened, tmp_path):
    inline = "data:image/jpeg;base64," + base64.b64encode((tmp_path / "a.jpg").read_bytes()).decode()
    job = opened(chat_row("<image>", "A", images=[inline]), chat_row("<image>", "A", images=["a.jpg"]))
    assert [len(entry.item[0].images) for entry in job.entries] == [0, 1]
    assert torch.equal(*(sample.pixel_values for sample in job.samples))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (chat_row("Who?", "A", passage="It is me."), "`passage` is not read"),
        (chat_row("<image><image>", "A", images=["a.jpg"]), "1 image.* 2 <image>"),
        (chat_row("<image>", "A", images=["gone.jpg"]), "'gone.jpg' is not in"),
        (chat_row("<image>", "A", images=["rows.jsonl"]), "is not an image"),
        ("not a row", "object"),
    ],
)
def test_a_bad_row_is_named_and_skipped_and_too_many_stop_the_run(opened, bad, message):
    job = opened(GOOD, bad, *[GOOD] * 18)
    assert len(job.samples) == 19 and re.search(f"rows.jsonl, row 2: .*{message}", job.said)
    with pytest.raises(TigonError, match=f"(?s)1 of the 19 rows .* max_bad_share .*row 2: .*{message}"):
        opened(GOOD, bad, *[GOOD] * 17)


def test_an_empty_dataset_is_refused(opened):
    with pytest.raises(TigonError, match=r"no rows|is empty"):
        opened()


@pytest.mark.parametrize("mask_history", [False, True])
def test_the_prompt_that_leaves_no_room_is_the_one_measured(opened, mask_history):
    row = chat_row("q", "a", "q" * 100, "a")
    row["messages"][1]["loss"] = False
    with pytest.raises(TigonError, match=r"after a prompt of 1\d\d tokens"):
        opened(row, cutoff_len=60, mask_history=mask_history)
