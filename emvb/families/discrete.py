"""Families whose one block is probabilities: Bernoulli, binomial, categorical and multinomial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import gammaln

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError, require_count
from emvb.families.base import COUNTS, MOST_COUNT, PER_COLUMN, Domain, Family
from emvb.families.enumerable import Enumerable
from emvb.families.exponential import ExponentialFamily
from emvb.families.product import Product
from emvb.priors import Beliefs, Beta, Block, Dirichlet
from emvb.priors.part import Setting
from emvb.priors.supports import UnitInterval

MOST_LEVELS = 1000


def declare_chances(setting: Setting, guess: Array) -> dict[str, Block]:
    """A probability for each component and column, under a Beta(alpha, beta) prior."""
    size = setting.per_column
    pair = [setting.hyperparameter(key, np.ones(size[1])) for key in ("alpha", "beta")]
    prior = Beta(np.full((*size, 2), np.stack(pair, axis=-1)))
    return setting.block("probabilities", prior, UnitInterval(size), PER_COLUMN, guess=guess)


@dataclass(frozen=True)
class Binomial(Enumerable):
    """x ~ Binomial(trials, probabilities[z]), independently in each column."""

    trials: int = 1

    name: ClassVar[str] = "binomial"

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", require_count("trials", self.trials, most=MOST_COUNT))

    @property
    def domain(self) -> Domain:
        description = f"whole numbers from 0 to `trials`, which is {self.trials}"
        return Domain(description, lambda x: (x >= 0) & (x <= self.trials) & (x % 1 == 0), True)

    @property
    def levels(self) -> int:
        return self.trials + 1

    def declare(self, setting: Setting) -> dict[str, Block]:
        return declare_chances(setting, np.clip(setting.profile.mean / self.trials, 0.01, 0.99))

    def features(self, cells: Array) -> Sequence[Array | float]:
        return cells, self.trials - cells

    def log_base(self, cells: Array) -> Array:
        return gammaln(self.trials + 1) - gammaln(cells + 1) - gammaln(self.trials - cells + 1)

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        return beliefs["probabilities"].mean_log, beliefs["probabilities"].mean_log_complement

    def observe(self, distribution: Beta, statistics: Array) -> Beta:
        return distribution.updated(statistics.transpose(1, 2, 3, 0))

    def expected_values(self, values: Parameters) -> Array:
        return self.trials * values["probabilities"]

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return rng.binomial(self.trials, values["probabilities"][labels])


@dataclass(frozen=True)
class Bernoulli(Binomial):
    """x ~ Bernoulli(probabilities[z]), independently in each column."""

    name: ClassVar[str] = "bernoulli"

    def __post_init__(self) -> None:
        if self.trials != 1:
            raise InputError("a Bernoulli has one trial; use the binomial family for more")

    @property
    def options(self) -> dict[str, Any]:
        return {"family": self.name}

    @property
    def domain(self) -> Domain:
        return super().domain._replace(description="0 and 1")


@dataclass(frozen=True)
class Categorical(Enumerable):
    """Each column is one of its own levels, text or numbers, with probabilities[z, column].

    Columns with different numbers of levels form separate blocks, such as `3_levels.probabilities`.
    """

    name: ClassVar[str] = "categorical"

    @property
    def domain(self) -> Domain:
        return Domain("the labels seen in training", discrete=True)

    @property
    def text(self) -> bool:
        return True

    def prepare(self, data: Data) -> Data:
        codes, levels = np.array(data.values.T, dtype=float, order="C"), {}
        for cells, name in zip(codes, data.columns, strict=True):
            values = np.sort(cells)
            values = values[np.append(True, values[1:] != values[:-1]) & ~np.isnan(values)]
            if not np.array_equal(values, np.arange(len(values))):
                np.copyto(cells, np.searchsorted(values, cells), where=~np.isnan(cells))
            if len(values) > MOST_LEVELS:
                raise InputError(
                    f"column {name!r} has {len(values):,} different values, past the categorical "
                    f"family's limit of {MOST_LEVELS}; leave it out, or give it another family"
                )
            known = data.levels.get(name)
            levels[name] = tuple(known[int(v)] if known else _spelled(v) for v in values)
        return replace(data, values=codes.T, levels=levels)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        shape = np.shape(stated.get("probabilities", ()))
        if len(shape) < 2:
            raise InputError("to simulate categories, give probabilities as (k, columns, levels)")
        columns = shape[1] if len(shape) > 2 else 1
        return {f"x{column}": tuple(map(str, range(shape[-1]))) for column in range(columns)}

    def bind(self, setting: Setting) -> Any:
        groups: dict[int, tuple[str, ...]] = {}
        for name in setting.profile.columns:
            size = len(setting.profile.levels[name])
            groups[size] = (*groups.get(size, ()), name)
        if len(groups) == 1:
            return super().bind(setting)
        parts: dict[Any, Family] = dict.fromkeys(groups.values(), self)
        return Product(parts, names=tuple(f"{size}_levels" for size in groups)).bind(setting)

    def declare(self, setting: Setting) -> dict[str, Block]:
        shape = (*setting.per_column, len(setting.profile.levels[setting.profile.columns[0]]))
        dims = (*PER_COLUMN, "level")
        return setting.probabilities("probabilities", "level_concentration", shape, dims)

    @property
    def terms(self) -> int:
        return self.blocks["probabilities"].support.shape[-1]

    @property
    def levels(self) -> int:
        return self.terms

    @property
    def coords(self) -> dict[str, tuple[str, ...]]:
        """Levels are named if all columns share them, and otherwise numbered in sorted order."""
        first, *others = (self.profile.levels[name] for name in self.profile.columns)
        shared = all(levels == first for levels in others)
        return super().coords | {"level": first if shared else tuple(map(str, range(self.terms)))}

    def features(self, cells: Array) -> Sequence[Array | float]:
        return [cells == level for level in range(self.terms)]

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        return list(beliefs["probabilities"].mean_log.transpose(3, 0, 1, 2))

    def observe(self, distribution: Dirichlet, statistics: Array) -> Dirichlet:
        return distribution.updated(statistics.transpose(1, 2, 3, 0))

    def expected_values(self, values: Parameters) -> Array:
        return values["probabilities"] @ np.arange(self.terms)

    def embed(self, cells: Array) -> Array:
        if self.levels == 2:
            return 2 * np.nan_to_num(cells, nan=0.5)
        return self.feature_table(cells)[:-1] * math.sqrt(2)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        thresholds = values["probabilities"].cumsum(axis=-1)[..., :-1]
        uniforms = rng.random((len(labels), thresholds.shape[1]))
        return sum((uniforms >= t[labels] for t in np.moveaxis(thresholds, -1, 0)), 0 * uniforms)


def _spelled(value: Any) -> str:
    """A number as a label that reads back as the same number."""
    return repr(float(value)).removesuffix(".0")


@dataclass(frozen=True)
class Multinomial(ExponentialFamily):
    """The columns count how each row's total fell among them, with probabilities[z].

    Args:
        trials: The total of a simulated row; by default, the mean total in the training data.
            Fitting conditions on each row's own total.
    """

    trials: int | None = None

    name: ClassVar[str] = "multinomial"

    def __post_init__(self) -> None:
        if self.trials is not None:
            object.__setattr__(
                self, "trials", require_count("trials", self.trials, most=MOST_COUNT)
            )

    @property
    def terms(self) -> int:
        return 1

    @property
    def domain(self) -> Domain:
        return COUNTS

    def check(self, data: Data) -> None:
        super().check(data)
        if len(data.columns) < 2:
            raise InputError("the multinomial family needs a column of counts for each category")
        for rows, cells, _ in data.chunks() if data.missing else ():
            holes = np.isnan(cells) & ~np.isnan(cells).all(axis=0)
            if holes.any():
                row, column = np.argwhere(holes.T)[0]
                raise data.cell_error(
                    rows.start + row,
                    column,
                    "a multinomial row must be whole or wholly missing, since its total is "
                    "otherwise unknown; the poisson family allows single missing counts",
                )

    def declare(self, setting: Setting) -> dict[str, Block]:
        key = "level_concentration"
        return setting.probabilities("probabilities", key, setting.per_column, PER_COLUMN)

    def features(self, cells: Array) -> Sequence[Array | float]:
        return (cells,)

    def log_base(self, cells: Array) -> Array:
        return gammaln(cells.sum(axis=0, keepdims=True) + 1) - gammaln(cells + 1).sum(axis=0)

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        return (beliefs["probabilities"].mean_log,)

    def observe(self, distribution: Dirichlet, statistics: Array) -> Dirichlet:
        return distribution.updated(statistics[0])

    def expected_values(self, values: Parameters) -> Array:
        return values["probabilities"]

    def embed(self, cells: Array) -> Array:
        # Distances between roots of shares are Hellinger distances.
        return np.nan_to_num(np.sqrt(cells / cells.sum(axis=0)))

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        trials = self.trials or np.round(self.profile.mean.sum())
        if np.isnan(trials):
            raise InputError("to simulate without data, give the multinomial family `trials`")
        return rng.multinomial(int(trials), values["probabilities"][labels])

    def redraw(self, values: Parameters, labels: Array, rows: Array, rng: Rng) -> Array:
        totals = np.nansum(rows, axis=1).astype(np.int64)
        return rng.multinomial(totals, values["probabilities"][labels])
