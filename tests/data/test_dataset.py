import json

import pytest
import torch
from PIL import Image, ImageFile
from transformers import AutoConfig, Qwen3VLProcessor

from tigon.data.dataset import ChatDataset, ChatEncoder
from tigon.data.sources import find_sources
from tigon.demo.model import save_untrained_model
from tigon.errors import TigonError
from tigon.train.model_folder import read_chat_encoder, read_model_config

IMAGE_TOKENS = 4  # The small model scales every square image to 64 x 64.


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_untrained_model(folder, ["Who is it?"], seed=0)
    return read_chat_encoder(folder, read_model_config(folder), min_pixels=32**2, max_pixels=768**2)


@pytest.fixture
def read(tmp_path, encoder):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")

    def build(*rows, encoder=encoder, cutoff_len=2048, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return ChatDataset(find_sources(["rows.jsonl"], tmp_path), encoder, cutoff_len=cutoff_len, **options)

    return build


def row(*texts, images=None):
    roles = ["user", "assistant"] * (len(texts) // 2)
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)],
        "images": images,
    }


def test_ids_and_pixels_are_those_of_the_models_own_processor(shared):
    folder, data = shared / "models/Qwen3-VL-tokenizer", shared / "data/llamafactory/data"
    config = AutoConfig.from_pretrained(shared / "models/Qwen3-VL-30B-A3B-Instruct")
    encoder = read_chat_encoder(folder, config, min_pixels=32**2, max_pixels=768**2)
    dataset = ChatDataset(find_sources(["mllm_demo"], data), encoder, cutoff_len=2048)
    processor = Qwen3VLProcessor.from_pretrained(folder)
    pil_processor = type(encoder.images.processor).from_pretrained(folder)

    rows = json.loads((data / "mllm_demo.json").read_text())
    assert len(dataset) == len(rows)
    for sample, chat in zip(dataset, rows, strict=True):
        text = processor.apply_chat_template(chat["messages"])
        text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        images = [Image.open(data / name) for name in chat["images"]]
        expected = processor(text=text, images=images, return_tensors="pt")
        assert torch.equal(sample.input_ids, expected["input_ids"][0])
        assert torch.equal(sample.image_grid_thw, expected["image_grid_thw"])
        assert torch.equal(sample.pixel_values, pil_processor(images, return_tensors="pt")["pixel_values"])
        # The processor's default backend is torchvision, which rounds a few resized pixels the other way.
        grey_levels = ((sample.pixel_values - expected["pixel_values"]) * 127.5).abs().round()
        assert grey_levels.max() <= 2
        assert grey_levels.mean() < 0.01
        replies = "".join(m["content"] + "<|im_end|>\n" for m in chat["messages"] if m["role"] == "assistant")
        assert processor.tokenizer.decode(sample.labels[sample.labels != -100]) == replies


def test_no_cutoff_splits_an_image_or_leaves_a_sample_without_loss(read, encoder):
    chat = row("<image>Who?", "A cat", "And<image>?", "A dog", images=["a.jpg", "a.jpg"])
    whole = read(chat)[0]
    first_reply = int((whole.labels != -100).nonzero()[0])
    for cutoff_len in range(1, len(whole.input_ids) + 1):
        if cutoff_len <= first_reply:
            with pytest.raises(TigonError, match="Raise cutoff_len"):
                read(chat, cutoff_len=cutoff_len)
            continue
        sample = read(chat, cutoff_len=cutoff_len)[0]
        kept = len(sample.input_ids)
        assert kept <= cutoff_len
        assert torch.equal(sample.input_ids, whole.input_ids[:kept])
        assert (sample.labels != -100).sum() == (whole.labels[:cutoff_len] != -100).sum()
        placeholders = (sample.input_ids == encoder.images.token_id).sum()
        assert placeholders == len(sample.pixel_values) // 4 == IMAGE_TOKENS * len(sample.image_grid_thw)


def test_shortened_and_skipped_rows_are_counted(read):
    dataset = read(row("Who?", "Me"), row("Who?", "x" * 99), row("x" * 99, "Me"), cutoff_len=50)
    assert len(dataset) == 2
    assert "1 shortened to cutoff_len; 1 skipped" in str(dataset.summaries[0])
    assert "rows.jsonl, row 3" in str(dataset.summaries[0])


def test_rows_past_max_samples_are_not_read(read):
    assert len(read(row("1", "1"), row("2", "2"), "not a row", max_samples=2)) == 2


def test_a_marker_in_a_reply_stays_text(read, encoder):
    sample = read(row("<image>Which tag?", "<image>", images="a.jpg"))[0]
    assert (sample.input_ids == encoder.images.token_id).sum() == IMAGE_TOKENS


def test_images_are_not_decoded_until_their_sample_is_taken(read, monkeypatch):
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image) or load(image))
    dataset = read(row("<image>", "A", images=["a.jpg"]))
    assert not decoded
    assert dataset[0].pixel_values.shape == (4 * IMAGE_TOKENS, 1536)
    assert decoded


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("Who?", "A", images=["a.jpg"]), "1 image.* 0 <image>"),
        (row("<image><image>", "A", images=["a.jpg"]), "1 image.* 2 <image>"),
        (row("<image>", "A"), "0 image.* 1 <image>"),
        (row("<image>", "A", images=["gone.jpg"]), "'gone.jpg' is not in"),
        (row("<image>", "A", images=["rows.jsonl"]), "is not an image"),
    ],
)
def test_a_bad_row_is_named_before_training(read, bad, message):
    with pytest.raises(TigonError, match=f"rows.jsonl, row 2: .*{message}"):
        read(row("Who?", "Me"), bad)


def test_half_an_image_is_named_with_its_row_when_decoded(read, tmp_path):
    whole = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    dataset = read(row("<image>", "A", images=["half.jpg"]))
    with pytest.raises(TigonError, match=r"row 1: the image .*half\.jpg cannot be read"):
        dataset[0]


def test_data_that_does_not_suit_the_model_is_refused(read, encoder):
    text_only = ChatEncoder(encoder.template, encoder.vocabulary_size)
    with pytest.raises(TigonError, match="reads only text"):
        read(row("<image>", "A", images=["a.jpg"]), encoder=text_only)
    with pytest.raises(TigonError, match="vocabulary has only 10"):
        read(row("Who?", "Me"), encoder=ChatEncoder(encoder.template, 10))
    with pytest.raises(TigonError, match="has no rows"):
        read()
