"""`Model`: an immutable statement of structure and priors, with no data in it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from emvb.arrays import Array
from emvb.data import Data, as_data
from emvb.data.columns import automatic_name, suggestion
from emvb.data.profile import Profile
from emvb.errors import InputError, require_named, require_seed
from emvb.families import Family
from emvb.families.keys import refuse_unknown
from emvb.frozen import FrozenMap
from emvb.joint import Joint
from emvb.layouts import Layout, Rows
from emvb.models.simulation import Simulation, simulate
from emvb.priors import Role
from emvb.priors.part import Setting

MOST_COMPONENTS = 1000
#: The most numbers that one set of parameters may hold.
MOST_PARAMETERS = 20_000_000

_COMMON = ("prior", "fixed", "points")
_EXAMPLES = {"k": "2", "chains": "3", "formula": '"y ~ x"'}


@dataclass(frozen=True, kw_only=True)
class Model:
    """What every model takes. A subclass's own fields are its keys in a spec file.

    Args:
        prior: Hyperparameters by name. Those left out follow the training data's scale.
        fixed: Values for blocks of parameters that are not learned.
        points: Names of blocks that are estimated as points, without a prior, under every method.
    """

    prior: Mapping[str, Any] = field(default_factory=FrozenMap)
    fixed: Mapping[str, Any] = field(default_factory=FrozenMap)
    points: Collection[str] = ()

    name: ClassVar[str]
    layout: ClassVar[Layout] = Rows()
    only_method: ClassVar[str | None] = None
    #: More levels than this in one column are refused, so a streamed source need show no more.
    most_levels: ClassVar[int | None] = 1001
    #: Whether the default priors follow the data's scale.
    scaled_prior: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("prior", "fixed"):
            object.__setattr__(self, name, _settings(name, getattr(self, name)))
        points = (self.points,) if isinstance(self.points, str) else self.points
        if not isinstance(points, Collection) or not all(isinstance(p, str) for p in points):
            raise InputError(f"points must list the names of blocks, not be {points!r}")
        object.__setattr__(self, "points", tuple(points))

    def __str__(self) -> str:
        own = ", ".join(f"{key} = {value}" for key, value in self.structure_options.items())
        return f"{self.name} ({own})" if own else self.name

    # As the keys of a spec file.

    @classmethod
    def arguments(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.init]

    @property
    def structure_options(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in self.arguments() if key not in _COMMON}
        return {key: value for key, value in own.items() if value is not None}

    @property
    def options(self) -> dict[str, Any]:
        stated = {key: getattr(self, key) for key in _COMMON if getattr(self, key)}
        return {"model": self.name, **self.structure_options, **stated}

    @classmethod
    def from_keys(cls, keys: dict[str, Any], family: Family | None = None) -> Self:
        """The inverse of `options`, given a `family` if keys cannot describe it."""
        refuse_unknown(keys, f"the {cls.name} model", cls.arguments())
        for each in fields(cls):
            needed = each.init and each.default is each.default_factory is MISSING
            if needed and each.name not in keys:
                key, value = each.name, _EXAMPLES.get(each.name, "...")
                flag = "-k" if key == "k" else f"--{key}"
                what = "how many components there are" if key == "k" else f"what `{key}` is"
                raise InputError(f"say {what}: {flag} {value}, or {key} = {value} in the spec file")
        return cls(**keys)

    # Data.

    @property
    def sequential(self) -> bool:
        return self.layout.sequential

    @property
    def text(self) -> bool | Collection[str]:
        """Whether columns may hold text, or which ones."""
        return False

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        """Training data, checked. See `emvb.data.as_data`."""
        data = as_data(source, columns=columns, text=self.text, sequences=self.sequential, **roles)
        if len(data) == 1 and len(data.columns) > 1:
            d = len(data.columns)
            raise InputError(
                f"the data have shape 1 × {d} (1, {d}): one row of {d} columns. If these are "
                f"{d} observations of one variable, give them as one column, of shape ({d}, 1)"
            )
        if not self.text and data.levels:
            raise InputError(f"column {next(iter(data.levels))!r} holds text, not numbers")
        data = self.prepare(data)
        if data.n < 1 - 1e-6:
            raise InputError(
                f"weights are frequencies, but these add up to {data.n:.3g}, less than one "
                "observation; scale them to add up to the number of observations"
            )
        self.check(data)
        return data

    def read_new(self, source: Any, profile: Profile, **roles: Any) -> Data:
        """Rows to predict or score, in the form of the training data, with none left out."""
        like = profile.columns, profile.levels
        return as_data(source, like=like, sequences=self.sequential, **roles)

    def unit_columns(self, roles: Mapping[str, Any]) -> tuple[str, ...] | None:
        """How a source is cut into parts: anywhere (), where a column changes, or nowhere."""
        if self.layout.unit == "row":
            return ()
        return (roles["sequence"],) if "sequence" in roles else None

    def read_part(self, source: Any, profile: Profile, **roles: Any) -> Data:
        """Some whole units of the training data, with the columns and levels of them all."""
        return self.layout.prepare(self.read_new(source, profile, **roles))

    def prepare(self, data: Data) -> Data:
        """Training data without whatever carries no information."""
        if not len(data := self.layout.prepare(data)):
            raise InputError("no row has both a value and a positive weight")
        return data

    def check(self, data: Data) -> None:
        """Refuse values, in training or new rows, that the model cannot have produced."""
        if data.labels is not None:
            raise InputError(f"the {self.name} model has no label for each row; drop `labels`")

    def condense(self, data: Data) -> Data:
        """Training data with the same likelihood and, if possible, fewer rows."""
        return data

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        """The cells on the scale where their mean and variance are worth knowing."""
        return cells

    def profile(self, data: Data) -> Profile:
        """All that `assemble` needs to know of the training data, if the prior is not used."""
        return Profile.of(data, lambda cells: self.transform(cells, data.columns))

    def refine(self, profile: Profile, data: Data) -> Profile:
        """The profile, with whatever else the default priors are built from."""
        return profile

    # The joint.

    def held(self, profile: Profile) -> Mapping[str, Any]:
        """The values of the fixed blocks."""
        return self.fixed

    def assemble(self, setting: Setting) -> Joint:
        """The joint with its blocks declared, such as `SomeJoint(...).bind(setting)`."""
        raise NotImplementedError

    def lifts(self, summable: bool) -> bool:
        """Whether ADVI and NUTS take latent variables as coordinates, given whether they need to.

        If so, `assemble` makes blocks of those variables when `Setting.lifted` is set.
        """
        return False

    def bind(
        self, profile: Profile, role: Role, labelled: tuple[int, ...] = (), lifted: bool = False
    ) -> Joint:
        """Resolve the priors on the training data's profile, and give random blocks a role."""
        k, held = getattr(self, "k", 1), self.held(profile)
        setting = Setting(k, profile, self.prior, held, self.points, role, labelled, lifted)
        with np.errstate(all="ignore"):
            joint = replace(self.assemble(setting), prior=setting.resolved, layout=self.layout)
        keys = [*setting.resolved, *(key.rpartition(".")[2] for key in setting.resolved)]
        _require_known("prior key", self.prior, list(dict.fromkeys(keys)))
        _require_known("block", [*self.fixed, *self.points], list(joint.blocks))
        return joint

    def holding(self, values: Mapping[str, Any]) -> Self:
        """The same model with more blocks fixed."""
        points = tuple(name for name in self.points if name not in values)
        return replace(self, fixed={**self.fixed, **values}, points=points)

    def unpenalised(self) -> Self | None:
        """The model whose maximum likelihood is least squares, if there is one."""
        return None

    # Simulation.

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """Columns and their levels for a simulation, from the shapes of parameters or priors."""
        raise InputError(f"the {self.name} model cannot simulate without data")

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
        levels = self.blank_columns({**model.prior, **model.fixed})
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
