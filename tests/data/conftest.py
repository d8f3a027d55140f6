import shutil

import pytest
from PIL import Image

from support.data.jobs import Opened, write_rows
from tigon.demo.model import save_untrained_model


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """It scales every square image to 64 x 64, which is 4 tokens."""
    folder = tmp_path_factory.mktemp("model")
    save_untrained_model(folder, ["Who is it?"], seed=0)
    return folder


@pytest.fixture(scope="session")
def qwen_files(shared, tmp_path_factory):
    """Qwen3-VL's folder, without weights."""
    folder = shutil.copytree(shared / "models/Qwen3-VL-tokenizer", tmp_path_factory.mktemp("qwen") / "model")
    folder.chmod(0o755)
    shutil.copyfile(shared / "models/Qwen3-VL-30B-A3B-Instruct/config.json", folder / "config.json")
    return folder


@pytest.fixture
def opened(tmp_path, small_model):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")

    def open_rows(*rows, **settings):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return Opened(**{"model_name_or_path": small_model, "dataset": path} | settings)

    return open_rows
