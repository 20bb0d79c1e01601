"""The predictive distribution: for each draw of θ a Gaussian, and over the draws their mixture."""

from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.models.regression.basis import Basis, Piece
from emvb.priors.normal import LOG_TWO_PI

_COLUMNS = ("mean", "sd", "mean_sd", "log_density")
_CELLS = 2**21


@dataclass(frozen=True, eq=False)
class Forecast:
    """
    Attributes:
        levels, noises: (draws,) the level and the noise's variance.
        weights: (draws, p) or, if they are known by their moments instead, (1, p).
        level, mean: The posterior means of the level and of the weights.
        covariance: (p, p) that of the weights, unless their draws show it.
    """

    levels: Array
    noises: Array
    weights: Array
    level: float
    mean: Array
    covariance: Array | None

    def table(self, basis: Basis, data: Data) -> Parameters:
        """Each row's `mean`, the `sd` of a new response and that of the mean, and `log_density`."""
        pieces = map(self._columns, basis.pieces(data, most=_CELLS // len(self.noises)))
        return dict(zip(_COLUMNS, np.concatenate(list(pieces), axis=1), strict=True))

    def _columns(self, piece: Piece) -> Array:
        phi, spread = piece.features, np.zeros(len(piece.features))
        if self.covariance is not None:
            used = np.flatnonzero(self.covariance.diagonal())
            pulled = phi[:, used] @ self.covariance[used[:, None], used]
            spread = np.maximum(np.vecdot(pulled, phi[:, used]), 0)
        means = self.levels[:, None] + self.weights @ phi.T + piece.offset
        variances = self.noises[:, None] + spread
        logs = -((piece.response - means) ** 2 / variances + np.log(variances) + LOG_TWO_PI) / 2
        doubt = means.var(axis=0) + spread
        return np.array(
            [
                self.level + phi @ self.mean + piece.offset,
                np.sqrt(doubt + self.noises.mean()),
                np.sqrt(doubt),
                np.logaddexp.reduce(logs, axis=0) - np.log(len(logs)),
            ]
        )
