"""The row forms of ms-swift, LLaMA-Factory, OpenAI and Anthropic, from the row to the sample."""

import pytest

from support.data.jobs import chat_row
from tigon.data.formats.chats import parse_chat, parse_pair, parse_prompt
from tigon.data.formats.turns import Chat, ToolCall, Turn
from tigon.data.media.options import MediaOptions, WithOptions
from tigon.errors import TigonError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, value):
    return {"type": kind, "value": value}


ASKED, ANSWERED = said("user", "Q"), said("assistant", "A")
TIDE = {"name": "tide", "arguments": {"port": "Avon", "days": 2}}
XML = "<tool_call>\n<function=tide>\n<parameter=port>\n{}\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"input": "Q", "output": "A"},
        *({"query": "Q", key: "A"} for key in ("target", "answer_key", "text", "content")),
        {"query": "Q", "answers": ["A", "A"]},
        {"messages": [ASKED], "response": "A"},
        {"messages": [ASKED, said("bot", "A"), said("tool", "unanswered")]},
        {"messages": [ASKED, said("assistant", None, refusal="A")]},
        {"messages": [said("user", [part("text", "Q")], loss_weight=0.0), ANSWERED | {"loss_weight": 1.0}]},
    ],
)
def test_every_form_gives_the_same_chat(row):
    assert parse_chat(row) == Chat((Turn("user", "Q"), Turn("assistant", "A")))


@pytest.mark.parametrize(("answer", "text"), [(0, "0"), (42, "42"), (2.5, "2.5"), (False, "false")])
def test_an_answer_may_be_a_number(answer, text):
    assert parse_chat({"question": "Q", "answer": answer}).turns[1].text == text
    assert parse_chat(chat_row("Q", answer)).turns[1].text == text


@pytest.mark.parametrize(
    "calling",
    [
        [{"role": "tool_call", **TIDE}, said("tool", "low")],
        [said("function_call", XML.format("Avon")), said("observation", "low")],
        [said("assistant", [part("tool_call", TIDE)]), said("tool", [part("text", "low")])],
        [
            said("assistant", [{"type": "tool_use", "id": "a", "name": "tide", "input": TIDE["arguments"]}]),
            said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "low"}]),
        ],
    ],
    ids=["flat", "xml", "llama-factory", "anthropic"],
)
def test_every_form_of_a_call_gives_the_same_turns(calling):
    turns = parse_chat({"messages": [ASKED, *calling, ANSWERED]}).turns
    assert turns[1:3] == (Turn("assistant", "", calls=(ToolCall(**TIDE),)), Turn("tool", "low"))


def test_a_tools_description_says_which_xml_arguments_are_text():
    tool = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
    row = {"messages": [ASKED, said("function_call", XML.format("12"))], "tools": [tool]}
    assert parse_chat(row).turns[1].calls[0].arguments == {"port": "12", "days": 2}
    with pytest.raises(TigonError, match="'stray' outside"):
        parse_chat({"messages": [ASKED, said("function_call", "<function=f>stray</function>")]})


def test_results_follow_the_order_of_their_calls_with_their_media():
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [said("tool", f"<image>{name}", tool_call_id=name) for name in "ba"]
    messages = [ASKED, said("assistant", None, tool_calls=calls), *results, ANSWERED]
    chat = parse_chat({"messages": messages, "images": ["b.png", "a.png"]})
    assert ([turn.text for turn in chat.turns[2:4]], chat.images) == (
        ["<image>a", "<image>b"],
        ("a.png", "b.png"),
    )


def test_the_first_of_several_calls_sets_the_loss_of_all():
    calls = [said("tool_call", TIDE, loss=False), said("tool_call", TIDE)]
    reply = parse_chat({"messages": [ASKED, *calls, said("tool", "low"), ANSWERED]}).turns[1]
    assert (len(reply.calls), reply.weight, reply.beginnings) == (2, 0, ())


@pytest.mark.parametrize(
    "row",
    [
        chat_row("Q", "A", images=["a.png"]),
        {"messages": [ASKED | {"images": ["a.png"]}, ANSWERED]},
        chat_row([part("image_url", "a.png"), part("text", "Q")], "A"),
        chat_row([{"type": "image", "source": {"type": "url", "url": "a.png"}}, "Q"], "A", images=["a.png"]),
    ],
    ids=["no marker", "a message's own", "llama-factory", "listed again"],
)
def test_every_form_of_an_image_gives_the_same_chat(row):
    assert parse_chat(row) == Chat((Turn("user", "<image>Q"), Turn("assistant", "A")), ("a.png",))


