import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from emvb.data import as_data
from emvb.data.profile import STEPS, Profile
from emvb.data.scatter import Scatter


@pytest.mark.parametrize("gaps", [0, 0.7])
def test_summaries_keep_their_digits_far_from_zero(gaps):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(301, 3)) * [1, 1, 0]
    noise[1:][rng.random((300, 3)) < gaps] = np.nan
    data = as_data(rows := noise + np.array([0, 1e9, 0.1]))
    profile = Profile.of(data, np.asarray).with_quantiles(data, np.asarray)
    assert_allclose(profile.mean, np.nanmean(rows, axis=0), rtol=1e-12)
    assert_allclose(profile.variance, np.nanvar(noise, axis=0), rtol=1e-6)
    expected = np.nanquantile(rows, np.linspace(0, 1, STEPS + 1), axis=0, method="inverted_cdf")
    assert_array_equal(profile.quantiles, expected.T)


@pytest.mark.parametrize("rows", [5, 40])
def test_independent_columns_are_those_that_raise_the_rank(rows):
    columns = np.random.default_rng(0).integers(-9, 9, size=(rows, 11)).astype(float)
    columns[:, 0], columns[:, 2], columns[:, 4] = 1, 7, 0
    columns[:, 6] = columns[:, 1] - 2 * columns[:, 5]
    columns[:, 10] = columns[:, 9] + 3
    ranks = [np.linalg.matrix_rank(columns[:, :j]) for j in range(1, 12)]
    scatter = Scatter.of(columns * 10.0 ** np.arange(11), np.ones(rows), full=True)
    assert_array_equal(scatter.independent(has_intercept=True), np.diff([0, *ranks]))
