"""∫ N(u; 0, I) Π_rows p^y (1 − p)^(n − y) du for each group, where logit p = offset + loadings · u.

The quadrature is adaptive: centred at each group's mode and scaled by its curvature, so that
u = mode + Wᵀ t. The rule in t is the trapezoid, not Gauss–Hermite. A group of all successes has a
posterior with a wall on one side, which no polynomial follows, whereas the trapezoid's error is
known: e^(−2π²/h²) from the Gaussian, and e^(−π²/hb) from a logit of slope b in t.
The integrand is log-concave, so the lattice is walked outwards until it is negligible.
"""

import math
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import invert_cholesky
from emvb.kernels.simd import LANES, exp, helper, kernel, load, splat, store, total
from emvb.kernels.softplus import logistic

# The trapezoid rule does not mind where its nodes start, so the mode need only be rough.
_NEAR_THE_MODE = 0.01
_MOST_STEPS = 200
#: In d dimensions, the lattice follows slopes b up to the d-th root of this.
_STEEPEST = 400.0
_MOST_NODES = 50_000_000


class Integrals(NamedTuple):
    """
    Attributes:
        logs: (batch, groups) ln of each integral.
        means, covariances: (batch, groups, d) and (batch, groups, d, d), of each u.
        chances, spreads, skews: (batch, rows) E p, E p (1 − p) and E p (1 − p) (1 − 2p).
    """

    logs: Array
    means: Array
    covariances: Array
    chances: Array
    spreads: Array
    skews: Array


def depth(d: int) -> float:
    """−ln of the relative error allowed in one integral. Groups are fewer where d is large."""
    return max(25.0 - 3 * d, 13.0)


@helper
def _find_mode(
    offsets: Array, loadings: Array, successes: Array, trials: Array, mode: Array, work: Array
) -> tuple[float, float]:
    """Damped Newton steps from 0. Returns ln of the integrand and ln |curvature|; `work` gets W."""
    d, best, log_det = len(mode), -np.inf, np.nan
    slope, step = work[d], work[d + 1]
    for i in range(d):
        mode[i] = step[i] = 0.0
    for _ in range(_MOST_STEPS):
        value = 0.0
        for i in range(d):
            value -= mode[i] ** 2 / 2
            slope[i] = -mode[i]
            for j in range(d):
                work[i, j] = 1.0 if i == j else 0.0
        for r in range(len(offsets)):
            eta = offsets[r]
            for i in range(d):
                eta += loadings[r, i] * mode[i]
            small = math.exp(-abs(eta))
            large = 1 / (1 + small)
            value += successes[r] * eta - trials[r] * (max(eta, 0.0) - math.log(large))
            residual = successes[r] - trials[r] * (large if eta > 0 else small * large)
            for i in range(d):
                slope[i] += residual * loadings[r, i]
                for j in range(i + 1):
                    work[i, j] += trials[r] * small * large**2 * loadings[r, i] * loadings[r, j]
        if value < best:
            for i in range(d):
                step[i] /= 2
                mode[i] -= step[i]
            continue
        best, log_det, promised = value, invert_cholesky(work, d), 0.0
        for i in range(d):
            step[i] = 0.0
        for k in range(d):
            along = 0.0
            for i in range(d):
                along += work[k, i] * slope[i]
            promised += along**2
            for i in range(d):
                step[i] += work[k, i] * along
        if not promised > _NEAR_THE_MODE:
            return best, log_det
        for i in range(d):
            mode[i] += step[i]
    return np.nan, log_det


@helper
def _advance(index: Array, seen: Array, values: Array, floor: float) -> bool:
    """Move to the next run of nodes, given the logarithms on this one; False if there is none.

    Each axis goes up from 0 and then down, until its slices are both negligible and falling.
    For each axis, `seen` has the tops of the slice at 0, of the last slice, and of all so far.
    """
    top = -np.inf
    for lane in range(LANES):
        top = max(top, values[lane])
    outer, inner = (values[-1], values[-2]) if index[0] >= 0 else (values[0], values[1])
    for k in range(len(index)):
        if k:
            outer, inner = top, seen[k, 1]
        if index[k] == 0:
            seen[k, 0] = top
        seen[k, 1], seen[k, 2] = top, max(top, seen[k, 2])
        if outer > floor or outer > inner:
            index[k] += 1 if index[k] >= 0 else -1
            return True
        if index[k] >= 0:
            index[k], seen[k, 1] = -1, seen[k, 0]
            return True
        top = seen[k, 2]
        index[k], seen[k, 1], seen[k, 2] = 0, -np.inf, -np.inf
    return False


