"""Each exported form, loaded by vLLM's and SGLang's own code from the command in its model card.

Their kernels need a GPU. So the weights and the adapter's buffers that a server ends up with are put into a
stock model, whose logits must be Tigon's.
"""

import json
from contextlib import nullcontext

import peft
import pytest
import torch

from support.accelerated import accelerated
from support.bounds import assert_tensors_match
from support.chats import mixed_chats
from support.hosts.environments import ROOT, environment, package_folder
from support.hosts.layouts import one_row, without
from support.hosts.served_models import FAMILIES, IMAGE_TOKENS, REFUSED, fill, write_cases
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint

pytestmark = [pytest.mark.timeout(2400), pytest.mark.filterwarnings("ignore::UserWarning")]

_PINS = {"vllm": "vllm==0.36.0", "sglang": "sglang==1.0.1"}
_ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


@pytest.fixture(scope="module", params=_PINS)
def loaded(request, tmp_path_factory):
    """The server's name, and its cases after it has loaded each."""
    server, folder = request.param, tmp_path_factory.mktemp(request.param)
    selected = (item.callspec.params for item in request.session.items if item.module is request.module)
    cases = write_cases(folder, server, sorted({params["family"] for params in selected}))
    jobs = json.dumps(
        [[case.command or ["--model-path", str(case.export)], f"{case.export}.pt"] for case in cases.values()]
    )
    settings = _ON_CPU | {"PYTHONPATH": str(package_folder(_PINS[server])), "VLLM_CACHE_ROOT": str(folder)}
    script = ROOT / f"tests/hosts/scripts/{server}_loads.py"
    environment("servers").run("python", script, jobs, cwd=folder, settings=settings, seconds=2000)
    return server, cases


def model_in(folder):
    return load_model(Checkpoint(folder), read_model_config(folder), torch.device("cpu")).float().eval()


@torch.no_grad()
def logits_of(model, family):
    return {"logits": model(**without(one_row(mixed_chats(family)[:1]), "labels"), use_cache=False).logits}


@pytest.mark.parametrize("form", ["all-{}", "some-{}", "all-merged", "all-fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_server_gives_tigons_logits(loaded, family, form):
    server, cases = loaded
    if "{}" in form and (family, server) in REFUSED:
        pytest.skip("Tigon refuses this export")
    case = cases[f"{family}-{form.format(server)}"]
    result = torch.load(f"{case.export}.pt")
    assert "error" not in result, result["error"]
    base = case.export.parent / family
    if case.export.name.endswith(server):
        ours = peft.PeftModel.from_pretrained(model_in(base), case.adapter)
    else:
        ours = model_in(case.export)
    expected, theirs = logits_of(accelerated(ours), family), model_in(base)
    assert not torch.allclose(logits_of(theirs, family)["logits"], expected["logits"], atol=0.1)
    # A card leaves out only a server that really misreads the model.
    with nullcontext() if case.command else pytest.raises(AssertionError, match="relative error"):
        assert_tensors_match(logits_of(fill(theirs, result["weights"]), family), expected)
    assert result.get("image_tokens", IMAGE_TOKENS) == IMAGE_TOKENS
    assert ("image_tokens" in result) == hasattr(theirs.config, "vision_config")
