"""The exact routes, against sums and integrals written out with SciPy."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import betaln, gammaln, logsumexp

import emvb
from emvb.bounds.marginal import exact
from emvb.bounds.marginal.collapsed import Collapsed
from emvb.problem import Problem

RNG = np.random.default_rng(7)
REAL = RNG.normal(size=(6, 2)) * [1, 3] + np.outer([0, 1, 0, 1, 1, 0], [3, 5])
GAPPY = np.where([[0, 1], [0, 0], [1, 0], [0, 0], [0, 0], [0, 1]], np.nan, REAL)
COUNTS = np.array([[0, 3], [4, 1], [1, 2], [5, 0], [3, 1], [0, 2]], dtype=float)
GAPPY_COUNTS = np.where(np.isnan(GAPPY), np.nan, COUNTS)
POSITIVE = np.exp(REAL / 4)

MEAN, SCALE, FREEDOM, STRENGTH = np.array([1.0, 2.0]), np.array([[2, 0.5], [0.5, 6]]), 3.5, 0.3
NORMAL = {"mean": MEAN, "mean_precision": STRENGTH, "degrees_of_freedom": FREEDOM, "scale": SCALE}
GAMMA = {"shape": 1.5, "rate": 0.7}
BETA = {"alpha": 0.8, "beta": 1.7}
KNOWN = np.array([[[1, 0.3], [0.3, 4]], [[2, -1], [-1, 9]]])
CENTRES = np.array([[0.0, 0.0], [3.0, 5.0]])
SHAPES = np.array([[1.5, 2.0], [4.0, 0.7]])
ALPHA = 0.6


def urn(counts, concentration):
    a = np.broadcast_to(concentration, np.shape(counts))
    return (gammaln(a + counts) - gammaln(a)).sum() + gammaln(a.sum()) - gammaln((a + counts).sum())


def shared_mean(z):
    """The covariance between rows, in units of Σ, when those with one label share a mean."""
    return np.eye(len(z)) + (z[:, None] == z) / STRENGTH


def matrix_t(gaps, between, scale):
    """Rows of covariance between ⊗ Σ, with Σ inverse Wishart: a chain of Student's t."""
    total, freedom = 0.0, FREEDOM - len(scale) + 1
    root = np.linalg.cholesky(between)
    for row in np.linalg.solve(root, gaps):
        total += stats.multivariate_t.logpdf(row, shape=scale / freedom, df=freedom)
        scale, freedom = scale + np.outer(row, row), freedom + 1
    return total - len(scale) * np.log(root.diagonal()).sum()


def by_component(marginal):
    return lambda x, z: sum(marginal(x[z == j], j) for j in set(z))


def by_cell(marginal):
    def both(x, j):
        return sum(marginal(v[~np.isnan(v)], j, c) for c, v in enumerate(x.T))

    return by_component(both)


def tied(x, z):
    return matrix_t(x - MEAN, shared_mean(z), SCALE)


full = by_component(lambda x, j: tied(x, np.zeros(len(x))))


@by_cell
def diagonal(v, j, c):
    return matrix_t(v[:, None] - MEAN[c], shared_mean(0 * v), SCALE[[c]][:, [c]])


@by_component
def spherical(x, j):
    rows, columns = np.nonzero(~np.isnan(x))
    return matrix_t((x - MEAN)[rows, columns, None], shared_mean(columns), np.array([[4.0]]))


def known_covariance(prior_covariance):
    @by_component
    def marginal(x, j):
        n = len(x)
        covariance = np.kron(np.eye(n), KNOWN[j]) + np.kron(np.ones((n, n)), prior_covariance(j))
        return stats.multivariate_normal.logpdf((x - MEAN).ravel(), cov=covariance)

    return marginal


def over_rate(events, exposure):
    return (
        gammaln(1.5 + events)
        - gammaln(1.5)
        + 1.5 * np.log(0.7)
        - (1.5 + events) * np.log(0.7 + exposure)
    )


@by_cell
def poisson(v, j, c):
    return over_rate(v.sum(), len(v)) - gammaln(v + 1).sum()


@by_cell
def gamma(v, j, c):
    a = SHAPES[j, c]
    return over_rate(a * len(v), v.sum()) + (stats.gamma.logpdf(v, a) + v).sum()


@by_cell
def binomial(v, j, c):
    ways = stats.binom.logpmf(v, 5, 0.5) + 5 * np.log(2)
    return ways.sum() + betaln(0.8 + v.sum(), 1.7 + (5 - v).sum()) - betaln(0.8, 1.7)


