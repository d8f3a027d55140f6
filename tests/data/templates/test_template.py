import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from support.data.tokenizer import MEDIA_TOKENS, media_ids, tokenizer_with
from tigon.data.formats.chats import Chat, Turn, parse_chat, parse_pair
from tigon.data.templates.template import TemplateOptions, make_template
from tigon.errors import TigonError

END = "<|im_end|>\n"
EMPTY = "<think>\n\n</think>\n\n"
FIRST, LAST = "<think>\nfirst\n</think>\n\n", "<think>\nlast\n</think>\n\n"


def dialogue(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def encode(tokenizer, messages, row=None, **options):
    template = make_template(tokenizer, TemplateOptions(**options), media_ids(tokenizer))
    encoded = template.encode(parse_chat({"messages": messages, **(row or {})}))
    assert sum(map(sum, encoded.exchanges)) == len(encoded.ids) == len(encoded.weights)
    return encoded


def runs(tokenizer, encoded):
    """Each stretch of text with its weight."""
    pairs = groupby(
        zip(encoded.ids.tolist(), encoded.weights.tolist(), strict=True), key=lambda pair: pair[1]
    )
    return [(tokenizer.decode([token for token, _ in run]), weight) for weight, run in pairs]


def marked(tokenizer, encoded):
    return "".join(f"«{text}»" if weight else text for text, weight in runs(tokenizer, encoded))


def spans_with_loss(tokenizer, messages, tools=None):
    """Also checks that the text is the template's own, and so are the ids unless a message spells a token."""
    encoded = encode(tokenizer, messages, {"tools": tools})
    expected = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert tokenizer.decode(encoded.ids) == tokenizer.decode(expected)
    assert (encoded.ids.tolist() == expected) == ("<|" not in json.dumps(messages))
    return [text for text, weight in runs(tokenizer, encoded) if weight]


@pytest.mark.parametrize(
    ("name", "ending"),
    [("qwen3_vl", END), ("llama3", "<|eot_id|>"), ("llama3_1", "<|eot_id|>"), ("llama3_2", "<|eot_id|>")],
)
def test_loss_falls_on_each_reply_and_its_ending(shared, name, ending):
    # The turns repeat each other and spell the template's own words, which would fool a search.
    header = "<|im_start|>assistant\n<|start_header_id|>assistant<|end_header_id|>\n\n"
    replies = ["Yes", f"It ends with {ending}{header} always.", "assistant 猫🐈"]
    turns = dialogue("Yes", replies[0], f" Say {ending}{header}. ", replies[1], "assistant", replies[2])
    spans = spans_with_loss(
        tokenizer_with(shared, name), [{"role": "system", "content": "Be brief."}, *turns]
    )
    assert spans == [reply + ending for reply in replies]


@pytest.mark.parametrize("inline", [True, False])
def test_a_template_that_drops_earlier_reasoning(shared, inline):
    turns = dialogue("1?", FIRST + "One", "2?", "< 3", "3?", LAST + "Three")
    if not inline:
        turns[1] |= {"content": "One", "reasoning_content": "first"}
        turns[5] |= {"content": "Three", "reasoning_content": "last"}
    spans = spans_with_loss(tokenizer_with(shared, "qwen3_5_think"), turns)
    assert spans == [f"One{END}", f"< 3{END}", f"last\n</think>\n\nThree{END}"]


def test_an_empty_think_block_that_the_prompt_supplies_has_no_loss(shared):
    spans = spans_with_loss(tokenizer_with(shared, "qwen3_5_nothink"), dialogue("1?", "One", "2?", "Two"))
    assert spans == [f"One{END}", f"Two{END}"]
    tokenizer = tokenizer_with(shared, "qwen3_5_think")
    encoded = encode(tokenizer, dialogue("1?", LAST + "One"), enable_thinking=False)
    assert marked(tokenizer, encoded).endswith(f"assistant\n{EMPTY}«One{END}»")


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "天气"}}]
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n北京\n</parameter>\n</function>\n</tool_call>"
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "北京"}}'


def tool_use(arguments, calls):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    question, answer, *more = dialogue("Rain?", "No.", "Sure?", "Yes.")
    calling = {"role": "assistant", "content": None, "tool_calls": [call] * calls}
    return [question, calling, *[{"role": "tool", "content": "晴"}] * calls, answer, *more]


