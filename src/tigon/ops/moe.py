"""The feed-forward block of an MoE layer: a norm, the router, the experts and any shared expert."""

from collections.abc import Sequence
from typing import NamedTuple

from tigon.ops.layer import Block, projection_spec
from tigon.ops.linear import Activation, linear_block
from tigon.ops.norm import Norm
from tigon.ops.segments import Segment


class Router(NamedTuple):
    projection: Segment
    top_k: int
    normalize: bool


class SharedExpert(NamedTuple):
    """An MLP that every token passes through, scaled by the sigmoid of `gate`. `down` has no bias."""

    gate: Segment
    up: Sequence[Segment]
    activation: Activation
    down: Segment


def moe_block(
    norm: Norm, router: Router, gate_up: Segment, down: Segment, shared: SharedExpert | None = None
) -> Block:
    spec = {
        "norm": norm.kind,
        "eps": float(norm.eps),
        "top_k": router.top_k,
        "normalize": router.normalize,
        "shared": shared
        and {
            "gate": projection_spec([shared.gate]),
            "up": projection_spec(shared.up),
            "down": linear_block([shared.down], shared.activation).spec,
        },
        "experts": projection_spec([gate_up]),
    }
    shared_projections = [[shared.gate], shared.up, [shared.down]] if shared else []
    projections = [[router.projection], *shared_projections, [gate_up], [down]]
    return Block("moe", spec, (norm.weight, norm.bias), projections)
