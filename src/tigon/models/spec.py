"""`ModelSpec`: the declaration of a model family, and the questions that it answers.

Code outside this package never inspects a model's structure. It takes the family's spec from
`tigon.models.families.spec_of`, and asks it about a config, a model, a layer or a parameter's name.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import reduce
from typing import Any, Literal

from torch import nn


class Axis(IntEnum):
    """The dimension of a weight that tensor parallelism splits."""

    OUTPUT = 0  # column parallel
    INPUT = 1  # row parallel


@dataclass(frozen=True)
class Projection:
    """A linear module of a text layer."""

    name: str
    axis: Axis | None = None  # None if every tensor-parallel rank holds all of it
    low_precision: bool = True  # whether it may run in FP8 or be quantised


@dataclass(frozen=True)
class Norm:
    """A family's RMSNorm modules."""

    classes: tuple[str, ...]
    kind: Literal["rms", "rms_from_one"] = "rms"  # "rms_from_one" scales by 1 + weight.
    eps: str = "variance_epsilon"  # the attribute that holds epsilon


class MixerKind(Enum):
    """What a mixer computes between its input projections and its output projection."""

    ATTENTION = auto()
    GATED_ATTENTION = auto()  # The query projection also yields an output gate, and RoPE may be partial.
    DELTA_RULE = auto()  # linear attention by the gated delta rule


@dataclass(frozen=True)
class Mixer:
    """The half of a text layer in which tokens see each other."""

    kind: MixerKind
    name: str
    inputs: tuple[Projection, ...]  # The kernels take their outputs concatenated, in this order.
    output: Projection
    qk_norm: bool = False  # whether it has the per-head norms `q_norm` and `k_norm`
    norm: str = "input_layernorm"


@dataclass(frozen=True)
class Mlp:
    """The gated feed-forward half of a text layer. In an MoE layer, the MoE block has its name."""

    name: str = "mlp"
    gate: Projection = Projection("gate_proj", Axis.OUTPUT)
    up: Projection = Projection("up_proj", Axis.OUTPUT)
    down: Projection = Projection("down_proj", Axis.INPUT)
    norm: str = "post_attention_layernorm"


@dataclass(frozen=True)
class Experts:
    """The modules of an MoE block."""

    name: str = "experts"
    router: str = "gate"
    shared: str | None = None  # an MLP that every token passes through
    shared_gate: str | None = None  # the projection whose sigmoid scales the shared expert


# transformers stores all routed experts as [experts, 2 x width, hidden] and [experts, hidden, width].
EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Tower:
    """A vision tower. `path` starts at the model, and the other names start at the tower."""

    path: str = "model.visual"
    patch_embedding: str = "patch_embed"
    position_table: str = "pos_embed"
    blocks: str = "blocks"
    merger: str = "merger"
    deepstack_mergers: str | None = None  # These feed inner blocks' features to the first text layers.

    @property
    def name(self) -> str:
        """The tower's attribute in the model's backbone."""
        return self.path.rpartition(".")[2]


@dataclass(frozen=True)
class Dims:
    """The sizes of a text stack. The size of something that the model lacks is 0."""

    layers: int
    hidden_size: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one routed expert in an MoE model
    experts: int
    top_k: int
    shared_expert_width: int
    linear_key_heads: int  # of the delta rule
    deepstack_layers: int  # how many of the first layers receive features from inside the tower


