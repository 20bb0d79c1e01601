"""The factorial HMM, against sums over every path, an ordinary HMM, and simulated truth."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hmmlearn.hmm import GaussianHMM
from scipy import stats
from scipy.special import gammaln, logsumexp, multigammaln, softmax

import emvb
from emvb import elimination
from emvb.models.factorial import starts, steps
from emvb.priors import Role
from emvb.priors.block import public_values, read_points
from emvb.problem import Problem
from emvb.protocols import DRAWS, Q
from tests.cases import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")

PRIOR = {
    "concentration": 1.5,
    "mean": [0.5, -0.2],
    "mean_precision": 0.3,
    "degrees_of_freedom": 4.6,
    "scale": [[1.5, 0.2], [0.2, 2.0]],
}
METHODS = ("em", "map", "vem", "vem:mean-field", "vb", "vb:structured", "vb:mean-field")


def plain(iterations):
    return {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": iterations}


def random_theta(chains, k=2, d=2, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    root = noise * (np.eye(d) + np.tril(rng.normal(size=(d, d)), -1) / 3)
    return {
        "initial": rng.dirichlet(np.full(k, 5), chains),
        "transitions": 0.8 * np.eye(k) + 0.2 * rng.dirichlet(np.full(k, 5), (chains, k)),
        "coefficients": 1.5 * rng.normal(size=(1 + chains * (k - 1), d)),
        "covariance": root @ root.T,
    }


def features(states, k):
    """(..., terms) from states (..., chains)."""
    indicators = (states[..., None] == np.arange(1, k)).reshape(*states.shape[:-1], -1)
    return np.concatenate([np.ones((*states.shape[:-1], 1)), indicators], axis=-1)


def draw(theta, rows, missing=0.0, seed=0):
    """Rows and their states, by no code of the package's."""
    rng, (chains, k) = np.random.default_rng(seed), theta["initial"].shape
    states, chances = np.empty((rows, chains), dtype=int), theta["initial"]
    for t in range(rows):
        states[t] = (chances.cumsum(axis=1) < rng.random((chains, 1))).sum(axis=1)
        chances = theta["transitions"][np.arange(chains), states[t]]
    x = features(states, k) @ theta["coefficients"]
    x += rng.multivariate_normal(np.zeros(x.shape[1]), theta["covariance"], rows)
    return np.where(rng.random(x.shape) < missing, np.nan, x), states


def every_path(rows, chains, k):
    return np.indices((k,) * (rows * chains)).reshape(rows, chains, -1).transpose(2, 0, 1)


def log_joints(x, theta):
    """Every path (paths, rows, chains), and ln p(x, z) for each."""
    (chains, k), own = theta["initial"].shape, np.arange(len(theta["initial"]))
    z = every_path(len(x), chains, k)
    logs = np.log(theta["initial"][own, z[:, 0]]).sum(axis=1)
    logs += np.log(theta["transitions"][own, z[:, :-1], z[:, 1:]]).sum(axis=(1, 2))
    errors = x - features(z, k) @ theta["coefficients"]
    for t, seen in enumerate(~np.isnan(x)):
        if seen.any():
            noise = stats.multivariate_normal(cov=theta["covariance"][np.ix_(seen, seen)])
            logs += noise.logpdf(errors[:, t, seen])
    return z, logs


def log_evidence(x, chains, k, prior):
    """ln p(x), from the prior as it is stated: on every state's own contribution."""
    (rows, d), z = x.shape, every_path(len(x), chains, k)
    hot, alpha = np.eye(k)[z], prior["concentration"]
    counts = np.einsum("ptmi,ptmj->pmij", hot[:, :-1], hot[:, 1:])
    moves = gammaln(counts + alpha).sum(axis=3) - gammaln(counts.sum(axis=3) + k * alpha)
    logs = (moves + gammaln(k * alpha) - k * gammaln(alpha)).sum(axis=(1, 2)) - chains * np.log(k)
    s, centred = hot.reshape(len(z), rows, -1), x - prior["mean"]
    among_rows = np.eye(rows) + s @ s.mT / prior["mean_precision"]
    nu, scale = prior["degrees_of_freedom"], np.array(prior["scale"])
    after = scale + centred.T @ np.linalg.solve(among_rows, centred[None])
    logs -= (d * np.linalg.slogdet(among_rows)[1] + (nu + rows) * np.linalg.slogdet(after)[1]) / 2
    constant = multigammaln((nu + rows) / 2, d) - multigammaln(nu / 2, d)
    return (
        logsumexp(logs)
        + constant
        + (nu * np.linalg.slogdet(scale)[1] - rows * d * np.log(np.pi)) / 2
    )


