"""What users declare, and how rows are condensed before a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data
from emvb.data.columns import automatic_name
from emvb.errors import InputError, require_count
from emvb.joint import Joint
from emvb.models.base import MOST_COMPONENTS, MOST_PARAMETERS, Model
from emvb.models.factors.joint import FactorJoint
from emvb.models.factors.scatter import stand_ins
from emvb.priors.part import Setting


@dataclass(frozen=True)
class FactorModel(Model):
    """
    Args:
        k: The number of factors. `vb` takes it as an upper limit, and switches off the needless.
    """

    k: int

    isotropic: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", require_count("k", self.k, most=MOST_COMPONENTS))

    def assemble(self, setting: Setting) -> Joint:
        d = len(setting.profile.columns)
        if self.k > d:
            raise InputError(f"k is {self.k}, but the data have only {d} column(s); lower k")
        if d * self.k**2 > MOST_PARAMETERS:
            raise InputError(
                f"columns × k² is {d * self.k**2:,}, past the limit of {MOST_PARAMETERS:,}; lower k"
            )
        return FactorJoint(factors=self.k, isotropic=self.isotropic).bind(setting)

    def condense(self, data: Data) -> Data:
        """Complete rows matter only through their mean and scatter, so d + 1 can stand for all."""
        holed = np.isnan(data.values).any(axis=1) if data.missing else np.zeros(len(data), bool)
        if np.count_nonzero(data.frequencies()[~holed]) <= len(data.columns) + 2:
            return data
        if not data.missing:
            values, weights = stand_ins(data)
        else:
            values, weights = stand_ins(data.take(~holed))
            values = np.vstack([values, data.values[holed]])
            weights = np.append(weights, data.frequencies(holed))
        return replace(data, values=values, weights=weights, source_rows=None)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        sizes = [len(stated[name]) for name in ("loadings", "mean") if np.ndim(stated.get(name, 0))]
        if not sizes:
            raise InputError("to simulate, give the loadings, with one row for each column")
        return {automatic_name(j): () for j in range(sizes[0])}


@dataclass(frozen=True)
class PPCA(FactorModel):
    """Probabilistic PCA with k components: all columns share one noise variance."""

    name: ClassVar[str] = "ppca"
    isotropic: ClassVar[bool] = True


@dataclass(frozen=True)
class FactorAnalysis(FactorModel):
    """Factor analysis with k factors: each column has its own noise variance."""

    name: ClassVar[str] = "factor-analysis"
    isotropic: ClassVar[bool] = False
