"""Qwen2 and Qwen2.5: Llama's layer with biases on the query, key and value projections."""

from tigon.models.families import llama
from tigon.models.spec import ModelSpec, Norm

QWEN2 = ModelSpec(
    model_type="qwen2",
    head_class="Qwen2ForCausalLM",
    norm=Norm(classes=("Qwen2RMSNorm",)),
    mixers=(llama.ATTENTION,),
    # Its only biases are on column-parallel projections, and are split with their weights.
    output_bias_keys=(),
)
