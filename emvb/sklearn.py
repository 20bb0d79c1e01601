"""Mixtures as scikit-learn estimators, for `Pipeline` and `GridSearchCV`. Needs `emvb[sklearn]`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from emvb.arrays import Array
from emvb.families import Family
from emvb.families.keys import family_from_keys
from emvb.fitting import fit
from emvb.models import Mixture

__all__ = ["MixtureEstimator"]


class MixtureEstimator(DensityMixin, BaseEstimator):
    """A mixture of any family, by any method, with the methods of scikit-learn's `GaussianMixture`.

    Args:
        n_components: k.
        family: A family's name, as in a spec file, or a `Family`.
        covariance_type: For a named family that has covariances.
        method: As for `emvb.fit`. The default, "map", is EM under a weak prior, which takes the
            place of `reg_covar`: it has an answer on every fold, however small or collinear.
        prior, restarts, max_iter, tol: As for `emvb.Mixture` and `emvb.fit`.

    Attributes:
        fit_: The `emvb.Fit`. Each of its parameters is also an attribute, such as `means_`.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        family: str | Family = "gaussian",
        covariance_type: str = "full",
        method: str = "map",
        prior: Mapping[str, Any] | None = None,
        restarts: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.family = family
        self.covariance_type = covariance_type
        self.method = method
        self.prior = prior
        self.restarts = restarts
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _family(self) -> Family:
        if isinstance(self.family, Family):
            return self.family
        own = {} if self.covariance_type == "full" else {"covariance": self.covariance_type}
        return family_from_keys({"family": self.family, **own})

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _columns(self, X: Any, *, reset: bool) -> Any:
        """X as scikit-learn validates it, under its features' names."""
        X = validate_data(
            self,
            X,
            reset=reset,
            dtype=None if self._family().text else "numeric",
            ensure_all_finite="allow-nan",
            ensure_min_samples=2 if reset else 1,
        )
        names = getattr(self, "feature_names_in_", None)
        return X if names is None else dict(zip(names, X.T, strict=True))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to every column of X. `sample_weight` holds frequencies, and `y` is ignored."""
        rows = self._columns(X, reset=True)
        named = isinstance(rows, dict)
        if sample_weight is not None:
            size = len(next(iter(rows.values()))) if named else len(rows)
            sample_weight = _check_sample_weight(sample_weight, np.empty((size, 1)))
        self.fit_ = fit(
            Mixture(self._family(), self.n_components, prior=self.prior or {}),
            rows,
            self.method,
            columns=list(rows) if named else None,
            weights=sample_weight,
            restarts=self.restarts,
            max_iter=self.max_iter,
            tol=self.tol,
            seed=self._seed(),
        )
        for name, value in self.fit_.parameters.items():
            setattr(self, f"{name.replace('.', '_')}_", value)
        self.converged_ = self.fit_.status == "converged"
        self.n_iter_, self.lower_bound_ = self.fit_.iterations, self.fit_.objective.value
        return self

    def _new(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._columns(X, reset=False)

    def predict(self, X: Any) -> Array:
        rows = self._new(X)
        return self.fit_.predict(rows)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict_proba(self, X: Any) -> Array:
        rows = self._new(X)
        return self.fit_.predict_proba(rows)

    def score_samples(self, X: Any) -> Array:
        rows = self._new(X)
        return self.fit_.score_samples(rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of a row, as scikit-learn has it. `Fit.score` gives the total."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def bic(self, X: Any) -> float:
        scores = self.score_samples(X)
        return float(self.fit_.n_parameters * np.log(len(scores)) - 2 * scores.sum())

    def aic(self, X: Any) -> float:
        scores = self.score_samples(X)
        return float(2 * self.fit_.n_parameters - 2 * scores.sum())

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Rows from the fitted distribution, and their components."""
        check_is_fitted(self)
        drawn = self.fit_.sample(n_samples, seed=self._seed())
        return drawn.data, drawn.labels
