"""Standard errors from the observed information, and how much information the labels hide.

    observed information = complete information − missing information

The first is the curvature of ln p(x; θ) and the second that of Q(θ, θ̂); both come from differences
of exact gradients. Parameters on the edge of their range are held there.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.inference.density import Density, Stencil, downwards
from emvb.priors import Beliefs, Point
from emvb.priors.supports import Count

#: An entry is on the edge when fewer rows than this would notice it being moved there.
_EDGE_ROWS = 1e-3
_EDGE_EVENTS = 0.1
#: A direction with a smaller share of its complete information is not identified.
_FLAT = 1e-6
#: No more than this multiple of a coordinate's observed information is counted as complete.
_MOST_HIDDEN = 1e8


@dataclass(frozen=True, eq=False)
class Information:
    """What the curvature at a maximum says.

    Attributes:
        standard_errors: Shaped like the parameters: 0 where fixed, and NaN on the edge of the range
            or along a direction that is not identified.
        boundary: For each block, which entries are on the edge of their range.
        missing_fractions: The eigenvalues of complete⁻¹ × missing information, largest first. The
            largest is EM's rate of convergence.
        missing_by_parameter: Shaped like the parameters: the share of each one's variance that
            would vanish if the latent variables were seen.
        unidentified: The number of directions in which the likelihood is flat.
    """

    standard_errors: Parameters
    boundary: Parameters
    missing_fractions: Array
    missing_by_parameter: Parameters
    unidentified: int


def information(density: Density, beliefs: Beliefs) -> Information:
    """The information at a maximum, which is a batch of one point."""
    blocks, centre = density.blocks, density.coordinates(beliefs)[0]
    points = density.points(centre[None])
    statistics = density.ascent.e_step(points).statistics
    edge = {name: _on_edge(density, name, statistics, points) for name in blocks}
    stencil = Stencil(centre, density.steps(centre))
    basis = _interior_basis(density, stencil, nudged := density.points(stencil.u), edge)
    # In Q(θ, θ̂), θ moves and the statistics of the E-step at θ̂ stay.
    gradients = density.value_and_gradient(stencil.u, False)[1], density.slope(statistics, nudged)
    observed, complete = (basis.T @ downwards(stencil.derivatives(g)) @ basis for g in gradients)
    # Next to a noise variance of 0, the complete information would drown all else in rounding.
    most = _MOST_HIDDEN * (np.abs(observed.diagonal()) + density.sweep.data.n)
    shrink = np.sqrt(most / np.fmax(complete.diagonal(), most))
    complete *= np.outer(shrink, shrink)

    # Axes in which the complete information is the identity and the observed is diagonal.
    sizes, axes = np.linalg.eigh(np.nan_to_num(complete))
    informed = sizes > 1e-15 * sizes.max(initial=0)
    whitening = axes[:, informed] / np.sqrt(sizes[informed])
    shares, rotation = np.linalg.eigh(whitening.T @ np.nan_to_num(observed) @ whitening)
    directions, blind = basis @ whitening @ rotation, basis @ axes[:, ~informed]
    # Where the complete information is huge, any share of it looks small.
    lengths = ((whitening @ rotation) ** 2).sum(axis=0)
    flat = (shares < _FLAT) & (shares < 1e-4 * density.sweep.data.n * lengths)

    errors, fractions, boundary = {}, {}, {}
    for name, values in density.joint.report(nudged).items():
        slopes, support = stencil.derivatives(values).T, density.joint.quantities[name].support
        loadings, inside = (slopes @ directions) ** 2, ((slopes @ basis) ** 2).sum(axis=1)
        variance = loadings[:, ~flat] @ (1 / shares[~flat])
        unknown = loadings[:, flat].sum(axis=1) > 1e-4 * loadings.sum(axis=1)
        unknown |= ((slopes @ blind) ** 2).sum(axis=1) > 1e-6 * inside
        if name in density.joint.derived or support.mixes:
            # It is on the edge if nothing moves it but entries that are.
            stuck = inside < 1e-6 * ((slopes * stencil.steps) ** 2).sum(axis=1)
        else:
            stuck = support.publish(edge[name]).astype(bool).ravel()
        variance = np.where(unknown | stuck | isinstance(support, Count), np.nan, variance)
        fraction = np.clip(1 - loadings.sum(axis=1) / variance, 0, 1)
        errors[name], fractions[name], boundary[name] = (
            each.reshape(support.public_shape) for each in (np.sqrt(variance), fraction, stuck)
        )
    redundant = density.joint.redundant
    unidentified = max(int(flat.sum() + (~informed).sum()) - redundant, 0)
    missing = np.clip(1 - shares, 0, 1)[min(redundant, int(flat.sum())) :]
    return Information(errors, boundary, missing, fractions, unidentified)


def _on_edge(density: Density, name: str, statistics: Any, points: Beliefs) -> Array:
    """Entries at a ceiling, or so near a limit that next to no event rests on them."""
    block, value = density.blocks[name], points[name].mean
    near = block.support.margin(value, block.unit) * density.sweep.data.n < _EDGE_ROWS
    if name not in density.slots or not near.any():
        return np.zeros_like(near)
    low, high = block.support.limits
    gap = np.where(value - low < high - value, value - low, value - high) * near
    # With c events, the likelihood's slope is c / gap and a constant, so doubling the gap reveals
    # c. That of Q would count every row as an event for a variance of 0.
    moved = points | {name: Point(value + gap)}
    slopes = [
        density.joint.gradient(name, statistics, points),
        density.joint.gradient(name, density.ascent.e_step(moved).statistics, moved),
    ]
    events = np.abs(2 * gap * (slopes[0] - slopes[1]))
    return near & ~((events > _EDGE_EVENTS) & (np.abs(gap) < 0.5 * block.unit))


def _interior_basis(density: Density, stencil: Stencil, nudged: Beliefs, edge: Parameters) -> Array:
    """(size, free) directions in u, of natural length, along which no edge entry moves."""
    held = [
        density.blocks[name].support.edge_coordinates(nudged[name].mean)[:, flags[0]]
        for name, flags in edge.items()
        if flags.any()
    ]
    if not held:
        return np.diag(stencil.steps)
    steps = stencil.steps[:, None]
    axes, sizes, _ = np.linalg.svd(stencil.derivatives(np.concatenate(held, axis=1)) * steps)
    return steps * axes[:, int((sizes > 1e-3).sum()) :]
