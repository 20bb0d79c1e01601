"""The kernels that make, or consume, a table of scores for independent rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from emvb.families.ellipsoids import Ellipsoids, Rows
from emvb.kernels import categorical, clustering, linalg, lookup
from emvb.kernels.simd import padded
from emvb.priors import IMPOSSIBLE


def positive_definite(rng, *shape, b):
    root = rng.standard_normal((*shape, b, b + 3))
    return root @ root.mT


@pytest.mark.parametrize("b", [1, 2, 3, 7, 13])
def test_whiten_inverts_each_matrix_and_marks_bad_ones(b):
    matrices = positive_definite(np.random.default_rng(b), 2, 3, b=b)
    matrices[1, 2] *= -1
    factors, log_dets = linalg.whiten(matrices)
    assert_allclose(factors[0], np.linalg.inv(np.linalg.cholesky(matrices[0])), atol=1e-12)
    assert_allclose(log_dets[0], np.linalg.slogdet(matrices[0])[1], rtol=1e-12)
    assert_allclose(linalg.invert(matrices)[1, :2], np.linalg.inv(matrices[1, :2]), atol=1e-12)
    assert_array_equal(np.isnan(log_dets), [[0, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize("correlated", [True, False])
@pytest.mark.parametrize(
    ("d", "n"), list(enumerate([1, 7, 521, 255, 257, 9, 33, 264, 5, 17, 3, 65, 259], start=1))
)
def test_distances_and_moments_match_the_conditional_gaussian(d, n, correlated, missing):
    rng, b = np.random.default_rng(d), d if correlated else 1
    x = np.where(rng.random((n, d)) < missing, np.nan, rng.normal(3, 2, (n, d)))
    means, weights = rng.normal(3, 1, (2, d)), rng.random((2, n))
    blocks = positive_definite(rng, 2, d // b, b=b)
    ellipsoids = Ellipsoids.of(means[None], *linalg.whiten(blocks[None]))
    view = ellipsoids.view(Rows.of(padded(x.T), b))
    distances, moments = view.distances()[0], view.moments(padded(weights, 0)[None])
    corrections = np.broadcast_to(view.corrections, (1, *distances.shape))[0]
    for j in range(2):
        matrix = blocks[j, 0] if correlated else np.diag(blocks[j].ravel())
        first, second, expected = np.zeros(d), np.zeros((d, d)), []
        for row, weight in zip(x - means[j], weights[j], strict=True):
            seen = ~np.isnan(row)
            inner = matrix[np.ix_(seen, seen)]
            gain = matrix[:, seen] @ np.linalg.inv(inner)
            expected.append([row[seen] @ np.linalg.solve(inner, row[seen]), np.linalg.det(inner)])
            first += weight * (filled := gain @ row[seen])
            second += weight * (np.outer(filled, filled) + matrix - gain @ matrix[seen])
        determinants = np.exp(ellipsoids.log_dets[0, j] - 2 * corrections[j, :n])
        assert_allclose(np.c_[distances[j, :n], determinants], expected, rtol=1e-9, atol=1e-12)
        assert_allclose(moments.mass[0, j], weights[j].sum(), rtol=1e-13)
        assert_allclose(moments.first[0, j], first, atol=1e-9)
        wanted = second if correlated else np.diag(second)
        assert_allclose(moments.second[0, j].ravel(), wanted.ravel(), atol=1e-8)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(("k", "rows"), [(1, 8), (2, 256), (5, 264), (17, 520)])
def test_responsibilities(k, rows, hard):
    rng = np.random.default_rng(k)
    table = rng.standard_normal((3, k, rows)) * np.geomspace(0.1, 1e4, rows)
    table[:, 1:, 0] = IMPOSSIBLE
    log_weights, frequencies = rng.standard_normal((3, k)), rng.integers(0, 4, rows) * 1.0
    scores = table + log_weights[..., None]
    if hard:
        tops, q = scores.max(axis=1), scores.argmax(axis=1)[:, None] == np.c_[:k]
    else:
        tops, q = special.logsumexp(scores, axis=1), special.softmax(scores, axis=1)
    kernel = categorical.hardmax if hard else categorical.softmax
    normalisers, bounds, counts = kernel(table, log_weights, frequencies)
    assert_allclose(normalisers, tops, rtol=1e-14, atol=1e-14)
    assert_allclose(bounds, tops @ frequencies, rtol=1e-12)
    assert_allclose(table, q * frequencies, rtol=1e-13, atol=1e-200)
    assert_allclose(counts, q @ frequencies, rtol=1e-13)


@pytest.mark.parametrize("kernel", [categorical.softmax, categorical.hardmax])
@pytest.mark.parametrize("component", range(3))
def test_a_broken_component_spoils_only_its_own_member(kernel, component):
    table = np.zeros((2, 3, 8))
    table[0, component] = np.nan
    _, bounds, _ = kernel(table, np.zeros((2, 3)), np.ones(8))
    assert_array_equal(np.isnan(bounds), [True, False])


def test_gather_and_scatter_equal_products_with_the_incidence_matrix():
    rng = np.random.default_rng(0)
    codes, entries, weights = (
        rng.integers(0, 5, (3, 11), "u4"),
        rng.random((2, 5)),
        rng.random((2, 11)),
    )
    incidence = (codes[..., None] == np.arange(5)).sum(axis=0)
    assert_allclose(lookup.gather(entries, codes), entries @ incidence.T)
    assert_allclose(lookup.scatter(weights, codes, 5), weights @ incidence)


def test_partition_finds_separate_clusters_and_ignores_rows_of_no_weight():
    rng = np.random.default_rng(0)
    truth = np.arange(96) % 4
    points, weights = rng.normal(50 * np.eye(4)[:, truth]), np.ones(96)
    points[:, 0], weights[0] = 1e6, 0
    found = clustering.partition(np.ascontiguousarray(points), weights, rng.random((4, 3)), True, 3)
    table = stats.contingency.crosstab(truth[1:], found[1:]).count
    assert sorted(table[table > 0]) == [23, 24, 24, 24]
