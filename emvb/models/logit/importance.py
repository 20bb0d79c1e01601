"""Importance sampling of the effects, where quadrature is out of reach.

The proposal has the best Gaussian q's mean, and all the correlations of the linear model that fits
there, those between crossed effects included.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy.special import logsumexp

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.kernels.linalg import outer
from emvb.kernels.softplus import gaussian, softplus
from emvb.models.logit.predictor import Inferred, Predictor, Term
from emvb.models.logit.variational import maximise
from emvb.priors import Normal

DRAWS = 2048
#: Effects that are linked in one unit, whose sparse factor may fill in.
MOST_LINKED = 3000
#: An estimate is refused if its weights leave fewer effective draws than this.
_FEWEST_EFFECTIVE = 10
_CELLS = 2**20


def dense_proposal(predictor: Predictor) -> Normal:
    """For a batch of θ, and few enough effects for a (batch, effects, effects) precision."""
    q, (columns, loadings, size) = maximise(gaussian, predictor), _side_by_side(predictor.terms)
    cells = (columns[:, :, None] * size + columns[:, None]).ravel()
    products = outer(loadings, loadings * q.curvatures[..., None])
    grams = np.array([np.bincount(cells, own.ravel(), size**2) for own in products])
    return Normal(_means(q), grams.reshape(-1, 1, size, size) + np.eye(size))


def _side_by_side(terms: Sequence[Term]) -> tuple[Array, Array, int]:
    """All the effects in one vector: each row's places in it, its loadings, and its length."""
    *starts, size = accumulate((term.count * term.d for term in terms), initial=0)
    places = [
        start + term.levels[:, None] * term.d + np.arange(term.d)
        for start, term in zip(starts, terms, strict=True)
    ]
    return np.hstack(places), np.concatenate([term.loadings for term in terms], axis=2), size


def _means(q: Inferred) -> Array:
    return np.hstack([own.mean.reshape(len(own.mean), -1) for own in q.moments])


def log_likelihoods(predictors: Sequence[Predictor], edges: Array, rng: Rng) -> Array:
    """(units,) averaged over some values of θ, each a batch of one. Units start at `edges`."""
    units = np.arange(len(edges) - 1).repeat(np.diff(edges))
    draws = -(-DRAWS // len(predictors))
    logs = np.stack([_log_weights(each, units, draws, rng) for each in predictors])
    # Values of θ may rightly differ in weight, so only the draws for each one are judged.
    totals = logsumexp(logs, axis=2)
    effective = np.exp(2 * totals - logsumexp(2 * logs, axis=2)).sum(axis=0)
    if (effective < min(_FEWEST_EFFECTIVE + 2 * len(predictors), DRAWS)).any():
        raise InputError(
            "these rows share too many effects to be scored together: importance sampling left "
            f"{effective.min():.0f} effective draws of {DRAWS:,}; score fewer groups at a time"
        )
    return logsumexp(totals, axis=0) - np.log(draws * len(predictors))


def _log_weights(predictor: Predictor, units: Array, draws: int, rng: Rng) -> Array:
    """(units, draws)."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    def incidence(rows: Array, columns: Array, values: Array, shape: tuple) -> sparse.csr_array:
        return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), shape=shape)

    count, rows = units[-1] + 1, np.arange(len(units))
    columns, [loadings], size = _side_by_side(predictor.terms)
    owners = np.zeros(size, dtype=np.intp)
    owners[columns] = units[:, None]
    if (linked := np.bincount(owners).max()) > MOST_LINKED:
        raise InputError(
            f"these rows share {linked:,} effects, and at most {MOST_LINKED:,} can be scored "
            "together; score fewer groups at a time"
        )
    z = incidence(rows.repeat(loadings.shape[1]), columns, loadings, (len(rows), size))
    of_rows = incidence(units, rows, np.ones(len(rows)), (count, len(rows)))
    of_effects = incidence(owners, np.arange(size), np.ones(size), (count, size))

    q = maximise(gaussian, predictor)
    mean = _means(q).T
    weighted = sparse.diags_array(np.sqrt(q.curvatures[0])) @ z
    precision = (weighted.T @ weighted + sparse.eye_array(size)).tocsc()
    factor = splu(precision, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    log_dets = of_effects @ np.log(factor.U.diagonal()[factor.perm_c])
    y, n, logs = predictor.successes[:, None], predictor.trials[:, None], []
    for some in np.array_split(np.arange(draws), min(1 + draws * len(rows) // _CELLS, draws)):
        # With covariance `precision`, this pull gives a step whose covariance is its inverse.
        pull = weighted.T @ rng.standard_normal((len(rows), len(some)))
        pull += rng.standard_normal(pull.shape)
        step = factor.solve(pull)
        logits = predictor.offsets.T + z @ (mean + step)
        fit = of_rows @ (y * logits - n * softplus(logits)[0])
        logs.append(fit + (of_effects @ (step * pull - (mean + step) ** 2) - log_dets[:, None]) / 2)
    return np.hstack(logs)
