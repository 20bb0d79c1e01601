"""Means and spreads of columns, which merge across parts of the data and lose no digits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array


class Scatter(NamedTuple):
    """Some columns' mean (p,), and a root (m, p) whose Gram matrix is their covariance.

    If only the variances are wanted, the root is one row of sds. A constant column's is exactly 0.
    """

    centre: Array
    root: Array

    @classmethod
    def of(cls, columns: Array, weights: Array, full: bool) -> "Scatter":
        """From (rows, p), with the covariances too if `full`."""
        shares, centred = weights / weights.sum(), columns - columns[0]
        centred -= (shift := shares @ centred)
        if not full:
            return cls(columns[0] + shift, np.sqrt(shares @ np.square(centred, out=centred))[None])
        centred *= np.sqrt(shares)[:, None]
        return cls(columns[0] + shift, np.linalg.qr(centred, mode="r"))

    @classmethod
    def merged(cls, parts: Sequence["Scatter"], weights: Array, full: bool) -> "Scatter":
        if len(parts) == 1:
            return parts[0]
        between = cls.of(np.array([part.centre for part in parts]), weights, full)
        shares = np.sqrt(weights / weights.sum())
        stack = np.vstack([between.root, *(p.root * s for p, s in zip(parts, shares, strict=True))])
        root = np.linalg.qr(stack, mode="r") if full else np.linalg.norm(stack, axis=0)[None]
        return cls(between.centre, root)

    @classmethod
    def unpack(cls, packed: Array) -> "Scatter":
        return cls(packed[0], packed[1:])

    def pack(self) -> Array:
        return np.concatenate([self.centre[None], self.root])

    @property
    def scale(self) -> Array:
        return np.sqrt((self.root * self.root).sum(axis=0))

    def select(self, columns: slice | Array) -> "Scatter":
        return Scatter(self.centre[columns], self.root[:, columns])

    def about_origin(self, has_intercept: bool) -> tuple[Array, Array]:
        """An origin, and a root of the mean products about it.

        The origin is 0, unless the first column is an intercept that lets the others be centred.
        """
        origin = self.centre * has_intercept
        origin[:1] = 0
        return origin, np.concatenate([(self.centre - origin)[None], self.root])

    def independent(self, has_intercept: bool) -> Array:
        """Which columns are not combinations of earlier ones, whatever their units and origin."""
        _, rest = self.about_origin(has_intercept)
        rest /= np.sqrt((rest * rest).sum(axis=0)) + np.finfo(float).tiny
        # With no intercept nothing is centred, so a real difference can be a tiny part of a column.
        return _independent(rest, 1e-7 if has_intercept else 1e-11)


def _independent(columns: Array, tolerance: float) -> Array:
    """Which columns have a part longer than `tolerance` outside the span of those kept before."""
    rows, width = columns.shape
    lengths = np.abs(np.linalg.qr(columns, mode="r").diagonal())
    if width <= rows and (lengths > tolerance).all():
        return np.ones(width, dtype=bool)
    if width == 1 or not rows:
        return np.zeros(width, dtype=bool)
    # A dependent column spoils the QR of those after it, so each half is settled in turn.
    left, right = columns[:, : width // 2], columns[:, width // 2 :]
    kept = _independent(left, tolerance)
    outside = np.linalg.qr(np.hstack([left[:, kept], right]), mode="r")[kept.sum() :, kept.sum() :]
    return np.concatenate([kept, _independent(outside, tolerance)])
