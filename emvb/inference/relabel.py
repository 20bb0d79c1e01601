"""Matching the components of different draws or fits, usually by the rows that they claim."""

import numpy as np

from emvb.arrays import Array
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.priors.block import batch_size, by_component, take

_ROWS = 500


class Matcher:
    """Orders components to agree with a reference point, on enough rows to tell them apart."""

    def __init__(self, sweep: Sweep, reference: Beliefs) -> None:
        self._joint, data = sweep.joint, sweep.data
        if self._joint.has_labels and len(data) > 2 * _ROWS:
            data = data.subsample(self._joint.subsample, _ROWS, np.random.default_rng(0))
        self._rows = Sweep(self._joint, data, sweep.threads) if data is not sweep.data else sweep
        self._weights = data.frequencies() if self._joint.has_labels else 1.0
        self._target = self._claims(reference)[0] / self._weights

    def _claims(self, points: Beliefs) -> Array:
        """(batch, k, anything) what tells components apart: their rows, or else their values."""
        if self._joint.has_labels:
            return np.nan_to_num(self._rows.marginals(points))
        k, blocks = self._joint.k, self._joint.blocks
        own = [
            by_component(block.dims, (points[name].typical - block.guess) / block.unit, k)
            for name, block in blocks.items()
            if name in points
        ]
        return np.nan_to_num(np.concatenate([np.zeros((batch_size(points), k, 1)), *own], axis=2))

    def _best(self, claims: Array) -> Array:
        from scipy.optimize import linear_sum_assignment

        overlaps, orders = self._target @ claims.mT, np.empty(claims.shape[:2], dtype=np.intp)
        for members in self._rows.joint.classes:
            for order, overlap in zip(orders, overlaps[:, members[:, None], members], strict=True):
                order[members] = members[linear_sum_assignment(overlap, maximize=True)[1]]
        return orders

    def orders(self, points: Beliefs) -> Array:
        """(batch, k) the order of each point's components that overlaps most with the reference."""
        return self._best(self._claims(points))

    def align(self, draws: Beliefs) -> Array:
        """Orders that undo label switching, with the draws' own average as the next reference."""
        members = np.arange(batch_size(draws))

        def match(piece: Array) -> tuple[Array, Array]:
            orders = self._best(claims := self._claims(take(draws, piece)))
            return orders, np.take_along_axis(claims, orders[..., None], 1).sum(axis=0)[None]

        for _ in range(3):
            orders, sums = self._rows.in_pieces(match, members)
            self._target = sums.sum(axis=0) / len(members) / self._weights
        return orders
