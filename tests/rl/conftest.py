import json

import pytest

from support.parallel.clusters import write_inputs

REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": sum(map(ord, solution_str)) % 5, "characters": len(solution_str)}

def fragile(data_source, solution_str, ground_truth, extra_info):
    if extra_info["index"] == 1:
        raise KeyError("no such answer")
    return float("nan") if extra_info["index"] == 2 else len(solution_str) % 3

def broken(**_):
    return None

def dies(completions, trainer_state, api_key, **_):
    if trainer_state.global_step:
        raise ConnectionError(f"the judge refuses {api_key}")
    return list(range(len(completions)))
"""


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A model that ends a reply on any of many tokens, chats with media, and rewards."""
    folder = write_inputs(tmp_path_factory.mktemp("inputs"), rows=12)
    (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(8, 320, 8))}))
    (folder / "reward.py").write_text(REWARD)
    return folder
