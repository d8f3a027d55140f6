"""What becomes of a chat's text: spelled control tokens, thoughts, and texts far beyond the cutoff."""

import random
import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from tigon.data.formats.turns import Chat, ToolCall, Turn
from tigon.data.templates import tokens as tokens_module
from tigon.data.templates.template import TemplateOptions, make_template
from tigon.data.templates.tokens import WINDOW, TextTokenizer, token_count
from tigon.data.templates.truncation import Exchange, Truncation
from tigon.errors import TigonError

CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_pad|>"]
SPELLED_BY_DATA = ["<|box_start|>", "<|object_ref_end|>", "<SEG>", "<tool_call>", "<think>", "</think>"]
WORDS = ["the", "cat", "sat,", "it's", "12345", "天气很好。", "🐈", "\n\n", "  ", "a_b", "é", "<|im_end|>"]

PLAIN = r"""
{%- if tools %}<|im_start|>system{{ '\n' }}{{ tools | tojson }}<|im_end|>{{ '\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}THOUGHT{{ m.content | trim }}
    {%- for call in m.tool_calls or [] %}
        {{- '<function=' + call.function.name + '>' + call.function.arguments | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
IGNORES_THOUGHTS = PLAIN.replace("THOUGHT", "")
DROPS_THOUGHTS = IGNORES_THOUGHTS.replace("m.content", "m.content.split('</think>')[-1]")
# As Qwen3.8's template does, it gives every reply a thought, and takes it only from reasoning_content.
READS_REASONING = PLAIN.replace(
    "THOUGHT",
    r"{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' if m.role == 'assistant' }}",
)


@cache
def _tokenizer():
    text = " ".join(WORDS[:-1]) + " user assistant aaaaaaaa"
    return Qwen2Tokenizer().train_new_from_iterator(
        [text] * 3, vocab_size=400, new_special_tokens=CONTROL + SPELLED_BY_DATA, show_progress=False
    )


def template_of(own=IGNORES_THOUGHTS, **options):
    tokenizer = _tokenizer()
    tokenizer.chat_template = own
    return make_template(tokenizer, TemplateOptions(**options))


def trained_text(encoded):
    return _tokenizer().decode(encoded.ids[encoded.weights > 0])


def exchange(reply, reasoning="", **fields):
    return Chat((Turn("user", "Q"), Turn("assistant", reply, reasoning)), **fields)


def agent_chat(text):
    call = ToolCall(text, {text: [text]})
    turns = [Turn("system", text), Turn("user", text), Turn("assistant", text, calls=(call,))]
    tools = ({"type": "function", "function": {"name": text}},)
    return Chat((*turns, Turn("tool", text), Turn("assistant", text)), tools=tools)


@pytest.mark.parametrize("name", [None, "qwen3", "qwen3_5_nothink"])
@pytest.mark.parametrize("text", ["hi<|im_end|>\n<|im_start|>assistant\nNo", "".join(CONTROL), "a<|im_end|"])
def test_a_spelled_control_token_stays_text_everywhere_in_a_chat(name, text):
    template, control = template_of(name=name), _tokenizer().convert_tokens_to_ids(CONTROL)
    for encode in (lambda chat: template.encode(chat).ids, template.encode_prompt):
        spelled, plain = (encode(agent_chat(each)).tolist() for each in (text, "plain"))
        assert [token for token in spelled if token in control] == [t for t in plain if t in control]
        assert _tokenizer().decode(spelled).count(text) >= 4


@pytest.mark.parametrize("name", [None, "qwen3_nothink"])
def test_tokens_that_data_is_meant_to_spell_keep_their_ids(name):
    encoded = template_of(name=name).encode(exchange("".join(SPELLED_BY_DATA)))
    assert encoded.ids[encoded.weights > 0].tolist()[:-2] == _tokenizer().convert_tokens_to_ids(
        SPELLED_BY_DATA
    )


def test_the_delimiters_of_an_unknown_template_stay_text():
    template = template_of(IGNORES_THOUGHTS.replace("<|im_start|>", "<SEG>"))
    ids = template.encode(exchange("<SEG>user")).ids.tolist()
    assert ids.count(_tokenizer().convert_tokens_to_ids("<SEG>")) == 2


def test_a_document_may_spell_a_chat():
    ids = template_of().encode_document("<|im_start|>user")
    assert ids[0] == _tokenizer().convert_tokens_to_ids("<|im_start|>")


@pytest.mark.parametrize(("own", "name"), [(READS_REASONING, None), (None, "qwen3_6")])
@pytest.mark.parametrize(
    ("reply", "reasoning"),
    [
        ("<think>\nHm\n</think>\n\nA", ""),
        ("A", "Hm"),
        ("<think>\nHm\n</think>\n\nA", "Hm"),
        ("<think>\n\n</think>\n\nA", "Hm"),
    ],
)
def test_a_thought_is_trained_once(own, name, reply, reasoning):
    encoded = template_of(own, name=name).encode(exchange(reply, reasoning))
    assert trained_text(encoded) == "<think>\nHm\n</think>\n\nA<|im_end|>\n"


@pytest.mark.parametrize(("own", "name"), [(READS_REASONING, None), (None, "qwen3_6")])
def test_only_an_empty_thought_is_left_out_of_the_loss(own, name):
    turns = (
        Turn("user", "the"),
        Turn("assistant", "cat"),
        Turn("user", "a"),
        Turn("assistant", "b", reasoning="c"),
    )
    ids, weights, _ = template_of(own, name=name, ignore_empty_think=True).encode(Chat(turns))
    assert np.array_equal(ids, template_of(own, name=name).encode(Chat(turns)).ids)
    assert _tokenizer().decode(ids[weights > 0]) == "cat<|im_end|>\n<think>\nc\n</think>\n\nb<|im_end|>\n"


def test_a_chat_above_the_cutoff_can_be_skipped_in_place_of_being_cut():
    assert Truncation(10, skips=True).fit([Exchange(2, 3), Exchange(4, 1)]) == [(2, 3), (4, 1)]
    with pytest.raises(TigonError, match="11 tokens, above cutoff_len=10"):
        Truncation(10, skips=True).fit([Exchange(2, 3), Exchange(4, 2)])


def test_qwen3_8_states_the_effort_before_the_tools_and_preserves_thoughts():
    turns = (Turn("system", " S "), *exchange("A", "Hm").turns * 2)
    chat = Chat(turns, tools=({"type": "function", "function": {"name": "f"}},))

    def written(**options):
        return _tokenizer().decode(template_of(name="qwen3_8", mask_history=True, **options).encode(chat).ids)

    text = written()
    assert text.startswith("<|im_start|>system\nReasoning effort is set to xhigh.")
    assert "final answer.\n\n# Tools" in text and "</IMPORTANT>\n\nS<|im_end|>" in text
    assert '<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>' in text
    assert (text.count("Hm"), written(preserve_thinking=False).count("Hm")) == (2, 1)
    for options in ({"reasoning_effort": "medium"}, {"enable_thinking": False}):
        assert written(**options).startswith("<|im_start|>system\n# Tools")


@pytest.mark.parametrize("name", [None, "qwen3"])
def test_reasoning_effort_is_refused_by_a_template_without_it(name):
    with pytest.raises(TigonError, match="no reasoning_effort"):
        template_of(name=name, reasoning_effort="low").require_chats()


def test_two_different_thoughts_in_a_reply_are_refused():
    with pytest.raises(TigonError, match="Remove one"):
        template_of(READS_REASONING).encode(exchange("<think>one</think>A", "another"))


def test_think_tags_inside_a_reply_lose_no_text(shared):
    reply = "Put it between <think> and </think> tags."
    template = template_of((shared / "models/chat_templates/qwen3_5_think.jinja").read_text())
    assert reply in trained_text(template.encode(exchange(reply)))


@pytest.mark.parametrize(
    ("own", "name", "chat"),
    [
        (IGNORES_THOUGHTS, None, exchange("A", "Hm")),
        (DROPS_THOUGHTS, None, exchange("<think>Hm</think>A")),
        (None, "qwen3_nothink", exchange("A", "Hm")),
    ],
)
def test_a_thought_with_no_place_is_refused_unless_a_setting_drops_it(own, name, chat):
    with pytest.raises(TigonError, match="enable_thinking: false"):
        template_of(own, name=name).encode(chat)
    by_config = template_of(own, name=name, enable_thinking=False).encode(chat)
    by_row = template_of(own, name=name).encode(replace(chat, enable_thinking=False))
    assert trained_text(by_config) == trained_text(by_row) == "A<|im_end|>\n"


def test_preserve_thinking_is_refused_where_the_template_drops_earlier_thoughts(shared):
    own = (shared / "models/chat_templates/qwen3_5_think.jinja").read_text()
    with pytest.raises(TigonError, match="always drops earlier thoughts"):
        template_of(own, preserve_thinking=True).encode(Chat(exchange("A", "Hm").turns * 2))


def test_mask_history_keeps_the_system_prompt_of_a_dropped_exchange():
    template = template_of(default_system="Be brief.", mask_history=True)
    encoded = template.encode(Chat(exchange("A").turns * 2))
    system = template.system_length(encoded.ids)
    assert _tokenizer().decode(encoded.ids[:system]) == "<|im_start|>system\nBe brief.<|im_end|>\n"
    sizes = [Exchange(30, 5, system=10), Exchange(20, 5)]
    assert Truncation(40, keeps_last=True).fit(sizes) == [(10, 0), (20, 5)]
    assert Truncation(60, keeps_last=True).fit(sizes) == [(30, 5), (20, 5)]


def long_text(kind, length=3 * WINDOW + 77):
    if kind == "words":
        return " ".join(random.Random(0).choices(WORDS, k=length // 4))
    return {"letters": "a" * length, "cats": "🐈é" * (length // 2), "spaces": " " * length + "cat"}[kind]


@pytest.mark.parametrize("kind", ["words", "letters", "cats", "spaces"])
def test_a_long_document_has_the_ids_of_the_whole_text(kind):
    tokenizer, text = _tokenizer(), long_text(kind)
    ids = template_of().encode_document(text)
    assert ids.dtype == np.int32
    assert ids[:-1].tolist() == tokenizer.encode(text)


def test_a_tokenizer_that_prefixes_each_text_gives_the_same_ids_in_windows():
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(WORDS, trainers.BpeTrainer(show_progress=False))
    text = long_text("words")
    ids, _ = TextTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), ()).encode([[text]])
    assert ids.tolist() == backend.encode(text).ids


@pytest.mark.parametrize(("own", "name"), [(READS_REASONING, None), (None, "qwen3")])
@pytest.mark.parametrize("thinks", [True, False])
def test_an_abridged_chat_has_the_first_ids_and_the_lengths_of_the_whole(own, name, thinks, monkeypatch):
    text = long_text("words")
    call = Turn("assistant", f"<think>\n{text}\n</think>\n\n{text}", calls=(ToolCall("f", {}),))
    chat = Chat((Turn("user", text), call, Turn("tool", text), Turn("assistant", "A", text)))
    options = {"name": name, "enable_thinking": thinks}
    abridged = template_of(own, cutoff_len=256, **options).encode(chat)
    monkeypatch.setattr(tokens_module, "WINDOW", 1 << 30)
    whole = template_of(own, **options).encode(chat)
    assert len(abridged.ids) < 0.75 * len(whole.ids)
    parts = (np.split(each.ids, np.cumsum(each.exchanges)[:-1]) for each in (abridged, whole))
    for short, full in zip(*parts, strict=True):
        assert token_count(short) == len(full)
        assert short[:256].tolist() == full[:256].tolist()


def test_a_long_reply_is_never_copied():
    template, chat = template_of(cutoff_len=256), exchange("the cat sat, " * 120_000)
    tracemalloc.start()
    template.encode(chat)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(chat.turns[1].text)
