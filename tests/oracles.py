"""Slow, plain answers from SciPy and brute force. Nothing here imports emvb.

Data are (rows, columns) with NaN for a missing cell, θ is shaped like `Fit.parameters`, a prior is
shaped like `Fit.prior`, and a table is (rows, k) log-densities.
"""

from itertools import pairwise, product

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp, multigammaln

# Tables.


def by_pattern(x, means, matrices, log_density):
    """The table of `log_density(cells, mean, matrix, component)` over each row's observed cells."""
    table, seen = np.zeros((len(x), len(means))), ~np.isnan(x)
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = (seen == pattern).all(axis=1)
        for j, (mean, matrix) in enumerate(zip(means, matrices, strict=True)):
            marginal = matrix[np.ix_(pattern, pattern)]
            table[rows, j] = log_density(x[rows][:, pattern], mean[pattern], marginal, j)
    return table


def by_cell(x, log_density):
    """The table for independent columns; `log_density` maps (rows, 1, d) to (rows, k, d)."""
    seen = ~np.isnan(x)[:, None]
    return np.where(seen, log_density(np.where(seen, x[:, None], 1)), 0).sum(axis=2)


def gaussian(x, theta):
    def density(cells, mean, matrix, _):
        return stats.multivariate_normal.logpdf(cells, mean, matrix)

    return by_pattern(x, theta["means"], theta["covariances"], density)


def log_normal(x, theta):
    return gaussian(np.log(x), theta) - np.nansum(np.log(x), axis=1, keepdims=True)


def student(x, theta):
    def density(cells, mean, matrix, j):
        return stats.multivariate_t.logpdf(cells, mean, matrix, df=theta["df"][j])

    return by_pattern(x, theta["means"], theta["scales"], density)


def categorical(x, theta):
    chances = theta["probabilities"]
    k, d, _ = chances.shape
    with np.errstate(divide="ignore"):
        return by_cell(x, lambda v: np.log(chances[np.c_[:k], np.r_[:d], v.astype(int)]))


def multinomial(x, theta):
    counts = np.nan_to_num(x)
    each = [stats.multinomial.logpmf(counts, counts.sum(axis=1), p) for p in theta["probabilities"]]
    return np.column_stack(each)


# Sums over the labels.


def _log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def _sequences(rows, lengths):
    return list(pairwise(np.cumsum([0, *([rows] if lengths is None else lengths)])))


def row_scores(table, theta, lengths=None):
    """Each row's log-density: under a mixture, or in an HMM given the rows before it."""
    if "weights" in theta:
        return logsumexp(table + _log(theta["weights"]), axis=1)
    scores, transitions = [], _log(theta["transitions"])
    for start, stop in _sequences(len(table), lengths):
        forecast = _log(theta["initial"])
        for row in table[start:stop]:
            scores.append(np.logaddexp.reduce(forecast + row))
            forecast = np.logaddexp.reduce((forecast + row - scores[-1])[:, None] + transitions)
    return np.array(scores)


def labellings(rows, k):
    """(k^rows, rows) every z."""
    return np.array(list(product(range(k), repeat=rows)))


def log_joints(table, theta, lengths=None):
    """Every z, and ln p(x, z; θ) for each."""
    z = labellings(*table.shape)
    total = table[np.arange(len(table)), z].sum(axis=1)
    if "weights" in theta:
        return z, total + _log(theta["weights"])[z].sum(axis=1)
    for start, stop in _sequences(len(table), lengths):
        moves = _log(theta["transitions"])[z[:, start : stop - 1], z[:, start + 1 : stop]]
        total = total + _log(theta["initial"])[z[:, start]] + moves.sum(axis=1)
    return z, total


def marginals(table, theta, lengths=None):
    """(rows, k) p(z_t | x; θ), by listing every z."""
    z, joints = log_joints(table, theta, lengths)
    return np.tensordot(np.exp(joints - logsumexp(joints)), np.eye(table.shape[1])[z], 1)


def transition_counts(z, k, lengths=None):
    """One path's counts of first states (k,) and of moves (k, k)."""
    firsts, moves = np.zeros(k), np.zeros((k, k))
    for start, stop in _sequences(len(z), lengths):
        firsts[z[start]] += 1
        np.add.at(moves, (z[start : stop - 1], z[start + 1 : stop]), 1)
    return firsts, moves


# Priors.


def dirichlet_prior(probabilities, concentration):
    rows = np.reshape(probabilities, (-1, np.shape(probabilities)[-1]))
    return sum(stats.dirichlet.logpdf(p / p.sum(), np.full(len(p), concentration)) for p in rows)


def gamma_prior(values, shape, rate):
    return stats.gamma.logpdf(values, shape, scale=1 / np.asarray(rate)).sum()


def gaussian_prior(means, matrices, prior, covariance):
    """ln p(means, covariances), with an inverse Wishart on each distinct matrix or variance."""
    freedom, scale = float(prior["degrees_of_freedom"]), np.asarray(prior["scale"])
    pairs = {
        "full": [(matrix, scale) for matrix in matrices],
        "tied": [(matrices[0], scale)],
        "diag": [(m[i, i], scale[i, i]) for m in matrices for i in range(len(scale))],
        "spherical": [(matrix[0, 0], np.diag(scale).mean()) for matrix in matrices],
    }[covariance]
    total = sum(stats.invwishart.logpdf(value, freedom, own) for value, own in pairs)
    for mean, matrix in zip(means, matrices, strict=True):
        independent = "mean_covariance" in prior
        spread = prior["mean_covariance"] if independent else matrix / prior["mean_precision"]
        total += stats.multivariate_normal.logpdf(mean, prior["mean"], spread)
    return total


