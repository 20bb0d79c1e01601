"""q′, the average of q over the relabellings that leave the posterior unchanged.

KL(q ‖ q′) is what a bound loses by sitting on one of the posterior's copies. It is ln k! only if
the components are distinct; empty or overlapping ones are worth less, down to nothing.
"""

import math

import numpy as np
from scipy.special import logsumexp, softmax

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.symmetry import component_traits, every_order, log_relabellings
from emvb.bounds.posteriors import Approximation
from emvb.inference.density import Density
from emvb.priors import Beliefs
from emvb.priors.block import batch_size, permuted

#: Up to this many relabellings are listed. Beyond, `_SAMPLED` are drawn for each θ.
MOST_LISTED = 120
_SAMPLED = 32


def is_listed(classes: list[Array]) -> bool:
    return log_relabellings(classes) < math.log(MOST_LISTED + 0.5)


def symmetrising_work(density: Density) -> float:
    """Roughly the nanoseconds that `log_symmetrised` takes for each point."""
    classes = density.joint.classes
    terms = math.exp(log_relabellings(classes)) if is_listed(classes) else _SAMPLED
    return terms * density.size * (100 + density.size / 20)


def log_symmetrised(
    q: Approximation, density: Density, points: Beliefs, rng: Rng, *, from_q: bool = True
) -> Array:
    """ln q′(θ) at each point.

    When relabellings are sampled and θ came from q, its own labelling joins the sample. That makes
    1/q′ unbiased, so every lower bound that is built on it remains one.
    """
    classes, count = density.joint.classes, batch_size(points)

    def relabelled(orders: Array) -> Array:
        heights = q.log_density(permuted(density.blocks, points, orders))
        return np.nan_to_num(heights, nan=-np.inf, neginf=-np.inf)

    if is_listed(classes):
        terms = [relabelled(np.tile(order, (count, 1))) for order in every_order(classes)]
        return logsumexp(terms, axis=0) - math.log(len(terms))
    affinity, turn = _affinities(q, density, points, rng)
    terms = []
    for attempt in range(_SAMPLED):
        orders, log_chance = _deal(affinity, turn, classes, None if from_q and not attempt else rng)
        terms.append(relabelled(orders) - log_chance)
    return logsumexp(terms, axis=0) - math.log(_SAMPLED) - log_relabellings(classes)


def log_other_copies(density: Density, points: Beliefs) -> float:
    """ln q − ln q′ for a model's other finite symmetries, such as signs, given draws from q.

    If q keeps to one copy, that is ln of their number. If it strays, none is counted.
    """
    joint, u = density.joint, density.locate(points)
    if not joint.log_copies or joint.redundant:
        return 0.0
    folded = density.locate(joint.nearest(points, density.points(u.mean(axis=0)[None])))
    return joint.log_copies * (np.isclose(folded, u, 1e-6, 1e-6).all(axis=1).mean() > 0.999)


def _affinities(
    q: Approximation, density: Density, points: Beliefs, rng: Rng
) -> tuple[Array, Array]:
    """(points, k, k) roughly ln q_i(θ_j), from a t for each of q's components; tightest first."""
    typical = component_traits(density, density.locate(q.sample(1000, rng)))
    low, centre, high = np.quantile(typical, [0.16, 0.5, 0.84], axis=0)
    scale, own = (high - low) / 2 + 1e-12, component_traits(density, density.locate(points))
    rows = [
        -3 * np.log1p(((own - c) / s) ** 2 / 5).sum(axis=2)
        for c, s in zip(centre, scale, strict=True)
    ]
    affinity = np.stack(rows, axis=1)
    # Sinkhorn's scaling, so that no θ_j is sought after merely for being typical of every q_i.
    for axis in (1, 2) * 4:
        affinity -= logsumexp(affinity, axis=axis, keepdims=True)
    return affinity, np.argsort(np.log(scale).sum(axis=1))


def _deal(
    affinity: Array, turn: Array, classes: list[Array], rng: Rng | None
) -> tuple[Array, Array]:
    """Let each of q's components in turn pick one of θ's, and return the log chance of the picks.

    Without `rng`, each picks its namesake.
    """
    count, k, _ = affinity.shape
    everyone, allowed = np.arange(count), np.zeros((k, k), dtype=bool)
    for members in classes:
        allowed[members[:, None], members] = True
    orders, log_chance = np.empty((count, k), dtype=np.intp), np.zeros(count)
    free = np.ones((count, k), dtype=bool)
    for i in turn:
        odds = np.where(free & allowed[i], np.maximum(affinity[:, i], -600), -np.inf)
        orders[:, i] = i if rng is None else (odds + rng.gumbel(size=odds.shape)).argmax(axis=1)
        log_chance += np.log(softmax(odds, axis=1)[everyone, orders[:, i]])
        free[everyone, orders[:, i]] = False
    return orders, log_chance
