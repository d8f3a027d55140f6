"""On several ranks too, the reference of a run that goes on with an adapter is that adapter as it started."""

import math
from functools import partial

import pytest
import yaml

from support.adapted import EXPERT_TARGETS, TEXT, with_lora
from support.families import build
from support.parallel.clusters import log_of, train_on, work_in
from support.parallel.divided import Case, alone, as_a_rank, assert_same_training, mixed_steps
from support.released import enter_copy, losses, run
from tigon.config.step_settings import Lora
from tigon.objectives.dpo import Dpo

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
FAMILY = "qwen3_vl_moe"


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["expert", "shard", "tensor", "pipeline", "context"])
def test_dpo_starts_at_ln_2_and_trains_as_on_one_process(pool, tmp_path, axis):
    options = {
        "target_modules": TEXT,
        "target_parameters": EXPERT_TARGETS,
        "modules_to_save": ["lm_head", "norm"],
    }
    with_lora(build(FAMILY), **options).save_pretrained(tmp_path / "adapter")
    settings = {
        "method": Lora(start=tmp_path / "adapter"),
        "objective": Dpo(),
        "moe_aux_loss_coef": 0,
    }
    case = Case({axis: 2}, FAMILY, settings, steps=mixed_steps(FAMILY, pairs=True)[1:3], evaluates=False)
    folder = case.save(tmp_path / "model")
    ranks = pool(2).run(as_a_rank, case, folder)
    (first, *_), (second, *_) = ranks[0].metrics
    assert first == pytest.approx(math.log(2)) and second != pytest.approx(math.log(2))
    assert_same_training(ranks, alone(case, folder))


def test_two_ranks_resume_dpo_on_stacked_adapters(tmp_path, monkeypatch):
    folder = enter_copy(tmp_path / "project", monkeypatch)
    run("b", "max_steps=2 lora_target=all,experts")
    settings = "stage=dpo dataset=pairs.jsonl adapter_name_or_path=lora-checkpoint,b"
    expected = losses("one", settings)
    settings += " output_dir=two use_cpu=true resume_from_checkpoint=one/checkpoint-3"
    config = folder / "two.yaml"
    overrides = dict(setting.split("=") for setting in settings.split())
    config.write_text(yaml.safe_dump(yaml.safe_load((folder / "run.yaml").read_text()) | overrides))
    train_on(2, config, partial(work_in, folder))
    assert [entry["loss"] for entry in log_of("two")] == pytest.approx(expected, rel=1e-4)
