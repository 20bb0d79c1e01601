"""The E-steps of latent Dirichlet allocation, against enumeration and the textbook bound."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad
from scipy.special import digamma, gammaln, logsumexp, softmax, xlogy

from emvb.kernels.simd import padded
from emvb.kernels.topics import mean_field
from emvb.kernels.topics.mixing import differentiate
from emvb.kernels.topics.urn import count_recursion, count_vectors, gibbs

DOCUMENTS = [[0, 3, 3, 1, 4], [], [2], [4, 4, 4, 0, 1, 1]]
COPIES = np.array([1.0, 2.0, 3.0, 0.5])
STARTS = np.cumsum([0, *map(len, DOCUMENTS)])
TOKENS = np.array(list(itertools.chain(*DOCUMENTS)))


def random_odds(k, batch=2):
    return np.random.default_rng(k).dirichlet(np.ones(5), (batch, k)).mT.copy()


def enumerated(odds, document, alpha):
    """ln p(words), E ln p(words, topics), E counts and E uses², from every assignment."""
    k, length = odds.shape[1], len(document)
    chosen = np.eye(k)[np.array(list(itertools.product(range(k), repeat=length)), dtype=int)]
    joint = (gammaln(alpha + chosen.sum(axis=1)) - gammaln(alpha)).sum(axis=1)
    joint += gammaln(k * alpha) - gammaln(k * alpha + length)
    joint += (chosen * np.log(odds[document])).sum(axis=(1, 2))
    expected = np.zeros_like(odds)
    np.add.at(expected, document, np.tensordot(softmax(joint), chosen, 1))
    return (
        logsumexp(joint),
        softmax(joint) @ joint,
        expected,
        softmax(joint) @ chosen.sum(axis=1) ** 2,
    )


def truths(odds, alpha):
    cases = [[enumerated(member, document, alpha) for document in DOCUMENTS] for member in odds]
    return [np.array([[case[part] for case in row] for row in cases]) for part in range(4)]


def run_mean_field(odds, alpha, memory):
    tols = np.full(len(odds), 1e-11)
    entries = STARTS, TOKENS, np.ones(len(TOKENS)), COPIES
    return mean_field.infer(odds, *entries, alpha, memory, tols)


@pytest.mark.parametrize(("k", "alpha"), [(1, 1.0), (2, 0.05), (3, 0.7), (5, 4.0)])
def test_count_recursion_equals_enumeration(k, alpha):
    odds = random_odds(k)
    bounds, expected, (uses, squares) = count_recursion(
        odds, STARTS, TOKENS, COPIES, alpha, count_vectors(k, 6)
    )
    likelihoods, _, counts, second = truths(odds, alpha)
    assert_allclose(squares, second, atol=1e-12)
    assert_allclose(bounds, likelihoods, atol=1e-12)
    assert_allclose(uses, counts.sum(axis=2), atol=1e-12)
    assert_allclose(expected, np.einsum("d,sdwj->swj", COPIES, counts), atol=1e-12)


def test_count_recursion_on_a_long_document_equals_quadrature():
    odds, tokens = np.array([[[0.8, 0.1], [0.2, 0.9]]]), np.tile([0, 0, 1], 500)
    bound, *_ = count_recursion(
        odds,
        np.array([0, 1500]),
        tokens,
        np.ones(1),
        2.0,
        count_vectors(2, 1500),
    )

    def ratio(p):
        likelihood = np.log(odds[0] @ [p, 1 - p]) @ [1000, 500]
        return stats.beta.pdf(p, 2, 2) * np.exp(likelihood - bound.item())

    assert_allclose(quad(ratio, 0, 1, points=[0.8])[0], 1, rtol=1e-8)


@pytest.mark.parametrize(("k", "alpha"), [(1, 1.0), (3, 0.01), (4, 2.5), (11, 0.3)])
def test_mean_field_gives_the_textbook_bound_at_a_fixed_point(k, alpha):
    odds, memory = random_odds(k), np.zeros((2, 4, k + 1))
    run_mean_field(odds, alpha, memory)  # One call stops after 500 steps.
    bounds, expected = run_mean_field(odds, alpha, memory)
    counts = np.zeros_like(odds)
    for s, d in np.ndindex(2, 4):
        gamma, scores = alpha + memory[s, d, :k], np.log(odds[s, DOCUMENTS[d]])
        logs = digamma(gamma) - digamma(gamma.sum())
        phi = softmax(scores + logs, axis=1)
        prior = gammaln(k * alpha) - k * gammaln(alpha) + (alpha - 1) * logs.sum()
        entropy = stats.dirichlet.entropy(gamma) - xlogy(phi, phi).sum()
        assert_allclose(bounds[s, d], prior + (phi * (scores + logs)).sum() + entropy, atol=1e-10)
        assert_allclose(gamma, alpha + phi.sum(axis=0), atol=1e-8)
        np.add.at(counts[s], DOCUMENTS[d], COPIES[d] * phi)
    assert_allclose(expected, counts, atol=1e-10)


def test_mean_field_stays_below_the_likelihood():
    odds = random_odds(3)
    bounds, _ = run_mean_field(odds, 0.5, np.zeros((2, 4, 4)))
    gaps = truths(odds, 0.5)[0] - bounds
    assert (gaps[:, [0, 2, 3]] > 0.01).all()


def test_a_dropped_topic_returns():
    odds, memory = np.tile([0.01, 0.3], (1, 5, 1)), np.zeros((1, 4, 3))
    run_mean_field(odds[..., ::-1].copy(), 0.05, memory)
    assert (memory[..., 1] < 1e-3).all()
    run_mean_field(odds, 0.05, memory)
    assert (memory[..., 0] < 1e-3).all()


def test_a_bad_member_spoils_only_itself():
    odds = random_odds(3)
    clean, _ = run_mean_field(odds, 0.5, np.zeros((2, 4, 4)))
    odds[0] = np.nan
    bounds, _ = run_mean_field(odds, 0.5, np.zeros((2, 4, 4)))
    assert np.isnan(bounds[0].sum())
    assert_allclose(bounds[1], clean[1])


@pytest.mark.parametrize("k", [3, 11])
def test_given_proportions_the_likelihood_and_its_slopes_are_those_of_dense_tables(k):
    topics, shares = random_odds(k), np.random.default_rng(0).dirichlet(np.ones(k), (2, 4))
    counts = np.array([np.bincount(np.array(words, dtype=int), minlength=5) for words in DOCUMENTS])
    points = padded(shares, 0.0), padded(topics, 0.0)
    by_shares, by_topics = map(np.zeros_like, points)
    entries = STARTS, TOKENS, np.ones(len(TOKENS)), COPIES
    fits, chances = differentiate(*points, entries, by_shares, by_topics), shares @ topics.mT
    assert_allclose(fits, (counts * np.log(chances)).sum(axis=2))
    assert_allclose(by_shares[..., :k], counts / chances @ topics)
    assert_allclose(by_topics[..., :k], (COPIES[:, None] * counts / chances).mT @ shares)


def test_gibbs_converges_to_the_posterior():
    odds, rng = random_odds(3), np.random.default_rng(0)
    labels = np.zeros((2, len(TOKENS)))
    joints, expected, (uses, squares) = gibbs(
        odds, STARTS, TOKENS, COPIES, 0.7, labels, 10_000, rng
    )
    _, means, counts, second = truths(odds, 0.7)
    assert_allclose(squares, second, rtol=0.05, atol=0.01)
    assert_allclose(joints, means, atol=0.05)
    assert_allclose(uses, counts.sum(axis=2), atol=0.05)
    assert_allclose(expected, np.einsum("d,sdwj->swj", COPIES, counts), atol=0.03)
