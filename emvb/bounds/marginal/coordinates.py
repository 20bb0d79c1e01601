"""What the routes that work in a `Density`'s free coordinates share."""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference.density import Density

#: Roughly the nanoseconds that one call of a density takes, however small its batch.
CALL_WORK = 5e5


def prior_draws(density: Density, count: int, rng: Rng) -> Array:
    """(count, size) draws from the prior."""
    return density.locate(density.joint.prior_points(count, rng))


def rounding_doubts(density: Density, rng: Rng) -> list[str]:
    """A warning if the prior has mass so near an edge that no double tells the two apart."""
    blocks, doubts = density.blocks, []
    count = max(1, min(4096, 2**21 // density.size))
    points = density.joint.prior_points(count, rng)
    for name in density.joint.free:
        block, values = blocks[name], points[name].mean
        lost = ~(block.support.margin(values, block.unit) > 1e-290) | ~np.isfinite(values)
        if lost.mean() > 1e-3:
            doubts.append(
                f"the prior puts {lost.mean():.1%} of {name} within rounding error of the edge of "
                "their range, where this route cannot follow; use a less sparse prior"
            )
    return doubts
