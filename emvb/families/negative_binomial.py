"""Negative binomial components, for counts that vary more than a Poisson allows."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import digamma, gammaln

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.families.base import COUNTS, PER_COLUMN, Domain
from emvb.families.discrete import declare_chances
from emvb.families.integrals import Collapse, Urns
from emvb.families.rates import root_scale
from emvb.families.shapes import declare_shape, learn_shape
from emvb.families.tabulated import Histogram, Tabulated
from emvb.priors import Beliefs, Block, Curve
from emvb.priors.part import Setting

#: A component that is no more dispersed than a Poisson stops at a size of 1,000 times the
#: largest mean, within these limits. Beyond the upper one, the density is lost in rounding.
CEILINGS = 1e6, 1e11


@dataclass(frozen=True)
class NegativeBinomial(Tabulated):
    """x ~ scipy.stats.nbinom(sizes[z], probabilities[z]), with mean size (1 − p) / p.

    Columns are independent. VB keeps the sizes as points.
    """

    name: ClassVar[str] = "negative-binomial"

    @property
    def domain(self) -> Domain:
        return COUNTS

    def declare(self, setting: Setting) -> dict[str, Block]:
        size = 10.0
        ceiling = float(np.clip(1e3 * np.nan_to_num(setting.profile.mean).max(), *CEILINGS))
        return declare_shape(
            setting, "sizes", PER_COLUMN, prior=(1.0, 0.02), guess=size, ceiling=ceiling
        ) | declare_chances(setting, size / (size + setting.profile.mean + 0.01))

    def conjugate(self, data: Data) -> set[str]:
        return {"probabilities"}

    def integrate(self, cells: Array) -> Collapse:
        size, rows = self.blocks["sizes"].guess, cells.T[:, None]
        values = np.nan_to_num(rows)
        outcomes = np.stack(np.broadcast_arrays(size * ~np.isnan(rows), values), axis=-1)
        term = Urns.term("probabilities", self.blocks["probabilities"].prior, outcomes)
        ways = gammaln(size + values) - gammaln(size) - gammaln(values + 1)
        return Collapse(ways.sum(axis=2), [term])

    def entry_scores(self, potential: Beliefs, values: Array, columns: Array) -> Array:
        size, chance = potential["sizes"].mean, potential["probabilities"]
        constant = size * chance.mean_log - gammaln(size)
        ways = gammaln(values + size[..., columns]) - gammaln(values + 1)
        return ways + constant[..., columns] + values * chance.mean_log_complement[..., columns]

    def conditional(self, name: str, statistics: Histogram, beliefs: Beliefs) -> Any:
        block, count = self.blocks[name], statistics.total(1.0)
        if name == "probabilities":
            outcomes = count * beliefs["sizes"].mean, statistics.total(statistics.values)
            return block.base.updated(np.stack(np.broadcast_arrays(*outcomes), axis=-1))

        def gradient(size: Array) -> Array:
            each = size[..., statistics.columns]
            ways = statistics.total(digamma(statistics.values + each) - digamma(each))
            return ways + count * beliefs["probabilities"].mean_log + block.prior_gradient(size)

        return Curve(gradient)

    def update(self, statistics: Histogram, beliefs: Beliefs) -> Beliefs:
        return learn_shape(self, "sizes", statistics, beliefs, partner="probabilities")

    def expected_values(self, values: Parameters) -> Array:
        return values["sizes"] * (1 / values["probabilities"] - 1)

    def embed(self, cells: Array) -> Array:
        return root_scale(cells, self.profile.mean)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return rng.negative_binomial(values["sizes"][labels], values["probabilities"][labels])
