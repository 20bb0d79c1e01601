"""Student-t components: Gaussians whose precision each row stretches by a gamma variable u."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import digamma

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.families.base import Scores
from emvb.families.ellipsoids import Moments, Rows, student_log_density
from emvb.families.gaussian import Gaussian
from emvb.families.shapes import declare_shape, learn_shape
from emvb.priors import Beliefs, Block, Curve
from emvb.priors.part import Setting

#: Beyond this many degrees of freedom a t cannot be told from a Gaussian.
MOST_FREEDOM = 200.0


@dataclass(frozen=True)
class StudentT(Gaussian):
    """x ~ t(df[z], means[z], scales[z]), multivariate, with the Gaussian's four structures.

    Its statistics are the Gaussian's moments with weights r E[u], and Σ r E[ln u − u].
    """

    name: ClassVar[str] = "student-t"
    matrices: ClassVar[str] = "scales"

    def declare(self, setting: Setting) -> dict[str, Block]:
        return super().declare(setting) | declare_shape(
            setting, "df", ("component",), prior=(2.0, 0.1), guess=10.0, ceiling=MOST_FREEDOM
        )

    def conjugate(self, data: Data) -> set[str]:
        return set()

    def potential(self, beliefs: Beliefs) -> Any:
        return *super().potential(beliefs), beliefs["df"].mean

    def score(self, potential: Any, encoded: Rows) -> Scores:
        ellipsoids, blur, freedom = potential
        view = ellipsoids.view(encoded)
        distances = -2 * view.half_distances(-blur / 2)

        def summarise(weights: Array) -> tuple[Moments, Array]:
            # u | x ~ Gamma((ν + observed cells) / 2, (ν + distance) / 2).
            nu = freedom[..., None]
            shape, rate = (nu + view.observed) / 2, (nu + distances) / 2
            stretch = shape / rate
            tails = (weights * (digamma(shape) - np.log(rate) - stretch)).sum(axis=2)
            return view.moments(weights, stretch), tails

        return Scores(student_log_density(view, distances, freedom), summarise)

    def conditional(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        moments, tails = statistics
        if name != "df":
            return super().conditional(name, moments, beliefs)
        prior = self.blocks[name].prior_gradient
        return Curve(
            lambda nu: (
                (moments.count * (np.log(nu / 2) + 1 - digamma(nu / 2)) + tails) / 2 + prior(nu)
            )
        )

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        beliefs = learn_shape(self, "df", statistics, beliefs)
        for name in ("means", self.matrices):
            beliefs[name] = self.learn(name, statistics, beliefs)
        return beliefs

    def predictive(self, beliefs: Beliefs, cells: Array) -> None:
        return None

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        freedom = values["df"][labels, None]
        stretch = rng.chisquare(freedom) / freedom
        return values["means"][labels] + self._noise(values, labels, rng) / np.sqrt(stretch)