@by_cell
def negative_binomial(v, j, c):
    r = SHAPES[j, c]
    ways = stats.nbinom.logpmf(v, r, 0.5) + (r + v) * np.log(2)
    return ways.sum() + betaln(0.8 + r * len(v), 1.7 + v.sum()) - betaln(0.8, 1.7)


@by_cell
def categorical(v, j, c):
    return urn((v[:, None] == np.unique(COUNTS[:, c])).sum(axis=0), 0.4)


@by_component
def multinomial(x, j):
    return urn(x.sum(axis=0), 0.4) + (gammaln(x.sum(axis=1) + 1) - gammaln(x + 1).sum(axis=1)).sum()


def settings(family, x, oracle, prior, **fixed):
    return family, x, oracle, prior, fixed


WISHART = {"degrees_of_freedom": FREEDOM, "scale": SCALE}
FAMILIES = {
    "full": settings(emvb.Gaussian(), REAL, full, NORMAL),
    "tied": settings(emvb.Gaussian("tied"), REAL, tied, NORMAL),
    "diag": settings(emvb.Gaussian("diag"), GAPPY, diagonal, NORMAL),
    "spherical": settings(emvb.Gaussian("spherical"), GAPPY, spherical, NORMAL),
    "log-normal": settings(
        emvb.LogNormal(), POSITIVE, lambda x, z: full(np.log(x), z) - np.log(x).sum(), NORMAL
    ),
    "known means": settings(
        emvb.Gaussian(),
        REAL,
        by_component(lambda x, j: matrix_t(x - CENTRES[j], np.eye(len(x)), SCALE)),
        WISHART,
        means=CENTRES,
    ),
    "known covariances": settings(
        emvb.Gaussian(),
        REAL,
        known_covariance(lambda j: KNOWN[j] / STRENGTH),
        NORMAL,
        covariances=KNOWN,
    ),
    "independent means": settings(
        emvb.Gaussian(),
        REAL,
        known_covariance(lambda j: SCALE),
        {"mean": MEAN, "mean_covariance": SCALE},
        covariances=KNOWN,
    ),
    "poisson": settings(emvb.Poisson(), GAPPY_COUNTS, poisson, GAMMA),
    "known rates": settings(
        emvb.Poisson(),
        COUNTS,
        lambda x, z: stats.poisson.logpmf(x, SHAPES[z]).sum(),
        {},
        rates=SHAPES,
    ),
    "exponential": settings(
        emvb.Exponential(), POSITIVE, by_cell(lambda v, j, c: over_rate(len(v), v.sum())), GAMMA
    ),
    "gamma": settings(emvb.Gamma(), POSITIVE, gamma, GAMMA, shapes=SHAPES),
    "binomial": settings(emvb.Binomial(5), GAPPY_COUNTS, binomial, BETA),
    "negative binomial": settings(
        emvb.NegativeBinomial(), GAPPY_COUNTS, negative_binomial, BETA, sizes=SHAPES
    ),
    "categorical": settings(emvb.Categorical(), COUNTS, categorical, {"level_concentration": 0.4}),
    "multinomial": settings(emvb.Multinomial(), COUNTS, multinomial, {"level_concentration": 0.4}),
    "product": settings(
        emvb.Product({("a", "b"): emvb.Gaussian(), ("c", "d"): emvb.Poisson()}),
        np.hstack([REAL, COUNTS]),
        lambda x, z: full(x[:, :2], z) + poisson(x[:, 2:], z),
        NORMAL | GAMMA,
    ),
}


def frame(x):
    return pd.DataFrame(x, columns=list("abcd")[: x.shape[1]])


def mixture_labels(z, k):
    return urn(np.bincount(z, minlength=k), ALPHA)


def chain_labels(lengths):
    def log_probability(z, k):
        first, moves = np.zeros(k), np.zeros((k, k))
        for path in np.split(z, np.cumsum(lengths)[:-1]):
            first[path[0]] += 1
            np.add.at(moves, (path[:-1], path[1:]), 1)
        return sum(urn(counts, ALPHA) for counts in (first, *moves))

    return log_probability


def brute_force(x, k, emissions, labels=mixture_labels, known=None):
    choices = [range(k) if j < 0 else [j] for j in ([-1] * len(x) if known is None else known)]
    return logsumexp([emissions(x, z) + labels(z, k) for z in map(np.array, product(*choices))])


