"""A norm, two projections with an activation between them, and the residual add, as one block."""

from collections.abc import Sequence

from torch import Tensor

from tigon.ops.function import SaveMode
from tigon.ops.layer import Block, Layer, SavePolicy
from tigon.ops.linear import Activation, linear_block
from tigon.ops.norm import Norm, norm_linear_block
from tigon.ops.segments import Segment


def mlp_block(norm: Norm, up: Sequence[Segment], kind: Activation, down: Segment) -> Block:
    first, second = norm_linear_block(norm, up), linear_block([down], kind)
    spec = {"up": first.spec, "down": second.spec}
    return Block("mlp", spec, first.weights, [*first.projections, *second.projections])


def mlp(
    x: Tensor,
    norm: Norm,
    up: Sequence[Segment],
    kind: Activation,
    down: Segment,
    save: SaveMode = SaveMode.PRE_ACTIVATION,
) -> Tensor:
    """Computes x + down(activation(up(norm(x))))."""
    return Layer(mlp_block(norm, up, kind, down))(x, saves=SavePolicy.of(save)).y