def held_at(theta, x, **roles):
    model = emvb.FactorialHMM(*theta["initial"].shape, fixed=theta)
    return emvb.fit(model, x, **roles)


def bound(theta, x, q):
    model = emvb.FactorialHMM(*theta["initial"].shape, fixed=theta)
    sweep = Problem.of(model, x).sweep(Role.MAXIMUM)
    with np.errstate(all="ignore"):
        return sweep.log_likelihood(read_points(sweep.joint.blocks, theta), q)[0]


@pytest.mark.parametrize(("chains", "k", "rows"), [(2, 2, 6), (3, 2, 4), (2, 3, 4), (4, 2, 4)])
def test_the_exact_e_step_equals_the_sum_over_every_path(chains, k, rows):
    theta = random_theta(chains, k, d=3, noise=1.0)
    x = draw(theta, rows)[0]
    x[0, 1] = x[2] = x[3, :2] = np.nan
    (z, logs), fit = log_joints(x, theta), held_at(theta, x)
    assert fit.log_likelihood == pytest.approx(logsumexp(logs), abs=1e-10)
    np.testing.assert_allclose(fit.predict_proba(x), np.tensordot(softmax(logs), np.eye(k)[z], 1))
    prefixes = [logsumexp(log_joints(x[: t + 1], theta)[1]) for t in range(rows)]
    np.testing.assert_allclose(fit.score_samples(x).cumsum(), prefixes, atol=1e-10)
    means = np.tensordot(softmax(logs), features(z, k), 1) @ theta["coefficients"]
    np.testing.assert_allclose(fit.predictions(x)["mean_2"], means[:, 2])


def test_five_chains_are_an_hmm_on_their_joint_states():
    theta = random_theta(5, d=3, noise=1.0)
    x, peer = draw(theta, 60)[0], GaussianHMM(32, "tied")
    peer.startprob_, peer.transmat_ = (
        reduce(np.kron, theta[n]) for n in ("initial", "transitions")
    )
    states = every_path(1, 5, 2)[:, 0]
    peer.means_, peer.covars_ = features(states, 2) @ theta["coefficients"], theta["covariance"]
    (expected, chances), fit = peer.score_samples(x), held_at(theta, x)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-9)
    np.testing.assert_allclose(fit.predict_proba(x)[..., 1], chances @ states, atol=1e-10)


def test_an_iteration_is_the_textbook_one():
    theta = random_theta(2, noise=1.0)
    x = draw(theta, 7)[0]
    z, logs = log_joints(x, theta)
    q, phi, hot = softmax(logs), features(z, 2), np.eye(2)[z]
    gram = np.einsum("p,pti,ptj->ij", q, phi, phi)
    coefficients = np.linalg.solve(gram, np.tensordot(q, phi, 1).T @ x)
    errors, pairs = (
        x - phi @ coefficients,
        np.einsum("p,ptmi,ptmj->mij", q, hot[:, :-1], hot[:, 1:]),
    )
    expected = {
        "initial": np.tensordot(q, hot[:, 0], 1),
        "transitions": pairs / pairs.sum(axis=2, keepdims=True),
        "coefficients": coefficients,
        "covariance": np.einsum("p,pti,ptj->ij", q, errors, errors) / len(x),
    }
    fit = emvb.fit(emvb.FactorialHMM(2), x, init=theta, **plain(1))
    standard = fit.joint.canonical(read_points(fit.joint.blocks, expected))
    assert_same(
        fit.parameters, {n: v[0] for n, v in public_values(fit.joint.blocks, standard).items()}
    )


