"""`Model`: an immutable statement of structure and priors, with no data in it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data, as_data
from emvb.data.columns import automatic_name, suggestion
from emvb.data.profile import Profile
from emvb.data.sources import to_table
from emvb.errors import InputError, require_count, require_named, require_seed
from emvb.families import Family
from emvb.frozen import FrozenMap
from emvb.models.joint import Joint
from emvb.models.simulation import Simulation, simulate
from emvb.models.structure import Structure
from emvb.priors import Role
from emvb.priors.part import Setting

MOST_COMPONENTS = 1000
#: The most numbers that one set of parameters may hold.
MOST_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class Model:
    """A latent label for each row, and a family that draws the row given its label.

    Args:
        family: The components' distribution, such as `Gaussian()`.
        k: The number of components.
        prior: Hyperparameters by name. Those left out follow the training data's scale.
        fixed: Values for blocks of parameters that are not learned.
        points: Names of blocks that are estimated as points, without a prior, under every method.
    """

    family: Family
    k: int
    _: KW_ONLY
    prior: Mapping[str, Any] = field(default_factory=FrozenMap)
    fixed: Mapping[str, Any] = field(default_factory=FrozenMap)
    points: Collection[str] = ()

    name: ClassVar[str]
    structure: ClassVar[Structure]
    sequential: ClassVar[bool] = False
    only_method: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise InputError(f"family must be one such as emvb.Gaussian(), not {self.family!r}")
        for name in ("prior", "fixed"):
            object.__setattr__(self, name, _settings(name, getattr(self, name)))
        points = (self.points,) if isinstance(self.points, str) else self.points
        if not isinstance(points, Collection) or not all(isinstance(p, str) for p in points):
            raise InputError(f"points must list the names of blocks, not be {points!r}")
        object.__setattr__(self, "points", tuple(points))
        object.__setattr__(self, "k", require_count("k", self.k, most=MOST_COMPONENTS))

    def __str__(self) -> str:
        return f"{self.name} ({self.family}, k = {self.k})"

    @property
    def options(self) -> dict[str, Any]:
        """The model as the keys of a spec file."""
        stated = {"prior": self.prior, "fixed": self.fixed, "points": self.points}
        own = {"model": self.name, **self.family.options, "k": self.k}
        return own | {key: value for key, value in stated.items() if value}

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        """Training data, checked against the family's support. See `emvb.data.as_data`."""
        if columns is None and (required := self.family.required_columns):
            # In the source's order, since new rows without names are matched by position.
            table = to_table(source, self.sequential)
            source = source if isinstance(source, Data) else table
            columns = sorted(required, key=lambda name: table.positions.get(name, 0))
        data = as_data(
            source, columns=columns, text=self.family.text, sequences=self.sequential, **roles
        )
        if len(data) == 1 and len(data.columns) > 1:
            d = len(data.columns)
            raise InputError(
                f"the data have shape 1 × {d} (1, {d}): one row of {d} columns. If these are "
                f"{d} observations of one variable, give them as one column, of shape ({d}, 1)"
            )
        if not self.family.text and data.levels:
            raise InputError(f"column {next(iter(data.levels))!r} holds text, not numbers")
        data = self.family.prepare(self.structure.prepare(data))
        if data.n < 1 - 1e-6:
            raise InputError(
                f"weights are frequencies, but these add up to {data.n:.3g}, less than one "
                "observation; scale them to add up to the number of observations"
            )
        self.check(data)
        return data

    def check(self, data: Data) -> None:
        """Refuse values and known labels that the model cannot have produced."""
        self.family.check(data)
        if data.labels is not None and data.labels.max() >= self.k:
            raise InputError(
                f"the known labels need k of at least {data.labels.max() + 1}, but k is {self.k}; "
                "numbered components start at 0"
            )

    def held(self, profile: Profile) -> Mapping[str, Any]:
        """The values of the fixed blocks."""
        return self.fixed

    def bind(self, profile: Profile, role: Role, labelled: tuple[int, ...] = ()) -> Joint:
        """Resolve the priors on the training data's profile, and give random blocks a role.

        The `labelled` components are tied to known labels, and so keep their places.
        """
        if self.k * self.family.size(len(profile.columns)) > MOST_PARAMETERS:
            raise InputError(
                f"{self.k} components of {len(profile.columns)} columns pass the limit of "
                f"{MOST_PARAMETERS:,} parameters; use covariance 'diag', or fewer columns"
            )
        setting = Setting(self.k, profile, self.prior, self.held(profile), self.points, role)
        with np.errstate(all="ignore"):
            parts = self.structure.bind(setting), self.family.bind(setting)
        joint = Joint(self.k, *parts, setting.resolved, labelled)
        keys = [*setting.resolved, *(key.rpartition(".")[2] for key in setting.resolved)]
        _require_known("prior key", self.prior, list(dict.fromkeys(keys)))
        _require_known("block", [*self.fixed, *self.points], list(joint.blocks))
        return joint

    def holding(self, values: Mapping[str, Any]) -> "Model":
        """The same model with more blocks fixed."""
        points = tuple(name for name in self.points if name not in values)
        return replace(self, fixed={**self.fixed, **values}, points=points)

    def simulate(
        self,
        n: int | Sequence[int],
        parameters: Mapping[str, Any] | None = None,
        *,
        seed: int | None = 0,
    ) -> Simulation:
        """Draw n rows, or sequences of the listed lengths.

        Blocks that are neither fixed nor in `parameters` are drawn from their priors, which must
        then be explicit, since there are no data for the defaults to follow.
        """
        model = self.holding(_settings("parameters", parameters))
        stated = {**model.prior, **model.fixed}
        levels = self.family.blank_columns(
            {key: value for key, value in stated.items() if key not in self.structure.lags}
        )
        # Columns that are named for their positions take those positions.
        numbered = list(map(automatic_name, range(len(levels))))
        columns = numbered if set(numbered) == set(levels) else list(levels)
        profile = Profile.blank(columns, {name: own for name, own in levels.items() if own})
        rng = np.random.default_rng(require_seed(seed))
        return simulate(model.bind(profile, Role.MODE), n, rng)


def _settings(name: str, given: Any) -> FrozenMap:
    """Numbers or arrays by name."""
    settings = FrozenMap(None if given is None else require_named(name, given))
    for key, value in settings.items():
        try:
            np.shape(value)
        except ValueError:
            raise InputError(f"{name} {key} has rows of different lengths") from None
    return settings


def _require_known(kind: str, names: Collection[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"this model has no {kind} {name!r}{suggestion(name, known)}")
