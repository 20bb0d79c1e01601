import numpy as np
import pytest
from scipy import stats

from emvb.kernels.relevance import select_weights
from emvb.kernels.roots import singular_axes, square_root


def evidence(x, y, ratios, noise):
    return stats.multivariate_normal.logpdf(y, cov=(np.eye(len(y)) + x / ratios @ x.T) / noise)


@pytest.mark.parametrize("noise", [np.nan, 0.7])
@pytest.mark.parametrize("start", [np.inf, 1.0])
def test_each_change_climbs_the_evidence_to_a_maximum(noise, start):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 9)) + rng.normal(size=(25, 1))
    y = x[:, :3] @ [2, -1, 0.5] + rng.normal(size=25)
    gram, values = (both := np.column_stack([x, y])).T @ both, []
    for steps in (*range(12), 10_000):
        ratios, beta, value = select_weights(gram, np.full(9, start), 25.0, noise, 0.0, steps)
        values.append(evidence(x, y, ratios, beta))
        assert value - 12.5 * np.log(2 * np.pi) == pytest.approx(values[-1], rel=1e-11)
    assert (np.diff(values) >= 0).all()
    assert 0 < np.isinf(ratios).sum() < 9
    for j in range(9):
        for other in (*np.logspace(-2, 4, 13), np.inf):
            changed = np.where(np.arange(9) == j, other, ratios)
            assert evidence(x, y, changed, beta) <= values[-1] + 1e-9


@pytest.mark.parametrize("nudge", [1, 1e-9])
def test_a_root_keeps_even_a_tiny_residual(nudge):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 4))
    rows[:, 3] = rows[:, 0] + nudge * rows[:, 3]
    root = square_root(lambda: np.array_split(rows, 7), rows.shape)
    np.testing.assert_allclose(np.linalg.svdvals(root), np.linalg.svdvals(rows), rtol=1e-6)
    assert root.shape == (4, 4)


@pytest.mark.parametrize("shape", [(60, 40), (40, 60), (9, 5)])
@pytest.mark.parametrize("smallest", [0.1, 1e-9])
def test_singular_axes_drop_only_the_null_one(shape, smallest):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    sizes = np.append(np.geomspace(1, smallest, min(shape) - 1), 0)
    u, s, v = singular_axes(matrix := left * sizes @ right)
    np.testing.assert_allclose(np.sort(s)[::-1], sizes[:-1], rtol=1e-6)
    np.testing.assert_allclose(u * s @ v.T, matrix, atol=1e-13)
