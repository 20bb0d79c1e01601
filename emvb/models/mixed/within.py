"""Regression within groups, as if every group's effects were free parameters.

If its β is far from that of a regression that ignores the groups, the likelihood may have a maximum
near each: one with a large variance between groups, and one with a small.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.data.design import Matrices
from emvb.kernels.effects import Equations
from emvb.models.mixed.base import numbered

#: A column of z that has this share of its length left within a group adds no direction there.
_SPENT = 1e-10


class Within(NamedTuple):
    """A regression of residuals r on what the groups leave of x.

    Attributes:
        step: (p,) the shortest coefficients that fit best.
        rank: How many directions of x vary within groups.
        explained, left: The sums of squares that the step does and does not account for.
    """

    step: Array
    rank: int
    explained: float
    left: float

    @classmethod
    def of(cls, roots: Sequence[Array], n: float) -> "Within":
        """From each part's root of [x r] within groups, for orthonormal x in n rows."""
        root = np.vstack(roots)
        axes, sizes, turn = np.linalg.svd(root[:, :-1], full_matrices=False)
        kept = sizes**2 > 1e-12 * n
        along = root[:, -1] @ axes[:, kept]
        left = root[:, -1] - axes[:, kept] @ along
        return cls(along / sizes[kept] @ turn[kept], len(along), along @ along, left @ left)


def absorb(rows: Matrices, residuals: Array, weights: Array) -> tuple[Array, list[Equations]]:
    """A root of [x r] once each grouping in turn has taken its share, and those shares."""
    scale, taken = np.sqrt(weights), []
    left = np.concatenate([rows.x.T, [residuals]]) * scale
    for z, codes in zip(rows.z, rows.groups, strict=True):
        _, equations, left = project(z.T * scale, left, numbered(codes))
        taken.append(equations)
    return np.linalg.qr(left.T, mode="r"), taken


def project(z: Array, dense: Array, codes: Array) -> tuple[Array, Equations, Array]:
    """Gram-Schmidt within each group: z = Q R, and dense = Q B + what is left.

    From z (q, rows) and dense (c, rows): Q (q, rows), each group's R and B, and the remainder
    (c, rows). Q has zeros where a group's z has no further direction.
    """
    q, count = len(z), int(codes.max()) + 1
    work, parts = np.concatenate([z, dense]), np.zeros((count, q, q + len(dense)))
    for a in range(q):
        length = np.sqrt(np.bincount(codes, work[a] ** 2))
        is_new = length > _SPENT * np.linalg.norm(parts[:, :a, a], axis=1)
        parts[:, a, a] = length * is_new
        work[a] *= np.divide(1, length, out=np.zeros(count), where=is_new)[codes]
        for j in range(a + 1, len(work)):
            parts[:, a, j] = share = np.bincount(codes, work[a] * work[j])
            work[j] -= share[codes] * work[a]
    roots, values, c = parts[:, :, :q].copy(), parts[:, :, q:].mT.copy().reshape(-1, q), len(dense)
    equations = Equations(roots, np.arange(count + 1) * c, np.arange(count * c) % c, values)
    return work[:q], equations, work[q:]
