"""`Effects`: a mixed model's design in well-conditioned columns, and its parameters' names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.columns import listing
from emvb.data.design import INTERCEPT, Design, Grouping, Matrices
from emvb.errors import InputError
from emvb.models.mixed.basis import Basis
from emvb.priors import Moments

FIXED = "fixed_effects"


@dataclass(frozen=True, eq=False)
class Varying:
    """The q effects that each group of one grouping has.

    Attributes:
        prefix: What its parameters' names start with, if the model has several groupings.
        bases: One for each set of correlated effects.
        present: The codes of the groups that have training rows, in the order that a fit keeps.
    """

    grouping: Grouping
    prefix: str
    bases: tuple[Basis, ...]
    present: Array

    @property
    def q(self) -> int:
        return len(self.grouping.names)

    @property
    def latent(self) -> str:
        return f"{self.prefix}random_effects"

    @property
    def covariance(self) -> str:
        return f"{self.prefix}random_effect_covariance"

    @property
    def sd(self) -> str:
        return f"{self.prefix}random_effect_sd"

    @property
    def correlation(self) -> str:
        return f"{self.prefix}random_effect_correlation"

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The columns of z whose effects are correlated."""
        columns = range(self.q)
        return [pair for part in self.sets.values() for pair in combinations(columns[part], 2)]

    @property
    def dims(self) -> tuple[str, str, str]:
        """The dimensions along its groups, its effects, and the columns of their covariance."""
        return f"{self.prefix}group", f"{self.prefix}effect", f"{self.prefix}other_effect"

    @cached_property
    def sets(self) -> dict[str, slice]:
        """The block of each set of correlated effects, and its columns of z."""
        parts = _slices(self.grouping)
        if len(parts) == 1:
            return {self.covariance: parts[0]}
        return {f"{self.covariance}_{number}": part for number, part in enumerate(parts, 1)}

    @cached_property
    def basis(self) -> Basis:
        """All the `bases` in one, for coefficients only: see `columns` for the rows."""
        matrix = np.zeros((self.q, self.q))
        for part, basis in zip(self.sets.values(), self.bases, strict=True):
            matrix[part, part] = basis.matrix
        return Basis(np.zeros(self.q), matrix)

    def columns(self, z: Array) -> Array:
        """z (rows, q) in the stored basis."""
        parts = zip(self.sets.values(), self.bases, strict=True)
        return np.concatenate([basis.columns(z[:, part]).T for part, basis in parts]).T


@dataclass(frozen=True, eq=False)
class Effects:
    """A design whose `extras` hold the bases too."""

    design: Design

    @classmethod
    def learn(cls, design: Design, data: Data) -> "Effects":
        extras = dict(design.extras)
        if not design.names:
            raise InputError(
                'the formula has no fixed effect: keep the intercept, with fixed={"fixed_effects": '
                "0} if it is known to be 0"
            )
        extras["basis"] = Basis.of(design.scatter, design.has_intercept).pack()
        parts = list(data.map(lambda part: list(map(np.unique, design.groups(part)))))
        for g, grouping in enumerate(design.groupings):
            _require_distinct(grouping)
            extras[f"groups{g}"] = np.concatenate([part[g] for part in parts])
            for s, own in enumerate(_slices(grouping)):
                basis = Basis.of(grouping.scatter.select(own), grouping.names[own][0] == INTERCEPT)
                extras[f"basis{g}_{s}"] = basis.pack()
        return cls(replace(design, extras=extras))

    @property
    def extras(self) -> Parameters:
        return dict(self.design.extras)

    @cached_property
    def fixed(self) -> Basis:
        return Basis.unpack(self.extras["basis"])

    @cached_property
    def terms(self) -> tuple[Varying, ...]:
        terms, extras = [], self.extras
        for g, grouping in enumerate(self.design.groupings):
            # netCDF takes a slash for a path.
            prefix = f"{grouping.name.replace('/', '_')}." * (len(self.design.groupings) > 1)
            bases = (Basis.unpack(extras[f"basis{g}_{s}"]) for s in range(len(grouping.blocks)))
            terms.append(Varying(grouping, prefix, tuple(bases), extras[f"groups{g}"]))
        return tuple(terms)

    @cached_property
    def inner(self) -> int:
        """The position of the grouping that has the most effects."""
        return int(np.argmax([len(term.present) * term.q for term in self.terms]))

    @property
    def is_scalar(self) -> bool:
        """Whether there is one grouping, with one effect for each group."""
        return sum(term.q for term in self.terms) == 1

    def rows(self, data: Data, rows: slice | Array = slice(None)) -> Matrices:
        """The matrices in the stored basis. A row with an empty cell becomes 0, with no repeats."""
        own = self.design.matrices(data, rows)
        z = tuple(term.columns(z) for term, z in zip(self.terms, own.z, strict=True))
        own = replace(own, x=self.fixed.columns(own.x), z=z)
        if not data.missing:
            return own
        gaps = np.isnan(sum(a.sum(axis=1) for a in (own.x, *z)) + own.y + own.trials + own.offset)

        def cleared(values: Array) -> Any:
            return np.where(gaps, 0.0, values.T).T

        names = ("x", "y", "trials", "offset", "weights", "repeats")
        return replace(
            own, z=tuple(map(cleared, z)), **{n: cleared(getattr(own, n)) for n in names}
        )

    def passes(self, data: Data) -> Callable[..., list[Any]]:
        """A way to run functions over the `rows` of every part, which in memory are built once."""
        held = None if data.streamed else self.rows(data)

        def over_parts(function: Callable[[Matrices], tuple], combine: Any = sum) -> list[Any]:
            results = data.map(lambda part: function(held or self.rows(part)))
            return [combine(entry) for entry in zip(*results, strict=True)]

        return over_parts

    def published(self, roots: Sequence[Array], moments: Iterable[Moments]) -> dict[str, Moments]:
        """The moments of b = L u as a fit keeps them, from each grouping's L and those of its u."""
        kept = {}
        for term, root, u in zip(self.terms, roots, moments, strict=True):
            turn = term.basis.matrix @ root
            covariance = turn[:, None] @ u.covariance @ turn[:, None].mT
            kept[term.latent] = Moments(u.mean @ turn.mT, covariance)
        return kept


def _slices(grouping: Grouping) -> list[slice]:
    ends = np.cumsum(grouping.blocks).tolist()
    return [slice(end - size, end) for size, end in zip(grouping.blocks, ends, strict=True)]


def _require_distinct(grouping: Grouping) -> None:
    names = grouping.names
    if not (kept := grouping.scatter.independent(names[0] == INTERCEPT)).all():
        raise InputError(
            f"{listing([names[j] for j in np.flatnonzero(~kept)])} cannot vary by {grouping.name}: "
            "it is constant, or a combination of the other terms that do"
        )
