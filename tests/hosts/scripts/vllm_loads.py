"""Loads models and adapters with vLLM's own code on the CPU, and saves the weights that result."""

import tempfile
from unittest.mock import MagicMock

import torch
from server_weights import dequantized, run_jobs
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.lora.layers.fused_moe import FusedMoEKernelModularImpl, LoRAExpertsMixin
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype


def load(arguments):
    registry._run_in_subprocess = lambda inspect: inspect()  # This spares importing vLLM once more.
    # An FP8 layer, or experts with LoRA, are built only if there is a kernel for them. None is ever called.
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda *_, **__: (
        UnquantizedMoeBackend.TRITON,
        MagicMock(),
    )
    torch.cpu._is_amx_tile_supported = lambda: True
    fp8.init_fp8_linear_kernel = MagicMock()
    given = make_arg_parser(FlexibleArgumentParser()).parse_args([*arguments, "--enforce-eager"])
    given.model = given.model_tag
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel(1, 1)
        # This is `load_model` without its last step, which repacks the weights for the kernels.
        model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        weights = dequantized(model)
        if given.enable_lora:
            add_adapter(weights, model, config, given.lora_modules[0])
    if not config.model_config.is_multimodal_model:
        return {"weights": weights}
    info = MULTIMODAL_REGISTRY.create_processor(config.model_config).info
    image = {"image_width": 640, "image_height": 640, "image_processor": info.get_image_processor()}
    return {"weights": weights, "image_tokens": info.get_num_image_tokens(**image, mm_kwargs={})}


def add_adapter(weights, model, config, adapter):
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            parts = {
                "impl": MagicMock(FusedMoEKernelModularImpl),
                "fused_experts": MagicMock(LoRAExpertsMixin),
            }
            module.quant_method.moe_kernel = MagicMock(is_monolithic=False, **parts)
    manager = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    manager.create_lora_manager(model, config)
    manager.add_adapter(LoRARequest(adapter.name, 1, adapter.path))

    def products(a_slices, b_slices):
        return torch.cat([b[0].float() @ a[0].float() for a, b in zip(a_slices, b_slices, strict=True)], -2)

    for name, layer in manager._adapter_manager.modules.items():
        if hasattr(layer, "w13_lora_a_stacked"):
            weights[f"{name}.routed_experts.w13_weight"] += products(
                layer.w13_lora_a_stacked, layer.w13_lora_b_stacked
            )
            weights[f"{name}.routed_experts.w2_weight"] += products(
                layer.w2_lora_a_stacked, layer.w2_lora_b_stacked
            )
        elif name.endswith("embed_tokens"):
            weights[f"{name}.weight"] += (
                layer.lora_a_stacked[0].float() @ layer.lora_b_stacked[0, 0].float().T
            )
        elif name.endswith("lm_head"):
            weights[f"{name}.weight"] += products([layer.lora_a_stacked], [layer.lora_b_stacked])[0]
        else:
            weight = weights[f"{name}.weight"].flatten(1)  # The delta rule's convolution counts as linear.
            weight += products(layer.lora_a_stacked, layer.lora_b_stacked)[0]


if __name__ == "__main__":
    run_jobs(load)
