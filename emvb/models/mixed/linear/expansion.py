"""Parameter-expanded EM (Liu, Rubin and Wu, 1998) for the covariance of Gaussian effects.

With b = L u, the M-step finds the covariance of u and moves L too, by regressing y on z ⊗ u. Plain
EM needs about 1/ε steps to bring a variance within ε of 0, and this needs ln(1/ε).
"""

from collections.abc import Mapping

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import invert
from emvb.priors import Beliefs, Point


def expand(
    sets: Mapping[str, slice],
    points: Beliefs,
    count: float,
    excess: Array,
    curvature: Array,
    unit: float,
) -> Beliefs:
    """The next covariance of each set of effects in one grouping.

    Args:
        sets: The blocks to learn, and their columns of z.
        count: The number of groups.
        excess: (batch, q, q) Σ (E u uᵀ − I). By Stein's identity, Q's slope in L is L⁻ᵀ excess.
        curvature: (batch, q, q, q, q) minus Q's Hessian in L: Σ zᵀz ⊗ E u uᵀ / residual variance.
        unit: A typical residual variance.
    """
    batch, q, _ = excess.shape
    slope, free = np.zeros((batch, q, q)), np.zeros((q, q), dtype=bool)
    for name, part in sets.items():
        slope[:, part, part] = points[name].whitened[0][:, 0, 0].mT @ excess[:, part, part]
        free[part, part] = True
    curvature = curvature.reshape(batch, q * q, q * q)
    if not free.all():
        curvature = np.where(np.outer(free, free), curvature, np.eye(q * q))
    step = (invert(curvature) @ slope.reshape(batch, -1, 1)).reshape(batch, q, q)
    updated = {}
    for name, part in sets.items():
        old, identity = points[name], np.eye(part.stop - part.start)
        root = (old.mean @ old.whitened[0].mT)[:, 0, 0] + step[:, part, part]
        covariance = root @ (identity + excess[:, part, part] / count) @ root.mT
        # This keeps a singular covariance just inside the range that can be factorised.
        floor = (1e-13 * covariance + 1e-16 * unit) * identity
        updated[name] = Point(((covariance + covariance.mT) / 2 + floor)[:, None, None])
    return updated