# Closed-form evidence. A `*_marginal` gives ln p(x | z) from the list of each component's rows.


def dirichlet_evidence(counts, concentration):
    """ln p of an ordered sample with these counts along the last axis, summed over the others."""
    size, totals = np.shape(counts)[-1], np.sum(counts, axis=-1)
    each = gammaln(np.add(counts, concentration)) - gammaln(concentration)
    return (
        each.sum() + (gammaln(size * concentration) - gammaln(size * concentration + totals)).sum()
    )


def _shared_covariance(samples, centres, strength, freedom, scale):
    """ln p of samples (rows, b) that have their own means and one covariance."""
    b, n, total, posterior = len(scale), sum(map(len, samples)), 0.0, scale
    for x, centre in zip(samples, centres, strict=True):
        if len(x):
            centred, gap = x - x.mean(axis=0), x.mean(axis=0) - centre
            shrinkage = strength / (strength + len(x))
            posterior = posterior + centred.T @ centred + len(x) * shrinkage * np.outer(gap, gap)
            total += b / 2 * np.log(shrinkage)
    total += multigammaln((freedom + n) / 2, b) - multigammaln(freedom / 2, b)
    total += freedom / 2 * np.linalg.slogdet(scale)[1] - n * b / 2 * np.log(np.pi)
    return total - (freedom + n) / 2 * np.linalg.slogdet(posterior)[1]


def gaussian_marginal(groups, prior, covariance="full"):
    centre, scale = np.asarray(prior["mean"]), np.asarray(prior["scale"])
    columns = [[i] for i in range(len(centre))]

    def cells(x, column):
        return x[~np.isnan(x[:, column[0]])][:, column]

    if covariance == "full":
        pools = [([x], [centre], scale) for x in groups]
    elif covariance == "tied":
        pools = [(groups, [centre] * len(groups), scale)]
    elif covariance == "diag":
        pools = [([cells(x, i)], [centre[i]], scale[np.ix_(i, i)]) for x in groups for i in columns]
    else:
        pooled = np.array([[np.diag(scale).mean()]])
        pools = [([cells(x, i) for i in columns], centre, pooled) for x in groups]
    strength, freedom = float(prior["mean_precision"]), float(prior["degrees_of_freedom"])
    return sum(_shared_covariance(xs, cs, strength, freedom, own) for xs, cs, own in pools)


def log_normal_marginal(groups, prior):
    logs = [np.log(x) for x in groups]
    return gaussian_marginal(logs, prior) - sum(map(np.nansum, logs))


def _totals(groups):
    """(k, d) the number of observed cells, and their sum."""
    return np.array([[(~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)] for x in groups]).swapaxes(
        0, 1
    )


def _gamma_ratio(events, exposure, prior):
    a, b = np.asarray(prior["shape"]), np.asarray(prior["rate"])
    after = gammaln(a + events) - (a + events) * np.log(b + exposure)
    return (after - gammaln(a) + a * np.log(b)).sum()


def poisson_marginal(groups, prior):
    cells, sums = _totals(groups)
    return _gamma_ratio(sums, cells, prior) - np.nansum(gammaln(np.concatenate(groups) + 1))


def exponential_marginal(groups, prior):
    return _gamma_ratio(*_totals(groups), prior)


def binomial_marginal(groups, prior, trials=1):
    (cells, sums), x = _totals(groups), np.concatenate(groups)
    a, b = prior["alpha"], prior["beta"]
    ways = gammaln(trials + 1) - gammaln(x + 1) - gammaln(trials - x + 1)
    return (betaln(a + sums, b + trials * cells - sums) - betaln(a, b)).sum() + np.nansum(ways)


def categorical_marginal(groups, prior, levels):
    counts = [(x[..., None] == np.arange(levels)).sum(axis=0) for x in groups]
    return dirichlet_evidence(counts, prior["level_concentration"])


def multinomial_marginal(groups, prior):
    x = np.nan_to_num(np.concatenate(groups))
    ways = gammaln(x.sum(axis=1) + 1).sum() - gammaln(x + 1).sum()
    return dirichlet_evidence(_totals(groups)[1], prior["level_concentration"]) + ways


def collapsed_joint(x, z, k, marginal, prior, sequential=False, lengths=None):
    """ln p(x, z), with θ integrated out."""
    counts = transition_counts(z, k, lengths) if sequential else [np.bincount(z, minlength=k)]
    labels = sum(dirichlet_evidence(each, prior["concentration"]) for each in counts)
    return labels + marginal([x[z == j] for j in range(k)], prior)


def log_evidence(x, k, marginal, prior, sequential=False, lengths=None):
    """ln p(x), by a sum over all k^rows labellings or paths."""
    every = labellings(len(x), k)
    return logsumexp(
        [collapsed_joint(x, z, k, marginal, prior, sequential, lengths) for z in every]
    )


# Calculus.


def jacobian(function, point, step=1e-6):
    """(*outputs, inputs) by central differences."""
    moves = step * np.eye(len(point))
    return np.stack([function(point + h) - function(point - h) for h in moves], axis=-1) / (
        2 * step
    )
