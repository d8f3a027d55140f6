"""Loads models and adapters with SGLang's own code on the CPU, and saves the weights that result."""

# ruff: noqa: E402
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
from PIL import Image
from server_weights import dequantized, run_jobs


class WithoutKernels:
    """Stands in for SGLang's compiled kernels, which it imports everywhere and which loading never calls."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "sgl_kernel" else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[])

    def exec_module(self, module):
        pass


sys.meta_path.append(WithoutKernels())
torch.ops.sgl_kernel = MagicMock()

from sglang.srt import runtime_context as context
from sglang.srt.configs import model_execution
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.managers.tokenizer_manager import get_processor_wrapper
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models import registry  # noqa: F401 (it imports every model, which the jobs then share)
from sglang.srt.server_args import prepare_server_args


def load(arguments):
    on_cpu = [
        "--device",
        "cpu",
        "--disable-radix-cache",
        "--lora-backend",
        "torch_native",
        "--lora-strict-loading",
    ]
    given = prepare_server_args([*arguments, *on_cpu])
    given.resolve_once()
    given.check_server_args()
    context.publish(given, role="scheduler", ranks=context.SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    config, role = ModelConfig.from_server_args(given), model_execution.ModelRole.TARGET
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
    bootstrap.init_parallel_runtime(server_args=given, device="cpu", dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    # On a CPU, SGLang expects the sizes that it pads for its kernels under these names. Here none is.
    for key in ("linear_num_key_heads", "linear_num_value_heads"):
        setattr(config.hf_text_config, f"{key}_cpu", getattr(config.hf_text_config, key, None))
    context.install_model_execution_configs(model_execution.resolve_model_execution_configs({role: config}))
    # This last step of loading repacks the weights for the kernels.
    DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)
    with model_execution.model_role_scope(role):
        model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
        weights = dequantized(model)
        if context.get_lora().enable_lora:
            add_adapter(weights, model, config, given)
    if not config.is_multimodal:
        return {"weights": weights}
    patches = get_processor_wrapper().image_processor(images=[Image.new("RGB", (640, 640))])["pixel_values"]
    return {"weights": weights, "image_tokens": len(patches) // 4}


def add_adapter(weights, model, config, given):
    # The layers pin small tensors, which needs a GPU.
    torch.tensor = lambda *given, pin_memory=False, make=torch.tensor, **options: make(*given, **options)
    torch.Tensor.pin_memory = lambda tensor: tensor
    (adapter,) = context.get_lora().lora_paths
    manager = LoRAManager(
        model, config.hf_config, 1, LoadConfig(), config.dtype, given, "torch_native", lora_paths=[adapter]
    )
    manager.fetch_new_loras({adapter.lora_id})
    slot, scale = manager.memory_pool.get_buffer_id(adapter.lora_id), manager.loras[adapter.lora_id].scaling

    def products(a, b, offsets=None):
        """Each slice of B's rows has its own A."""
        a, b = a[slot].float(), b[slot].float()
        a_slices = a.split(b.shape[-1], -2)
        b_slices = (
            b.chunk(len(a_slices), -2) if offsets is None else b.tensor_split(offsets[1:-1].tolist(), -2)
        )
        return torch.cat([b @ a for a, b in zip(a_slices, b_slices, strict=True)], -2)

    for name, layer in model.named_modules():
        if hasattr(layer, "gate_up_lora_a_weights"):  # The pool has multiplied the scale into these.
            weights[f"{name}.w13_weight"] += products(
                layer.gate_up_lora_a_weights, layer.gate_up_lora_b_weights
            )
            weights[f"{name}.w2_weight"] += products(layer.down_lora_a_weights, layer.down_lora_b_weights)
        elif hasattr(layer, "embedding_A_buffer"):
            weights[f"{name}.weight"] += (
                scale * products(layer.embedding_A_buffer, layer.embedding_B_buffer).T
            )
        elif hasattr(layer, "lm_head_A_buffer"):
            weights[f"{name}.weight"] += scale * products(layer.lm_head_A_buffer, layer.lm_head_B_buffer)
        elif hasattr(layer, "A_buffer_qkv"):
            weights[f"{name}.weight"] += scale * products(
                layer.A_buffer_qkv, layer.B_buffer_qkv, layer.output_offset
            )
        elif hasattr(layer, "A_buffer"):
            weights[f"{name}.weight"] += scale * products(layer.A_buffer, layer.B_buffer, layer.output_offset)


if __name__ == "__main__":
    run_jobs(load)
