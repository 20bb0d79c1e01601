"""The M-step of the logistic mixed model: Fisher scoring, with the effects summed out.

EM's own step uses the complete information, and so creeps where the effects hide much of it: near
a variance of 0, in β when groups are large, and along the ridge where β makes up for a variance
when successes are rare. This step keeps the E-step's gradient and uses the observed information.

Each grouping's root L moves to L (I + D), which reaches a singular G in a few steps. With
S = D + Dᵀ and β following, F rises by about ⟨excess, D + D Dᵀ/2⟩ − Σ tr(M S M S)/4. Under VB, F
depends on G only through (E G⁻¹)⁻¹, much as a posterior mode's objective does, so the step serves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, invert, outer
from emvb.models.mixed.basis import eigen
from emvb.models.mixed.effects import FIXED, Varying
from emvb.priors import Beliefs, Block, InverseWishart, Normal, Point, Role

#: A point estimate of an sd stops at this many logits, where the groups' outcomes are all decided.
WIDEST = 30.0
#: It stops at this share of one group's sampling variance too, so that G can still be factorised.
_NARROWEST = 1e-9


def fixed_slope(block: Block, statistics: Any, value: Array) -> Array:
    """The slope of Q + ln prior in β."""
    slope = statistics["pull"] - (statistics["complete"] @ value[..., None])[..., 0]
    return slope + block.prior_gradient(value)


def step(
    blocks: Mapping[str, Block],
    terms: Sequence[Varying],
    statistics: Any,
    beliefs: Beliefs,
    roots: Sequence[Array],
) -> Beliefs:
    """New beliefs about the blocks that are not fixed."""
    block, value, complete = blocks[FIXED], beliefs[FIXED].mean, statistics["complete"]
    # Under separation the information vanishes in one direction, and rounding could turn its sign.
    ridge = 1e-14 * (1 + diagonal(complete).sum(axis=-1))[:, None, None] * np.eye(value.shape[1])
    observed = statistics["observed"] + ridge
    free = invert(observed)
    reach = invert(observed + block.base.precision) if block.role.uses_prior else free
    reach = reach * (block.role is not Role.FIXED)
    alone = reach @ fixed_slope(block, statistics, value)[..., None]

    move, updated = alone, {}
    for g, (term, root) in enumerate(zip(terms, roots, strict=True)):
        sets = {n: part for n, part in term.sets.items() if blocks[n].role is not Role.FIXED}
        if not sets:
            continue
        coupling = statistics["coupling"][g].reshape(*value.shape, -1)
        foreseen = (coupling.mT @ alone).reshape(root.shape)
        excess = statistics["excess"][g] - foreseen - foreseen.mT
        # A prior, or being fixed, keeps β from following all the way.
        stiffness = coupling.mT @ (free - reach) @ coupling
        stiffness += statistics["fisher"][g].swapaxes(2, 3).reshape(stiffness.shape) / 2
        stretch = _stretch(blocks, sets, beliefs, root, excess, stiffness)
        moved = root @ stretch
        stretch *= np.minimum(WIDEST / np.linalg.norm(moved, axis=(1, 2), keepdims=True), 1)
        moved, change = root @ stretch, stretch @ stretch.mT - np.eye(term.q)
        move = move - reach @ (coupling @ change.reshape(len(root), -1, 1))
        for name, part in sets.items():
            updated[name] = _belief(blocks[name], moved[:, part, part], statistics["counts"][g])
    if block.role is Role.FIXED:
        return updated
    size, limit = np.linalg.norm(move, axis=1), 2 + np.linalg.norm(value, axis=1, keepdims=True)
    mean = value + move[..., 0] * limit / np.maximum(size, limit)
    if block.role is Role.POSTERIOR:
        return updated | {FIXED: Normal(mean, block.prior.precision + complete[:, None])}
    return updated | {FIXED: Point(mean)}


def _stretch(
    blocks: Mapping[str, Block],
    sets: Mapping[str, slice],
    beliefs: Beliefs,
    root: Array,
    excess: Array,
    stiffness: Array,
) -> Array:
    """I + D, given the likelihood's information (batch, q², q²) on S."""
    (batch, q, _), moves = root.shape, []
    slope, scale = np.zeros_like(root), np.zeros_like(root)
    for name, part in sets.items():
        block, b, factor = blocks[name], part.stop - part.start, beliefs[name].whitened[0]
        scale[:, part, part] = (factor @ block.base.scale @ factor.mT)[:, 0, 0]
        power = block.base.degrees_of_freedom.item() + (b + 1) * (block.role is not Role.POSTERIOR)
        slope[:, part, part] = excess[:, part, part] + scale[:, part, part] - power * np.eye(b)
        moves.append(_moves(root[:, part, part], part, q))
    basis = np.concatenate(moves, axis=1)
    # Where the second-order term is convex, its size stands in for it, and the sd at most doubles.
    sizes, axes = eigen(slope)
    bend, both = (axes * np.abs(sizes)[:, None]) @ axes.mT, basis + basis.mT

    def flat(matrices: Array) -> Array:
        return matrices.reshape(batch, -1, q * q)

    bent = flat(both) @ stiffness + flat(scale[:, None] @ both) / 2
    curvature = bent @ flat(both).mT + flat(bend[:, None] @ basis) @ flat(basis).mT
    lengths = invert(curvature + 1e-14 * np.eye(basis.shape[1])) @ (flat(basis) @ flat(slope).mT)
    return np.eye(q) + (lengths.mT @ flat(basis)).reshape(root.shape)


def _moves(root: Array, part: slice, q: int) -> Array:
    """(batch, moves, q, q) a basis for D: triangular in G's axes, so the widest can turn freely."""
    axes, order = np.zeros((len(root), root.shape[1], q)), np.arange(root.shape[1])
    axes[..., part] = eigen(root.mT @ root)[1].mT
    narrower, wider = np.nonzero(order[:, None] <= order)
    return outer(axes[:, narrower], axes[:, wider])


def _belief(block: Block, root: Array, count: float) -> InverseWishart | Point:
    covariance = (root @ root.mT)[:, None, None]
    if block.role is Role.POSTERIOR:
        freedom = np.full(covariance.shape[:3], block.prior.degrees_of_freedom + count)
        return InverseWishart(freedom, freedom[..., None, None] * covariance)
    total = diagonal(covariance).sum(axis=-1)[..., None, None]
    floor = _NARROWEST * block.support.resolution + 1e-12 * total  # type: ignore[attr-defined]
    return Point(covariance + floor * np.eye(root.shape[1]))
