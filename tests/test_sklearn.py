import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import emvb
from emvb.sklearn import MixtureEstimator

FAITHFUL = emvb.datasets.load("faithful")


@parametrize_with_checks(
    [MixtureEstimator(), MixtureEstimator(method="vb", covariance_type="diag")]
)
def test_conventions(estimator, check):
    check(estimator)


def test_em_equals_gaussian_mixture():
    ours = MixtureEstimator(2, method="em").fit(FAITHFUL)
    peer = GaussianMixture(2, reg_covar=0, tol=1e-12, means_init=ours.means_).fit(FAITHFUL)
    for name in ("score", "bic", "aic", "predict", "predict_proba", "score_samples"):
        assert_allclose(getattr(ours, name)(FAITHFUL), getattr(peer, name)(FAITHFUL), atol=1e-4)
    assert ours.fit_.columns == ("eruptions", "waiting")


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), MixtureEstimator())
    grid = {"mixtureestimator__n_components": [1, 2], "mixtureestimator__method": ["em", "vb"]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(FAITHFUL)
    assert search.best_params_["mixtureestimator__n_components"] == 2
    assert (search.predict(FAITHFUL) == (FAITHFUL["eruptions"] > 3)).mean() > 0.99


def test_text_columns_and_missing_cells():
    rng = np.random.default_rng(0)
    kind = rng.random(200) < 0.5
    frame = pd.DataFrame({c: np.where(kind ^ (rng.random(200) < 0.05), "y", "n") for c in "abcde"})
    frame.loc[::17, "a"] = np.nan
    labels = MixtureEstimator(2, family="categorical").fit_predict(frame)
    assert (labels == kind).mean() == pytest.approx(1, abs=0.02)
