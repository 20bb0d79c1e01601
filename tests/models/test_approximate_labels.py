"""Draws of the labels in mixtures and HMMs, and the HMM's q that factorises over time."""

import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import emvb
from emvb.kernels import approximate_chain, categorical
from emvb.priors import IMPOSSIBLE, Role
from emvb.priors.block import read_points, take
from emvb.problem import Problem
from emvb.protocols import DRAWS, Q
from tests.cases import CASES, EVERY

MEAN_FIELD = Q("mean-field")
GAUSSIAN = next(iter(CASES.values()))


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def local_step(model, data, theta, q, copies=1, **roles):
    sweep = Problem.of(model, data, **roles).sweep(Role.MAXIMUM)
    points = take(read_points(sweep.joint.blocks, theta), np.zeros(copies, dtype=int))
    (local,) = sweep.map(sweep.local(points, q))
    return local


def log_joint(table, log_initial, log_transitions):
    """Every path (paths, rows), and ln p(x, z) for each."""
    paths = np.array(list(itertools.product(range(table.shape[1]), repeat=len(table))))
    logs = table[np.arange(len(table)), paths].sum(axis=1) + log_initial[paths[:, 0]]
    return paths, logs + log_transitions[paths[:, :-1], paths[:, 1:]].sum(axis=1)


def chain_logs(theta):
    if "weights" in theta:
        return np.log(theta["weights"]), np.log([theta["weights"]] * 2)
    return np.log(theta["initial"]), np.log(theta["transitions"])


@pytest.mark.parametrize("kind", ["mixture", "hmm"])
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_many_draws_average_to_the_expected_complete_likelihood(case, kind):
    (x, _), theta = case.labelled(kind, n=9), case.theta(kind)
    paths, logs = log_joint(case.table(x, theta), *chain_logs(theta))
    local = local_step(case.model(kind), x, theta, Q(DRAWS, 10**9))
    assert local.bound[0] == pytest.approx(softmax(logs) @ logs, abs=1e-3)
    np.testing.assert_allclose(local.counts[0, 1], softmax(logs) @ paths.sum(axis=1), atol=1e-3)


@pytest.mark.parametrize("draws", [1, 8, 20, 500])
def test_the_counts_of_a_row_are_multinomial(draws):
    shares, rows = np.array([0.2, 0.0, 0.5, 0.3]), 4000
    table = np.tile(2 * shares[:, None], (1, 1, rows))
    categorical.draw(table, np.full(rows, 2.0), np.full(rows, draws), np.random.default_rng(draws))
    counts = table[0] * draws / 2
    expected = stats.multinomial(draws, shares)
    np.testing.assert_allclose(counts.mean(axis=1), expected.mean(), atol=0.035 * draws**0.5)
    np.testing.assert_allclose(np.cov(counts), expected.cov(), atol=0.025 * draws)
    assert not counts[1].any()


@pytest.mark.parametrize("kind", ["mixture", "hmm"])
def test_a_frequency_counts_as_that_many_units_in_the_noise_of_draws(kind):
    theta, x = GAUSSIAN.theta(kind), GAUSSIAN.labelled(kind, n=12)[0]
    x = (x + 4 * theta["means"].mean(axis=0)) / 5
    once, nine_times = (
        local_step(GAUSSIAN.model(kind), x, theta, Q(DRAWS, 2), 3000, weights=np.full(12, weight))
        for weight in (1.0, 9.0)
    )
    assert nine_times.counts[:, 0].var() / once.counts[:, 0].var() == pytest.approx(9, rel=0.15)


@pytest.mark.parametrize("contradicted", [False, True])
def test_single_paths_follow_the_posterior(contradicted):
    rng, copies = np.random.default_rng(0), 6000
    table, moves = rng.normal(size=(3, 3)), np.log(rng.dirichlet(np.ones(3), size=3))
    if contradicted:
        # No path can move, and the second row all but cancels the first's thousands of nats.
        moves = np.where(np.eye(3), 0.0, IMPOSSIBLE)
        table += np.outer([1, -1, 0], [0, 2000, 4000])
    _, logs = log_joint(table, np.zeros(3), moves)
    tables, edges = np.tile(table.T, (1, 1, copies)), np.arange(copies + 1) * 3
    ones = np.ones(3 * copies), np.ones(copies, dtype=int)
    terms, _ = approximate_chain.draw(tables, moves[None], edges, *ones, rng)
    codes = tables[0].argmax(axis=0).reshape(-1, 3) @ [9, 3, 1]
    np.testing.assert_allclose(np.bincount(codes, minlength=27) / copies, softmax(logs), atol=0.02)
    assert terms[0, :3].sum() == pytest.approx(np.logaddexp.reduce(logs))


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_the_mean_field_bound_is_the_likelihood_less_its_true_kl(case):
    (x, _), theta = case.labelled("hmm", n=9, missing=0.2), case.theta("hmm")
    paths, logs = log_joint(case.table(x, theta), *chain_logs(theta))
    local = local_step(case.model("hmm"), x, theta, MEAN_FIELD)
    q = local.marginals[0, paths, np.arange(9)].prod(axis=1)
    expected = np.logaddexp.reduce(logs) - stats.entropy(q, softmax(logs))
    assert local.bound[0] == pytest.approx(expected, abs=1e-8)
    assert local.bound[0] >= logs.max() - 1e-9


def test_mean_field_keeps_to_the_transitions_that_can_happen():
    x = np.random.default_rng(0).normal(np.arange(30) % 3)
    theta = {"transitions": np.roll(np.eye(3), 1, axis=1), "means": [0, 1, 2], "covariances": 1}
    model = emvb.HMM(emvb.Gaussian(), k=3)
    exact, found = (local_step(model, x, theta, q).bound[0] for q in (Q(), MEAN_FIELD))
    assert exact - 0.01 < found <= exact


@pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_vem_climbs_a_bound_on_the_likelihood(case):
    x, _ = case.labelled("hmm", n=120, missing=0.1)
    steps = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": 12}
    fit = emvb.fit(case.model("hmm"), x, method="vem", sequence=np.arange(120) // 50, **steps)
    assert fit.q_family == "mean-field"
    assert (np.diff(fit.history[:, 1]) > -1e-8).all()
    assert fit.history[0, 1] < fit.elbo < fit.log_likelihood


def test_vem_climbs_with_transitions_of_zero():
    x = np.random.default_rng(1).normal(np.tile(np.repeat([0, 2.5, 5], 15), 6))
    cycle = 0.7 * np.eye(3) + 0.3 * np.roll(np.eye(3), 1, axis=1)
    init = {"transitions": cycle, "means": [1, 2, 3], "covariances": 2}
    fit = emvb.fit(emvb.HMM(emvb.Gaussian(), k=3), x, method="vem", init=init)
    assert fit.status == "converged"
    np.testing.assert_array_equal(fit.parameters["transitions"] == 0, cycle == 0)
    assert (np.diff(fit.history[:, 1]) > -1e-8).all()
    assert fit.log_likelihood - 10 < fit.elbo < fit.log_likelihood


@pytest.mark.parametrize("kind", ["mixture", "hmm"])
def test_mcem_reaches_the_maximum_likelihood(kind):
    x, model = GAUSSIAN.labelled(kind)[0], GAUSSIAN.model(kind)
    best, found = (emvb.fit(model, x, method=method, seed=0) for method in ("em", "mcem"))
    assert found.log_likelihood == pytest.approx(best.log_likelihood, abs=0.05)
