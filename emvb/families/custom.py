"""Users' own families, from a log-density or a `scipy.stats` distribution, by generalised EM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real as Number
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError, require_named
from emvb.families.base import PER_COLUMN
from emvb.families.newton import climb_cells, differentiate
from emvb.families.tabulated import Histogram, Tabulated
from emvb.frozen import FrozenMap
from emvb.priors import IMPOSSIBLE, Beliefs, Block, Point, Role, WarpedNormal
from emvb.priors.part import Setting
from emvb.priors.supports import Positive, Real, UnitInterval

#: Each kind of parameter: its support, and its starting value from a column's mean and sd.
KINDS: dict[str, tuple[Any, Callable[[Array, Array], Any]]] = {
    "location": (Real, lambda mean, sd: mean),
    "scale": (Positive, lambda mean, sd: sd),
    "real": (Real, lambda mean, sd: 0.0),
    "positive": (Positive, lambda mean, sd: 1.0),
    "probability": (UnitInterval, lambda mean, sd: 0.5),
}


@dataclass(frozen=True)
class Custom(Tabulated):
    """A distribution for one number, applied to each column independently.

    Args:
        log_density: `log_density(x, **parameters)`, with every constant, on arrays that broadcast.
            It returns −inf or NaN outside the support.
        parameters: Each parameter's kind: "location", "scale", "real", "positive" or "probability".
        start: `start(mean, sd)` gives starting values by name, where the kinds' own will not do.
        quantile: `quantile(p, **parameters)`. It enables sampling, orders components by their
            medians, and lets a collapse be seen whichever parameter causes it.
        discrete: Whether `log_density` is a log-probability, so that nothing can collapse.

    Each parameter's free coordinate (itself, its log or its logit) has a Gaussian prior with the
    keys `<name>_centre` and `<name>_sd`, by default wide and centred on the starting value.
    """

    log_density: Callable[..., Array]
    parameters: Mapping[str, str]
    start: Callable[[Array, Array], Mapping[str, Any]] | None = field(default=None, kw_only=True)
    quantile: Callable[..., Array] | None = field(default=None, kw_only=True)
    discrete: bool = field(default=False, kw_only=True)

    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        optional = [function for function in (self.start, self.quantile) if function is not None]
        if not all(map(callable, [self.log_density, *optional])):
            raise InputError("a family's log_density, start and quantile must be functions")
        kinds = FrozenMap(require_named("parameters", self.parameters))
        object.__setattr__(self, "parameters", kinds)
        if not self.parameters or not set(self.parameters.values()) <= set(KINDS):
            raise InputError(f"a family needs parameters, each of a kind among {', '.join(KINDS)}")
        if taken := {"weights", "initial", "transitions"} & set(self.parameters):
            raise InputError(f"the name {taken.pop()!r} belongs to the model; choose another")

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.parameters)})"

    @property
    def options(self) -> dict[str, Any]:
        return {"family": self.name}

    def declare(self, setting: Setting) -> dict[str, Block]:
        size, mean, sd = setting.per_column, setting.profile.mean, np.sqrt(setting.profile.variance)
        starts = self.start(mean, sd) if self.start else {}
        blocks: dict[str, Block] = {}
        for name, kind in self.parameters.items():
            make_support, default = KINDS[kind]
            support = make_support(size)
            guess = np.full(size[1], starts.get(name, default(mean, sd)), dtype=float)
            stride = sd if kind == "location" else np.ones(size[1])
            unit = stride * support.slope(guess)
            centre = setting.hyperparameter(f"{name}_centre", support.inverse(guess), -np.inf)
            width = setting.hyperparameter(f"{name}_sd", 3 * stride)
            prior = WarpedNormal(support, np.full(size, centre), np.full(size, width))
            blocks |= setting.block(
                name, prior, support, PER_COLUMN, guess=guess, unit=unit, conjugate=False
            )
        return blocks

    def check_estimable(self, data: Data) -> None:
        self.refuse_constant_columns()
        starts = {name: block.guess[0, :, :, None] for name, block in self.blocks.items()}
        for rows, cells, _ in data.chunks():
            try:
                scores = self.evaluate(cells, starts)
            except (TypeError, ValueError) as error:
                raise InputError(f"the log-density of {self} failed on arrays: {error}") from error
            if scores.shape[1:] != cells.shape:
                raise InputError(f"the log-density of {self} must broadcast x with its parameters")
            possible = (scores > IMPOSSIBLE).any(axis=0) | np.isnan(cells)
            if not possible.all():
                row, column = np.argwhere(~possible.T)[0]
                problem = f"that is outside the support of {self} at its starting values"
                raise data.cell_error(rows.start + row, column, problem)

    def evaluate(self, x: Array, values: Parameters) -> Array:
        """The log-density, with `IMPOSSIBLE` wherever it is not a number."""
        return np.fmax(self.log_density(x, **values), IMPOSSIBLE)

    def entry_scores(self, potential: Beliefs, values: Array, columns: Array) -> Array:
        return self.evaluate(values, {n: potential[n].mean[..., columns] for n in self.blocks})

    def _objective(self, statistics: Histogram, values: Parameters, names: list[str]) -> Any:
        """Q + ln prior in each (batch, component, column), given unit-free steps in some blocks."""
        scale = self._first("scale", values)
        units = {
            name: (self.blocks[name].unit if scale is None else scale)
            if kind == "location"
            else 1.0
            for name, kind in self.parameters.items()
        }

        def moved(steps: Array) -> Parameters:
            trial = dict(values)
            for name, step in zip(names, steps, strict=True):
                support: Any = self.blocks[name].support
                trial[name] = support.forward(support.inverse(values[name]) + units[name] * step)
            return trial

        def objective(steps: Array) -> Array:
            trial = moved(steps)
            each = {name: value[..., statistics.columns] for name, value in trial.items()}
            priors = [(self.blocks[n], trial[n]) for n in names if self.blocks[n].role.uses_prior]
            fit = statistics.total(self.evaluate(statistics.values, each))
            return fit + sum(block.prior.log_density(value) for block, value in priors)

        return objective, moved, units

    def update(self, statistics: Histogram, beliefs: Beliefs) -> Beliefs:
        values = {name: beliefs[name].mean for name in self.blocks}
        if free := [name for name, block in self.blocks.items() if block.role is not Role.FIXED]:
            objective, moved, _ = self._objective(statistics, values, free)
            values = moved(climb_cells(objective, (len(free), *values[free[0]].shape)))
        return {name: Point(value) for name, value in values.items()}

    def gradient(self, name: str, statistics: Histogram, points: Beliefs) -> Array:
        values = {key: points[key].mean for key in self.blocks}
        objective, _, units = self._objective(statistics, values, [name])
        support: Any = self.blocks[name].support
        slope = differentiate(objective, np.zeros((1, *values[name].shape)))[0]
        return slope / (units[name] * support.slope(values[name]))

    def _first(self, kind: str, values: Parameters) -> Array | None:
        return next((values[name] for name, own in self.parameters.items() if own == kind), None)

    def expected_values(self, values: Parameters) -> Array:
        own = {name: values[name] for name in self.parameters}
        if self.quantile:
            return self.quantile(0.5, **own)
        location = self._first("location", own)
        return next(iter(own.values())) if location is None else location

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        values = {name: beliefs[name].mean for name in self.parameters}
        if self.discrete or any(block.role.uses_prior for block in self.blocks.values()):
            return []
        sd, width = np.sqrt(self.profile.variance), self._first("scale", values)
        if self.quantile:
            width = self.quantile(0.75, **values) - self.quantile(0.25, **values)
        elif width is None:
            # Then a collapse shows only as a positive parameter that runs off to 0 or infinity.
            own = [n for n, kind in self.parameters.items() if kind == "positive"]
            drifts = [np.abs(np.log(values[name] / self.blocks[name].guess)) for name in own]
            width = sd * np.exp(-np.max([0 * values[next(iter(values))], *drifts], axis=0) / 2)
        # Numerical derivatives cannot resolve a width below 10⁻⁵ of the column's sd.
        return [(np.broadcast_to(1e9 * sd, width.shape), width[..., None, None] ** 2)]

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        if not self.quantile:
            raise InputError("to draw samples, give the family a `quantile` function")
        own = {name: values[name][labels] for name in self.parameters}
        return self.quantile(rng.random((len(labels), len(self.profile.columns))), **own)


@dataclass(frozen=True, eq=False)
class FromScipy(Custom):
    """A `Custom` family that can be named in a spec file, and so be saved and loaded."""

    distribution: str = field(kw_only=True)
    constants: Mapping[str, float] = field(kw_only=True)

    name: ClassVar[str] = "scipy"

    def __str__(self) -> str:
        return f"scipy.stats.{self.distribution}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FromScipy) and self.options == other.options

    def __hash__(self) -> int:
        return hash((self.distribution, self.constants))

    @property
    def options(self) -> dict[str, Any]:
        return {"family": f"scipy:{self.distribution}", "constants": self.constants}


def from_scipy(distribution: Any, **constants: float) -> Custom:
    """A family from a `scipy.stats` distribution, or its name.

    `constants` hold parameters at given values. A distribution with a bounded support keeps
    `loc=0`, and one bounded on both sides `scale=1`, unless these are given.
    """
    from scipy import stats

    kinds = stats.rv_continuous, stats.rv_discrete
    found = getattr(stats, distribution, None) if isinstance(distribution, str) else distribution
    if not isinstance(found, kinds):
        raise InputError(f"{distribution!r} is not a univariate, unfrozen scipy.stats distribution")
    discrete = isinstance(found, stats.rv_discrete)
    shapes = [name.strip() for name in (found.shapes or "").split(",") if name]
    known = [*shapes, "loc", *(() if discrete else ("scale",))]
    if unknown := set(constants) - set(known):
        raise InputError(f"{found.name} has no parameter {unknown.pop()!r}: {', '.join(known)}")
    if not all(isinstance(value, Number) for value in constants.values()):
        raise InputError(f"the constants of {found.name} must be numbers")

    def support(**changed: float) -> Array:
        return np.array(found.support(**(dict.fromkeys(shapes, 0.5) | constants | changed)))

    def kind(name: str) -> str:
        if name not in shapes:
            return "location" if name == "loc" else "scale"
        negative, large = (not np.isnan(support(**{name: v})).any() for v in (-0.5, 2.5))
        return "real" if negative else "positive" if large else "probability"

    if np.isnan(ends := support()).any():
        raise InputError(
            f"{found.name} needs valid constants for its whole-number parameters, such as n=10, "
            "and any others within their range"
        )
    held = {"loc": 0.0} if discrete or np.isfinite(ends).any() else {}
    held |= {"scale": 1.0} if not discrete and np.isfinite(ends).all() else {}
    held |= constants
    return FromScipy(
        partial(found.logpmf if discrete else found.logpdf, **held),
        {name: kind(name) for name in known if name not in held},
        quantile=partial(found.ppf, **held),
        discrete=discrete,
        distribution=found.name,
        constants=FrozenMap(constants),
    )
