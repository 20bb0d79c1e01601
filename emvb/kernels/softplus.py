"""E ln(1 + e^η) for η of mean μ and variance v, and two upper bounds on it.

A binomial row's log-density is y η − n ln(1 + e^η), so this is all that a Gaussian q needs. At any
(μ, v), `gaussian` ≤ `jaakkola_jordan` ≤ `bohning`, and the bounds hold for any distribution of η.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import (
    LANES,
    exp,
    helper,
    if_greater,
    kernel,
    load,
    log,
    padded,
    splat,
    store,
)

# The trapezoid rule's step, in sds of η and in logits, and its reach in sds. Each errs by 1e-10.
_STEP_IN_SDS, _STEP_IN_LOGITS, _REACH = 0.85, 0.72, 6.75
_FINEST_STEP = 2e-3


class Expansion(NamedTuple):
    """A function A(μ, v), with its first and second derivatives."""

    value: Array
    by_mean: Array
    by_variance: Array
    by_mean_twice: Array
    by_both: Array
    by_variance_twice: Array


type Bound = Callable[[Array, Array], Expansion]


@helper
def logistic(eta: Any) -> tuple[Any, Any, Any]:
    """ln(1 + e^η), p = 1 / (1 + e^−η) and p (1 − p), in each lane."""
    small = exp(if_greater(eta, 0.0, 0.0 - eta, eta))
    large = 1.0 / (1.0 + small)
    value = if_greater(eta, 0.0, eta, 0.0) + log(1.0 + small)
    return value, if_greater(eta, 0.0, large, small * large), small * large * large


@kernel
def _softplus(eta: Array) -> Array:
    """For at least `LANES` values. The last run of lanes may overlap the one before it."""
    out = np.empty((3, len(eta)))
    for start in range(0, len(eta), LANES):
        t = min(start, len(eta) - LANES)
        value, chance, spread = logistic(load(eta, (t,)))
        store(out, (0, t), value)
        store(out, (1, t), chance)
        store(out, (2, t), spread)
    return out


def softplus(eta: Array) -> Array:
    """(3, ...): ln(1 + e^η) and its first two derivatives, p and p (1 − p)."""
    flat = padded(eta.ravel()) if eta.size < LANES else eta.ravel()
    return _softplus(flat)[:, : eta.size].reshape(3, *eta.shape)


@kernel
def _average(means: Array, sds: Array) -> Array:
    """(5, rows): the expectations of ln(1 + e^η) and of its first four derivatives."""
    out = np.empty((5, len(means)))
    for t in range(0, len(means), LANES):
        step = _STEP_IN_SDS
        for lane in range(LANES):
            if sds[t + lane] * step > _STEP_IN_LOGITS:
                step = max(_STEP_IN_LOGITS / sds[t + lane], _FINEST_STEP)
        mean, sd, reach, mass = load(means, (t,)), load(sds, (t,)), int(_REACH / step), 0.0
        zeroth = first = second = third = fourth = splat(0.0)
        for node in range(-reach, reach + 1):
            weight = math.exp(-0.5 * (node * step) ** 2)
            value, chance, spread = logistic(mean + sd * (node * step))
            mass += weight
            zeroth += weight * value
            first += weight * chance
            second += weight * spread
            third += weight * spread * (1.0 - 2.0 * chance)
            fourth += weight * spread * (1.0 - 6.0 * spread)
        for order, average in enumerate((zeroth, first, second, third, fourth)):
            store(out, (order, t), average * (1 / mass))
    return out


def gaussian(mean: Array, variance: Array) -> Expansion:
    """The expectation itself for Gaussian η. By the heat equation, ∂/∂v = ½ ∂²/∂μ²."""
    averages = _average(padded(mean.ravel()), padded(np.sqrt(variance).ravel()))
    value, first, second, third, fourth = averages[:, : mean.size].reshape(5, *mean.shape)
    return Expansion(value, first, second / 2, second, third / 2, fourth / 4)


def jaakkola_jordan(mean: Array, variance: Array) -> Expansion:
    """μ/2 + ln 2cosh(ξ/2): the parabola in η that touches at ±ξ, for the best ξ² = μ² + v."""
    square = mean**2 + variance + 1e-30
    touch = np.sqrt(square)
    value, _, spread = softplus(touch)
    slope = np.tanh(touch / 2) / (4 * touch)
    bend = np.where(square < 1e-6, -1 / 96, (spread / 2 - slope) / (2 * square))
    twice = (2 * slope * (variance + 1e-30) + spread * mean**2) / square
    return Expansion(
        (mean - touch) / 2 + value, 0.5 + 2 * mean * slope, slope, twice, 2 * mean * bend, bend
    )


def bohning(mean: Array, variance: Array) -> Expansion:
    """ln(1 + e^μ) + v/8: the parabola of curvature ¼ that touches at the best point, μ."""
    value, chance, spread = softplus(mean)
    zero = np.zeros_like(value)
    return Expansion(value + variance / 8, chance, zero + 1 / 8, spread, zero, zero)


@kernel
def _chain_rule(successes: Array, trials: Array, images: Array, at: Array) -> tuple[Array, Array]:
    batch, rows, size = images.shape
    slopes, bends = np.empty((batch, rows, size)), np.empty((batch, rows, size, size))
    for s in range(batch):
        for r in range(rows):
            n = trials[r]
            slopes[s, r, 0], bends[s, r, 0, 0] = successes[r] - n * at[0, s, r], n * at[2, s, r]
            for i in range(1, size):
                rise = 2 * n * images[s, r, i]
                slopes[s, r, i] = -rise * at[1, s, r]
                bends[s, r, 0, i] = bends[s, r, i, 0] = rise * at[3, s, r]
                for j in range(1, size):
                    bends[s, r, i, j] = 2 * rise * images[s, r, j] * at[4, s, r]
                bends[s, r, i, i] += 2 * n * at[1, s, r]
    return slopes, bends


def chain_rule(
    successes: Array, trials: Array, images: Array, at: Expansion
) -> tuple[Array, Array]:
    """The gradient and minus the Hessian of y μ − n A(μ, v) in each row's (batch, rows, size) s,
    where μ = s₀ + a constant, and v = s₁² + s₂² + ... + a constant."""
    return _chain_rule(successes, trials, images, np.array(at[1:]))


#: By the name of the family of q that each one gives, the tightest first.
BOUNDS: dict[str, Bound] = {
    "gaussian": gaussian,
    "jaakkola-jordan": jaakkola_jordan,
    "bohning": bohning,
}
