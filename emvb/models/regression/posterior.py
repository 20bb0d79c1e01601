"""The E-step: w | y ~ N(m, Σ), with Σ⁻¹ = β ΦᵀΦ + diag(α) and m = β Σ Φᵀ y.

Under VB, α and β are expectations. Shapes: α is (batch, 1) if shared and otherwise (batch, p), β is
(batch,), and the target y is (batch, m) in the rows of a `Summary`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import whiten
from emvb.models.regression.basis import Summary
from emvb.priors import Moments


class Posterior(NamedTuple):
    """The first three are shaped like α, and are sums over the weights that share a precision.

    Attributes:
        squares, variances: m² and Σ_jj.
        determined: γ = 1 − α Σ_jj, the share of a weight's precision that comes from the data.
        log_det: (batch,) ln |Σ⁻¹| − ln |diag(α)|.
        errors: (batch, m) y − Φ m.
        moments: Computes m and Σ in full.
    """

    squares: Array
    variances: Array
    determined: Array
    log_det: Array
    errors: Array
    moments: Callable[[], Moments]


def given_shared(summary: Summary, target: Array, alpha: Array, beta: Array) -> Posterior:
    """Along the singular axes of Φ, Σ is diagonal for every α and β."""
    left, sizes, right = summary.axes
    p, ratios = len(right), beta[:, None] * sizes**2 / alpha
    shares = ratios / (1 + ratios)
    fitted = shares * (target @ left)
    means = fitted / sizes

    def moments() -> Moments:
        if len(sizes) == p:
            covariance = right / (alpha * (1 + ratios))[:, None] @ right.T
        else:
            removed = right * np.sqrt(shares / alpha)[:, None]
            covariance = removed @ removed.mT
            np.negative(covariance, out=covariance)[:, *np.diag_indices(p)] += 1 / alpha
        return Moments((means @ right.T)[:, None], covariance[:, None])

    return Posterior(
        squares=np.vecdot(means, means)[:, None],
        variances=((1 / (1 + ratios)).sum(axis=1, keepdims=True) + p - len(sizes)) / alpha,
        determined=shares.sum(axis=1, keepdims=True),
        log_det=np.log1p(ratios).sum(axis=1),
        errors=target - fitted @ left.T,
        moments=moments,
    )


def given_each(
    summary: Summary, target: Array, alpha: Array, beta: Array, pruned: Array
) -> Posterior:
    """Weights that are `pruned` in every member of the batch are 0, and cost nothing."""
    used = np.flatnonzero(~pruned.all(axis=0)) if not pruned.all() else np.arange(1)
    features, own = summary.features[:, used], alpha[:, used]
    precision = beta[:, None, None] * summary.gram[used[:, None], used]
    precision[:, *np.diag_indices(len(used))] += own
    root, log_det = whiten(precision)
    mean, variances = np.zeros_like(alpha), 1 / alpha
    mean[:, used] = np.vecmat(np.matvec(root, beta[:, None] * (target @ features)), root)
    variances[:, used] = np.vecdot(root.mT, root.mT)
    mean[pruned] = 0

    def moments() -> Moments:
        covariance = np.zeros((*alpha.shape, alpha.shape[1]))
        covariance[:, used[:, None], used] = root.mT @ root
        covariance[pruned] = covariance.mT[pruned] = 0
        return Moments(mean[:, None], covariance[:, None])

    return Posterior(
        squares=mean**2,
        variances=variances,
        determined=np.where(pruned, 0, np.maximum(1 - alpha * variances, 0)),
        log_det=log_det - np.log(own).sum(axis=1),
        errors=target - mean[:, used] @ features.T,
        moments=moments,
    )
