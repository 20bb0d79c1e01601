"""The factorial hidden Markov model of Ghahramani and Jordan (1997)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data
from emvb.data.columns import automatic_name
from emvb.data.profile import Profile
from emvb.errors import InputError, require_count
from emvb.layouts import Layout, Sequences
from emvb.models.base import Model
from emvb.models.factorial import prior
from emvb.models.factorial.design import Design
from emvb.models.factorial.joint import FactorialJoint
from emvb.priors.part import Setting

#: The most states in all the chains together, and the most columns.
MOST_STATES, MOST_COLUMNS = 256, 1000


@dataclass(frozen=True)
class FactorialHMM(Model):
    """Independent Markov chains, whose states' contributions add up to a Gaussian row's mean.

    Args:
        chains: The number of chains.
        k: The number of states in each.

    The other arguments are those of `Model`.
    """

    chains: int
    k: int = 2

    name: ClassVar[str] = "factorial-hmm"
    layout: ClassVar[Layout] = Sequences()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "chains", require_count("chains", self.chains))
        object.__setattr__(self, "k", require_count("k", self.k, least=2))
        if self.chains * self.k > MOST_STATES:
            raise InputError(
                f"{self.chains:,} chains of {self.k:,} states pass the limit of {MOST_STATES} "
                "states in all"
            )

    def check(self, data: Data) -> None:
        super().check(data)
        if len(data.columns) > MOST_COLUMNS:
            raise InputError(
                f"{len(data.columns):,} columns pass the limit of {MOST_COLUMNS:,} for one full "
                "covariance; choose fewer with `columns`"
            )

    def refine(self, profile: Profile, data: Data) -> Profile:
        return prior.with_noise(profile, data)

    def assemble(self, setting: Setting) -> FactorialJoint:
        return FactorialJoint(Design(self.chains, self.k)).bind(setting)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        if "coefficients" in stated:
            d = np.size(stated["coefficients"]) // Design(self.chains, self.k).terms
        else:
            shapes = [np.shape(stated.get(key, 0)) for key in ("mean", "covariance", "scale")]
            d = max((shape[-1] for shape in shapes if shape), default=1)
        return {automatic_name(column): () for column in range(max(d, 1))}
