"""Different families over different columns: latent class and latent profile models."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing, require_distinct
from emvb.errors import InputError
from emvb.families.base import Domain, Family, Scores
from emvb.families.integrals import Collapse
from emvb.priors import Beliefs, Block
from emvb.priors.block import COMPONENT_DIMS
from emvb.priors.part import Setting


class Member(NamedTuple):
    """One family of a product. Its blocks are called `<name>.<block>` in the model."""

    name: str
    columns: tuple[str, ...]
    family: Family

    def own(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """This member's entries, under its own names for them."""
        prefix = f"{self.name}."
        return {key.removeprefix(prefix): v for key, v in named.items() if key.startswith(prefix)}

    def named(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `own`."""
        return {f"{self.name}.{key}": value for key, value in own.items()}

    def positions(self, columns: tuple[str, ...]) -> list[int]:
        return [columns.index(name) for name in self.columns]

    @property
    def blocks(self) -> dict[str, Block]:
        def rename(name: str) -> str:
            return name if name in COMPONENT_DIMS else f"{self.name}.{name}"

        return {
            rename(name): replace(
                block,
                dims=tuple(map(rename, block.dims)),
                parent=block.parent and rename(block.parent),
            )
            for name, block in self.family.blocks.items()
        }


@dataclass(frozen=True)
class Product(Family):
    """Families that are independent given the component.

    Args:
        parts: Maps a column, or a tuple of columns, to its family:
            `{("height", "weight"): Gaussian(), "smoker": Categorical()}`.
        names: What to call each part. By default, its family's name, numbered if repeated.
    """

    parts: Any
    names: tuple[str, ...] = field(default=(), kw_only=True)

    name: ClassVar[str] = "product"

    def __post_init__(self) -> None:
        try:
            pairs = self.parts.items() if isinstance(self.parts, Mapping) else self.parts
            parts = tuple(((c,) if isinstance(c, str) else tuple(c), f) for c, f in pairs)
        except (TypeError, ValueError):
            parts = ()
        if not parts or not all(c and isinstance(f, Family) for c, f in parts):
            raise InputError("a product's parts must map columns to families")
        every = [name for columns, _ in parts for name in columns]
        require_distinct(every, "column {} is in more than one part of the product")
        seen: Counter[str] = Counter()
        defaults = []
        for _, family in parts:
            seen[stem := family.name.replace("-", "_")] += 1
            defaults.append(stem if seen[stem] == 1 else f"{stem}_{seen[stem]}")
        names = tuple(self.names or defaults) if isinstance(self.names, list | tuple) else ()
        if len(set(names)) != len(parts) or not all(map(_is_plain, names)):
            raise InputError("each part of a product needs its own name, of letters, digits and _")
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "names", names)

    @property
    def members(self) -> list[Member]:
        return [Member(name, *part) for name, part in zip(self.names, self.parts, strict=True)]

    def _split(self, cells: Array) -> Iterator[tuple[Member, Array]]:
        return ((member, cells[member.positions(self.profile.columns)]) for member in self.members)

    def _assemble(self, pieces: list[Array], columns: tuple[str, ...], axis: int) -> Array:
        """The members' results for their columns, side by side in the order of `columns`."""
        order = [self.required_columns.index(name) for name in columns]
        return np.concatenate(pieces, axis=axis).take(order, axis=axis)

    def __str__(self) -> str:
        return " × ".join(f"{m.family.name}[{', '.join(m.columns)}]" for m in self.members)

    @property
    def options(self) -> dict[str, Any]:
        parts = [{"name": m.name, "columns": m.columns, **m.family.options} for m in self.members]
        return {"family": self.name, "parts": parts}

    @property
    def domain(self) -> Domain:
        return Domain(
            "that of each part", None, all(m.family.domain.discrete for m in self.members)
        )

    @property
    def text(self) -> Collection[str]:
        each = (m.columns if m.family.text is True else m.family.text or () for m in self.members)
        return [name for names in each for name in names]

    @property
    def required_columns(self) -> tuple[str, ...]:
        return tuple(name for member in self.members for name in member.columns)

    def prepare(self, data: Data) -> Data:
        if set(data.columns) != set(self.required_columns):
            raise InputError(
                f"the product's parts cover {listing(self.required_columns)}, "
                f"but the columns are {listing(data.columns)}"
            )
        pieces = [member.family.prepare(data.select(member.columns)) for member in self.members]
        values = self._assemble([piece.values for piece in pieces], data.columns, axis=1)
        levels = {name: own for piece in pieces for name, own in piece.levels.items()}
        return replace(data, values=values, levels=levels)

    def check(self, data: Data) -> None:
        for member in self.members:
            member.family.check(data.select(member.columns))

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        pieces = [m.family.transform(cells[m.positions(columns)], m.columns) for m in self.members]
        return self._assemble(pieces, columns, axis=0)

    def size(self, d: int) -> int:
        return sum(member.family.size(len(member.columns)) for member in self.members)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        return {
            name: next(iter(member.family.blank_columns(member.own(stated)).values()))
            for member in self.members
            for name in member.columns
        }

    def bind(self, setting: Setting) -> "Product":
        parts = [(c, f.bind(setting.within(name, c))) for name, c, f in self.members]
        members = replace(self, parts=parts).members
        blocks = {name: block for member in members for name, block in member.blocks.items()}
        return replace(self, parts=parts, blocks=blocks, profile=setting.profile)

    def check_estimable(self, data: Data) -> None:
        for member in self.members:
            member.family.check_estimable(data.select(member.columns))

    def conjugate(self, data: Data) -> set[str]:
        return {
            f"{member.name}.{block}"
            for member in self.members
            for block in member.family.conjugate(data.select(member.columns))
        }

    def integrate(self, cells: Array) -> Collapse:
        log_base, terms = np.zeros(1), []
        for member, own in self._split(cells):
            part = member.family.collapse(own)
            log_base = log_base + part.log_base
            for term in part.terms:
                terms.append(term._replace(blocks=tuple(f"{member.name}.{b}" for b in term.blocks)))
        return Collapse(log_base, terms)

    def count_totals(self, data: Data) -> Array | None:
        each = [member.family.count_totals(data.select(member.columns)) for member in self.members]
        found = [totals for totals in each if totals is not None]
        return np.concatenate(found) if len(found) == len(each) else None

    @property
    def width(self) -> int:
        return sum(member.family.width for member in self.members)

    @property
    def outcomes(self) -> float:
        return math.prod(member.family.outcomes for member in self.members)

    @property
    def coords(self) -> dict[str, tuple[str, ...]]:
        return {key: v for m in self.members for key, v in m.named(m.family.coords).items()}

    def encode(self, cells: Array) -> list[Any]:
        return [member.family.encode(own) for member, own in self._split(cells)]

    def potential(self, beliefs: Beliefs) -> list[Any]:
        return [member.family.potential(member.own(beliefs)) for member in self.members]

    def score(self, potential: list[Any], encoded: list[Any]) -> Scores:
        parts = zip(self.parts, potential, encoded, strict=True)
        scores = [family.score(own, rows) for (_, family), own, rows in parts]
        table = scores[0].table
        for other in scores[1:]:
            table += other.table
        return Scores(table, lambda weights: tuple(part.summarise(weights) for part in scores))

    def update(self, statistics: tuple[Any, ...], beliefs: Beliefs) -> Beliefs:
        updated: Beliefs = {}
        for member, own in zip(self.members, statistics, strict=True):
            updated |= member.named(member.family.update(own, member.own(beliefs)))
        return updated

    def gradient(self, name: str, statistics: tuple[Any, ...], points: Beliefs) -> Array:
        owner, _, block = name.partition(".")
        member = self.members[index := self.names.index(owner)]
        return member.family.gradient(block, statistics[index], member.own(points))

    def predictive(self, beliefs: Beliefs, cells: Array) -> Array | None:
        tables = [m.family.predictive(m.own(beliefs), own) for m, own in self._split(cells)]
        return None if any(table is None for table in tables) else np.sum(np.array(tables), axis=0)

    def expected_values(self, values: Parameters) -> Array:
        pieces = [member.family.expected_values(member.own(values)) for member in self.members]
        return self._assemble(pieces, self.profile.columns, axis=2)

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        return [spread for m in self.members for spread in m.family.spreads(m.own(beliefs))]

    def embed(self, cells: Array) -> Array:
        return np.concatenate([member.family.embed(own) for member, own in self._split(cells)])

    def redraw(self, values: Parameters, labels: Array, rows: Array, rng: Rng) -> Array:
        pieces = [
            m.family.redraw(m.own(values), labels, own.T, rng) for m, own in self._split(rows.T)
        ]
        return self._assemble(pieces, self.profile.columns, axis=1)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        pieces = [m.family.sample(m.own(values), labels, rng) for m in self.members]
        return self._assemble(pieces, self.profile.columns, axis=1)


def _is_plain(name: Any) -> bool:
    return isinstance(name, str) and f"_{name}".isidentifier()
