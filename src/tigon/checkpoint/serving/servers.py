"""Which adapters vLLM and SGLang apply correctly, and the commands that start them.

Both servers skip much of what they cannot apply, with a warning at most. tests/hosts/test_servers.py holds
these rules to the servers' own loaders.
"""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tigon.checkpoint.stored_adapter import adapted_module
from tigon.finetune.lora import CONFIG_FILE, KEY_PREFIX, stored_keys
from tigon.models.locations import Role, locate, without_wrappers
from tigon.models.spec import ModelSpec
from tigon.runtime.files import read_json_object

Server = Literal["vllm", "sglang"]
SERVERS: dict[Server, str] = {"vllm": "vLLM", "sglang": "SGLang"}

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # `--max-lora-rank` takes only these.
_TEMPLATE_FILE = "chat_template.jinja"


def refusal(server: Server, spec: ModelSpec, adapters: Sequence[Path], rank: int) -> str | None:
    """Returns why a server cannot apply the sum of these adapters, which has this rank, or None if it can."""
    if server == "vllm" and rank > _VLLM_RANKS[-1]:
        return f"takes no rank above {_VLLM_RANKS[-1]}"
    if server == "sglang" and spec.has_linear_attention and not spec.multimodal:
        return "does not know the sizes of a text-only Qwen3.5's projections"
    for folder in adapters:
        if read_json_object(folder / CONFIG_FILE).get("use_dora"):
            return "does not support DoRA"
        for key in stored_keys(folder):
            if module := adapted_module(key):
                if not _is_applied(server, spec, module):
                    return f"does not apply an adapter on {module}"
            # PEFT also stores the frozen weight of an adapted embedding or head.
            elif not key.endswith(
                (f".{spec.embedding}.base_layer.weight", f".{spec.head}.base_layer.weight")
            ):
                return (
                    f"does not load whole weights, such as {without_wrappers(key.removeprefix(KEY_PREFIX))}"
                )
    return None


def servers_of_model(spec: ModelSpec, is_fp8: bool) -> list[Server]:
    """Returns the servers that load a whole model correctly. SGLang drops the block scales of a Llama."""
    return ["vllm"] if is_fp8 and spec.model_type == "llama" else list(SERVERS)


def model_command(server: Server, model: str) -> str:
    """Returns the command that serves a whole model."""
    return shlex.join(_start(server, model))


def adapter_command(
    server: Server,
    spec: ModelSpec,
    model: str,
    exported: str,
    adapters: Sequence[Path],
    rank: int,
    files: Path,
) -> str:
    """Returns the command that serves the adapter in `exported`, whose side files are those in `files`."""
    name = Path(exported).name.replace("=", "-").replace(":", "-")  # The servers split names at these.
    options: list[list[str]] = [_start(server, model), ["--enable-lora"]]
    modules = {module for folder in adapters for module in map(adapted_module, stored_keys(folder)) if module}
    locations = [locate(spec, module) for module in modules]
    if server == "vllm":
        options.append(["--lora-modules", f"{name}={exported}"])
        options.append(["--max-lora-rank", str(next(each for each in _VLLM_RANKS if each >= rank))])
        if any(location.role in (Role.EMBEDDING, Role.HEAD) for location in locations):
            options.append(["--enable-lora-embedding-modules"])
        if any(location.is_vision for location in locations):
            options.append(["--enable-tower-connector-lora"])
    else:
        options.append(["--lora-paths", f"{name}={exported}"])
    # Without these, a server would build its prompts from the base model's files.
    if (files / "tokenizer_config.json").is_file():
        options.append(["--tokenizer" if server == "vllm" else "--tokenizer-path", exported])
    if (files / _TEMPLATE_FILE).is_file():
        options.append(["--chat-template", f"{exported}/{_TEMPLATE_FILE}"])
    # SGLang takes the processor from the tokenizer's folder.
    if server == "vllm" and (size := _image_size(files)):
        options.append(["--mm-processor-kwargs", json.dumps({"images_kwargs": {"size": size}})])
    return " \\\n  ".join(map(shlex.join, options))


def _start(server: Server, model: str) -> list[str]:
    return ["vllm", "serve", model] if server == "vllm" else ["sglang", "serve", "--model-path", model]


def _image_size(folder: Path) -> object:
    """Returns the image processor's pixel limits, if a run has set them."""
    for name in ("processor_config.json", "preprocessor_config.json"):
        settings: Any = read_json_object(folder / name) if (folder / name).is_file() else {}
        if "tigon_limits" in (images := settings.get("image_processor", settings)):
            return images.get("size")
    return None


def _is_applied(server: Server, spec: ModelSpec, module: str) -> bool:
    location = locate(spec, module)
    if location.role in (Role.ROUTER, Role.POSITION_TABLE, Role.OTHER):
        return False
    if server == "vllm":
        # Its class for Qwen3-VL's MoE models does not declare the tower's fused projection.
        is_skipped = spec.model_type == "qwen3_vl_moe" and module.endswith(".qkv")
        return not location.is_vision or (location.block is not None and not is_skipped)
    if location.role is Role.MLP:  # SGLang skips the dense layers of Qwen3-VL's MoE models.
        return not (spec.has_experts and spec.multimodal)
    # That leaves out the tower, and the gates of the delta rule and of the shared expert.
    return location.low_precision or location.role in (Role.EXPERTS, Role.EMBEDDING, Role.HEAD)
