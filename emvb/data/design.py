"""`Design`: from the raw variables of a formula to the matrices of a linear predictor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from emvb.arrays import Array
from emvb.data.expressions import Call, Expression, Name, names_in
from emvb.data.formula import REPEATS, Formula, Term, is_labelled
from emvb.data.groups import group_column
from emvb.data.observed import Data
from emvb.data.scatter import Scatter
from emvb.data.transforms import Evaluator, polynomial_degree
from emvb.data.variables import Levels
from emvb.errors import InputError

INTERCEPT = "(Intercept)"
# What labels and interactions may expand to, unless the table itself is as large.
MOST_COLUMNS = 5_000
MOST_CELLS = 200_000_000
#: The most columns that may vary by one grouping.
MOST_VARYING = 30

#: Each factor of a term, with the number of its first labels that get no column (0 or 1).
type Coded = tuple[tuple[Expression, int], ...]


@dataclass(frozen=True, eq=False)
class Matrices:
    """Some rows of the linear predictor x β + Σ z[g] b[g][groups[g]] + offset, in the data's units.

    Attributes:
        x: (rows, p) in column-major order, with NaN where new data have an empty cell.
        y: (rows,) the response or the successes; NaN where new data have none.
        trials: (rows,) ones unless the formula has trials.
        offset: (rows,) zeros unless the formula has offsets.
        weights: (rows,) frequencies: `repeats` times the frequency of the row's whole unit.
        repeats: (rows,) how often each row occurs within its group.
        z: For each grouping, (rows, q) in column-major order.
        groups: For each grouping, (rows,) indices into its levels. Higher ones are new groups.
    """

    x: Array
    y: Array
    trials: Array
    offset: Array
    weights: Array
    repeats: Array
    z: tuple[Array, ...]
    groups: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Grouping:
    """All the random terms that vary by the same groups.

    Attributes:
        name: Such as "subject" or "school:class".
        levels: The groups of the training data.
        names: The q columns of z.
        blocks: The sizes of the consecutive sets of correlated columns; they add to q.
        scatter: That of z in training.
    """

    name: str
    levels: tuple[str, ...]
    names: tuple[str, ...]
    blocks: tuple[int, ...]
    scatter: Scatter


@dataclass(frozen=True, eq=False)
class Design:
    """A formula, with what it has learned of the training data.

    Attributes:
        levels: The training data's labels.
        extras: A few small arrays, from `learn`. With the levels they are all that is stored.
    """

    formula: Formula
    levels: Levels
    extras: Mapping[str, Array]

    @classmethod
    def learn(cls, formula: Formula, data: Data, full_rank: bool = False) -> "Design":
        """Check the training data, and find the transforms' constants and the columns' scales.

        With `full_rank`, a column that is a combination of earlier ones is dropped from x.
        """
        design = cls(formula, data.levels, {})
        design._require_small(data)
        full = [False, full_rank, *[True] * len(formula.groupings)]

        def summarise(part: Data) -> tuple:
            evaluate = design._evaluator(part, slice(None))
            rows = design._matrices(part, slice(None), evaluate)
            tables = zip([(rows.y - rows.offset)[:, None], rows.x, *rows.z], full, strict=True)
            return part.n, evaluate.constants, *(Scatter.of(t, rows.weights, f) for t, f in tables)

        # Data whose transforms have constants to learn are never in more than one part.
        sizes, (constants, *_), *parts = zip(*data.map(summarise), strict=True)
        y, x, *z = (
            Scatter.merged(own, np.array(sizes), f) for own, f in zip(parts, full, strict=True)
        )
        extras = {f"transform{i}": constants[call] for i, call in enumerate(formula.learned)}
        if full_rank and not (kept := x.independent(design.has_intercept)).all():
            extras["kept"], x = kept.astype(float), x.select(kept)
        extras |= {"y": y.pack(), "x": x.pack()} | {f"z{g}": own.pack() for g, own in enumerate(z)}
        return replace(design, extras=extras)

    def matrices(self, data: Data, rows: slice | Array = slice(None)) -> Matrices:
        """The matrices of some rows of training or new data."""
        return self._matrices(data, rows, self._evaluator(data, rows))

    def groups(self, data: Data, rows: slice | Array = slice(None)) -> tuple[Array, ...]:
        """`Matrices.groups` alone."""
        names = (group_column(name, data.columns) for name in self.formula.groupings)
        return tuple(data.values[rows, data.columns.index(name)].astype(np.intp) for name in names)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The p columns of x, named as in R. An intercept comes first."""
        return tuple(self._written[self._kept])

    @cached_property
    def aliased(self) -> tuple[str, ...]:
        """The columns that were dropped from x."""
        return tuple(np.delete(self._written, self._kept)) if "kept" in self.extras else ()

    @property
    def has_intercept(self) -> bool:
        return () in self.formula.fixed

    @property
    def response(self) -> str:
        return str(self.formula.response)

    @property
    def scatter(self) -> Scatter:
        """That of x in training, with its covariances if it was learned with `full_rank`."""
        return Scatter.unpack(self.extras["x"])

    @property
    def centre(self) -> Array:
        """(p,) the training mean of each column of x."""
        return self.scatter.centre

    @cached_property
    def scale(self) -> Array:
        """(p,) the training sd of each column of x, which is exactly 0 for a constant one."""
        return self.scatter.scale

    @property
    def response_centre(self) -> float:
        """The training mean of y − offset."""
        return float(self.extras["y"][0, 0])

    @property
    def response_scale(self) -> float:
        """The training sd of y − offset."""
        return float(self.extras["y"][1, 0])

    @cached_property
    def groupings(self) -> tuple[Grouping, ...]:
        groupings = []
        for g, (name, terms) in enumerate(self._varying.items()):
            names, blocks = self._names(terms), []
            for part in (part for part in self.formula.varying if part.name == name):
                width = sum(map(self._width, self._coded(part.terms)))
                blocks += [width] if part.is_correlated else [1] * width
            if len(set(names)) < len(names):
                raise InputError(
                    f"the formula lets a term vary by {name} twice; (x | {name}) includes an "
                    f"intercept, and (0 + x | {name}) does not"
                )
            levels = self.levels[group_column(name, self.levels)]
            scatter = Scatter.unpack(self.extras[f"z{g}"])
            groupings.append(Grouping(name, levels, tuple(names), tuple(blocks), scatter))
        return tuple(groupings)

    @cached_property
    def _written(self) -> Array:
        """The names of the columns of x, before any is dropped."""
        if self._is_plain:
            return np.array((INTERCEPT,) * self.has_intercept + self.formula.plain, dtype=object)
        return np.array(self._names(self._fixed), dtype=object)

    @property
    def _kept(self) -> slice | Array:
        return self.extras["kept"] > 0 if "kept" in self.extras else slice(None)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether x is just some of the table's columns, which may be thousands."""
        return bool(self.formula.plain) and self.levels.keys().isdisjoint(self.formula.plain)

    @cached_property
    def _fixed(self) -> list[Coded]:
        return self._coded(self.formula.fixed)

    @cached_property
    def _varying(self) -> dict[str, list[Coded]]:
        """The terms of each grouping's z."""
        varying: dict[str, list[Coded]] = {name: [] for name in self.formula.groupings}
        for part in self.formula.varying:
            varying[part.name] += self._coded(part.terms)
        return varying

    def _label_column(self, factor: Expression) -> str | None:
        """The column of codes, if the factor is categorical."""
        if is_labelled(factor):
            return group_column(names_in(factor)[0], self.levels)
        return factor.name if isinstance(factor, Name) and factor.name in self.levels else None

    def _coded(self, terms: Sequence[Term]) -> list[Coded]:
        """A factor loses its first label if an earlier term spans the rest of its own."""
        earlier: dict[frozenset, list[set]] = {}
        coded = []
        for term in terms:
            labelled = set(filter(self._label_column, term))
            peers = earlier.setdefault(frozenset(term) - labelled, [])
            spanned = {f for f in labelled if any(labelled - {f} <= peer for peer in peers)}
            coded.append(tuple((factor, int(factor in spanned)) for factor in term))
            peers.append(labelled)
        return coded

    def _factor_names(self, factor: Expression, skipped: int) -> list[str]:
        if column := self._label_column(factor):
            if len(labels := self.levels[column]) == skipped:
                raise InputError(f"{factor} is always {labels[0]!r}: leave it out of the formula")
            return [f"{factor}{label}" for label in labels[skipped:]]
        if isinstance(factor, Call) and factor.function == "poly":
            return [f"{factor}{k + 1}" for k in range(polynomial_degree(factor))]
        return [str(factor)]

    def _names(self, terms: Sequence[Coded]) -> list[str]:
        # As in R, the first factor varies fastest.
        factors = ([self._factor_names(*factor) for factor in reversed(term)] for term in terms)
        return [":".join(name[::-1]) or INTERCEPT for parts in factors for name in product(*parts)]

    def _width(self, term: Coded) -> int:
        return math.prod(len(self._factor_names(*factor)) for factor in term)

    def _require_small(self, data: Data) -> None:
        for name, terms in self._varying.items():
            if (width := sum(map(self._width, terms))) > MOST_VARYING:
                raise InputError(
                    f"{width:,} terms vary by {name}, and the limit is {MOST_VARYING}; for one "
                    f"variance that all the labels of x share, write (1 | {name}:x)"
                )
        allowed = max(min(MOST_COLUMNS, MOST_CELLS // len(data)), 2 * len(data.columns))
        if not self._is_plain and (width := sum(map(self._width, self._fixed))) > allowed:
            widest = ":".join(str(factor) for factor, _ in max(self._fixed, key=self._width))
            raise InputError(
                f"the formula expands to {width:,} columns, and the limit for {len(data):,} rows "
                f"is {allowed:,}; the widest term is {widest}"
            )

    def _evaluator(self, data: Data, rows: slice | Array) -> Evaluator:
        stored = (self.extras.get(f"transform{i}") for i in range(len(self.formula.learned)))
        pairs = zip(self.formula.learned, stored, strict=True)
        constants = {call: array for call, array in pairs if array is not None}
        cells = dict(zip(data.columns, data.cells(rows), strict=True))
        return Evaluator(cells, data.frequencies(rows) * cells.get(REPEATS, 1.0), constants)

    def _matrices(self, data: Data, rows: slice | Array, evaluate: Evaluator) -> Matrices:
        formula, cells, n = self.formula, evaluate.cells, len(evaluate.weights)

        def values(expression: Expression) -> Array:
            result = evaluate(expression)
            if isinstance(expression, Call) and not np.isfinite(result).all():
                _require_gaps(data, rows, expression, result)
            return result

        def columns(term: Coded) -> Array:
            block = np.ones((1, n))
            for position, (factor, skipped) in enumerate(term):
                if name := self._label_column(factor):
                    codes = np.arange(skipped, len(self.levels[name]))[:, None]
                    own = (cells[name] == codes) + 0 * cells[name]
                else:
                    own = np.atleast_2d(values(factor))
                block = (own[:, None] * block).reshape(-1, n) if position else own
            return block

        def matrix(terms: Iterable[Coded]) -> Array:
            return np.concatenate([np.empty((0, n)), *map(columns, terms)])

        if self._is_plain:
            x = np.array([np.ones(n)] * self.has_intercept + list(map(cells.get, formula.plain)))
        else:
            x = matrix(self._fixed)
        return Matrices(
            x=x[self._kept].T,
            y=values(formula.response),
            trials=np.ones(n) if formula.trials is None else values(formula.trials),
            offset=sum(map(values, formula.offsets), np.zeros(n)),
            weights=evaluate.weights,
            repeats=cells[REPEATS] if REPEATS in cells else np.ones(n),
            z=tuple(matrix(terms).T for terms in self._varying.values()),
            groups=self.groups(data, rows),
        )


def _require_gaps(data: Data, rows: slice | Array, expression: Call, result: Array) -> None:
    """Refuse a value that is not finite, unless an empty cell caused it."""
    positions = [data.columns.index(name) for name in names_in(expression)]
    has_gap = np.isnan(data.values[rows][:, positions]).any(axis=1)
    if (bad := ~np.isfinite(np.atleast_2d(result)).all(axis=0) & ~has_gap).any():
        row = np.arange(len(data))[rows][bad.argmax()]
        raise data.cell_error(row, (positions or [0])[0], f"{expression} must be a finite number")
