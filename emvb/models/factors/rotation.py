"""W R fits as well as W for any orthogonal R. These are the conventions that choose one."""

import numpy as np

from emvb.arrays import Array


def signs(standardised: Array) -> Array:
    """(..., k) ±1, to make each factor's cubed loadings (..., d, k) add to a positive number.

    Earlier columns count for more, so that a contrast between equals is not a tie.
    """
    emphasis = np.linspace(2, 1, standardised.shape[-2])
    return np.where(emphasis @ standardised**3 < 0, -1.0, 1.0)


def standard_rotation(loadings: Array, noise: Array, sd: Array) -> Array:
    """A batch of nearby loadings (batch, d, k), each rotated to be near their average.

    In that average, and so in a batch of one, Wᵀ Ψ⁻¹ W is diagonal and decreasing. If each draw
    were put in this form alone, factors of like strength would swap places and blur together.

    Args:
        noise: (batch, d or 1) the diagonal of Ψ.
        sd: (d, 1) the columns' scales.
    """
    standardised = np.nan_to_num(loadings / sd, posinf=0, neginf=0)
    target = standardised[0]
    for _ in range(3 if len(loadings) > 1 else 0):
        left, _, right = np.linalg.svd(standardised.mT @ target)
        standardised = standardised @ left @ right
        target = standardised.mean(axis=0)
    whitened = np.nan_to_num(target * sd / np.sqrt(noise.mean(axis=0))[:, None], posinf=0, neginf=0)
    axes = np.linalg.svd(whitened, full_matrices=False).Vh.T
    return standardised @ (axes * signs(target @ axes)) * sd
