"""Rewrites a stack of LoRA adapters as the one adapter that vLLM or SGLang reads correctly.

The result has a single rank and a scale of 1, which is the one case that every reader agrees on. Where a
server fuses projections and only some are adapted, the others get factors of zero.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tigon.checkpoint.serving.servers import Server
from tigon.checkpoint.stored_adapter import LowRank, StoredAdapter
from tigon.finetune.lora import KEY_PREFIX
from tigon.models.spec import EXPERT_WEIGHTS, MixerKind, ModelSpec, Projection
from tigon.versions import installed_version

_GATE_UP, _DOWN = EXPERT_WEIGHTS


def served_rank(adapters: Sequence[StoredAdapter]) -> int:
    """Returns a rank that holds the sum of the adapters' changes to any weight."""
    return sum(max((change.rank for change in each.factors.values()), default=0) for each in adapters)


class ServedAdapter:
    """The tensors and the config of the adapter's two files."""

    def __init__(
        self,
        server: Server,
        spec: ModelSpec,
        text_config: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        adapters: Sequence[StoredAdapter],
    ) -> None:
        self._server, self._spec, self._text_config = server, spec, text_config
        stacks: defaultdict[str, list[LowRank]] = defaultdict(list)
        for adapter in adapters:
            for name, change in adapter.factors.items():
                stacks[name].append(change)
        self.rank = served_rank(adapters)
        self.tensors: dict[str, Tensor] = {}
        self._modules: set[str] = set()
        self._parameters: set[str] = set()
        dtypes = {name: stack[0].a.dtype for own, stack in stacks.items() for name in _fused_with(spec, own)}
        for name, dtype in dtypes.items():
            shape = shapes[name]
            a = torch.zeros(*shape[:-2], 0, shape[-1], dtype=dtype)
            b = torch.zeros(*shape[:-1], 0, dtype=dtype)
            # The sum of several changes is the product of their concatenated factors.
            for change in stacks.get(name, ()):
                a, b = torch.cat([a, change.a], -2), torch.cat([b, change.b * change.scale], -1)
            missing = self.rank - b.shape[-1]
            self._add(name, pad(a, (0, 0, 0, missing)), pad(b, (0, missing)))

    def config(self, base_model: str) -> dict[str, object]:
        """Returns the contents of adapter_config.json."""
        return {
            "peft_type": "LORA",
            "peft_version": installed_version("peft"),
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "inference_mode": True,
            "r": self.rank,
            "lora_alpha": self.rank,
            "target_modules": sorted(self._modules),
            "target_parameters": sorted(self._parameters) or None,
        }

    def _add(self, name: str, a: Tensor, b: Tensor) -> None:
        module, _, leaf = name.rpartition(".")
        if a.dim() == 3:
            self._add_experts(module, leaf, a, b)
        elif module == self._spec.embedding_path:
            self._put(f"{module}.lora_embedding_{{}}", b.T, a.T)
            self._modules.add(self._spec.embedding)
        elif self._server == "sglang" and ".in_proj_" in module:
            # SGLang stacks four matrices of equal rank into `in_proj_qkvz`.
            keys = self._text_config["linear_num_key_heads"] * self._text_config["linear_key_head_dim"]
            stem, _, parts = module.rpartition("_")
            for part, rows in zip(parts, b.tensor_split([keys, 2 * keys][: len(parts) - 1]), strict=True):
                self._put(f"{stem}_{part}.lora_{{}}.weight", a, rows)
            self._modules.add("in_proj_qkvz")
        else:
            self._add_linear(module, a, b)

    def _add_experts(self, module: str, weight: str, a: Tensor, b: Tensor) -> None:
        # vLLM wants PEFT's stacked factors for a multimodal model, and one pair for each expert otherwise.
        if self._server == "vllm" and self._spec.multimodal:
            wrapper = f"{module}.base_layer" if weight == _GATE_UP else module
            self._put(f"{wrapper}.lora_{{}}.weight", a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))
            self._parameters.add(".".join([*module.split(".")[-2:], weight]))
            return
        mlp = self._spec.mlp
        projections = (mlp.down,) if weight == _DOWN else (mlp.gate, mlp.up)
        for expert in range(len(a)):
            for projection, rows in zip(projections, b[expert].chunk(len(projections)), strict=True):
                self._add_linear(f"{module}.{expert}.{projection.name}", a[expert], rows)

    def _add_linear(self, module: str, a: Tensor, b: Tensor) -> None:
        self._put(f"{module}.lora_{{}}.weight", a, b)
        self._modules.add(module.rpartition(".")[2])

    def _put(self, key_format: str, a: Tensor, b: Tensor) -> None:
        self.tensors |= {KEY_PREFIX + key_format.format("A"): a, KEY_PREFIX + key_format.format("B"): b}


def _fused_with(spec: ModelSpec, name: str) -> Iterator[str]:
    """Yields a parameter's name, and those of the parameters that the servers fuse with it."""
    groups: list[Sequence[Projection]] = [(spec.mlp.gate, spec.mlp.up)]
    for mixer in spec.mixers:
        # The delta rule's gates are a second fused matrix.
        groups += (
            [mixer.inputs[:2], mixer.inputs[2:]] if mixer.kind is MixerKind.DELTA_RULE else [mixer.inputs]
        )
    suffixes = [[f".{projection.name}.weight" for projection in group] for group in groups]
    for group in (*suffixes, [f".{weight}" for weight in EXPERT_WEIGHTS]):
        for own in filter(name.endswith, group):
            yield from (name.removesuffix(own) + suffix for suffix in group)
    yield name
