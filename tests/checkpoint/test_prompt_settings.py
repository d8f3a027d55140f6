"""Prompt settings travel with a saved model, in the files that stock transformers reads."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer
from transformers.video_utils import load_video

from support.data.jobs import Opened, chat_row, write_rows
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.starting_point import StartingPoint, with_adapter_files
from tigon.config.schema import TrainConfig
from tigon.data.formats.chats import parse_chat
from tigon.data.templates.named_templates import NAMED_TEMPLATES
from tigon.data.templates.saved_template import saved_template
from tigon.data.templates.template import TemplateOptions, make_template
from tigon.demo.model import save_untrained_model
from tigon.errors import TigonError
from tigon.generate.settings import read_generate_config
from tigon.objectives.registry import objective_of
from tigon.runtime.publishing import Publisher, locked

SYSTEM = 'Say "arr" {{ 1 }} %} \\n\n天🐈'
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "天气 <b>"}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京", "days": [1, True]}}}
THOUGHT = "<think>\nHm\n</think>\n\n"
AGENT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "No"},
    {"role": "tool", "content": "Yes"},
    {"role": "assistant", "content": THOUGHT + "Maybe."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Again.", "tool_calls": [CALL]},
    {"role": "tool", "content": "No"},
    {"role": "assistant", "content": THOUGHT + "No."},
]
OPTIONS = [
    {},
    {"default_system": SYSTEM, "enable_thinking": False},
    {"default_system": "", "enable_thinking": None, "mask_history": True},
    {"preserve_thinking": True, "last_reply_only": True},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_untrained_model(folder, ["Who is it?"], seed=0)
    path = folder / "preprocessor_config.json"
    wide = {"size": {"shortest_edge": 4096, "longest_edge": 2**24}}
    path.write_text(json.dumps(json.loads(path.read_text()) | wide))
    return folder


def start_from(model, resumed=None, **settings):
    required = {"model_name_or_path": str(model), "dataset": "unused", "output_dir": "unused"}
    config = TrainConfig.model_validate(required | settings)
    return StartingPoint(config, objective_of(config).data_form, resumed)


def saved_by(start, folder):
    """The side files, as a save copies them."""
    return shutil.copytree(start.folder, folder)


def check_saved_template(tokenizer, options, messages, tools):
    template, saved = make_template(tokenizer, options), saved_template(tokenizer.chat_template, options)
    chat = parse_chat({"messages": messages, "tools": tools})
    stock = tokenizer.apply_chat_template(messages, tools=tools, chat_template=saved)
    assert tokenizer.decode(stock["input_ids"]) == tokenizer.decode(template.encode(chat).ids)
    assert stock["input_ids"] == template.encode(chat).ids.tolist()
    chat = parse_chat({"messages": [*messages[:-1], {"role": "assistant", "content": "?"}], "tools": tools})
    stock = tokenizer.apply_chat_template(
        messages[:-1], tools, chat_template=saved, add_generation_prompt=True
    )
    assert stock["input_ids"] == template.encode_prompt(chat).tolist()


@pytest.fixture(scope="module")
def tokenizer(base):
    tokenizer = AutoTokenizer.from_pretrained(base, bos_token="<|begin_of_text|>")
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_named_template_is_saved_as_one_that_gives_the_trained_ids(tokenizer, name):
    for options in OPTIONS:
        chosen = TemplateOptions(
            name, tool_format=None if NAMED_TEMPLATES[name].tool_format else "qwen", **options
        )
        check_saved_template(tokenizer, chosen, AGENT, TOOLS)
        check_saved_template(tokenizer, chosen, chat_row("Q", "A", "R", "B")["messages"], None)
        check_saved_template(tokenizer, chosen, [{"role": "system", "content": "S"}, *AGENT[5:]], TOOLS)


@pytest.mark.parametrize("own", ["qwen3_vl", "qwen3_5_think", "llama3_1"])
@pytest.mark.parametrize("thinks", [True, False, None])
def test_a_published_template_is_saved_with_the_runs_defaults(shared, base, own, thinks):
    tokenizer = AutoTokenizer.from_pretrained(base, bos_token="<|begin_of_text|>")
    tokenizer.chat_template = (shared / f"models/chat_templates/{own}.jinja").read_text()
    options = TemplateOptions(default_system=SYSTEM, enable_thinking=thinks)
    messages = chat_row("Q", THOUGHT + "A", "R", THOUGHT + "B")["messages"]
    for system in ([], [{"role": "system", "content": "S"}], [{"role": "system", "content": ""}]):
        check_saved_template(tokenizer, options, system + messages, TOOLS)


@pytest.mark.parametrize("settings", [{}, {"template": "qwen3_vl"}])
def test_the_stock_processor_gives_the_trained_ids(base, tmp_path, settings):
    model = shutil.copytree(base, tmp_path / "model")
    if settings:
        (model / "chat_template.jinja").unlink()
    image = Image.effect_noise((640, 480), 50).convert("RGB")
    image.save(tmp_path / "a.png")
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=320, height=240)
        for _ in range(57):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((240, 320, 3), np.uint8))))
        container.mux(stream.encode())
    rows = [chat_row("<image>Who<video>", "A", images=["a.png"], videos=["a.mp4"])]
    settings = settings | {"default_system": SYSTEM, "image_max_pixels": 2**16, "video_max_pixels": 2**14}
    settings |= {"video_fps": 1.5, "video_maxlen": 6}
    dataset = write_rows(tmp_path / "rows.jsonl", rows)
    (trained,) = Opened(model_name_or_path=model, dataset=dataset, **settings).samples

    processor = AutoProcessor.from_pretrained(saved_by(start_from(model, **settings), tmp_path / "saved"))
    parts = [{"type": "image"}, {"type": "text", "text": "Who"}, {"type": "video"}]
    text = processor.apply_chat_template(chat_row(parts, "A")["messages"])
    # transformers 5.17 leaves this pair around a video's frames, which 5.5 and Qwen's own format do not have.
    text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    video, metadata = load_video(str(tmp_path / "a.mp4"), backend="pyav")
    stock = processor(text=text, images=image, videos=video, video_metadata=[metadata], return_tensors="pt")
    assert processor.decode(stock["input_ids"][0]) == processor.decode(trained.input_ids)
    assert torch.equal(stock["input_ids"][0], trained.input_ids)

    (later,) = Opened(model_name_or_path=tmp_path / "saved", dataset=dataset).samples
    assert torch.equal(later.input_ids, trained.input_ids)


def test_qwen3_8s_settings_reach_the_samples_and_the_saved_template(base, tmp_path):
    row = chat_row("Q", THOUGHT + "A", "R", "B")
    dataset = write_rows(tmp_path / "rows.jsonl", [row])
    for given, thoughts in (({}, 1), ({"preserve_thinking": False}, 0)):
        settings = {"template": "qwen3_8", "reasoning_effort": "low", "mask_history": True} | given
        (trained,) = Opened(model_name_or_path=base, dataset=dataset, **settings).samples
        start = start_from(base, **settings)
        text = AutoTokenizer.from_pretrained(start.folder).apply_chat_template(
            row["messages"], tokenize=False
        )
        assert text == start.tokenizer.decode(trained.input_ids)
        assert "set to low" in text and text.count("Hm") == thoughts


def test_a_run_that_sets_nothing_leaves_the_files_as_they_are(base):
    assert start_from(base).folder == base


def test_a_later_stage_keeps_the_settings_and_never_nests_the_template(base, tmp_path):
    first = saved_by(start_from(base, default_system="PIRATE", image_max_pixels=8192), tmp_path / "first")
    second = start_from(first)
    assert (second.config.default_system, second.config.image_max_pixels) == ("PIRATE", 8192)
    for name in ("chat_template.jinja", "preprocessor_config.json", "tigon_prompt.json"):
        assert (second.folder / name).read_text() == (first / name).read_text()

    other = start_from(first, default_system="ROBOT", image_max_pixels=2**20)
    assert "PIRATE" not in (other.folder / "chat_template.jinja").read_text()
    assert (
        json.loads((other.folder / "preprocessor_config.json").read_text())["size"]["longest_edge"] == 2**20
    )
    cleared = start_from(first, default_system=None)
    assert (cleared.folder / "chat_template.jinja").read_text() == (base / "chat_template.jinja").read_text()


def test_a_chat_template_that_the_user_edited_wins(base, tmp_path):
    saved = saved_by(start_from(base, template="qwen3"), tmp_path / "saved")
    edited = (base / "chat_template.jinja").read_text() + "{# mine #}"
    (saved / "chat_template.jinja").write_text(edited)
    start = start_from(saved)
    assert (start.config.template, start.tokenizer.chat_template) == (None, edited)


def test_damaged_settings_are_refused(base, tmp_path):
    saved = saved_by(start_from(base, video_fps=1), tmp_path / "saved")
    (saved / "tigon_prompt.json").write_text('{"settings": {"video_fps": "fast"}}')
    with pytest.raises(TigonError, match=r"Restore tigon_prompt\.json"):
        start_from(saved)


def test_an_export_takes_the_adapters_settings(base, tmp_path):
    adapter = saved_by(start_from(base, template="qwen3", image_max_pixels=8192), tmp_path / "adapter")
    merged = with_adapter_files(Checkpoint(base), [adapter])
    for name in ("chat_template.jinja", "preprocessor_config.json", "tigon_prompt.json"):
        assert (merged.folder / name).read_text() == (adapter / name).read_text()


def test_a_checkpoint_never_takes_the_settings_of_the_run_above_it(base, tmp_path):
    (tmp_path / "tigon_config.yaml").write_text("default_system: PIRATE\ncutoff_len: 7\n")
    checkpoint = shutil.copytree(base, tmp_path / "checkpoint-3")
    config = read_generate_config(str(checkpoint), [], has_prompt=True)
    assert (
        StartingPoint(config, objective_of(config).data_form).config.default_system is None
        and config.cutoff_len != 7
    )
    (checkpoint / "training_state").mkdir()
    state = {"settings": {"default_system": "ROBOT", "cutoff_len": 9}}
    (checkpoint / "training_state/state.json").write_text(json.dumps(state))
    config = read_generate_config(str(checkpoint), [], has_prompt=True)
    assert (
        StartingPoint(config, objective_of(config).data_form).config.default_system,
        config.cutoff_len,
    ) == ("ROBOT", 9)


def test_a_runs_config_counts_only_beside_the_model_that_it_saved(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "tigon_config.yaml").write_text("default_system: PIRATE\nenable_thinking: false\n")
    config = start_from(model).config
    assert (config.default_system, config.enable_thinking) == ("PIRATE", False)
    exported = (model / "config.json").read_bytes()
    (model / "config.json").unlink()
    with locked(model, "export_dir"):
        Publisher(model, "export").write("config.json", exported)
    assert start_from(model).config.default_system is None


def test_a_checkpoint_without_saved_settings_resumes_with_its_image_sizes(base, tmp_path):
    counts = []
    Image.new("RGB", (640, 480)).save(path := tmp_path / "a.png")
    for resumed in (base, None):
        start = start_from(base, resumed, image_max_pixels=2**16)
        encoder = start.make_encoder()
        counts.append(encoder.media.measure_image(path).tokens)
    assert counts == [9 * 7, 9 * 6]
