"""Mixtures: each row has its own label, independent of the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data.profile import Profile
from emvb.families import Family, Gaussian
from emvb.kernels import categorical
from emvb.models.labels import LabelJoint, LabelModel
from emvb.models.structure import Inferred, Structure, draws_for
from emvb.priors import Block
from emvb.priors.part import Setting
from emvb.protocols import DRAWS, MODE, Q, Shard


@dataclass(frozen=True)
class Independent(Structure):
    """z ~ Categorical(weights), independently for each row."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        return setting.probabilities("weights", "concentration", (setting.k,), ("component",))

    @property
    def lags(self) -> dict[str, tuple[int, ...]]:
        return {"weights": (0,)}

    def infer(self, potential: Parameters, table: Array, shard: Shard, q: Q) -> Inferred:
        assign = categorical.hardmax if q.family == MODE else categorical.softmax
        normalisers, bound, counts = assign(table, potential["weights"], shard.frequencies)
        if q.family == DRAWS:
            draws = draws_for(shard.frequencies, q)
            counts = categorical.draw(table, shard.frequencies, draws, q.rng(shard))
        return Inferred(bound, normalisers, counts, {"weights": counts})

    def count(self, marginals: Array, shard: Shard) -> Parameters:
        return {"weights": marginals @ shard.frequencies}

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        return rng.choice(len(values["weights"]), size=lengths.sum(), p=values["weights"])


@dataclass(frozen=True)
class Mixture(LabelModel):
    """A mixture of k components from one family. See `LabelModel` for the arguments."""

    name: ClassVar[str] = "mixture"
    structure: ClassVar[Structure] = Independent()


@dataclass(frozen=True)
class KMeans(Mixture):
    """k-means: hard EM on a Gaussian mixture with equal weights and one fixed spherical variance.

    The variance has no effect on the clusters. It is set to the columns' mean variance, so that the
    objective keeps its digits in any units.
    """

    family: Family = field(default=Gaussian("spherical"), init=False, repr=False)

    name: ClassVar[str] = "kmeans"
    only_method: ClassVar[str | None] = "hard-em"

    def __str__(self) -> str:
        return f"k-means (k = {self.k})"

    @property
    def structure_options(self) -> dict[str, Any]:
        return {"k": self.k}

    def assemble(self, setting: Setting) -> LabelJoint:
        return replace(super().assemble(setting), is_k_means=True)

    def held(self, profile: Profile) -> Mapping[str, Any]:
        variance = float(np.nan_to_num(profile.variance.mean())) or 1.0
        return {"weights": 1 / self.k, "covariances": variance, **self.fixed}
