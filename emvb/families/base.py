"""What a family of component distributions must do, whichever model and method use it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.families.integrals import Collapse
from emvb.kernels.simd import padded
from emvb.priors import Beliefs, Role
from emvb.priors.block import guesses
from emvb.priors.part import Part

PER_COLUMN = ("component", "column")

# Hyperparameters whose first axis runs over columns. A parameter's runs over components.
_BY_COLUMN = ("mean", "scale", "mean_covariance", "shape", "rate")


class Domain(NamedTuple):
    """The values that a family can observe."""

    description: str
    contains: Callable[[Array], Array] | None = None
    discrete: bool = False


REALS = Domain("any real number")
POSITIVES = Domain("numbers greater than 0", lambda x: x > 0)
NON_NEGATIVES = Domain("numbers from 0 up", lambda x: x >= 0)
#: Past this count, ln x! is so large that rounding spoils the density.
MOST_COUNT = 10**10
COUNTS = Domain(
    "whole numbers 0, 1, 2, ... up to 10^10",
    lambda x: (x >= 0) & (x <= MOST_COUNT) & (x == np.floor(x)),
    discrete=True,
)


class Scores(NamedTuple):
    """A family's view of some rows.

    Attributes:
        table: (batch, k, rows) E ln p(row | component), a fresh array that the caller may reuse.
        summarise: Turns weights shaped like the table into statistics that add across rows.
    """

    table: Array
    summarise: Callable[[Array], Any]


@dataclass(frozen=True)
class Family(Part):
    """A distribution for one row given its component. Cells are (columns, rows), NaN if missing."""

    name: ClassVar[str]

    def __str__(self) -> str:
        _, *options = self.options.items()
        return ", ".join([self.name, *(f"{key} {value}" for key, value in options)])

    # Before binding: what the family asks of the data.

    @property
    def domain(self) -> Domain:
        return REALS

    @property
    def options(self) -> dict[str, Any]:
        """The family as the keys of a spec file."""
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.compare}
        return {"family": self.name} | {key: v for key, v in own.items() if v is not None}

    @property
    def text(self) -> bool | Collection[str]:
        """Whether columns may hold text, or which ones."""
        return False

    @property
    def required_columns(self) -> tuple[str, ...] | None:
        """The columns to read, if the family names them."""
        return None

    def prepare(self, data: Data) -> Data:
        """Training data in the form that the family reads."""
        return data

    def check(self, data: Data) -> None:
        """Refuse the first cell outside the domain."""
        if (contains := self.domain.contains) is None:
            return
        for rows, cells, _ in data.chunks():
            outside = ~(contains(cells) | np.isnan(cells))
            if outside.any():
                row, column = np.argwhere(outside.T)[0]
                support = f"the {self.name} family's support is {self.domain.description}"
                raise data.cell_error(rows.start + row, column, support)

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        """The cells on the scale where their mean and variance are worth knowing."""
        return cells

    def size(self, d: int) -> int:
        """Roughly how many numbers describe one component of d columns."""
        return d

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """Columns and their levels for a simulation, from the shapes of parameters or priors."""
        shapes = {key: np.shape(value) for key, value in stated.items()}
        d = max(
            (shape[-1] for key, shape in shapes.items() if len(shape) > (key not in _BY_COLUMN)),
            default=1,
        )
        return {f"x{column}": () for column in range(d)}

    # After binding.

    def check_estimable(self, data: Data) -> None:
        """Refuse training data from which these blocks cannot be learned."""

    def refuse_constant_columns(self) -> None:
        for column, variance in zip(self.profile.columns, self.profile.variance, strict=True):
            if variance <= 0:
                raise InputError(
                    f"column {column!r} is constant, so a {self.name} component would collapse "
                    "onto it; leave it out with `columns`"
                )

    def conjugate(self, data: Data) -> set[str]:
        """The blocks that integrate out together in closed form, given z and the other blocks."""
        return set()

    def collapse(self, cells: Array) -> Collapse:
        """The rows with every free block integrated out. All of those must be `conjugate`."""
        if any(block.role is not Role.FIXED for block in self.blocks.values()):
            return self.integrate(cells)
        scores = self.score(self.potential(guesses(self.blocks)), self.encode(padded(cells)))
        return Collapse(scores.table[0, :, : cells.shape[1]].T, [])

    def integrate(self, cells: Array) -> Collapse:
        """`collapse`, when some block is free."""
        raise NotImplementedError

    def count_totals(self, data: Data) -> Array | None:
        """The data's total of each independent statistic, if all are sums of whole numbers."""
        return None

    @property
    def width(self) -> int:
        """How many numbers `encode` keeps for each row."""
        return len(self.profile.columns)

    @property
    def outcomes(self) -> float:
        """How many different rows are possible."""
        return np.inf

    @property
    def coords(self) -> dict[str, tuple[str, ...]]:
        """Labels for the dimensions that the blocks use, other than the components."""
        return {"column": self.profile.columns}

    def encode(self, cells: Array) -> Any:
        """The cells in the form that `score` reads. Done once if the result fits in the cache."""
        return cells

    def potential(self, beliefs: Beliefs) -> Any:
        """The expectations that `score` needs. Done once for each E-step."""
        return beliefs

    def score(self, potential: Any, encoded: Any) -> Scores:
        raise NotImplementedError

    def predictive(self, beliefs: Beliefs, cells: Array) -> Array | None:
        """The table ln E p(row | component) under VB's posterior, if it has a closed form."""
        return None

    def expected_values(self, values: Parameters) -> Array:
        """(batch, k, columns) each component's centre. The first column's orders the components."""
        raise NotImplementedError

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        """(centres, covariance blocks) of whatever can collapse: see `models.degeneracy`."""
        return []

    def embed(self, cells: Array) -> Array:
        """Rows as points (dimensions, rows), free of units, for starts to cluster."""
        centred = self.transform(cells, self.profile.columns) - self.profile.mean[:, None]
        sd = np.sqrt(self.profile.variance)
        centred[np.isnan(centred)] = 0
        return centred / np.where(sd > 0, sd, 1)[:, None]

    def redraw(self, values: Parameters, labels: Array, rows: Array, rng: Rng) -> Array:
        """Like `sample`, but keeping what the family conditions on in `rows` (rows, columns)."""
        return self.sample(values, labels, rng)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        """(rows, columns) a row from each label's component; `values` have no batch axis."""
        raise NotImplementedError
