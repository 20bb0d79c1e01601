"""The linear-Gaussian state-space model: what it declares, and which conventions identify it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np

from emvb.data import Data
from emvb.data.columns import automatic_name
from emvb.data.profile import Profile
from emvb.errors import InputError, require_count
from emvb.joint import Joint
from emvb.layouts import edges_of
from emvb.models.state_space.chain import ChainModel
from emvb.models.state_space.linear import Linear
from emvb.priors.part import Setting

MOST_COORDINATES, MOST_COLUMNS = 50, 2000
#: The first states' covariance is estimated from this many sequences for each coordinate, and 5.
_SEQUENCES = 5


@dataclass(frozen=True)
class StateSpace(ChainModel):
    """A state x of k coordinates that moves linearly, and is seen linearly through noise:

        x_1   ~ N(initial_mean, initial_covariance)
        x_t+1 ~ N(drift + transition x_t, state_covariance)
        y_t   ~ N(offsets + loadings x_t, diag(observation_variances))

    The state's origin and scale are arbitrary, so `initial_mean` is held at 0 unless `offsets` are
    fixed, and `state_covariance` at I unless `loadings` are. `initial_covariance` is estimated from
    many sequences. From a few, it is what k steps of the dynamics add to a known state.
    """

    k: int

    name: ClassVar[str] = "state-space"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", require_count("k", self.k, most=MOST_COORDINATES))

    def check(self, data: Data) -> None:
        super().check(data)
        if (d := len(data.columns)) > MOST_COLUMNS:
            raise InputError(
                f"the data have {d:,} columns, and a state-space model takes {MOST_COLUMNS:,}; "
                "time must run down the rows"
            )

    def profile(self, data: Data) -> Profile:
        """Adds the number of different first rows, which a weight and a repeat leave the same."""
        profile, enough = super().profile(data), _SEQUENCES * (self.k + 1)

        def firsts(part: Data) -> set[bytes]:
            rows = np.nan_to_num(part.values[edges_of(part)[:-1]], nan=np.inf)
            return set(islice({row.tobytes() for row in rows}, enough))

        starts = min(len(set[bytes]().union(*data.map(firsts))), enough)
        return replace(profile, extras={**profile.extras, "starts": np.array([starts])})

    def held(self, profile: Profile) -> Mapping[str, Any]:
        held = self._conventions(self.fixed)
        if "starts" not in profile.extras:
            # A simulation has no data for these to follow.
            stated = {key.partition("_")[0] for key in self.prior}
            held |= {name: 0.0 for name in ("drift", "offsets") if name not in stated}
        return held | dict(self.fixed)

    @staticmethod
    def _conventions(fixed: Mapping[str, Any]) -> dict[str, Any]:
        origin = {} if "offsets" in fixed else {"initial_mean": 0.0}
        return origin if "loadings" in fixed else origin | {"state_covariance": 1.0}

    def holding(self, values: Mapping[str, Any]) -> Self:
        """Holding a block that was to be estimated releases none of the conventions."""
        before, after = self._conventions(self.fixed), self._conventions({**self.fixed, **values})
        kept = {n: v for n, v in before.items() if n not in after and n not in self.fixed}
        # So that a fit's parameters can be handed back whole, to `simulate` for instance.
        blocks = {name: value for name, value in values.items() if name != "eigenvalue_moduli"}
        return super().holding(kept | blocks)

    def assemble(self, setting: Setting) -> Joint:
        many = setting.profile.extras.get("starts", [1])[0] >= _SEQUENCES * (self.k + 1)
        leads_in = not many and "initial_covariance" not in self.fixed
        return Linear(dimension=self.k, leads_in=leads_in).bind(setting)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        sizes = [np.size(stated.get("loadings", ())) // self.k]
        sizes += [np.size(v) for n, v in stated.items() if n.startswith(("observation", "offsets"))]
        return {automatic_name(j): () for j in range(max(1, *sizes))}
