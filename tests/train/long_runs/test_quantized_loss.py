"""The loss that quantising costs a pretrained model. docs/quantizing.md has these figures."""

import json

import pytest
import torch

from tigon import TigonError
from tigon.models.batch import Sample, pack_samples
from tigon.train.checkpoint import Checkpoint
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config, read_tokenizer
from tigon.train.quantizing import load_base
from tigon.train.settings import Lora, StepSettings
from tigon.train.step import TrainingStep

CPU = torch.device("cpu")


def test_eight_bits_cost_almost_nothing_and_four_a_little(shared):
    try:
        folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", (*SIDE_FILES, *WEIGHT_FILES))
    except TigonError as error:
        pytest.skip(str(error))
    config, tokenizer = read_model_config(folder), read_tokenizer(folder)
    lines = (shared / "data/llamafactory/data/c4_demo.jsonl").read_text().splitlines()[:32]
    texts = [torch.tensor(tokenizer.encode(json.loads(line)["text"])[:256]) for line in lines]
    batch = pack_samples([Sample(ids, ids) for ids in texts], config)

    def loss(bits):
        model = load_base(Checkpoint(folder), config, CPU, bits, ())
        step = TrainingStep(model, StepSettings(method=Lora(), precision="fp32"), CPU)
        return step.evaluate([[batch]])["eval_loss"]

    plain, eight, four = losses = [loss(bits) for bits in (None, 8, 4)]
    print(batch.labelled, losses)
    assert eight == pytest.approx(plain, rel=0.002) and plain < four < 1.1 * plain