def test_options_closer_to_the_media_win():
    parts = [{"type": "video", "nframes": 4}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    settings = {"max_pixels": 9000, "fps": 1, "enable_thinking": False}
    row = chat_row(parts, "A", videos=[{"video": "a.mp4", "max_pixels": 4096}], chat_template_kwargs=settings)
    chat = parse_chat(row | {"min_pixels": 1024})
    assert chat.videos == (WithOptions("a.mp4", MediaOptions(1024, 4096, nframes=4)),)
    assert chat.images == (WithOptions("a.png", MediaOptions(1024, 9000)),)
    assert (chat.enable_thinking, chat.preserve_thinking) == (False, None)


def test_a_rejected_response_replaces_all_that_follows_the_last_question():
    row = {
        "messages": [ASKED, said("tool_call", TIDE), said("tool", "low"), ANSWERED],
        "rejected_response": "B",
    }
    chosen, rejected = parse_pair(row | {"tools": [{"name": "tide"}], "rejected_tools": [{"name": "guess"}]})
    assert [turn.text for turn in rejected.turns] == ["Q", "B"]
    assert (chosen.compared_replies, rejected.compared_replies) == (2, 1)
    assert [chat.tools[0]["function"]["name"] for chat in (chosen, rejected)] == ["tide", "guess"]


def test_a_pair_refuses_a_weight_that_it_could_not_apply():
    pair = {"chosen_messages": [ASKED, ANSWERED], "rejected_messages": [ASKED, said("assistant", "B")]}
    assert [chat.turns[1].text for chat in parse_pair(pair)] == ["A", "B"]
    with pytest.raises(TigonError, match="the chosen reply has a loss weight"):
        parse_pair(pair | {"chosen_messages": [ASKED, ANSWERED | {"loss_scale": 2}]})


def weighted_text(job, example, weight):
    return job.encoder.text_of(example.ids[example.weights == weight].tolist())


def test_every_reply_in_which_a_pair_differs_carries_loss(opened):
    row = {"chosen": chat_row("Q", "same", "R", "good", "S", "end")["messages"]}
    job = opened(row | {"rejected": chat_row("Q", "same", "R", "bad", "S", "end")["messages"]}, stage="dpo")
    texts = [weighted_text(job, example, 1) for example in job.entries[0].item]
    assert texts == [f"{word}<|im_end|>\nend<|im_end|>\n" for word in ("good", "bad")]


@pytest.mark.parametrize("template", [None, "qwen3_vl_nothink"])
def test_each_piece_of_a_reply_keeps_its_own_weight(opened, template):
    pieces = [
        said("assistant", text, loss_scale=scale) for text, scale in (("1\n", 0.5), ("2\n", 0), ("3", 2))
    ]
    job = opened({"messages": [ASKED, *pieces, ASKED, ANSWERED]}, template=template)
    (example,) = job.entries[0].item
    texts = [weighted_text(job, example, weight) for weight in (0.5, 2, 1)]
    assert texts == ["1\n", "3<|im_end|>\n", "A<|im_end|>\n"]


def test_a_document_may_show_media_whose_tokens_carry_no_loss(opened):
    job = opened({"messages": [said("assistant", "<image>is noise")], "images": ["a.jpg"]}, stage="pt")
    (example,), (sample,) = job.entries[0].item, job.samples
    assert weighted_text(job, example, 0) == "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    assert weighted_text(job, example, 1).startswith("is noise") and len(sample.image_grid_thw) == 1


@pytest.mark.parametrize(
    "row",
    [chat_row("Find <ref-object>", "At <bbox>"), {"query": "Find <ref-object>", "response": "At <bbox>"}],
)
def test_a_generated_reply_is_compared_with_the_filled_one(opened, row):
    row = row | {"images": ["a.jpg"], "objects": {"ref": ["cub"], "bbox": [[16, 0, 32, 64]]}}
    job = opened(row, stage="grpo", reward_function="exact_match")
    (example,) = job.entries[0].item
    assert example.question.ground_truth == "At [250, 0, 500, 1000]"
    assert job.encoder.text_of(example.ids.tolist()).endswith("Find cub<|im_end|>\n<|im_start|>assistant\n")
    assert example.question.messages == ({"role": "user", "content": "<image>Find cub"},)


def test_boxes_to_which_no_reply_refers_are_left_for_the_reward():
    objects = {"ref": ["cub"], "bbox": [[1, 2, 3, 4]]}
    chat, question = parse_prompt(chat_row("Find <ref-object>", images=["a.jpg"], objects=objects), None, "")
    assert (chat.references, chat.boxes, question.extra_info) == (("cub",), (), {"objects": objects})
