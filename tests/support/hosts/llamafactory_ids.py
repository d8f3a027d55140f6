"""Run by LLaMA-Factory's own interpreter: the ids and labels that it makes for each case in a JSON file."""

import json
import sys
from copy import deepcopy
from pathlib import Path

from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list
from llamafactory.data.processor import (
    PairwiseDatasetProcessor,
    PretrainDatasetProcessor,
    SupervisedDatasetProcessor,
)
from llamafactory.data.template import TEMPLATES, get_template_and_fix_tokenizer
from llamafactory.hparams import DataArguments
from transformers import AutoTokenizer, Qwen3VLProcessor

PROCESSORS = {
    "sft": SupervisedDatasetProcessor,
    "dpo": PairwiseDatasetProcessor,
    "pt": PretrainDatasetProcessor,
}


def encode(case, tokenizer, processor):
    name = case["options"]["template"]
    arguments = DataArguments(dataset_dir=case["folder"], cutoff_len=10**6, **case["options"])
    pristine = deepcopy(TEMPLATES[name])  # The options are written into the registered template.
    template = get_template_and_fix_tokenizer(tokenizer, arguments)
    TEMPLATES[name] = pristine
    (entry,) = get_dataset_list([case["dataset"]], case["folder"])
    rows = list(map(get_dataset_converter(entry.formatting, entry, arguments), case["rows"]))
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    encoded = PROCESSORS[case["stage"]](template, tokenizer, processor, arguments).preprocess_dataset(columns)
    return {key: value for key, value in encoded.items() if key.endswith(("input_ids", "labels"))}


def main(tokenizer_folder, processor_folder, cases, results):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    processor = Qwen3VLProcessor.from_pretrained(processor_folder)
    encoded = [encode(case, tokenizer, processor) for case in json.loads(Path(cases).read_text())]
    Path(results).write_text(json.dumps(encoded))


if __name__ == "__main__":
    main(*sys.argv[1:])