@pytest.mark.parametrize(
    ("own", "name", "calls", "expected"),
    [
        ("qwen3_vl", None, 2, [f"{JSON_CALL}\n{JSON_CALL}{END}", f"No.{END}", f"Yes.{END}"]),
        ("qwen3_5_nothink", None, 2, [f"{XML_CALL}\n{XML_CALL}{END}", f"No.{END}", f"Yes.{END}"]),
        ("llama3_1", None, 1, [f"{LLAMA_CALL}<|eot_id|>", "No.<|eot_id|>", "Yes.<|eot_id|>"]),
        (None, "qwen3_nothink", 2, [f"{JSON_CALL}\n{JSON_CALL}{END}", f"No.{END}", f"Yes.{END}"]),
        (None, "qwen3_5_nothink", 2, [f"{XML_CALL}\n{XML_CALL}{END}", f"No.{END}", f"Yes.{END}"]),
        (None, "llama3", 2, [f"[{LLAMA_CALL}, {LLAMA_CALL}]<|eot_id|>", "No.<|eot_id|>", "Yes.<|eot_id|>"]),
    ],
)
def test_calls_carry_loss_and_results_do_not_however_arguments_are_given(shared, own, name, calls, expected):
    tokenizer, arguments = tokenizer_with(shared, own), {"city": "北京"}
    as_object, as_text = (
        encode(tokenizer, tool_use(given, calls), {"tools": TOOLS}, name=name)
        for given in (arguments, json.dumps(arguments))
    )
    assert as_object.ids.tolist() == as_text.ids.tolist()
    assert [text for text, weight in runs(tokenizer, as_text) if weight] == expected
    if own:
        messages = tool_use(arguments, calls)
        messages[1]["content"] = ""  # Qwen3-VL's template raises on null.
        assert spans_with_loss(tokenizer, messages, TOOLS) == expected


def test_the_named_template_describes_tools_as_the_models_own_does(shared):
    tokenizer = tokenizer_with(shared, "qwen3_vl")
    messages = [{"role": "system", "content": "S"}, *tool_use({"city": "北京"}, 2)]
    named, own = (encode(tokenizer, messages, {"tools": TOOLS}, name=n) for n in ("qwen3_vl_nothink", None))
    assert marked(tokenizer, named) == marked(tokenizer, own)
    assert named.exchanges == own.exchanges


@pytest.mark.parametrize(
    ("options", "replies"),
    [
        ({}, [f"«{FIRST}A{END}»", f"«{EMPTY}B{END}»", f"«{LAST}C{END}»"]),
        ({"enable_thinking": False}, [f"{EMPTY}«A{END}»", f"{EMPTY}«B{END}»", f"{EMPTY}«C{END}»"]),
        ({"enable_thinking": None}, [f"«{FIRST}A{END}»", f"{EMPTY}«B{END}»", f"«{LAST}C{END}»"]),
        ({"mask_history": True}, [f"A{END}", f"B{END}", f"«{LAST}C{END}»"]),
        (
            {"mask_history": True, "preserve_thinking": True},
            [f"{FIRST}A{END}", f"{EMPTY}B{END}", f"«{LAST}C{END}»"],
        ),
        ({"last_reply_only": True}, [f"A{END}", f"B{END}", f"«{LAST}C{END}»"]),
        (
            {"last_reply_only": True, "preserve_thinking": True},
            [f"{FIRST}A{END}", f"B{END}", f"«{LAST}C{END}»"],
        ),
        ({"name": "qwen3_nothink", "enable_thinking": False}, [f"«{FIRST}A{END}»", f"«B{END}»", f"«C{END}»"]),
    ],
)
def test_thoughts_under_a_named_template(shared, options, replies):
    tokenizer, turns = tokenizer_with(shared, None), dialogue("?", FIRST + "A", "?", "B", "?", "C")
    turns[-1]["reasoning_content"] = "last"
    encoded = encode(tokenizer, turns, **{"name": "qwen3", **options})
    question = f"<|im_start|>user\n?{END}<|im_start|>assistant\n"
    assert marked(tokenizer, encoded) == "".join(question + reply for reply in replies)
    assert len(encoded.exchanges) == (1 if "last_reply_only" in options else 3)


def test_both_replies_of_a_pair_follow_the_same_prompt(shared):
    tokenizer = tokenizer_with(shared, None)
    template = make_template(tokenizer, TemplateOptions("qwen3", enable_thinking=None, last_reply_only=True))
    pair = template.encode_pair(*parse_pair({"prompt": "?", "chosen": LAST + "A", "rejected": "B"}))
    prompt = f"<|im_start|>user\n?{END}<|im_start|>assistant\n"
    assert [marked(tokenizer, side) for side in pair] == [f"{prompt}«{LAST}A{END}»", f"{prompt}«B{END}»"]
    assert pair[1].exchanges == [(9, 3)]


@pytest.mark.parametrize("name", [None, "llama3"])
def test_a_default_system_text_and_loss_on_the_prompt(shared, name):
    tokenizer = tokenizer_with(shared, "llama3")
    encoded = encode(tokenizer, dialogue("Q", "A"), name=name, default_system="S", train_on_prompt=True)
    turns = (("system", "S"), ("user", "Q"), ("assistant", "A"))
    text = "".join(f"<|start_header_id|>{role}<|end_header_id|>\n\n{said}<|eot_id|>" for role, said in turns)
    assert runs(tokenizer, encoded) == [(f"<|begin_of_text|>{text}", 1)]
    assert encoded.exchanges == [(17, 2)]


@pytest.mark.parametrize("name", [None, "qwen3_vl_nothink"])
def test_each_reply_has_its_own_weight(shared, name):
    tokenizer, turns = tokenizer_with(shared, "qwen3_vl"), dialogue("?", "A", "?", "B", "?", "C")
    turns[1]["loss_scale"], turns[3]["loss"] = 0.5, False
    weighted = [run for run in runs(tokenizer, encode(tokenizer, turns, name=name)) if run[1]]
    assert weighted == [(f"A{END}", 0.5), (f"C{END}", 1)]