@kernel
def _integrate(
    edges: Array, offsets: Array, loadings: Array, successes: Array, trials: Array, depth: float
) -> tuple[Array, Array, Array, Array, Array]:
    batch, rows, d = loadings.shape
    groups, longest = len(edges) - 1, 0
    for g in range(groups):
        longest = max(longest, edges[g + 1] - edges[g])
    logs, averages = np.empty((batch, groups)), np.empty((3, batch, rows))
    modes, roots = np.empty((batch, groups, d)), np.empty((batch, groups, d, d))
    moments = np.empty((batch, groups, d, d + 1))
    # Each row's logit, and then each coordinate of u, as a linear function of (t, 1).
    lines = np.empty((longest + d, d + 1))
    current, sums = np.empty((longest, 3, LANES)), np.empty((longest, 3, LANES))
    nodes, pulls, products = np.empty((d, LANES)), np.empty((d, LANES)), np.empty((d, d + 1, LANES))
    work, steps, values = np.empty((d + 2, d)), np.empty(d), np.empty(LANES)
    index, seen = np.empty(d, dtype=np.intp), np.empty((d, 3))
    for s in range(batch):
        for g in range(groups):
            start, stop, mode = edges[g], edges[g + 1], modes[s, g]
            size, ys, ns = stop - start, successes[start:stop], trials[start:stop]
            own = loadings[s, start:stop]
            peak, log_det = _find_mode(offsets[s, start:stop], own, ys, ns, mode, work)
            logs[s, g] = peak - (log_det + d * math.log(2 * math.pi)) / 2
            for r in range(size):
                lines[r, d] = offsets[s, start + r]
                for k in range(d):
                    lines[r, d] += own[r, k] * mode[k]
                for j in range(3):
                    store(sums, (r, j, 0), splat(0.0))
            for k in range(d):
                steepest = 0.0
                for r in range(size):
                    lines[r, k] = 0.0
                    for i in range(d):
                        lines[r, k] += work[k, i] * own[r, i]
                    steepest = max(steepest, min(abs(lines[r, k]), _STEEPEST ** (1 / d)))
                steps[k] = math.pi / math.sqrt(depth / 2 + (depth * steepest / math.pi) ** 2)
                index[k], seen[k, 1], seen[k, 2] = 0, -np.inf, -np.inf
                lines[size + k, d] = mode[k]
                for i in range(d):
                    lines[size + i, k] = roots[s, g, k, i] = work[k, i]
                for i in range(d + 1):
                    store(products, (k, i, 0), splat(0.0))
            mass, budget = splat(0.0), _MOST_NODES // LANES if math.isfinite(logs[s, g]) else 0
            while budget:
                for lane in range(LANES):
                    nodes[0, lane] = steps[0] * (LANES * index[0] + lane - (LANES - 1) / 2)
                for k in range(d):
                    if k:
                        store(nodes, (k, 0), splat(steps[k] * index[k]))
                    store(pulls, (k, 0), load(nodes, (k, 0)))
                value = splat(-peak)
                for r in range(size + d):
                    eta = splat(lines[r, d])
                    for k in range(d):
                        eta += lines[r, k] * load(nodes, (k, 0))
                    if r < size:
                        normaliser, chance, spread = logistic(eta)
                        store(current, (r, 0, 0), chance)
                        store(current, (r, 1, 0), spread)
                        store(current, (r, 2, 0), spread * (1.0 - 2.0 * chance))
                        value += ys[r] * eta - ns[r] * normaliser
                        residual = ys[r] - ns[r] * chance
                    else:
                        value -= 0.5 * eta * eta
                        residual = 0.0 - eta
                    for k in range(d):
                        store(pulls, (k, 0), load(pulls, (k, 0)) + lines[r, k] * residual)
                weight = exp(value)
                mass += weight
                for r in range(size):
                    for j in range(3):
                        added = weight * load(current, (r, j, 0))
                        store(sums, (r, j, 0), load(sums, (r, j, 0)) + added)
                for k in range(d):
                    for i in range(d + 1):
                        added = weight * load(pulls, (k, 0))
                        if i < d:
                            added *= load(nodes, (i, 0))
                        store(products, (k, i, 0), load(products, (k, i, 0)) + added)
                store(values, (0,), value)
                if not _advance(index, seen, values, -depth):
                    break
                budget -= 1
            whole = total(mass) if budget else np.nan
            logs[s, g] += math.log(whole)
            for k in range(d):
                logs[s, g] += math.log(steps[k])
                for i in range(d + 1):
                    moments[s, g, k, i] = total(load(products, (k, i, 0))) / whole
            for r in range(size):
                for j in range(3):
                    averages[j, s, start + r] = total(load(sums, (r, j, 0))) / whole
    return logs, modes, roots, moments, averages


def integrate(
    edges: Array, offsets: Array, loadings: Array, successes: Array, trials: Array
) -> Integrals:
    """Groups start at `edges`. `offsets` is (batch, rows) and `loadings` (batch, rows, d)."""
    d = loadings.shape[-1]
    logs, modes, roots, moments, averages = _integrate(
        edges, offsets, loadings, successes, trials, depth(d)
    )
    # With c = t + ∇ ln f, Stein's identity gives E t = E c and E t tᵀ = I + E c tᵀ. A Gaussian has
    # c = 0, so the moments keep their digits as the loadings vanish, where the gradient needs them.
    mean, cross = moments[..., d:], moments[..., :d]
    covariance = np.eye(d) + (cross + cross.mT) / 2 - mean * mean.mT
    means = modes + (roots.mT @ mean)[..., 0]
    return Integrals(logs, means, roots.mT @ covariance @ roots, *averages)