def build(name, kind=emvb.Mixture, k=2, **more):
    family, x, oracle, prior, fixed = FAMILIES[name]
    model = kind(family, k, prior=prior | {"concentration": ALPHA}, fixed=fixed | more)
    return model, x, oracle


def value(model, x, method="enumeration", **roles):
    found = emvb.evidence(model, frame(x), method=method, sensitivity=False, **roles)
    assert found.reliable
    assert found.log_evidence_se == 0
    return found.log_evidence


@pytest.mark.parametrize("name", FAMILIES)
def test_enumeration_of_a_mixture(name):
    model, x, oracle = build(name)
    assert value(model, x) == pytest.approx(brute_force(x, 2, oracle), abs=1e-9)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", [emvb.Mixture, emvb.HMM])
def test_a_filter_with_room_for_every_labelling_is_exact(name, kind):
    model, x, _ = build(name, kind)
    found = emvb.evidence(model, frame(x), method="collapsed-smc", sensitivity=False)
    assert found.log_evidence == pytest.approx(value(model, x), abs=1e-9)
    # The bridge sees only the likelihood and the draws of θ, so it checks those draws.
    bridge = found.second_opinion
    assert bridge.log_evidence == pytest.approx(found.log_evidence, abs=4 * bridge.log_evidence_se)
    assert found.reliable


@pytest.mark.parametrize("name", ["tied", "poisson"])
@pytest.mark.parametrize("lengths", [[6], [2, 1, 3]])
def test_enumeration_of_paths(name, lengths):
    model, x, oracle = build(name, emvb.HMM, k=3)
    expected = brute_force(x, 3, oracle, chain_labels(lengths))
    sequence = np.repeat(range(len(lengths)), lengths)
    assert value(model, x, sequence=sequence) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("method", ["enumeration", "count recursion"])
@pytest.mark.parametrize("kind", [emvb.Mixture, emvb.HMM])
def test_known_labels_and_frequencies(method, kind):
    model, x, oracle = build("poisson", kind)
    x, known, weights = x[1:, :1], np.array([1, -1, -1, 0, -1]), np.array([2, 2, 1, 1, 1])
    x = np.nan_to_num(x)
    rows, roles = [0, 1, 0, 1, 2, 3, 4], {"labels": known, "weights": weights}
    labels = mixture_labels
    if kind is emvb.HMM:
        labels, roles["sequence"] = chain_labels([2, 2, 3]), np.array([0, 0, 1, 1, 1])
    expected = brute_force(x[rows], 2, oracle, labels, known[rows])
    assert value(model, x, method, **roles) == pytest.approx(expected, abs=1e-9)


def test_relabellings_count_only_among_unlabelled_components():
    model, x, oracle = build("poisson", k=4)
    known = np.array([-1, 1, -1, -1, 1, -1])
    expected = brute_force(x, 4, oracle, known=known)
    assert value(model, x, labels=known) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("method", ["enumeration", "count recursion"])
def test_fixed_weights_and_transitions(method):
    weights, moves = np.array([0.25, 0.5, 0.25]), np.array([[1.0, 0.0], [0.3, 0.7]])
    model, x, oracle = build("poisson", k=3, weights=weights)
    x = x[:, :1][[0, 1, 3, 4, 5]]
    expected = brute_force(x, 3, oracle, lambda z, k: np.log(weights[z]).sum())
    assert value(model, x, method) == pytest.approx(expected, abs=1e-9)

    model, _, _ = build("poisson", emvb.HMM, transitions=moves)
    with np.errstate(divide="ignore"):
        expected = brute_force(x, 2, oracle, lambda z, k: np.log(moves[z[:-1], z[1:]].prod() / 2))
    assert value(model, x, method) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["full", "tied", "diag", "spherical", "binomial", "product"])
def test_closed_form(name):
    model, x, oracle = build(name, k=1)
    assert value(model, x, "closed form") == pytest.approx(brute_force(x, 1, oracle), abs=1e-9)
    known = np.array([0, 2, 0, 2, 2, 0])
    model, _, _ = build(name, emvb.HMM, k=3)
    expected = brute_force(x, 3, oracle, chain_labels([6]), known)
    assert value(model, x, "closed form", labels=known) == pytest.approx(expected, abs=1e-9)