@dataclass(frozen=True)
class ModelSpec:
    """The structure of one `model_type` of transformers.

    The methods that take a model also accept PEFT's wrapper around it.
    """

    model_type: str
    head_class: str  # the class that `accelerate` takes
    norm: Norm
    mixers: tuple[Mixer, ...]  # Each layer has one of them.
    mlp: Mlp = Mlp()
    experts: Experts | None = None
    tower: Tower | None = None
    mrope_section: tuple[int, int, int] | None = None  # of time, height and width, unless the config says
    # The config keys that give a bias to row-parallel projections.
    output_bias_keys: tuple[str, ...] = ("attention_bias", "mlp_bias")

    text_path: str = "model"  # from the model to the text stack, which holds the next three
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"

    @property
    def multimodal(self) -> bool:
        return self.tower is not None

    @property
    def has_experts(self) -> bool:
        return self.experts is not None

    @property
    def has_linear_attention(self) -> bool:
        return any(mixer.kind is MixerKind.DELTA_RULE for mixer in self.mixers)

    @property
    def has_gated_attention(self) -> bool:
        return any(mixer.kind is MixerKind.GATED_ATTENTION for mixer in self.mixers)

    @property
    def has_qk_norm(self) -> bool:
        return any(mixer.qk_norm for mixer in self.mixers)

    @property
    def has_deepstack(self) -> bool:
        return self.tower is not None and self.tower.deepstack_mergers is not None

    @property
    def backbone(self) -> str:
        """The model's attribute that holds everything but the head."""
        return self.text_path.partition(".")[0]

    @property
    def text_name(self) -> str:
        """The text stack's attribute in the module that holds it."""
        return self.text_path.rpartition(".")[2]

    @property
    def embedding_path(self) -> str:
        """The full name of the token embedding. That of the output head is `head`."""
        return f"{self.text_path}.{self.embedding}"

    @property
    def layers_path(self) -> str:
        return f"{self.text_path}.{self.layers}"

    # Questions about a model's config.

    def dims(self, config: Any) -> Dims:
        text = config.get_text_config()
        experts = text.num_experts if self.experts else 0
        deepstack = len(config.vision_config.deepstack_visual_indexes) if self.has_deepstack else 0
        has_shared_expert = self.experts and self.experts.shared
        return Dims(
            layers=text.num_hidden_layers,
            hidden_size=text.hidden_size,
            vocab_size=text.vocab_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_dim=head_size(text),
            mlp_width=text.moe_intermediate_size if experts else text.intermediate_size,
            experts=experts,
            top_k=text.num_experts_per_tok if experts else 0,
            shared_expert_width=text.shared_expert_intermediate_size if has_shared_expert else 0,
            linear_key_heads=text.linear_num_key_heads if self.has_linear_attention else 0,
            deepstack_layers=min(deepstack, text.num_hidden_layers),
        )

    def vision_config(self, config: Any) -> Any:
        """The tower's config, or None for a text model."""
        return config.vision_config if self.tower else None

    def has_output_biases(self, config: Any) -> bool:
        """Whether row-parallel projections have biases, which every tensor-parallel rank would add."""
        return any(getattr(config.get_text_config(), key, False) for key in self.output_bias_keys)

    # Questions about a model.

    def text_of(self, model: Any) -> Any:
        """The text stack."""
        return _submodule(model, self.text_path)

    def layers_of(self, model: Any) -> Any:
        """The ModuleList of text layers."""
        return getattr(self.text_of(model), self.layers)

    def embedding_of(self, model: Any) -> Any:
        return getattr(self.text_of(model), self.embedding)

    def head_of(self, model: Any) -> Any:
        return _submodule(model, self.head)

    def tower_of(self, model: Any) -> Any:
        """The vision tower, or None for a text model."""
        return _submodule(model, self.tower.path) if self.tower else None

    def vision_blocks_of(self, model: Any) -> Any:
        """The ModuleList of the tower's blocks. It is empty for a text model."""
        return getattr(self.tower_of(model), self.tower.blocks) if self.tower else nn.ModuleList()

    def vision_embeddings_of(self, model: Any) -> list[Any]:
        """The modules before the tower's first block: the patch embedding and the position table."""
        names = (self.tower.patch_embedding, self.tower.position_table) if self.tower else ()
        return [getattr(self.tower_of(model), name) for name in names]

    def mergers_of(self, model: Any) -> list[Any]:
        """The tower's final merger, followed by its deepstack mergers."""
        if self.tower is None:
            return []
        tower, deepstack = self.tower_of(model), self.tower.deepstack_mergers
        return [getattr(tower, self.tower.merger), *(getattr(tower, deepstack) if deepstack else ())]

    # Questions about a text layer.

    def mixer_of(self, layer: Any) -> Mixer:
        """The declaration of the mixer that this layer has."""
        return next((mixer for mixer in self.mixers[1:] if hasattr(layer, mixer.name)), self.mixers[0])

    def attention_of(self, layer: Any) -> Any:
        """The layer's softmax attention module, or None."""
        mixer = self.mixer_of(layer)
        return None if mixer.kind is MixerKind.DELTA_RULE else getattr(layer, mixer.name)

    def linear_attention_of(self, layer: Any) -> Any:
        """The layer's delta rule module, or None."""
        mixer = self.mixer_of(layer)
        return getattr(layer, mixer.name) if mixer.kind is MixerKind.DELTA_RULE else None

    def mlp_of(self, layer: Any) -> Any:
        """The layer's MLP, or its MoE block."""
        return getattr(layer, self.mlp.name)

    def experts_of(self, layer: Any) -> Any:
        """The layer's routed experts, or None for a dense layer, which an MoE model may have too."""
        return getattr(self.mlp_of(layer), self.experts.name, None) if self.experts else None


def base_model(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_recurrent_layers(config: Any) -> bool:
    """Whether a text config lists any linear attention layer. It may be of a family that has no spec."""
    return "linear_attention" in (getattr(config, "layer_types", None) or ())


def head_size(config: Any) -> int:
    """The size of an attention head, from a text config or a vision config."""
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def rotated_size(text: Any) -> int:
    """How many elements of an attention head RoPE rotates."""
    return int(head_size(text) * text.rope_parameters.get("partial_rotary_factor", 1))


def _submodule(model: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), base_model(model))
