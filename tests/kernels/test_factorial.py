"""The E-steps for coupled chains, against sums over every path."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp

from emvb.kernels import chain
from emvb.kernels.factorial import approximate, exact, gibbs, particles
from emvb.kernels.factorial.potential import Expectations, Potential
from emvb.kernels.simd import padded

IMPOSSIBLE = -1e100


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def random_potential(chains, k, lengths, seed, strength=1.0, patterns=2, batch=2):
    rng, rows, size = np.random.default_rng(seed), sum(lengths), chains * k
    effects = strength * rng.normal(size=(batch, patterns, size, 2))
    which = rng.integers(patterns, size=rows)
    seen = strength * np.sqrt(chains) * rng.normal(size=(rows, 2))
    return Potential(
        padded(np.einsum("btjd,td->bjt", effects[:, which], seen), 0.0),
        -effects @ effects.mT,
        np.log(rng.dirichlet(np.ones(k), size=(batch, chains))),
        np.log(rng.dirichlet(np.ones(k), size=(batch, chains, k))),
        padded(which),
        np.cumsum([0, *lengths]),
        padded(np.repeat(rng.integers(1, 4, len(lengths)), lengths).astype(float), 0.0),
    )


def joint_states(potential):
    """The joint states' one-hot vectors, scores (batch, states, rows) and log transitions."""
    chains, k = potential.chains, potential.k
    states = np.array(list(itertools.product(range(k), repeat=chains)))
    hot = np.eye(k)[states].reshape(len(states), -1)
    quadratic = np.einsum("zi,bpij,zj->bzp", hot, potential.couplings, hot) / 2
    moves = sum(
        potential.log_transitions[:, m][:, states[:, m, None], states[:, m]] for m in range(chains)
    )
    scores = hot @ potential.fields + quadratic[..., potential.patterns]
    scores[..., potential.edges[:-1]] += hot @ potential.log_initial.reshape(-1, chains * k, 1)
    return hot, scores, moves


def every_path(potential):
    """Exact expectations, with each sequence's log-likelihood as the term of its first row."""
    (hot, scores, moves), result = joint_states(potential), Expectations.zeros(potential)
    by_chain = hot.reshape(len(hot), potential.chains, -1)
    for s, (first, last) in itertools.product(
        range(len(scores)), itertools.pairwise(potential.edges)
    ):
        paths = np.indices((len(hot),) * (last - first)).reshape(last - first, -1).T
        logs = scores[s, paths, np.arange(first, last)].sum(axis=1)
        logs += moves[s, paths[:, :-1], paths[:, 1:]].sum(axis=1)
        result.terms[s, first] = logsumexp(logs)
        shares, frequency = np.exp(logs - logsumexp(logs)), potential.frequencies[first]
        for t, now in enumerate(paths.T, start=first):
            result.marginals[s, :, t] = shares @ hot[now]
            result.products[s, potential.patterns[t]] += frequency * hot[now].T * shares @ hot[now]
        for before, now in itertools.pairwise(paths.T):
            counts = np.einsum("p,pmi,pmj->mij", shares, by_chain[before], by_chain[now])
            result.pairs[s] += frequency * counts
    return result


def assert_same(found, expected, potential, tolerance=1e-10):
    totals = [np.add.reduceat(r.terms, potential.edges[:-1], axis=1) for r in (found, expected)]
    np.testing.assert_allclose(*totals, rtol=1e-11, atol=tolerance)
    for mine, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_allclose(mine, theirs, atol=tolerance)


def smooth(potential):
    return exact.solve(potential)[1]()


def bound(result, potential):
    return result.terms @ potential.frequencies


def nothing(potential):
    return np.full(potential.fields.shape, np.nan)


def restricted(potential, step):
    return approximate.infer(potential, step, nothing(potential), nothing(potential)[:, 0, 0])


SIZES = [
    (1, 2, [6, 1]),
    (2, 2, [1, 5, 3]),
    (4, 2, [3, 2]),
    (5, 2, [3, 2]),
    (3, 3, [3, 1]),
    (2, 5, [3]),
    (1, 17, [3]),
    (3, 4, [2, 1]),
]


@pytest.mark.parametrize(("chains", "k", "lengths"), SIZES)
def test_exact_equals_the_sum_over_every_path(chains, k, lengths):
    potential = random_potential(chains, k, lengths, seed=chains)
    assert_same(smooth(potential), every_path(potential), potential)


@pytest.mark.parametrize(("chains", "k", "lengths"), SIZES[1:])
def test_exact_survives_transitions_that_the_data_contradict(chains, k, lengths):
    """The chains cannot move, and the rows disagree about their states by thousands of nats."""
    potential = random_potential(chains, k, lengths, seed=k, strength=30)
    potential.log_transitions[0] = np.where(np.eye(k), 0.0, IMPOSSIBLE)
    potential.log_transitions[1] = np.where(np.eye(k), 0.0, -400.0)
    assert_same(smooth(potential), every_path(potential), potential, 1e-8)


