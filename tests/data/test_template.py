from itertools import groupby

import pytest
from transformers import AutoTokenizer

from tigon.data.chats import Chat, Turn
from tigon.data.template import ChatTemplate
from tigon.errors import TigonError


@pytest.fixture(scope="module")
def loaded_tokenizers():
    return {}


@pytest.fixture
def with_template(shared, loaded_tokenizers):
    if not loaded_tokenizers:
        tokenizer = AutoTokenizer.from_pretrained(shared / "models/Qwen3-VL-tokenizer")
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
        tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], special_tokens=True)
        loaded_tokenizers["qwen"] = tokenizer

    def build(name=None, text=None):
        tokenizer = loaded_tokenizers["qwen"]
        tokenizer.chat_template = text or (shared / f"models/chat_templates/{name}.jinja").read_text()
        return tokenizer

    return build


def dialogue(*texts):
    return tuple(Turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts))


def spans_with_loss(tokenizer, turns):
    """Also checks that the ids are the template's own."""
    ids, in_reply = ChatTemplate(tokenizer).encode(Chat(turns))
    messages = [
        {"role": turn.role, "content": turn.text}
        | ({"reasoning_content": turn.reasoning} if turn.reasoning else {})
        for turn in turns
    ]
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    runs = groupby(zip(ids.tolist(), in_reply, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for has_loss, run in runs if has_loss]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3_vl", "<|im_end|>\n"),
        ("llama3", "<|eot_id|>"),
        ("llama3_1", "<|eot_id|>"),
        ("llama3_2", "<|eot_id|>"),
    ],
)
def test_loss_falls_on_each_reply_and_its_ending(with_template, name, ending):
    # The replies repeat the questions and the role's name, which would fool a search for their text.
    replies = ["Yes", "assistant 猫🐈", f"It ends with {ending} always."]
    turns = dialogue("Yes", replies[0], f" Say {ending} ", replies[2], "assistant", replies[1])
    spans = spans_with_loss(with_template(name), (Turn("system", "Be brief."), *turns))
    assert spans == [replies[0] + ending, replies[2] + ending, replies[1] + ending]


def test_a_template_that_drops_earlier_reasoning(with_template):
    turns = dialogue(
        "1?", "<think>\nfirst\n</think>\n\nOne", "2?", "< 3", "3?", "<think>\nlast\n</think>\n\nThree"
    )
    assert spans_with_loss(with_template("qwen3_5_think"), turns) == [
        "One<|im_end|>\n",
        "< 3<|im_end|>\n",
        "last\n</think>\n\nThree<|im_end|>\n",
    ]


def test_reasoning_in_its_own_field(with_template):
    turns = (Turn("user", "1?"), Turn("assistant", "One", reasoning="count"))
    assert spans_with_loss(with_template("qwen3_5_think"), turns) == ["count\n</think>\n\nOne<|im_end|>\n"]


def test_an_empty_think_block_that_the_prompt_supplies_has_no_loss(with_template):
    spans = spans_with_loss(with_template("qwen3_5_nothink"), dialogue("1?", "One", "2?", "Two"))
    assert spans == ["One<|im_end|>\n", "Two<|im_end|>\n"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "no end token"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }};{% endfor %}", "cannot be located"),
        ("{{ raise_exception('No chats today') }}", "No chats today"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(with_template, text, message):
    with pytest.raises(TigonError, match=message):
        ChatTemplate(with_template(text=text)).encode(Chat(dialogue("1?", "One", "2?", "Two")))