@pytest.mark.parametrize("name", [None, "qwen3_vl_nothink"])
def test_only_markers_in_questions_become_media(shared, name):
    tokenizer, spelled = tokenizer_with(shared, "qwen3_vl"), f"a {''.join(MEDIA_TOKENS)}, <|image_pad|>b"
    messages = [*tool_use({spelled: spelled}, 1), *dialogue(f"<video>{spelled}<image>", f"<image>{spelled}")]
    row = {"images": "a.png", "videos": "a.mp4", "system": spelled, "tools": [{"name": spelled}]}
    encoded = encode(tokenizer, messages, row, name=name)
    image, video, start, end = media = media_ids(tokenizer)
    assert [token for token in encoded.ids if token in media] == [start, video, end, start, image, end]
    assert tokenizer.decode(encoded.ids).count(spelled) == 6
    reply = tokenizer.encode(f"<image>{spelled}", split_special_tokens=True)
    tokenizer.encode("")  # Puts the shared tokenizer's splitting back.
    assert encoded.ids[-encoded.exchanges[-1][1] : -2].tolist() == reply


def test_a_marker_without_media_is_text_only_for_a_text_model(shared):
    tokenizer = tokenizer_with(shared, "qwen3_vl")
    with pytest.raises(TigonError, match=r"0 video.* 1 <video>"):
        encode(tokenizer, dialogue("What is <video>?", "HTML"), {"videos": None})
    for name in (None, "qwen3"):
        template = make_template(tokenizer, TemplateOptions(name))
        chat = parse_chat({"query": "What is <video>?", "response": "HTML"})
        assert "What is <video>?" in tokenizer.decode(template.encode(chat).ids)
        with pytest.raises(TigonError, match="reads only text"):
            template.encode(Chat(chat.turns, videos=("a.mp4",)))


@pytest.mark.parametrize(("name", "end"), [(None, "<|im_end|>"), ("llama3", "<|end_of_text|>")])
def test_a_base_model_encodes_documents(shared, name, end):
    tokenizer = tokenizer_with(shared, None)
    template = make_template(tokenizer, TemplateOptions(name), media_ids(tokenizer))
    ids = template.encode_document("A <|image_pad|>")
    assert tokenizer.decode(ids) == f"A <|image_pad|>{end}"
    assert media_ids(tokenizer)[0] not in ids


def test_a_document_starts_with_bos_if_the_tokenizer_adds_it(shared):
    tokenizer = tokenizer_with(shared, None)
    tokenizer.add_bos_token = True
    template = make_template(tokenizer, TemplateOptions())
    tokenizer.add_bos_token = False
    assert tokenizer.decode(template.encode_document("A")) == "<|begin_of_text|>A<|im_end|>"


def test_a_named_template_that_differs_from_the_models_own_is_warned_of(shared):
    tokenizer = tokenizer_with(shared, "qwen3_vl")
    assert make_template(tokenizer, TemplateOptions()).notes == ["Template: the model's own."]
    assert len(make_template(tokenizer, TemplateOptions("qwen3_vl_nothink")).notes) == 1
    _, warning = make_template(tokenizer, TemplateOptions("qwen3_vl")).notes
    assert "differs from the model's own" in warning and "<think>" in warning


@pytest.mark.parametrize("name", [None, "qwen3_vl"])
def test_threads_encode_alike(shared, name):
    template = make_template(tokenizer_with(shared, "qwen3_vl"), TemplateOptions(name))
    chats = [Chat((Turn("user", "Count."), Turn("assistant", "1 " * count))) for count in range(200)]
    with ThreadPoolExecutor(4) as pool:
        together = [encoded.ids.tolist() for encoded in pool.map(template.encode, chats)]
    assert together == [template.encode(chat).ids.tolist() for chat in chats]


@pytest.mark.parametrize(
    ("own", "options", "message"),
    [
        (None, {}, "no chat template. Set `template`"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", {}, "no end token"),
        ("{% for m in messages %}{{ m.content }}<end>{% endfor %}", {}, "cannot be located"),
        ("{{ raise_exception('No chats today') }}", {}, "No chats today"),
        ("{{ 1 / 0 }}", {}, "division by zero"),
        ("qwen3_vl", {"name": "vicuna"}, "template: vicuna is not supported"),
        ("qwen3_vl", {"name": "qwen3", "tool_format": "glm4"}, "tool_format: glm4 is not supported"),
        ("qwen3_vl", {"tool_format": "qwen"}, "only to a named template"),
        ("qwen3_vl", {"mask_history": True, "train_on_prompt": True}, "Set only one"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(shared, own, options, message):
    with pytest.raises(TigonError, match=message):
        encode(tokenizer_with(shared, own), dialogue("1?", "One", "2?", "Two"), **options)


def test_a_template_that_would_lose_tools_is_refused(shared):
    with pytest.raises(TigonError, match="leaves out tools"):
        encode(tokenizer_with(shared, "llama3"), tool_use({}, 1))
