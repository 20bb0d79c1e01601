"""What every family must do, in a mixture and in an HMM."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax

import emvb
from emvb.priors.block import public_values, read_points
from emvb.problem import Problem
from tests import oracles
from tests.cases import CONJUGATE, EVERY, MODELS, assert_same, some

every_case = pytest.mark.parametrize("case", EVERY, ids=str)
every_kind = pytest.mark.parametrize("kind", MODELS)


def at_truth(case, kind="mixture"):
    return emvb.fit(case.model(kind), case.data(kind), init=case.theta(kind), max_iter=0)


@every_case
@every_kind
@pytest.mark.parametrize("missing", [0, 0.3])
def test_scores_and_labels_match_brute_force(case, kind, missing):
    fit, theta, x = at_truth(case, kind), case.theta(kind), case.data(kind, 9, missing, seed=1)
    assert_same(fit.parameters, theta, rtol=1e-14)
    table = case.table(x, theta)
    paths, joints = oracles.log_joints(table, theta)
    assert_allclose(fit.score_samples(x), oracles.row_scores(table, theta), rtol=1e-11, atol=1e-13)
    assert_allclose(fit.score(x), logsumexp(joints), rtol=1e-11)
    assert_allclose(fit.predict_proba(x), oracles.marginals(table, theta), atol=1e-12)
    assert_array_equal(fit.predict(x), paths[joints.argmax()])


@every_case
@every_kind
def test_the_posterior_density_and_its_gradient_are_scipys(case, kind):
    x, rng = case.data(kind, 40, missing=0.2), np.random.default_rng(0)
    density = Problem.of(case.model(kind), x).density()
    u = density.coordinates(read_points(density.blocks, case.theta(kind)))[0]
    u, ways = u + rng.normal(0, 0.2, len(u)), rng.standard_normal((3, len(u)))

    def oracle(t):
        points = density.points((u + t @ ways)[None])
        theta = {name: v[0] for name, v in public_values(density.blocks, points).items()}
        return case.log_likelihood(x, theta) + case.log_prior(theta)

    value, gradient = density.value_and_gradient(u[None], jacobian=False)
    assert_allclose(value, oracle(np.zeros(3)), rtol=1e-11)
    assert_allclose(ways @ gradient[0], oracles.jacobian(oracle, np.zeros(3)), rtol=1e-6, atol=1e-5)


@every_case
def test_samples_follow_the_density(case):
    drawn, (x, z) = at_truth(case).sample(4000), case.labelled(n=4000, seed=2)
    assert stats.binomtest(int(drawn.labels.sum()), 4000, 0.6).pvalue > 1e-4
    ours, theirs = (np.c_[v, case.table(v, case.theta()).round(8)] for v in (drawn.data, x))
    for j in range(2):
        result = stats.ks_2samp(ours[drawn.labels == j], theirs[z == j], method="asymp")
        assert result.pvalue.min() > 1e-4


@every_case
@every_kind
def test_simulation_uses_the_given_parameters_or_draws_them(case, kind):
    given = case.model(kind).simulate([5, 3], case.theta(kind))
    assert_same(given.parameters, case.theta(kind))
    assert given.data.shape == (8, case.data(n=2).shape[1])
    assert given.sequence.tolist() == [0] * 5 + [1] * 3
    assert np.isfinite(case.log_likelihood(given.data, case.theta(kind)))


@pytest.mark.parametrize("case", CONJUGATE, ids=str)
@every_kind
def test_the_elbo_is_the_evidence_at_one_component_and_below_it_at_two(case, kind):
    x = case.data(kind, 7, seed=3)
    x[:3] = np.arange(3)[:, None] if case.name == "categorical" else x[:3]
    for k, slack in ((1, 1e-9), (2, 6.0)):
        fit = emvb.fit(case.model(kind, k), x, "vb")
        evidence = oracles.log_evidence(x, k, case.marginal, fit.prior, kind == "hmm")
        assert evidence - slack < fit.elbo < evidence + 1e-9


@pytest.mark.parametrize("case", CONJUGATE, ids=str)
@every_kind
def test_with_every_label_known_vb_is_exact(case, kind):
    x, z = case.labelled(kind, 40)
    fit = emvb.fit(case.model(kind), x, "vb", labels=z)

    def joint(x, z):
        return oracles.collapsed_joint(x, z, 2, case.marginal, fit.prior, kind == "hmm")

    assert_allclose(fit.elbo, joint(x, z), rtol=1e-11)
    if kind == "mixture":
        # The predictive density is a ratio of evidences.
        new = case.data(n=3, seed=5)
        ratios = [[joint(np.r_[x, [row]], np.r_[z, j]) - fit.elbo for j in (0, 1)] for row in new]
        assert_allclose(fit.score_samples(new), logsumexp(ratios, axis=1), rtol=1e-9)
        assert_allclose(fit.predict_proba(new), softmax(ratios, axis=1), atol=1e-9)


@pytest.mark.parametrize(
    "case", some("poisson", "exponential", "binomial", "categorical", "multinomial"), ids=str
)
def test_missing_cells_of_independent_columns_cost_vb_nothing(case):
    x = case.data(n=40, missing=0.3)
    fit = emvb.fit(case.model(k=1), x, "vb")
    assert_allclose(fit.elbo, case.marginal([x], fit.prior), rtol=1e-11)


@pytest.mark.parametrize("case", [case for case in EVERY if case.has_vb], ids=str)
def test_the_vb_predictive_averages_the_density_over_the_posterior(case):
    fit = emvb.fit(case.model(), case.data(n=60), "vb", restarts=3)
    draws, new = fit.draws(100), case.data(n=6, missing=0.3, seed=4)
    thetas = [{name: value[i] for name, value in draws.items()} for i in range(100)]
    densities = np.exp([oracles.row_scores(case.table(new, theta), theta) for theta in thetas])
    gaps = abs(np.exp(fit.score_samples(new)) - densities.mean(axis=0))
    assert (gaps < 0.45 * densities.std(axis=0) + 1e-12).all()


GRIDS = {
    "real": np.sinh(np.linspace(-9, 9, 3001)),
    "positive": np.exp(np.linspace(-25, 25, 3001)),
    "count": np.arange(3000.0),
}
GRID_OF = {
    "gaussian-full": "real",
    "student-full": "real",
    "custom": "real",
    "log-normal": "positive",
    "gamma": "positive",
    "exponential": "positive",
    "poisson": "count",
    "negative-binomial": "count",
}


@pytest.mark.parametrize(
    ("case", "method"), [(c, m) for c in some(*GRID_OF) for m in c.methods[1::2]], ids=str
)
def test_predictive_densities_integrate_to_one(case, method):
    fit = emvb.fit(case.model(prior={}), case.data(n=40)[:, 0], method, restarts=3)
    density = np.exp(fit.score_samples(grid := GRIDS[GRID_OF[case.name]]))
    cells = np.gradient(grid)
    assert density @ cells == pytest.approx(1, abs=1e-4)
