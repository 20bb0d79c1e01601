"""Matching the components of different draws, or of different fits, by the rows that they claim."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from emvb.arrays import Array
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.priors.block import batch_size, take

_ROWS = 500


def witness(sweep: Sweep) -> Sweep:
    """A sweep over enough of the rows to tell components apart."""
    data = sweep.data
    if len(data) > 2 * _ROWS:
        data = sweep.joint.subsample(data, _ROWS, np.random.default_rng(0))
    return Sweep(sweep.joint, data, sweep.threads)


def best_orders(claims: Array, reference: Array, classes: list[Array]) -> Array:
    """(batch, k) the order of each member's components that overlaps most with the reference's.

    `claims` is (batch, k, rows) and `reference` (k, rows); labels move only within `classes`.
    """
    overlaps = reference @ claims.mT
    orders = np.empty(claims.shape[:2], dtype=np.intp)
    for members in classes:
        for order, overlap in zip(orders, overlaps[:, members[:, None], members], strict=True):
            order[members] = members[linear_sum_assignment(overlap, maximize=True)[1]]
    return orders


def align_draws(sweep: Sweep, draws: Beliefs, pivot: Beliefs, classes: list[Array]) -> Array:
    """(draws, k) orders that undo label switching, after Stephens (2000)."""
    small = witness(sweep)
    reference, members = small.marginals(pivot)[0], np.arange(batch_size(draws))

    def match(piece: Array) -> tuple[Array, Array]:
        claims = np.nan_to_num(small.marginals(take(draws, piece)))
        orders = best_orders(claims, reference, classes)
        return orders, np.take_along_axis(claims, orders[..., None], 1).sum(axis=0, keepdims=True)

    for _ in range(3):
        orders, sums = small.in_pieces(match, members)
        reference = sums.sum(axis=0) / len(members)
    return orders


def matching_order(sweep: Sweep, point: Beliefs, reference: Beliefs, classes: list[Array]) -> Array:
    """(1, k) the order of a point's components that matches another point's."""
    rows = witness(sweep)
    own, target = (np.nan_to_num(rows.marginals(beliefs)) for beliefs in (point, reference))
    return best_orders(own, target[0] / rows.data.frequencies(), classes)