@pytest.mark.parametrize("cells", [(2**20, 2**23), (200, 2**23), (1, 1)])
def test_exact_equals_one_chain_on_the_joint_states_whatever_it_may_store(monkeypatch, cells):
    monkeypatch.setattr(exact, "CELLS", cells[0])
    monkeypatch.setattr(exact, "CHECKPOINT_CELLS", cells[1])
    potential = random_potential(6, 2, [1, 7, 60], seed=0, patterns=3)
    hot, table, moves = joint_states(potential)
    table = np.ascontiguousarray(table)
    terms, _ = chain.smooth(table, moves.copy(), potential.edges, potential.frequencies)
    found = smooth(potential)
    np.testing.assert_allclose(found.terms[:, :68], terms[:, :68], atol=1e-11)
    np.testing.assert_allclose(found.marginals * potential.frequencies, hot.T @ table, atol=1e-11)
    np.testing.assert_array_equal(exact.solve(potential)[0], found.terms)


@pytest.mark.parametrize("seed", range(12))
def test_mean_field_is_below_structured_is_below_exact(seed):
    potential = random_potential(2 + seed % 3, 2 + seed % 2, [30, 1, 9], seed, 0.5 + seed % 4)
    steps = approximate.mean_field, approximate.structured
    low, middle = (bound(restricted(potential, step), potential) for step in steps)
    assert (low <= middle + 1e-9).all()
    assert (middle <= bound(smooth(potential), potential) + 1e-9).all()


def test_structured_is_exact_for_chains_that_are_not_coupled():
    potential = random_potential(2, 3, [4, 2], seed=1)
    potential = replace(
        potential, couplings=potential.couplings * np.kron(np.eye(2), np.ones((3, 3)))
    )
    found = restricted(potential, approximate.structured)
    assert_same(found, every_path(potential), potential)


def test_the_mean_field_bound_is_the_expectation_that_defines_it():
    potential = random_potential(2, 2, [5], seed=2, batch=1)
    found = restricted(potential, approximate.mean_field)
    hot, scores, moves = joint_states(potential)
    q = np.exp(hot @ np.log(found.marginals[0, :, :5]))
    expected = (q * (scores[0, :, :5] - np.log(q))).sum() + (
        q[:, :-1] * (moves[0] @ q[:, 1:])
    ).sum()
    assert found.terms.sum() == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("step", [approximate.mean_field, approximate.structured])
def test_a_warm_start_never_lowers_the_bound(step):
    potential = random_potential(4, 2, [50], seed=3, strength=2)
    memory = np.full(potential.fields.shape, 0.5), np.array([2.0, 5.0])
    bounds = [bound(approximate.infer(potential, step, *memory), potential) for _ in range(8)]
    assert (np.diff(bounds, axis=0) > -1e-9).all()
    assert (bounds[-1] > bounds[0]).all()


@pytest.mark.parametrize("chains", [3, 5])
def test_gibbs_averages_reach_the_exact_expectations(chains):
    potential = random_potential(chains, 2, [3, 2], seed=4, strength=0.7)
    found = gibbs.sample(potential, nothing(potential), 3000, np.random.default_rng(0))
    expected = every_path(potential)
    np.testing.assert_allclose(found.marginals, expected.marginals, atol=0.05)
    np.testing.assert_allclose(found.products, expected.products, atol=0.3)
    np.testing.assert_allclose(found.pairs, expected.pairs, atol=0.3)


@pytest.mark.parametrize("chains", [3, 5])
def test_a_failed_member_leaves_the_others_alone(chains):
    potential = random_potential(chains, 2, [20], seed=5)
    potential.couplings[0] = potential.fields[0] = np.nan
    rng = np.random.default_rng(0)
    for terms in (
        smooth(potential).terms,
        restricted(potential, approximate.structured).terms,
        restricted(potential, approximate.mean_field).terms,
        gibbs.sample(potential, nothing(potential), 2, rng).terms,
        particles.run(potential, 8, rng).normalisers,
    ):
        assert np.isnan(terms[0, :20]).all()
        assert np.isfinite(terms[1]).all()


def test_particles_are_exact_while_there_is_room_for_every_joint_state():
    potential = random_potential(3, 3, [30, 2], seed=6)
    found = particles.run(potential, 27, np.random.default_rng(0)).normalisers
    np.testing.assert_allclose(found, exact.solve(potential)[0], atol=1e-9)


def test_the_structured_q_escapes_the_local_optima_of_chains_that_explain_each_other():
    """Six chains in three columns with little noise: their states are all but certain."""
    rng, chains, rows = np.random.default_rng(0), 6, 2400
    effects = 30 * rng.normal(size=(2 * chains, 3))
    states = np.cumsum(rng.random((chains, rows)) < 0.05, axis=1) % 2
    hot = (states[:, None] == np.arange(2)[:, None]).reshape(-1, rows)
    potential = Potential(
        (effects @ (effects.T @ hot + rng.normal(size=(3, rows))))[None],
        -(effects @ effects.T)[None, None],
        np.full((1, chains, 2), np.log(0.5)),
        np.tile(np.log([[0.95, 0.05], [0.05, 0.95]]), (1, chains, 1, 1)),
        np.zeros(rows, dtype=int),
        np.array([0, rows]),
        np.ones(rows),
    )
    found = restricted(potential, approximate.structured)
    assert bound(found, potential) > bound(smooth(potential), potential) - 1


def test_particles_estimate_the_likelihood_without_bias():
    one = random_potential(4, 2, [6], seed=7, batch=1)
    copies = one.take(np.zeros(4000, dtype=int))
    found = particles.run(copies, 4, np.random.default_rng(0)).normalisers
    ratios = np.exp(found[:, :6].sum(axis=1) - exact.solve(one)[0].sum())
    assert ratios.std() > 0.1
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(len(ratios))
