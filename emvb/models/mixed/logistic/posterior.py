"""VB's local step: q(u | β) = N(m − B (β − E β), V), so that β and the effects stay correlated.

If they were independent, q(β) would be as narrow as if the effects were known. Given the rows'
precisions W, the best B is (I + Zᵀ W Z)⁻¹ Zᵀ W x whatever q(β) is, and a row then feels β's
uncertainty only through x − Z B.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal
from emvb.kernels.softplus import Bound
from emvb.models.logit import variational
from emvb.models.logit.predictor import Inferred, Predictor, System, spread
from emvb.models.mixed.logistic.rows import Counts
from emvb.priors import Moments

#: B and q take turns until W changes by no more than this share. W barely depends on B.
_SETTLED, _MOST_ROUNDS = 1e-6, 20


def maximise(
    bound: Bound,
    predictor: Predictor,
    rows: Counts,
    frequencies: Array,
    covariance: Array,
    memory: Array,
) -> tuple[Inferred, Array]:
    """q(u) under a β of this (batch, p, p) covariance, and the precision that the rows give β.

    `memory` holds q and then W.
    """
    own, weights = memory[:, : -len(rows.x)], memory[:, -len(rows.x) :]
    np.copyto(weights, rows.trials / 4, where=np.isnan(weights))
    for _ in range(_MOST_ROUNDS):
        absorbed = System(predictor.terms, weights).absorb(rows.x)
        left = rows.x - spread(predictor.terms, absorbed)
        noise = np.einsum("brp,brp->br", left @ covariance, left)
        q = variational.maximise(bound, predictor._replace(noise=np.maximum(noise, 0)), own)
        change = np.abs(q.precisions - weights).sum(axis=1)
        weights[:] = q.precisions
        if not (change > _SETTLED * weights.sum(axis=1)).any():
            break

    precision, moments, by_level = (left.mT * (frequencies * weights)[:, None]) @ left, [], []
    for groups, slopes, given, terms in zip(
        rows.groups, absorbed, q.moments, q.by_level, strict=True
    ):
        flat = slopes.reshape(len(slopes), -1, slopes.shape[-1])
        precision += (flat.mT * groups.copies.repeat(slopes.shape[2])) @ flat
        inherited = (flat @ covariance).reshape(slopes.shape) @ slopes.mT
        moments.append(Moments(given.mean, given.covariance + inherited))
        by_level.append(terms - diagonal(inherited).sum(axis=-1) / 2)
    return q._replace(moments=moments, by_level=by_level), precision
