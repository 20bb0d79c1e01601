"""What the routes that work in a `Density`'s free coordinates share."""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference.density import Density
from emvb.priors import Beliefs
from emvb.priors.block import batch_size, prior_beliefs, sample_blocks

#: Roughly the nanoseconds that one call of a density takes, however small its batch.
CALL_WORK = 5e5
#: The logit of the largest double below 1.
_LAST_LOGIT = 36.0


def point_work(density: Density) -> float:
    """Roughly the nanoseconds that a density takes for each point, with or without its gradient."""
    sweep, size = density.sweep, density.size
    chained = sweep.spans[0].edges is not None
    recursion = 15 * len(sweep.data) * density.joint.k * chained
    return 1.3 * sweep.work + recursion + min(400 * size, 4000 + 80 * size)


def locate(density: Density, points: Beliefs) -> Array:
    """The coordinates of draws. Unlike `Density.coordinates`, it moves none off an edge."""
    u = np.empty((batch_size(points), density.size))
    for name, slot in density.slots.items():
        u[:, slot] = density.blocks[name].support.unconstrain(points[name].mean)
    return np.where(np.isinf(u), np.sign(u) * _LAST_LOGIT, u)


def prior_draws(density: Density, count: int, rng: Rng) -> Array:
    """(count, size) draws from the prior."""
    blocks = density.blocks
    return locate(density, sample_blocks(blocks, prior_beliefs(blocks, count), rng))


def rounding_doubts(density: Density, rng: Rng) -> list[str]:
    """A warning if the prior has mass so near an edge that no double tells the two apart."""
    blocks, doubts = density.blocks, []
    count = max(1, min(4096, 2**21 // density.size))
    points = sample_blocks(blocks, prior_beliefs(blocks, count), rng)
    for name in density.joint.free:
        block, values = blocks[name], points[name].mean
        lost = ~(block.support.margin(values, block.unit) > 1e-290) | ~np.isfinite(values)
        if lost.mean() > 1e-3:
            doubts.append(
                f"the prior puts {lost.mean():.1%} of {name} within rounding error of the edge of "
                "their range, where this route cannot follow; use a less sparse prior"
            )
    return doubts
