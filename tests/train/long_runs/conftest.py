import json

import pytest
import torch

from support.runs import Runs, write_inputs
from tigon import TigonError
from tigon.models.batch import Sample, pack_samples
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config, read_tokenizer


@pytest.fixture(scope="session")
def run_inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def runs(run_inputs, tmp_path, monkeypatch, request):
    """On the test's `device`, if it has one."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    return Runs(run_inputs, tmp_path, monkeypatch, device)


@pytest.fixture
def pretrained_on_text(shared):
    """Gives a small pretrained model's folder and config, and a batch of so many texts from C4."""
    try:
        folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", (*SIDE_FILES, *WEIGHT_FILES))
    except TigonError as error:
        pytest.skip(str(error))
    config, tokenizer = read_model_config(folder), read_tokenizer(folder)

    def with_texts(count):
        lines = (shared / "data/llamafactory/data/c4_demo.jsonl").read_text().splitlines()[:count]
        texts = [torch.tensor(tokenizer.encode(json.loads(line)["text"])[:256]) for line in lines]
        return folder, config, pack_samples([Sample(ids, ids) for ids in texts], config)

    return with_texts
