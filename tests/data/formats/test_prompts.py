"""Rows as prompts to complete."""

import pytest

from support.data.tokenizer import media_ids, tokenizer_with
from tigon import TigonError
from tigon.data.formats.chats import parse_prompt
from tigon.data.formats.columns import Columns, RowFormat
from tigon.data.formats.turns import RewardInputs
from tigon.data.templates.template import TemplateOptions, make_template

ASKED = {"role": "user", "content": "Why?"}
ANSWERED = {"role": "assistant", "content": "So."}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {
                "prompt": [ASKED],
                "data_source": "geo",
                "reward_model": {"ground_truth": "5"},
                "extra_info": {"index": 1},
            },
            RewardInputs("geo", "5", {"index": 1}),
        ),
        (
            {
                "prompt": '[{"role": "user", "content": "Why?"}]',
                "reward_model": '{"ground_truth": 5}',
                "extra_info": '{"a": 1}',
            },
            RewardInputs("rows", 5, {"a": 1}),
        ),
        (
            {"problem": "Why?", "solution": "Long", "answer": 0},
            RewardInputs("rows", 0, {"solution": "Long", "answer": 0}),
        ),
        ({"Question": "Why?", "Answer": "5"}, RewardInputs("rows", "5", {"Answer": "5"})),
        ({"instruction": "Why?", "output": "So."}, RewardInputs("rows", "So.", {"output": "So."})),
        ({"messages": [ASKED, ANSWERED]}, RewardInputs("rows", "So.", {})),
        (
            {"messages": [ASKED], "tests": [1], "answer": ""},
            RewardInputs("rows", None, {"tests": [1], "answer": ""}),
        ),
    ],
    ids=["verl", "verl in a table of text", "trl", "spreadsheet", "alpaca", "chat", "no answer"],
)
def test_a_row_gives_its_prompt_and_what_the_reward_needs(row, expected):
    chat, question = parse_prompt(row, None, "rows")
    assert [(turn.role, turn.text) for turn in chat.turns] == [("user", "Why?"), ("assistant", "")]
    assert question == expected


@pytest.mark.parametrize(
    ("columns", "truth"),
    [*(({"reward_model": {"ground_truth": each}}, each) for each in ("", [], {})), ({"answer": []}, [])],
)
def test_an_answer_may_be_empty(columns, truth):
    assert parse_prompt({"prompt": [ASKED]} | columns, None, "")[1].ground_truth == truth


def test_a_declared_response_is_the_answer():
    row_format = RowFormat(Columns(prompt="q", response="a"))
    assert parse_prompt({"q": "Why?", "a": "So.", "answer": "No."}, row_format, "")[1].ground_truth == "So."


def test_verls_media():
    row = {
        "prompt": [{"role": "user", "content": "<image><image><video><video>"}],
        "images": [{"bytes": b"png", "path": None}, {"image": "file:///a.png"}],
        "videos": [{"type": "video", "video": "file:///a.mp4"}, {"video": ["1.png", "2.png"]}],
    }
    chat, _ = parse_prompt(row, None, "")
    assert (chat.images, chat.videos) == ((b"png", "file:///a.png"), ("file:///a.mp4", ("1.png", "2.png")))


@pytest.mark.parametrize(
    "row", [{"messages": [ANSWERED]}, {"messages": []}, {"answer": "5"}, ["Why?"]], ids=str
)
def test_a_row_without_a_question_is_bad(row):
    with pytest.raises(TigonError):
        parse_prompt(row, None, "")


@pytest.mark.parametrize("thinks", [True, False])
def test_a_prompt_is_the_generation_prompt_of_the_models_template(shared, thinks):
    messages = [{"role": "system", "content": "Be brief."}, ASKED, ANSWERED, ASKED]
    for path in sorted((shared / "models/chat_templates").glob("*.jinja")):
        tokenizer = tokenizer_with(shared, path.read_text())
        template = make_template(tokenizer, TemplateOptions(enable_thinking=thinks), media_ids(tokenizer))
        options = {} if thinks else {"enable_thinking": False}
        expected = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )
        assert template.encode_prompt(parse_prompt({"messages": messages}, None, "")[0]).tolist() == expected
        assert tokenizer.decode(template.end_of_reply) in ("<|im_end|>", "<|eot_id|>")


@pytest.mark.parametrize(("thinks", "ending"), [(True, ""), (False, "<think>\n\n</think>\n\n")])
def test_a_named_template_supplies_the_empty_thought_only_if_thinking_is_off(shared, thinks, ending):
    tokenizer = tokenizer_with(shared, None)
    template = make_template(tokenizer, TemplateOptions("qwen3", enable_thinking=thinks))
    ids = template.encode_prompt(parse_prompt({"prompt": "Why?"}, None, "")[0])
    assert tokenizer.decode(ids) == f"<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n{ending}"
