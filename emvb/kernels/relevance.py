"""Coordinate ascent on the evidence of a regression with one precision for each weight.

Write weight j's precision as λ_j β, where β is the noise precision. With the other weights
integrated out, let s and q be what is left of φ_jᵀφ_j and of φ_jᵀy. The evidence depends on λ_j by

    ½ [β q² / (λ_j + s) − ln(1 + s / λ_j)],

which is greatest at λ_j = s / (t − 1) if t = β q² / s exceeds 1, and otherwise at λ_j = ∞, where
the weight is pruned (Tipping and Faul, 2003).

s and q are read from the Gram matrix of [Φ y], with λ added to its diagonal, swept on the weights
in use. A change of one λ_j is a rank-one update of it, and only the rows in use are kept.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import helper, kernel

#: Less than this share of a sum of squares is lost in the rounding of the updates.
_RESOLVED = 1e-11
_NEGLIGIBLE_GAIN = 1e-11


class _Swept(NamedTuple):
    """The swept matrix M, whose last index is the response's.

    Attributes:
        rows: (p, p + 1) right only where in use. There M_jj is −Var(w_j) β and M_jy is E[w_j].
        diagonal, response: (p + 1,) M_jj and M_jy, right only where not in use.
        ratios: (p,) λ.
        row: (p + 1,) scratch space.
    """

    rows: Array
    diagonal: Array
    response: Array
    ratios: Array
    row: Array


@helper
def _leftovers(swept: _Swept, j: int) -> tuple[float, float]:
    """s and q."""
    if swept.ratios[j] == np.inf:
        return swept.diagonal[j], swept.response[j]
    total = -1 / swept.rows[j, j]
    return total - swept.ratios[j], swept.rows[j, -1] * total


@kernel
def _change(swept: _Swept, gram: Array, j: int, ratio: float) -> float:
    """Set λ_j, and return the change in ln |I + Φ diag(1 / λ) Φᵀ|."""
    rows, diagonal, response, ratios, row = swept
    p, old = len(ratios), ratios[j]
    s, q = _leftovers(swept, j)
    # Row j as it is, or would be, with weight j out of use.
    if old < np.inf:
        for c in range(p + 1):
            row[c] = rows[j, c] * (s + old)
    else:
        for c in range(p + 1):
            row[c] = gram[j, c]
        for i in range(p):
            if ratios[i] < np.inf:
                multiple = gram[j, i]
                for c in range(p + 1):
                    row[c] -= multiple * rows[i, c]
        for i in range(p):
            if ratios[i] < np.inf:
                row[i] = rows[i, j]
    variance = 1 / (s + ratio)
    step = variance - 1 / (s + old)
    for i in range(p):
        if ratios[i] < np.inf and i != j:
            multiple = step * row[i]
            for c in range(p + 1):
                rows[i, c] -= multiple * row[c]
            rows[i, j] = row[i] * (variance if ratio < np.inf else 1.0)
    for c in range(p + 1):
        diagonal[c] -= step * row[c] * row[c]
        response[c] -= step * row[c] * row[p]
        rows[j, c] = variance * row[c]
    rows[j, j], diagonal[j], response[j], ratios[j] = -variance, s, q, ratio
    return np.log1p(s / ratio) - np.log1p(s / old)


@helper
def _best_change(swept: _Swept, gram: Array, noise: float, price: float) -> tuple[int, float]:
    """The weight, or −1, whose best λ gains the most, and that λ."""
    chosen, chosen_ratio, most = -1, np.inf, 2 * _NEGLIGIBLE_GAIN
    for j in range(len(swept.ratios)):
        s, q = _leftovers(swept, j)
        old, t = swept.ratios[j], noise * q * q / s
        if not s > _RESOLVED * gram[j, j]:
            continue
        gain = t - 1 - np.log(t) - 2 * price if t > 1 else 0.0
        ratio = s / (t - 1) if gain > 0 else np.inf
        gain = max(gain, 0.0)
        if old < np.inf:
            gain -= t * s / (old + s) - np.log1p(s / old) - 2 * price
        # Pruning is always worth a step: it is what the user reads.
        if gain > most or (chosen < 0 and old < ratio == np.inf):
            chosen, chosen_ratio, most = j, ratio, max(gain, most)
    return chosen, chosen_ratio


@kernel
def select_weights(
    gram: Array, start: Array, n: float, noise: float, price: float, steps: int
) -> tuple[Array, float, float]:
    """Make the best change of one λ, up to `steps` times.

    Args:
        gram: (p + 1, p + 1) the products of [Φ y].
        start: (p,) λ, with ∞ for a pruned weight.
        noise: β, or NaN to keep it at its best value.
        price: Nats charged for each weight in use.

    Returns:
        λ, β, and ln p(y) + (n / 2) ln 2π less the charges. That is −∞ if the fit became exact.
    """
    p = len(start)
    swept = _Swept(
        np.empty((p, p + 1)), np.empty(p + 1), np.empty(p + 1), np.full(p, np.inf), np.empty(p + 1)
    )
    for j in range(p + 1):
        swept.diagonal[j], swept.response[j] = gram[j, j], gram[j, p]
    log_det = 0.0
    for j in range(p):
        if start[j] < np.inf:
            log_det += _change(swept, gram, j, start[j])
    beta, misfit = noise, swept.diagonal[p]
    for step in range(steps + 1):
        misfit = swept.diagonal[p]
        if not misfit > _RESOLVED * gram[p, p]:
            return swept.ratios, n / (_RESOLVED * gram[p, p]) if noise != noise else noise, -np.inf
        beta = n / misfit if noise != noise else noise
        j, ratio = _best_change(swept, gram, beta, price)
        if j < 0 or step == steps:
            break
        log_det += _change(swept, gram, j, ratio)
    value = (n * np.log(beta) - beta * misfit - log_det) / 2
    for j in range(p):
        value -= price * (swept.ratios[j] < np.inf)
    return swept.ratios, beta, value
