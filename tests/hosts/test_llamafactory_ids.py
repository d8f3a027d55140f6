"""The named templates give the ids and labels that LLaMA-Factory itself gives."""

import json
import subprocess
from itertools import groupby, islice, product
from pathlib import Path

import numpy as np

from support.data.tokenizer import media_ids, tokenizer_with
from support.hosts.environments import environment
from tigon.data.formats.chats import parse_chat, parse_document, parse_pair
from tigon.data.readers.rows import stream_rows
from tigon.data.readers.sources import find_sources
from tigon.data.templates.named_templates import NAMED_TEMPLATES
from tigon.data.templates.template import TemplateOptions, make_template

UNRELEASED_TEMPLATES = {"qwen3_8"}  # The pinned release of LLaMA-Factory lacks these.
THOUGHT = "<think>\nLet me see.\n</think>\n\n"
CALL = json.dumps({"name": "weather", "arguments": {"city": "北京", "days": [1, 2], "metric": True}})
TOOL = {"name": "weather", "description": "天气", "parameters": {"type": "object", "properties": {}}}
REPLIES = [
    ("gpt", "Plain."),
    ("gpt", "\n Spaced. \n"),
    ("gpt", THOUGHT + "Reasoned."),
    ("gpt", "<think>tight</think>Odd."),
    ("function_call", CALL),
    ("function_call", f"{THOUGHT}[{CALL}, {CALL}]"),
    ("function_call", f"{THOUGHT}I will look.\n<tool_call>\n{CALL}\n</tool_call>"),
]
OPTIONS = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": None},
    {"mask_history": True},
    {"mask_history": True, "preserve_thinking": True},
    {"mask_history": True, "enable_thinking": False},
    {"preserve_thinking": True, "enable_thinking": False},
    {"train_on_prompt": True},
    {"default_system": "Be kind."},
    *({"tool_format": name} for name in ("qwen", "qwen3_5", "llama3")),
]


def awkward_rows():
    """Every kind of reply after every other, with and without a system text and tools."""
    for index, (first, last) in enumerate(product(REPLIES, repeat=2)):
        second = ("observation", '{"sky": "clear"}') if first[0] == "function_call" else ("human", "And?\n")
        turns = [{"from": role, "value": text} for role, text in (("human", "\nHi"), first, second, last)]
        tools = ("", "[]", json.dumps([TOOL, {"type": "function", "function": TOOL}]))[index % 3]
        yield {"turns": turns, "system": ("", "Be brief.")[index % 2], "tools": tools}


def write_awkward_sets(folder):
    chats = list(awkward_rows())
    pairs = [
        row | {"turns": row["turns"][:3], "good": row["turns"][3], "bad": row["turns"][1]} for row in chats
    ]
    columns = {"messages": "turns", "system": "system", "tools": "tools"}
    registry = {
        "chats": {"columns": columns},
        "pairs": {"columns": columns | {"chosen": "good", "rejected": "bad"}, "ranking": True},
    }
    for name, rows in (("chats", chats), ("pairs", pairs)):
        (folder / f"{name}.json").write_text(json.dumps(rows))
        registry[name] |= {"file_name": f"{name}.json", "formatting": "sharegpt"}
    (folder / "dataset_info.json").write_text(json.dumps(registry))


def all_cases(demos, awkward):
    def case(folder, dataset, stage, template, options=None, rows=None):
        (source,) = find_sources([dataset], folder)
        return {
            "folder": str(folder),
            "dataset": dataset,
            "stage": stage,
            "options": {"template": template, **(options or {})},
            "rows": [row for _, row in islice(stream_rows(source), rows)],
        }

    for name in sorted(NAMED_TEMPLATES.keys() - UNRELEASED_TEMPLATES):
        rows = None if name == "qwen3_vl" else 20
        with_tools = ["glaive_toolcall_en_demo"] if NAMED_TEMPLATES[name].tool_format else []
        for dataset in ("identity", "alpaca_en_demo", *with_tools):
            yield case(demos, dataset, "sft", name, rows=rows)
        yield case(demos, "dpo_en_demo", "dpo", name, rows=rows)
        for dataset in ("c4_demo", "wiki_demo"):
            yield case(demos, dataset, "pt", name, rows=rows and 2)
        if name.startswith(("qwen3_vl", "qwen3_5")):
            yield case(demos, "mllm_demo", "sft", name)
    for name, options in product(("qwen3", "qwen3_5", "qwen3_vl_nothink", "llama3"), OPTIONS):
        yield case(awkward, "chats", "sft", name, options)
        yield case(awkward, "pairs", "dpo", name, options)


def our_columns(case, tokenizer):
    options = dict(case["options"])
    options = TemplateOptions(options.pop("template"), last_reply_only=case["stage"] == "dpo", **options)
    template = make_template(tokenizer, options, media_ids(tokenizer))
    (source,) = find_sources([case["dataset"]], Path(case["folder"]))
    if case["stage"] == "pt":
        texts = (parse_document(row, source.row_format).text for row in case["rows"])
        return {"input_ids": [template.encode_document(text).tolist() for text in texts]}
    columns = {}
    for row in case["rows"]:
        if case["stage"] == "dpo":
            pair = template.encode_pair(*parse_pair(row, source.row_format))
            sides = zip(("chosen_", "rejected_"), pair, strict=True)
        else:
            sides = [("", template.encode(parse_chat(row, source.row_format)))]
        for side, (ids, weights, _) in sides:
            columns.setdefault(f"{side}input_ids", []).append(ids.tolist())
            columns.setdefault(f"{side}labels", []).append(np.where(weights > 0, ids, -100).tolist())
    return columns


def with_one_token_an_image(columns, image_token):
    for index, ids in enumerate(columns["input_ids"]):
        runs = groupby(zip(ids, columns["labels"][index], strict=True))
        kept = [pair for key, run in runs for pair in ([key] if key[0] == image_token else run)]
        columns["input_ids"][index], columns["labels"][index] = map(list, zip(*kept, strict=True))
    return columns


def test_named_templates_give_the_same_ids_and_labels(shared, tmp_path):
    tokenizer = tokenizer_with(shared, "qwen3_vl")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    write_awkward_sets(tmp_path)
    cases = list(all_cases(shared / "data/llamafactory/data", tmp_path))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).parents[1] / "support/hosts/llamafactory_ids.py"
    folders = (tmp_path / "tokenizer", shared / "models/Qwen3-VL-tokenizer")
    files = (tmp_path / "cases.json", tmp_path / "results.json")
    subprocess.run([environment("llamafactory").python, "-I", script, *folders, *files], check=True)

    for case, theirs in zip(cases, json.loads(files[1].read_text()), strict=True):
        if case["dataset"] == "mllm_demo":
            theirs = with_one_token_an_image(theirs, media_ids(tokenizer)[0])
        ours = our_columns(case, tokenizer)
        assert ours.keys() == theirs.keys()
        for key in ours:
            for row, (found, expected) in enumerate(zip(ours[key], theirs[key], strict=True)):
                assert found == expected, (case["dataset"], case["options"], key, row)
