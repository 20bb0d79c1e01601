"""ln p = F + KL and its consequences, with every term from brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr, log_softmax, logsumexp, softmax

import emvb
from tests import oracles
from tests.cases import CASES, EVERY, MODELS, assert_same, some, table

every_kind = pytest.mark.parametrize("kind", MODELS)


def terms(case, x, theta, q):
    """ln p, Q, H and KL for a q that is listed over every z."""
    _, joints = oracles.log_joints(case.table(x, theta), theta)
    entropy = entr(q).sum()
    return logsumexp(joints), q @ joints, entropy, -entropy - q @ log_softmax(joints)


@pytest.mark.parametrize("case", EVERY, ids=str)
@every_kind
def test_the_bound_for_a_random_q_and_for_the_exact_one(case, kind):
    x, theta = case.data(kind, 10, seed=3), case.theta(kind)
    x[:3] = np.arange(3)[:, None] if case.name == "categorical" else x[:3]
    em, rows = emvb.EM(case.model(kind), x), np.random.default_rng(0).dirichlet([1, 1], len(x))
    z, joints = oracles.log_joints(case.table(x, theta), theta)
    exact = em.e_step(theta)
    for q, listed in ((rows, rows[np.arange(len(x)), z].prod(axis=1)), (exact, softmax(joints))):
        likelihood, expected, entropy, kl = terms(case, x, theta, listed)
        found = em.log_likelihood(theta), em.expected_log_joint(q, theta), em.entropy(q)
        assert_allclose(found, [likelihood, expected, entropy], rtol=1e-10, atol=1e-10)
        assert_allclose([em.kl(q, theta), em.F(q, theta)], [kl, likelihood - kl], atol=1e-9)
    assert em.F(rows, theta) < em.log_likelihood(theta)
    assert abs(em.kl(exact, theta)) < 1e-10
    assert_allclose(exact, oracles.marginals(case.table(x, theta), theta), atol=1e-12)


@pytest.mark.parametrize("case", some("gaussian-tied", "poisson", "student-full"), ids=str)
@every_kind
def test_half_steps_match_brute_force(case, kind):
    x, theta = case.data(kind, 12, missing=0.05, seed=3), case.theta(kind)
    em = emvb.EM(case.model(kind), x)
    steps, new = em.half_steps(theta)
    q = softmax(oracles.log_joints(case.table(x, theta), theta)[1])
    for step, at in zip(steps, (theta, new), strict=True):
        found = step.log_likelihood, step.Q, step.H, step.KL
        assert_allclose(found, terms(case, x, at, q), atol=1e-8)
    assert em.Q(new, theta) == pytest.approx(steps[1].Q)


@pytest.mark.parametrize("case", EVERY, ids=str)
@every_kind
def test_the_trace_is_a_staircase(case, kind):
    options = {"init": case.theta(kind), "accelerate": False, "tol": 0, "max_iter": 3}
    fit = emvb.fit(case.model(kind), case.data(kind, 60, missing=0.1), trace=True, **options)
    assert [step.step for step in fit.trace] == ["E", "M"] * 3
    for after_e, after_m in zip(fit.trace[::2], fit.trace[1::2], strict=True):
        assert abs(after_e.KL) < 1e-9
        assert after_m.log_likelihood == pytest.approx(after_m.F + after_m.KL, abs=1e-9)
        rise = after_m.log_likelihood - after_e.log_likelihood
        assert rise + 1e-9 > after_m.F - after_e.F > -1e-9
    assert_allclose([step.log_likelihood for step in fit.trace[1::2]], fit.history[1:, 1])


@pytest.mark.parametrize("method", ["em", "map", "hard-em"])
@every_kind
def test_stepping_by_hand_gives_the_iterates_of_fit(kind, method):
    case = CASES["student-full"]
    model, x = case.model(kind), case.data(kind, missing=0.1)
    em, theta = emvb.EM(model, x, method), case.theta(kind)
    fit = emvb.fit(model, x, method, init=theta, accelerate=False, tol=0, max_iter=4)
    for _ in range(4):
        theta = em.m_step(em.e_step(theta), theta)
    assert_same(fit.parameters, theta)


def test_an_m_step_needs_no_previous_theta():
    x = table("faithful").to_numpy()
    q = np.random.default_rng(0).dirichlet([1, 1], len(x))
    expected = {
        "weights": q.mean(axis=0),
        "means": [np.average(x, axis=0, weights=w) for w in q.T],
        "covariances": [np.cov(x.T, aweights=w, ddof=0) for w in q.T],
    }
    assert_same(emvb.EM(emvb.Mixture(emvb.Gaussian(), 2), x).m_step(q), expected, rtol=1e-11)