def test_fractional_weights_are_powers_of_the_likelihood():
    x, weights = COUNTS[:, :1], np.array([0.5, 1.2, 2, 0.1, 3, 1])
    expected = over_rate(weights @ x[:, 0], weights.sum()) - weights @ gammaln(x[:, 0] + 1)
    model = emvb.Mixture(emvb.Poisson(), 1, prior=GAMMA)
    for method in ("closed form", "quadrature"):
        assert value(model, x, method, weights=weights) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(emvb.InputError, match="whole number"):
        value(emvb.Mixture(emvb.Poisson(), 2), x, "collapsed-smc", weights=weights)


def test_enumeration_in_pieces_adds_up(monkeypatch):
    model, x, oracle = build("full", k=3)
    monkeypatch.setattr(exact, "_MOST_CELLS", 100)
    assert value(model, x) == pytest.approx(brute_force(x, 3, oracle), abs=1e-9)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_gains_are_differences_of_marginals_in_five_dimensions(covariance):
    x = RNG.normal(size=(9, 5)) @ RNG.normal(size=(5, 5))
    model = Collapsed(Problem.of(emvb.Mixture(emvb.Gaussian(covariance), 3), x))
    population, _ = model.start()
    for step in model.steps().in_order():
        labels, parents = RNG.integers(3, size=8), np.arange(8)
        gains = model.gains(population, step)[labels, parents] - step.log_base[labels]
        before = model.log_marginal(population.statistics)
        population = model.extend(population, step, parents, labels)
        np.testing.assert_allclose(gains, model.log_marginal(population.statistics) - before)


@pytest.mark.parametrize(
    ("family", "prior", "counts"),
    [
        (emvb.Poisson(), GAMMA, emvb.datasets.load("earthquakes")[["count"]].to_numpy()[:40]),
        (emvb.Binomial(5), BETA, np.repeat([0, 1, 2, 3, 4, 5], [40, 20, 3, 4, 15, 30])[:, None]),
    ],
)
def test_quadrature_agrees_with_the_count_recursion(family, prior, counts):
    model = emvb.Mixture(family, 2, prior=prior)
    expected = value(model, counts, "count recursion")
    assert value(model, counts, "quadrature") == pytest.approx(expected, abs=1e-6)


def test_quadrature_of_a_prior_that_is_not_conjugate():
    x = REAL[:, 0]
    prior = {"mean": 1, "mean_covariance": 9, "degrees_of_freedom": 6, "scale": 4}

    def given_variance(variance):
        marginal = stats.multivariate_normal.pdf(x - 1, cov=variance * np.eye(6) + 9)
        return marginal * stats.invgamma.pdf(variance, 3, scale=2)

    expected = np.log(integrate.quad(given_variance, 0, np.inf, epsabs=0, epsrel=1e-9)[0])
    model = emvb.Mixture(emvb.Gaussian(), 1, prior=prior)
    assert value(model, x[:, None], None) == pytest.approx(expected, abs=1e-6)


def test_quadrature_finds_both_of_two_narrow_modes():
    x = np.array([[-50.0], [-50.01], [-49.98], [80.0], [80.02], [79.99], [80.01]])
    fixed, prior = {"covariances": 1e-4, "weights": 0.5}, {"mean": 0, "mean_covariance": 1e4}
    model = emvb.Mixture(emvb.Gaussian(), 2, prior=prior, fixed=fixed)
    assert value(model, x, "quadrature") == pytest.approx(value(model, x), abs=1e-6)


def test_with_every_block_fixed_the_evidence_is_the_likelihood():
    model, x, oracle = build("known rates", weights=[0.3, 0.7])
    expected = brute_force(x, 2, oracle, lambda z, k: np.log(np.array([0.3, 0.7])[z]).sum())
    assert value(model, x, None) == pytest.approx(expected, abs=1e-9)


def test_point_blocks_are_held_at_their_estimates():
    model = emvb.Mixture(emvb.Gamma(), 2, prior=GAMMA, points=["shapes"])
    found = emvb.evidence(model, POSITIVE)
    assert found.target == "ln p(x; shapes)"
    assert found.method == emvb.explain(model, POSITIVE).posterior.route
    assert found.log_evidence == pytest.approx(value(model.holding(found.held), POSITIVE), abs=1e-9)


@pytest.mark.parametrize("name", FAMILIES)
def test_explain_names_the_route_that_evidence_takes(name):
    model, x, _ = build(name)
    verdict = emvb.explain(model, frame(x)).posterior
    assert verdict.tractable
    assert emvb.evidence(model, frame(x), sensitivity=False).method == verdict.route
