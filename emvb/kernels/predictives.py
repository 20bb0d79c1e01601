"""How much one more row raises a conjugate block's ln normaliser, for many particles at once.

Particles run along the last axis, padded to whole lanes. See `families.integrals`.
"""

from typing import Any

from emvb.arrays import Array
from emvb.kernels.simd import LANES, helper, kernel, load, log, splat, store


@kernel
def urn_gains(statistics: Array, row: Array, start: Array, levels: int, gains: Array) -> None:
    """Add to `gains` (k, particles) the rise in the ln normalisers of Dirichlet distributions.

    `statistics` (urns × levels, k, particles) are counts, which `row` adds to and which begin at
    `start`, both (urns × levels, k).
    """
    width, k, particles = statistics.shape
    for j in range(k):
        for urn in range(0, width, levels):
            drawn = balls = 0.0
            for level in range(urn, urn + levels):
                drawn, balls = drawn + row[level, j], balls + start[level, j]
            for p in range(0, particles if drawn else 0, LANES):
                gain, counted = load(gains, (j, p)), splat(balls)
                for level in range(urn, urn + levels):
                    count = load(statistics, (level, j, p))
                    counted += count
                    if row[level, j]:
                        gain += _log_rising(count + start[level, j], row[level, j])
                store(gains, (j, p), gain - _log_rising(counted, drawn))


@kernel
def rate_gains(statistics: Array, row: Array, start: Array, gains: Array) -> None:
    """Like `urn_gains` for gamma distributions. Events come first, and then exposures."""
    width, k, particles = statistics.shape
    for j in range(k):
        for c in range(width // 2):
            events, exposure = row[c, j], row[width // 2 + c, j]
            for p in range(0, particles, LANES):
                shape = load(statistics, (c, j, p)) + start[c, j]
                rate = load(statistics, (width // 2 + c, j, p)) + start[width // 2 + c, j]
                fall = shape * log(1 + exposure / rate) + events * log(rate + exposure)
                store(gains, (j, p), load(gains, (j, p)) + _log_rising(shape, events) - fall)


@helper
def _log_gamma(x: Any) -> Any:
    """ln Γ(x) less a constant, by Stirling's series at x + 10, where it is good to 10⁻¹³."""
    product = x
    for i in range(1, 10):
        product *= x + i
    y = x + 10
    r = 1 / (y * y)
    series = 1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r * (1 / 1188))))
    return (y - 0.5) * log(y) - y + series / y - log(product)


@helper
def _log_rising(start: Any, steps: float) -> Any:
    """ln Γ(start + steps) / Γ(start)."""
    return log(start) if steps == 1 else _log_gamma(start + steps) - _log_gamma(start)


@kernel
def student_gains(
    statistics: Array,
    row: Array,
    b: int,
    blur: float,
    freedom: float,
    halves: Array,
    tied: int,
    pooled: int,
    work: Array,
    gains: Array,
) -> None:
    """Add to `gains` (k, particles) the rise in a normal-inverse-Wishart's ln normaliser.

    `statistics` is (groups, terms, k, particles) and `row` (groups, terms, k). The terms are 1, y
    and the lower triangle of y yᵀ, for b columns in which the prior has mean 0 and scale I. A mean
    has prior covariance blur × Σ. Each Σ serves `tied` components and `pooled` groups, and b is 1
    if it serves several groups. halves[i] = ln Γ((freedom + 1 − b + i) / 2).
    `work` is scratch space of shape (b + 1, b + 1, LANES).
    """
    groups, _, k, particles = statistics.shape
    for pool in range(0, groups, pooled):
        seen = 0
        for g in range(pool, pool + pooled):
            seen += int(row[g, 0, 0])
        for first in range(0, k if seen else 0, tied):
            for p in range(0, particles, LANES):
                # The posterior's scale Ψ = I + Σ (Σ y yᵀ − shrink Σ y Σ yᵀ).
                count = splat(0.0)
                for i in range(b):
                    for c in range(i + 1):
                        store(work, (i, c, 0), splat(i == c))
                for g in range(pool, pool + pooled):
                    for j in range(first, first + tied):
                        rows, term = load(statistics, (g, 0, j, p)), b + 1
                        count += rows
                        shrink = blur / (1 + blur * rows)
                        for i in range(b):
                            pull = shrink * load(statistics, (g, 1 + i, j, p))
                            for c in range(i + 1):
                                entry = load(work, (i, c, 0)) + load(statistics, (g, term, j, p))
                                entry -= pull * load(statistics, (g, 1 + c, j, p))
                                store(work, (i, c, 0), entry)
                                term += 1
                # Ψ = L D Lᵀ, with Lᵀ above the diagonal and 1 / D on it.
                log_det = splat(0.0)
                for c in range(b):
                    log_det += log(load(work, (c, c, 0)))
                    inverse = 1 / load(work, (c, c, 0))
                    store(work, (c, c, 0), inverse)
                    for i in range(c + 1, b):
                        multiple = load(work, (i, c, 0)) * inverse
                        store(work, (c, i, 0), multiple)
                        for m in range(c + 1, i + 1):
                            entry = load(work, (i, m, 0)) - multiple * load(work, (m, c, 0))
                            store(work, (i, m, 0), entry)
                store(work, (b, b, 0), count)
                for lane in range(LANES):
                    index = int(work[b, b, lane])
                    work[b, b, lane] = halves[index + seen + b - 1] - halves[index]
                for j in range(first, first + tied):
                    gain, distance = load(work, (b, b, 0)) - seen / 2 * log_det, splat(0.0)
                    for g in range(pool, pool + pooled):
                        if row[g, 0, j] == 0:
                            continue
                        shrink = blur / (1 + blur * load(statistics, (g, 0, j, p)))
                        focus = 1 / (1 + shrink)
                        gain += b / 2 * log(focus)
                        for i in range(b):
                            gap = row[g, 1 + i, j] - shrink * load(statistics, (g, 1 + i, j, p))
                            for c in range(i):
                                gap -= load(work, (c, i, 0)) * load(work, (b, c, 0))
                            store(work, (b, i, 0), gap)
                            distance += focus * gap * gap * load(work, (i, i, 0))
                    gain -= (freedom + seen + count) * 0.5 * log(1 + distance)
                    store(gains, (j, p), load(gains, (j, p)) + gain)
