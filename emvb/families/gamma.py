"""Gamma components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import digamma, gammaln

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.families.base import PER_COLUMN, POSITIVES, Domain
from emvb.families.exponential import ExponentialFamily
from emvb.families.integrals import Collapse, Rates
from emvb.families.rates import declare_rates
from emvb.families.shapes import declare_shape, learn_shape
from emvb.priors import Beliefs, Block, Curve, Role
from emvb.priors.part import Setting

#: Past this shape, a coefficient of variation of 10⁻⁵, the density is lost in rounding.
MOST_SHAPE = 1e10


@dataclass(frozen=True)
class Gamma(ExponentialFamily):
    """x ~ Gamma(shapes[z], rates[z]), independently in each column. VB keeps shapes as points."""

    name: ClassVar[str] = "gamma"

    @property
    def terms(self) -> int:
        return 3

    @property
    def domain(self) -> Domain:
        return POSITIVES

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        return np.log(cells)

    def declare(self, setting: Setting) -> dict[str, Block]:
        # The variance of ln x is close to 1/a + 1/a² for shape a.
        spread = np.maximum(setting.profile.variance, 1 / MOST_SHAPE)
        shape = (1 + np.sqrt(1 + 4 * spread)) / (2 * spread)
        # Components are tighter than the whole, which raises both parameters.
        headroom = 25.0 * setting.k**2 / setting.profile.tightness(setting.k, 1 / setting.k**2)
        smallness = np.fmax(np.exp(setting.profile.mean - setting.profile.low(0.5 / setting.k)), 1)
        prior = 1.0, 1 / (headroom * shape)
        return declare_shape(
            setting, "shapes", PER_COLUMN, prior=prior, guess=shape, ceiling=MOST_SHAPE
        ) | declare_rates(setting, shape / np.exp(setting.profile.mean), headroom * smallness)

    def check_estimable(self, data: Data) -> None:
        if self.blocks["shapes"].role is not Role.FIXED:
            self.refuse_constant_columns()

    def conjugate(self, data: Data) -> set[str]:
        return {"rates"}

    def integrate(self, cells: Array) -> Collapse:
        count, total, logs = self.row_statistics(self.encode(cells))
        shape = self.blocks["shapes"].guess
        term = Rates.term("rates", self.blocks["rates"].prior, count * shape, total)
        return Collapse(((shape - 1) * logs - count * gammaln(shape)).sum(axis=2), [term])

    def features(self, cells: Array) -> Sequence[Array | float]:
        return 1.0, cells, np.log(cells)

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        shape, rate = beliefs["shapes"].mean, beliefs["rates"]
        return shape * rate.mean_log - gammaln(shape), -rate.mean, shape - 1

    def conditional(self, name: str, statistics: Array, beliefs: Beliefs) -> Any:
        block, (count, total, logs) = self.blocks[name], statistics
        if name == "rates":
            return block.base.updated(count * beliefs["shapes"].mean, total)
        log_rate = beliefs["rates"].mean_log
        return Curve(lambda a: count * (log_rate - digamma(a)) + logs + block.prior_gradient(a))

    def update(self, statistics: Array, beliefs: Beliefs) -> Beliefs:
        return learn_shape(self, "shapes", statistics, beliefs, partner="rates")

    def expected_values(self, values: Parameters) -> Array:
        return values["shapes"] / values["rates"]

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        if self.blocks["shapes"].role is not Role.MAXIMUM:
            return []
        # On the log scale, where a component near 0 is not thin merely for being small.
        shape = beliefs["shapes"].mean
        return [(np.ones_like(shape), ((shape < MOST_SHAPE) / shape)[..., None, None])]

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        draws = rng.gamma(values["shapes"][labels], 1 / values["rates"][labels])
        return np.maximum(draws, np.finfo(float).tiny)