@pytest.mark.parametrize("role", [Role.MAXIMUM, Role.MODE])
def test_the_gradient_is_that_of_the_density(role):
    theta = random_theta(2, 3)
    x = draw(theta, 40, missing=0.25)[0]
    problem = Problem.of(emvb.FactorialHMM(2, 3, prior=PRIOR), x, sequence=np.arange(40) // 25)
    density = problem.density(role)
    u = density.coordinates(read_points(density.blocks, random_theta(2, 3, noise=1.0, seed=1)))
    numerical = density.differentiate(lambda v: density(v)[:, None], u[0])[:, 0]
    np.testing.assert_allclose(density.value_and_gradient(u)[1][0], numerical, atol=1e-4)


@pytest.mark.parametrize("method", ["em", "map", "vb"])
def test_one_chain_is_an_hmm_with_a_tied_covariance(method):
    x = draw(random_theta(1, 3, seed=2), 150)[0]
    x[::7, 0] = x[3::14, 1] = np.nan
    x[np.isnan(x).all(axis=1)] = 0.0
    ours = emvb.fit(emvb.FactorialHMM(1, 3, prior=PRIOR), x, method, seed=0)
    theirs = emvb.fit(emvb.HMM(emvb.Gaussian("tied"), 3, prior=PRIOR), x, method, seed=0)
    assert ours.objective.value == pytest.approx(theirs.objective.value, abs=1e-4)
    assert ours.n_parameters == theirs.n_parameters
    if method == "vb":
        state = (
            np.abs(theirs.parameters["means"] - ours.parameters["coefficients"][0]).argmin() // 2
        )
        sds = ours.posterior_sd["coefficients"][0], theirs.posterior_sd["means"][state]
        np.testing.assert_allclose(*sds, rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_mean_field_is_below_structured_is_below_exact(seed):
    theta = random_theta(3 + seed % 2, 2 + seed // 2, noise=1.5, seed=seed)
    x = draw(theta, 100, missing=0.1)[0]
    low, middle, high = (bound(theta, x, Q(name)) for name in ("mean-field", "structured", "exact"))
    assert low < middle < high


@pytest.mark.parametrize("chains", [2, 4])
def test_draws_average_to_the_expected_complete_likelihood(chains):
    theta = random_theta(chains, noise=1.0)
    x = draw(theta, 4)[0]
    _, logs = log_joints(x, theta)
    assert bound(theta, x, Q(DRAWS, 1500)) == pytest.approx(softmax(logs) @ logs, abs=0.3)


def test_each_richer_family_raises_the_elbo_towards_the_evidence():
    x, model = draw(random_theta(2), 7)[0], emvb.FactorialHMM(2, prior=PRIOR)
    fits = [emvb.fit(model, x, "vb:mean-field", init=random_theta(2))]
    for method in ("vb:structured", "vb"):
        fits.append(emvb.fit(model, x, method, init=fits[-1]))
    assert (np.diff([*(fit.elbo for fit in fits), log_evidence(x, 2, 2, PRIOR)]) > 0).all()


def test_vb_leaves_a_needless_chain_idle():
    x = draw(random_theta(2, d=3, noise=0.4, seed=3), 300)[0]
    fit = emvb.fit(emvb.FactorialHMM(3), x, "vb", seed=0)
    assert (fit.predict_proba(x).mean(axis=0).min(axis=1) < 0.01).sum() == 1


def test_the_elbo_is_exact_when_the_states_are_known():
    """With the chains held to one path, the rest is a conjugate regression."""
    states = np.column_stack([np.arange(9) % 2, np.zeros(9, dtype=int)])
    path = {"initial": [[1, 0], [1, 0]], "transitions": [[[0, 1], [1, 0]], np.eye(2)]}
    x = np.random.default_rng(0).normal(size=(9, 2))
    s = np.eye(2)[states].reshape(9, 4)
    among_rows, nu = np.eye(9) + s @ s.T / PRIOR["mean_precision"], PRIOR["degrees_of_freedom"]
    # A matrix t density, as a product of multivariate t forecasts of the whitened rows.
    white = np.linalg.solve(root := np.linalg.cholesky(among_rows), x - PRIOR["mean"])
    expected = -2 * np.log(root.diagonal()).sum()
    for t, row in enumerate(white):
        scale = PRIOR["scale"] + white[:t].T @ white[:t]
        expected += stats.multivariate_t(shape=scale / (nu + t - 1), df=nu + t - 1).logpdf(row)
    fit = emvb.fit(emvb.FactorialHMM(2, prior=PRIOR, fixed=path), x, "vb")
    assert fit.elbo == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_climbs(method):
    x = draw(random_theta(3), 90, missing=0.15)[0]
    sequence = np.repeat([0, 1, 2], [1, 7, 82])
    fit = emvb.fit(emvb.FactorialHMM(3), x, method, sequence=sequence, **plain(12))
    assert fit.iterations == 12
    assert (np.diff(fit.history[:, 1]) > -1e-8).all()


@pytest.mark.parametrize("method", ["em", "vem", "vb"])
def test_weights_are_repeats(method):
    theta, model = random_theta(2), emvb.FactorialHMM(2)
    parts = [draw(theta, 30, missing=0.1, seed=seed)[0] for seed in range(3)]
    options = {"init": theta, **plain(5)}
    weighted = emvb.fit(model, parts, method, weights=np.repeat([3, 0, 1], 30), **options)
    repeated = emvb.fit(model, [parts[0]] * 3 + [parts[2]], method, **options)
    assert weighted.objective.value == pytest.approx(repeated.objective.value, abs=1e-5)
    assert_same(weighted.parameters, repeated.parameters, atol=1e-4)


@pytest.mark.parametrize("method", ["em", "vem", "vb"])
def test_units_change_only_the_jacobian(method):
    x, model = draw(random_theta(2), 150, missing=0.1)[0], emvb.FactorialHMM(2)
    scales = np.array([1e-6, 1e3])
    usual, odd = (emvb.fit(model, y, method, seed=0) for y in (x, x * scales + [0, 1e8]))
    jacobian = np.isfinite(x).sum(axis=0) @ np.log(scales)
    assert odd.objective.value + jacobian == pytest.approx(usual.objective.value, abs=1e-3)
    effects = odd.parameters["coefficients"][1:] / scales
    np.testing.assert_allclose(effects, usual.parameters["coefficients"][1:], atol=1e-3)


def relabelled(theta, chains, states):
    k, d = states.shape[1], len(theta["covariance"])
    added = np.insert(theta["coefficients"][1:].reshape(-1, k - 1, d), 0, 0.0, axis=1)
    added = added[chains[:, None], states]
    baseline = theta["coefficients"][0] + added[:, 0].sum(axis=0)
    return theta | {
        "initial": theta["initial"][chains[:, None], states],
        "transitions": theta["transitions"][
            chains[:, None, None], states[..., None], states[:, None]
        ],
        "coefficients": np.vstack([baseline, *(added[:, 1:] - added[:, :1])]),
    }


def test_relabellings_change_neither_density_nor_standard_form():
    theta, rng = random_theta(3, 3), np.random.default_rng(0)
    density = Problem.of(emvb.FactorialHMM(3, 3), draw(theta, 30)[0]).density()
    joint, own = density.joint, read_points(density.blocks, theta)
    assert joint.log_copies == pytest.approx(np.log(6 * 6**3))
    for _ in range(5):
        orders = rng.permutation(3), rng.permuted(np.tile(np.arange(3), (3, 1)), axis=1)
        copy = read_points(density.blocks, relabelled(theta, *orders))
        assert density(density.coordinates(copy)) == pytest.approx(
            density(density.coordinates(own))
        )
        assert_same(joint.report(joint.canonical(copy)), joint.report(joint.canonical(own)))
        assert_same(joint.report(joint.nearest(copy, own)), joint.report(own))


def test_a_relabelled_posterior_has_the_same_elbo():
    theta, model = random_theta(2, 3), emvb.FactorialHMM(2, 3)
    x, copy = (
        draw(theta, 60)[0],
        relabelled(theta, np.array([1, 0]), np.array([[1, 2, 0], [0, 2, 1]])),
    )
    first, second = (emvb.fit(model, x, "vb", init=start, **plain(3)) for start in (theta, copy))
    assert_same(first.posterior_sd, second.posterior_sd)
    assert emvb.fit(model, x, "vb", init=second, **plain(0)).elbo == pytest.approx(first.elbo)


@pytest.mark.parametrize(
    ("fixed", "copies"),
    [
        ({"initial": 0.5}, 48),
        ({"initial": [0.3, 0.7]}, 6),
        ({"transitions": [np.eye(2) * p + (1 - p) / 2 for p in (0.1, 0.5, 0.9)]}, 8),
        ({"coefficients": np.arange(8).reshape(4, 2)}, 1),
    ],
)
def test_fixed_blocks_remove_relabellings(fixed, copies):
    problem = Problem.of(emvb.FactorialHMM(3, fixed=fixed), draw(random_theta(3), 30)[0])
    assert problem.joint().log_copies == pytest.approx(np.log(copies))


@pytest.mark.parametrize("method", ["em", "vem", "vb"])
def test_defaults_recover_the_chains_in_one_order(method):
    theta = random_theta(3, d=4, noise=0.4, seed=3)
    x, states = draw(theta, 400)
    fit = emvb.fit(emvb.FactorialHMM(3), x, method, seed=len(method))
    truth = fit.joint.report(fit.joint.canonical(read_points(fit.joint.blocks, theta)))
    assert fit.status == "converged"
    assert fit.n_parameters == 3 + 6 + 16 + 10
    np.testing.assert_allclose(fit.parameters["coefficients"], truth["coefficients"][0], atol=0.2)
    agreement = np.abs(np.corrcoef(fit.predict(x).T, states.T)[:3, 3:])
    assert (agreement.max(axis=0) > 0.97).all()


def test_random_starts_find_chains_that_alternate(monkeypatch):
    """Old Faithful's eruptions do. Two chains can do all that an HMM of two states can."""
    monkeypatch.setattr(starts.Guesser, "_by_residuals", starts.Guesser._at_random)
    x = emvb.datasets.load("faithful")
    one = emvb.fit(emvb.HMM(emvb.Gaussian("tied"), 2), x)
    fit = emvb.fit(emvb.FactorialHMM(2), x, seed=0, max_iter=12)
    assert fit.log_likelihood > one.log_likelihood


@pytest.mark.slow
@pytest.mark.parametrize(("chains", "k", "d"), [(6, 2, 3), (3, 3, 4), (4, 2, 1)])
def test_defaults_reach_the_optimum_with_fewer_columns_than_terms(chains, k, d):
    model = emvb.FactorialHMM(chains, k)
    for seed in range(2):
        theta = random_theta(chains, k, d, noise=0.3 if d > 1 else 0.1, seed=seed)
        x = draw(theta, 800, seed=seed)[0]
        best = emvb.fit(model, x, init=theta).log_likelihood
        assert emvb.fit(model, x, seed=0).log_likelihood > best - 1


@pytest.mark.slow
def test_mcem_reaches_the_maximum_likelihood():
    x, model = draw(random_theta(4, d=3, noise=0.8), 300)[0], emvb.FactorialHMM(4)
    best, found = (emvb.fit(model, x, method, seed=0) for method in ("em", "mcem"))
    assert found.log_likelihood == pytest.approx(best.log_likelihood, abs=0.3)


@pytest.mark.slow
def test_the_evidence_counts_every_relabelling():
    """The rows lie near all four joint means, so the posterior has one mode and its 8 copies."""
    states = np.array([[0, 0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]]).T
    x = states @ [[3, 1], [-1, 2]] + np.random.default_rng(0).normal(0, 0.1, (8, 2))
    prior = PRIOR | {"mean_precision": 0.003, "degrees_of_freedom": 20, "scale": 0.2 * np.eye(2)}
    found = emvb.evidence(emvb.FactorialHMM(2, prior=prior), x, seed=0, budget=3)
    error = found.log_evidence - log_evidence(x, 2, 2, prior)
    assert abs(error) < 4 * found.log_evidence_se < 0.2


def test_em_is_refused_where_the_joint_states_are_too_many():
    x = np.random.default_rng(0).normal(size=(500, 3))
    for chains in (18, 40, 100):
        assert not emvb.explain(emvb.FactorialHMM(chains), x).latent.tractable
        with pytest.raises(emvb.InputError, match=r"10\^\d+ operations.*use vem, mcem, vb"):
            emvb.fit(emvb.FactorialHMM(chains), x)
    few, more = (emvb.explain(emvb.FactorialHMM(chains), x).latent for chains in (7, 14))
    assert (more.tractable, more.route) == (True, "forward-backward")
    assert more.log10_operations - few.log10_operations == pytest.approx(np.log10(256), abs=0.05)


def test_out_of_reach_the_particle_filter_stands_in_and_says_so(monkeypatch):
    theta = random_theta(11, d=5)
    x = draw(theta, 120, missing=0.05)[0]
    fit = held_at(theta, x)
    exact, chances = fit.score_samples(x), fit.predict_proba(x)
    monkeypatch.setattr(elimination, "AFFORDABLE", 0.0)
    with pytest.warns(emvb.EmvbWarning, match="particle filter"):
        found = fit.score_samples(x)
    assert 0 < np.abs(found - exact).mean() < 0.02
    assert np.abs(fit.predict_proba(x) - chances).mean() < 0.1


def test_chains_that_cannot_move_do_not_underflow():
    theta = random_theta(2, d=1, noise=0.01) | {"transitions": np.array([np.eye(2)] * 2)}
    means = features(every_path(1, 2, 2)[:, 0], 2) @ theta["coefficients"]
    x = means.repeat([30, 1, 1, 31], axis=0)
    each = (
        stats.norm(means.T, 0.01).logpdf(x).sum(axis=0)
        + np.log(np.outer(*theta["initial"])).ravel()
    )
    assert held_at(theta, x).log_likelihood == pytest.approx(logsumexp(each), rel=1e-12)


def test_an_outlier_is_named():
    x = np.append(np.random.default_rng(0).normal(size=99), 1000)
    fit = emvb.fit(emvb.FactorialHMM(2), x, seed=0)
    assert any("state 1 of chain 0 explains only 1 row" in note for note in fit.notes)
    np.testing.assert_allclose(fit.parameters["transitions"].sum(axis=2), 1)
    assert fit.score(x) == pytest.approx(fit.log_likelihood)


def test_rows_with_no_noise_are_degenerate():
    x = draw(random_theta(2, d=1), 100)[1] @ [1.0, 2.5]
    fit = emvb.fit(emvb.FactorialHMM(2), x, seed=0)
    assert fit.status == "degenerate"
    assert "column 'x0' with no noise" in fit.notes[0]


def test_bad_input_is_named(monkeypatch):
    x, model = draw(random_theta(2), 50)[0], emvb.FactorialHMM(2)
    for make, message in [
        (lambda: emvb.FactorialHMM(0), "chains must be"),
        (lambda: emvb.FactorialHMM(2, 1), "k must be"),
        (lambda: emvb.FactorialHMM(10**6), "limit of 256 states"),
        (lambda: emvb.fit(model, x * [1, 0]), "'x1' is constant"),
        (lambda: emvb.fit(model, x * [1, 0], "vb"), "'x1' is constant"),
        (lambda: emvb.fit(model, x[:, [0, 0]]), "linearly dependent"),
        (lambda: emvb.fit(model, x[:4]), "at least 5"),
        (lambda: emvb.fit(model, x, "hard-em"), "a label for each row"),
    ]:
        with pytest.raises(emvb.InputError, match=message):
            make()
    monkeypatch.setattr(steps, "MOST_PATTERN_CELLS", 100)
    with pytest.raises(emvb.InputError, match="4 patterns of missing cells"):
        emvb.fit(model, draw(random_theta(2), 50, missing=0.4)[0])


def test_simulation_follows_the_parameters():
    theta = random_theta(2, 3)
    made = emvb.FactorialHMM(2, 3).simulate([15_000, 5_000], theta, seed=0)
    errors = made.data - features(made.labels, 3) @ theta["coefficients"]
    np.testing.assert_allclose(errors.T @ errors / len(errors), theta["covariance"], atol=0.01)
    hot = np.eye(3)[made.labels]
    pairs = np.einsum("tmi,tmj->mij", hot[:-1], hot[1:])
    np.testing.assert_allclose(
        pairs / pairs.sum(axis=2)[..., None], theta["transitions"], atol=0.02
    )


def test_draws_from_vb_have_its_moments_and_survive_saving(tmp_path):
    x = draw(random_theta(2), 80)[0]
    fit = emvb.fit(emvb.FactorialHMM(2), x, "vb", seed=0)
    chances, predicted = fit.predict_proba(x), fit.predictions(x)
    np.testing.assert_allclose(chances.sum(axis=2), 1)
    means = np.insert(chances[..., 1], 0, 1, axis=1) @ fit.parameters["coefficients"]
    np.testing.assert_allclose(predicted["mean_0"], means[:, 0], atol=0.1)
    spread = fit.draws()["coefficients"].std(axis=0)
    np.testing.assert_allclose(spread, fit.posterior_sd["coefficients"], rtol=0.06)
    fit.save(tmp_path / "fit.nc")
    loaded = emvb.load(tmp_path / "fit.nc")
    assert loaded.model == fit.model
    assert_same(loaded.predictions(x), fit.predictions(x))


@pytest.mark.parametrize("method", ["em", "vb"])
def test_a_streamed_file_gives_the_same_fit(method, tmp_path):
    theta, path = random_theta(2), tmp_path / "rows.csv"
    frame = pd.DataFrame(draw(theta, 900, missing=0.05)[0], columns=["a", "b"])
    frame.assign(run=np.arange(900) // 60).to_csv(path, index=False)
    options = {"sequence": "run", "init": theta, **plain(3)}
    sources = pd.read_csv(path), emvb.scan_table(path, cells=500)
    whole, streamed = (emvb.fit(emvb.FactorialHMM(2), each, method, **options) for each in sources)
    assert_same(streamed.parameters, whole.parameters, rtol=1e-9)
    assert_same(whole.predictions(emvb.scan_table(path, cells=500)), whole.predictions(sources[0]))
