import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from emvb.kernels import chain
from emvb.kernels.simd import padded
from emvb.priors import IMPOSSIBLE
from tests import oracles


def run(kernel, table, theta, lengths, frequencies):
    """The kernel's row scores, marginals and pair counts, for the second member of a batch."""
    edges = np.cumsum([0, *lengths])
    with np.errstate(all="ignore"):
        logs = {name: np.maximum(np.log(value), IMPOSSIBLE) for name, value in theta.items()}
        scores = padded(np.stack([-table.T, table.T]))
        scores[:, :, edges[:-1]] += logs["initial"][:, None]
        transitions = np.stack([logs["transitions"].T, logs["transitions"]]).copy()
        weights = padded(np.repeat(frequencies, lengths), 0)
        normalisers, pairs = kernel(scores, transitions, edges, weights)
    assert not scores[1, :, len(table) :].any()
    return normalisers[1, : len(table)], scores[1, :, : len(table)].T, pairs[1]


def random_chain(k, rows, pattern, spread):
    rng = np.random.default_rng(k)
    allowed = {"dense": 1, "cyclic": np.roll(np.eye(k), 1, 1), "one-way": np.tri(k).T}[pattern]
    transitions = rng.random((k, k)) * allowed
    theta = {
        "initial": rng.dirichlet(np.ones(k)),
        "transitions": transitions / transitions.sum(axis=1, keepdims=True),
    }
    return spread * rng.standard_normal((rows, k)), theta


@pytest.mark.parametrize("spread", [1, 400])
@pytest.mark.parametrize("pattern", ["dense", "cyclic", "one-way"])
@pytest.mark.parametrize(
    ("k", "lengths"), [(1, [3]), (2, [9]), (3, [1, 4, 1]), (8, [3]), (9, [2, 1]), (17, [2])]
)
def test_smoothing_and_decoding_match_a_sum_over_paths(k, lengths, pattern, spread):
    table, theta = random_chain(k, sum(lengths), pattern, spread)
    paths, joints = oracles.log_joints(table, theta, lengths)
    counts = np.array([oracles.transition_counts(z, k, lengths)[1] for z in paths])
    thrice, best = np.full(len(lengths), 3.0), joints.argmax()

    scores, marginals, pairs = run(chain.smooth, table, theta, lengths, thrice)
    assert_allclose(scores, oracles.row_scores(table, theta, lengths), rtol=1e-11, atol=1e-11)
    assert_allclose(marginals, 3 * oracles.marginals(table, theta, lengths), atol=1e-10)
    assert_allclose(pairs, 3 * np.tensordot(softmax(joints), counts, 1), atol=1e-10)

    scores, marginals, pairs = run(chain.decode, table, theta, lengths, thrice)
    assert_allclose(scores.sum(), joints[best], rtol=1e-12)
    assert_allclose(marginals, 3 * np.eye(k)[paths[best]])
    assert_allclose(pairs, 3 * counts[best])


@pytest.mark.parametrize("spread", [1, 30, 150, 400])
@pytest.mark.parametrize("pattern", ["dense", "cyclic", "one-way"])
@pytest.mark.parametrize("k", [2, 5, 11])
def test_long_chains_match_a_recursion_in_logs(k, pattern, spread):
    table, theta = random_chain(k, 301, pattern, spread)
    scores, marginals, pairs = run(chain.smooth, table, theta, [100, 201], [2.0, 0.5])
    assert_allclose(scores, oracles.row_scores(table, theta, [100, 201]), rtol=1e-10, atol=1e-9)
    assert_allclose(marginals.sum(axis=1), np.repeat([2, 0.5], [100, 201]))
    assert_allclose(pairs.sum(axis=0), np.delete(marginals, [0, 100], 0).sum(axis=0), atol=1e-8)


def test_a_forecast_never_borrows_a_forbidden_transition():
    # The second row suits state 1, which state 0 cannot reach; the third shows that it never did.
    theta = {"initial": np.array([1.0, 0]), "transitions": np.eye(2)}
    table = np.array([[0, 0], [-300, 0], [0, -400.0]])
    assert_allclose(run(chain.smooth, table, theta, [3], [1.0])[0], [0, -300, 0], atol=1e-9)


@pytest.mark.parametrize("kernel", [chain.smooth, chain.decode])
@pytest.mark.parametrize("state", range(3))
def test_a_broken_state_spoils_the_bound(kernel, state):
    table, theta = random_chain(3, 8, "dense", 1)
    table[:, state] = np.nan
    assert np.isnan(run(kernel, table, theta, [8], [1.0])[0].sum())


def test_walk_restarts_each_sequence_and_follows_the_rows():
    initial, cycle = np.cumsum([0, 1.0, 0]), np.roll(np.eye(3), 1, 1).cumsum(axis=1)
    uniforms = np.array([0, 0.5, 0.999, 0, 0.3, 0.7])
    assert chain.walk(initial, cycle, np.array([0, 4, 6]), uniforms).tolist() == [1, 2, 0, 1, 1, 2]
