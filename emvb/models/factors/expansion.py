"""Steps that go further than the M-step, where EM is slowest.

EM is slow to trade the scale, rotation and origin of z against those of the loadings, since each
half step holds one of the two. Parameter expansion (Liu, Rubin and Wu, 1998; for VB, Luttinen and
Ilin, 2010) moves both at once, to the best such change, and so can only raise F.
"""

from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, invert, whiten
from emvb.models.factors.scores import Sums
from emvb.priors import Normal, Point
from emvb.priors.relevance import NormalRows, Relevance

#: A noise variance is taken as 0 at this share of its column's variance given all the others.
HEYWOOD = 1e-7


def recentred(sums: Sums, mean: Any, loadings: Any, tau: Array, base: Normal) -> tuple[Any, Array]:
    """The mean, and Σ E[z zᵀ], after the best move z → z − b and mean → mean + loadings b.

    `tau` is (batch, d) E[1/ψ], and `base` is the mean's prior, or a flat one.
    """
    w, n, first = loadings.mean, sums.total[:, :1, :1], sums.total[:, 1:, 0]
    curvature = n * np.eye(w.shape[2]) + w.mT @ (base.precision[..., 0] * w)
    slope = first + np.vecmat(base.gradient(mean.mean), w)
    if isinstance(loadings, Normal):
        doubt = tau[..., None, None] * loadings.covariance[:, :, 0]
        curvature += (sums.count[..., None, None] * doubt).sum(axis=1)
        slope += np.matvec(doubt, sums.second[..., 1:, 0]).sum(axis=1)
    b = np.matvec(invert(curvature), slope)
    half = b[:, :, None] * (first[:, None] - n / 2 * b[:, None])
    moved = type(mean)(**mean.arrays | {"mean": mean.mean + np.matvec(w, b)})
    return moved, sums.total[:, 1:, 1:] - half - half.mT


def rotated(sums: Sums, second: Array, loadings: Any, prior: Relevance | None) -> Any:
    """The loadings after the best move z → R⁻¹ z and W → W R, where `second` is Σ E[z zᵀ].

    With no prior, R whitens z. With one, it also makes the loadings' columns orthogonal, and then
    each column's scale solves a quadratic. A factorised q allows only a change of scale.
    """
    w, n, (d, k) = loadings.mean, sums.total[:, :1, 0], loadings.mean.shape[1:]
    allowed = np.eye(k) if sums.factorised else 1.0
    whitening, _ = whiten(second * allowed)
    root = second * allowed @ whitening.mT
    if prior is None:
        return Point(w @ root / np.sqrt(n[..., None]))

    gram, is_posterior = w.mT @ (w / prior.unit), isinstance(loadings, Normal)
    if is_posterior:
        gram += (loadings.covariance[:, :, 0] / prior.unit[..., None]).sum(axis=1)
    sizes, axes = np.linalg.eigh(
        np.nan_to_num(root.mT @ (gram * allowed) @ root, posinf=0, neginf=0)
    )
    # The largest first and no needless change of sign, so that steps can be extrapolated.
    sizes, axes = np.maximum(sizes[:, ::-1], 0), axes[..., ::-1]
    axes = axes * np.where(diagonal(root @ axes) < 0, -1, 1)[:, None]
    rows = n - d * is_posterior
    square, linear = sizes * (rows + d + 2 * prior.shape) / 2, rows * prior.rate - sizes / 2
    stable = np.abs(linear) + np.sqrt(linear**2 + 4 * square * prior.rate)
    scales = np.sqrt(np.where(linear > 0, 2 * prior.rate / stable, stable / (2 * square)))[:, None]
    mean = w @ root @ axes * scales
    if not is_posterior:
        return Point(mean)
    inverse = (whitening.mT @ axes / scales)[:, None, None]
    return NormalRows(mean, inverse.mT @ loadings.precision @ inverse)


def noise_boost(sums: Sums, old: Array, new: Array, rows: Array) -> Array:
    """MacKay's update of the noise variances, as a multiple of EM's from `old` to `new`.

    EM divides Σ E[e]² + Σ Var(e) by the `rows`, and nears a variance of 0 only as 1 / iterations.
    MacKay divides Σ E[e]² by the rows less those that z has used up, and nears it geometrically.
    """
    unexplained = 1 - sums.hidden.reshape(*old.shape, -1).sum(axis=-1) / (rows * old)
    ratio = np.clip(1 + (new / old - 1) / unexplained, 1e-2, 1e2)
    ratio = np.maximum(ratio, np.minimum(HEYWOOD / unexplained, 1))
    return np.where(unexplained > HEYWOOD / 30, ratio * old / new, 1)


def settled_precisions(loadings: NormalRows, precisions: Array, prior: Relevance) -> Array:
    """MacKay's update of the E[α] that gave these loadings. It cannot lower F.

    VB's own update takes thousands of steps to switch a column off, and this takes a few.
    """
    determined = (1 - precisions[:, None] * loadings.variance / prior.unit).sum(axis=1)
    squares = (loadings.mean**2 / prior.unit).sum(axis=1)
    return (determined + 2 * prior.shape) / (squares + 2 * prior.rate)
