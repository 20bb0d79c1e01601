"""ADVI and NUTS against exact posteriors, and against a far longer optimisation."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import emvb
from emvb import HMM, Gaussian, Mixture, Poisson
from emvb.inference.gaussian_q import Effort, GaussianQ, estimate_elbo, optimise
from tests import oracles
from tests.cases import CASES, CONJUGATE, EVERY, MODELS, assert_same, table

slow = pytest.mark.slow


@pytest.mark.parametrize("case", CONJUGATE, ids=str)
def test_full_rank_advi_comes_close_to_the_evidence_of_one_component(case):
    x, z = case.labelled()
    fit = emvb.fit(case.model(k=1), x := x[z == 1], "fullrank-advi", verify=False, restarts=1)
    assert fit.status == "converged"
    assert -0.15 < fit.elbo - case.marginal([x], fit.prior) < 4 * fit.elbo_se


@slow
@pytest.mark.parametrize("case", EVERY, ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_every_family_runs_under_advi_and_nuts(case, kind):
    model, x = case.model(kind), case.data(kind, 100, missing=0.05)
    mode = emvb.fit(model, x, "map")
    advi = emvb.fit(model, x, "advi", init=mode)
    nuts = emvb.fit(model, x, "nuts", init=mode, draws=100, tune=80, chains=1, verify=False)
    assert advi.status == "converged"
    for name, sd in nuts.posterior_sd.items():
        assert (abs(advi.parameters[name] - nuts.parameters[name]) <= 1.2 * sd).all()


@pytest.mark.parametrize("method", ["advi", "fullrank-advi"])
def test_a_gaussian_posterior_is_found_exactly(method):
    prior = {"mean": 0, "mean_covariance": 1}
    fit = emvb.fit(Mixture(Gaussian(), 1, prior=prior, fixed={"covariances": 0.25}), [10], method)
    assert_allclose([fit.q.mean[0], fit.q.root[0, 0] ** 2], [8, 0.2], rtol=1e-3)
    assert fit.elbo == pytest.approx(stats.norm.logpdf(10, 0, 1.25**0.5), abs=1e-4)


class Correlated:
    """A normalised Gaussian density, with as much of `Density` as ADVI asks for."""

    size, work, sweep = 6, 0.0, SimpleNamespace(work=0.0)
    precision = np.linalg.inv(0.1 * np.eye(6) + 0.9)

    def __call__(self, u):
        return stats.multivariate_normal.logpdf(u, cov=np.linalg.inv(self.precision))

    def value_and_gradient(self, u):
        return self(u), -u @ self.precision


def test_the_elbo_of_a_mean_field_has_no_error_from_correlations():
    target, rng = Correlated(), np.random.default_rng(0)
    found = optimise(target, GaussianQ(np.ones(6), np.eye(6)), False, Effort(1e-4, 1e12), rng)
    exact = (np.linalg.slogdet(target.precision)[1] - np.log(target.precision.diagonal()).sum()) / 2
    plain, error = estimate_elbo(target, found.q, rng)
    assert plain == pytest.approx(exact, abs=4 * error)
    assert error > 0.003
    controlled = estimate_elbo(target, found.q, rng, hessian=found.hessian)
    assert_allclose(controlled, [exact, 0], atol=3e-4)


def test_summing_out_the_labels_tightens_the_bound():
    prior = {"shape": 2, "rate": 0.1}
    model, x = Mixture(Poisson(), 2, prior=prior), table("earthquakes")["count"]
    vb, full = (emvb.fit(model, x, m, verify=False) for m in ("vb", "fullrank-advi"))
    # The exact evidence, less the mode with the labels swapped.
    assert vb.elbo + 0.5 < full.elbo < -367.052393 - np.log(2) + 4 * full.elbo_se


def test_a_point_block_is_held_at_its_estimate(tmp_path):
    case = CASES["poisson"]
    fit = emvb.fit(case.model(points=["weights"]), x := case.data(), "advi", verify=False)
    assert fit.objective.target == "ln p(x; weights)"
    assert fit.posterior_sd["weights"].max() < 1e-12
    assert_allclose(fit.parameters["weights"], fit.counts / fit.n, atol=0.01)
    fit.save(tmp_path / "fit.nc")
    loaded = emvb.load(tmp_path / "fit.nc")
    assert loaded.to_dict() == fit.to_dict()
    assert loaded.score(x) == fit.score(x)


def test_advi_is_unchanged_by_weights_and_units():
    x, times = CASES["gaussian-full"].data(n=90), np.resize([0, 1, 3], 90)
    model, options = Mixture(Gaussian(), 2), {"method": "fullrank-advi", "verify": False}
    fit = emvb.fit(model, x, weights=times, **options)
    same = emvb.fit(model, x.repeat(times, axis=0) * [1e-6, 1e6] + [0, 1e8], **options)
    assert fit.elbo == pytest.approx(same.elbo, abs=0.06)


def test_a_gaussian_that_reaches_impossible_parameters_has_failed():
    # A Pareto's scale must stay below the least row, which no Gaussian q can promise.
    model = Mixture(emvb.from_scipy("pareto"), 1)
    fit = emvb.fit(model, table("faithful")["waiting"], "advi", verify=False, max_iter=30)
    assert (fit.status, fit.elbo) == ("failed", -np.inf)


def by_adam(density, q, full_rank, steps=2500):
    """The end of a long stochastic climb from q, with new draws at every step."""
    rng, size = np.random.default_rng(1), density.size
    mask = np.c_[np.ones(size), np.tri(size) if full_rank else np.eye(size)]
    x, first, second = np.zeros((3, size, size + 1))

    def unpack():
        factor = np.tril(x[:, 1:], -1) + np.diag(np.exp(x[:, 1:].diagonal()))
        return GaussianQ(q.mean + q.root @ x[:, 0], q.root @ factor), factor

    for step in range(1, steps + 1):
        (trial, factor), noise = unpack(), rng.standard_normal((24, size))
        slopes = density.value_and_gradient(trial.mean + noise @ trial.root.T)[1] @ q.root
        gradient = np.nan_to_num(slopes).T @ np.c_[np.ones(24), noise] / 24 * mask
        np.fill_diagonal(gradient[:, 1:], gradient[:, 1:].diagonal() * factor.diagonal() + 1)
        first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
        x += 0.05 * (1 - step / steps) ** 2 * first / np.sqrt(second / (1 - 0.99**step) + 1e-12)
    return unpack()[0]


@slow
@pytest.mark.parametrize("method", ["advi", "fullrank-advi"])
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("faithful", Mixture(Gaussian(), 2)),
        ("heights", Mixture(Gaussian(), 2)),
        ("galaxies", Mixture(Gaussian(), 3)),
        ("earthquakes", HMM(Poisson(), 2)),
        ("earthquakes", HMM(Poisson(), 3)),
    ],
    ids=str,
)
def test_advi_ends_within_a_tenth_of_a_nat_of_the_best(name, model, method):
    data = table(name).drop(columns="year", errors="ignore")
    fit = emvb.fit(model, data, method, verify=False)
    density = fit.problem.density()

    def elbo(q):
        return density(q.sample(60_000, np.random.default_rng(2))).mean() + q.entropy

    narrow = np.diag(0.2 * density.steps(fit.q.mean))
    rivals = fit.q, GaussianQ(density.coordinates(emvb.fit(model, data, "vb").beliefs)[0], narrow)
    with np.errstate(all="ignore"):
        best = max(elbo(by_adam(density, q, method != "advi")) for q in rivals)
        assert fit.status == "converged"
        assert best - elbo(fit.q) < 0.1
        assert fit.elbo == pytest.approx(elbo(fit.q), abs=4 * fit.elbo_se + 0.04)


@pytest.mark.parametrize(("draws", "chains"), [(600, 2), pytest.param(8000, 4, marks=slow)])
def test_nuts_matches_the_exact_posterior(draws, chains, tmp_path):
    x, case = np.array([[0.0], [1], [1], [2], [3], [14], [17], [19], [22]]), CASES["poisson"]
    fit = emvb.fit(case.model(), x, "nuts", draws=draws, chains=chains, tune=150)
    z = oracles.labellings(len(x), 2)
    odds = softmax([oracles.collapsed_joint(x, each, 2, case.marginal, case.prior) for each in z])
    # Given z the posterior is conjugate. Component 1 is the one that has the last row.
    members = np.stack([z != z[:, -1:], z == z[:, -1:]], axis=1)
    sizes, sums = members.sum(axis=2), members @ x[:, 0]
    exact = {
        "rates": stats.gamma(1.7 + sums, scale=1 / (0.3 + sizes)),
        "weights": stats.beta(1.5 + sizes, 1.5 + len(x) - sizes),
    }
    error = 4 / fit.diagnostics["ess_bulk"] ** 0.5
    assert (fit.status, fit.diagnostics["divergences"]) == ("converged", 0)
    for name, given_z in exact.items():
        mean = odds @ given_z.mean()
        sd = np.sqrt(odds @ (given_z.var() + given_z.mean() ** 2) - mean**2)
        assert (abs(fit.parameters[name].ravel() - mean) < error * sd).all()
        assert_allclose(fit.posterior_sd[name].ravel(), sd, rtol=error)

    fit.save(tmp_path / "fit.nc")
    tree = (loaded := emvb.load(tmp_path / "fit.nc")).to_datatree()
    assert tree["sample_stats"]["diverging"].shape == (chains, draws // chains)
    assert tree["posterior"]["rates"].dims == ("chain", "draw", "component", "column")
    assert_same(loaded.parameters, fit.parameters, rtol=0)


def test_a_short_nuts_run_says_that_it_has_not_mixed():
    with pytest.warns(emvb.EmvbWarning, match="has not mixed"):
        fit = emvb.fit(
            CASES["poisson"].model(), [1, 2, 9, 12], "nuts", draws=16, tune=5, verify=False
        )
    assert fit.status == "max_iter"


@slow
def test_stock_advi_is_reported_as_falling_short():
    model, x = Mixture(Gaussian(), 2), table("faithful")["waiting"]
    with pytest.warns(emvb.EmvbWarning, match="nats short"):
        stock = emvb.fit(model, x, "stock-advi", max_iter=2000)
    assert (stock.status, stock.iterations) == ("max_iter", 2000)
    assert stock.elbo < emvb.fit(model, x, "advi").elbo - 1
    # PyMC's own one-draw estimates are of the same bound.
    last = stock.history[-100:, 1]
    assert stock.elbo == pytest.approx(last.mean(), abs=last.std())
