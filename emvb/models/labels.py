"""Models with a latent label for each row: a structure for the labels and a family for rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.data.sources import to_table
from emvb.errors import InputError, require_count
from emvb.families import Family
from emvb.families.keys import family_from_keys
from emvb.graph import SKETCHED, Factor, Graph, Variable, each
from emvb.joint import Joint
from emvb.kernels.simd import padded
from emvb.layouts import NO_ROWS
from emvb.models import degeneracy
from emvb.models.base import MOST_COMPONENTS, MOST_PARAMETERS, Model
from emvb.models.structure import Structure
from emvb.priors import IMPOSSIBLE, Beliefs, Role
from emvb.priors.block import COMPONENT_DIMS
from emvb.priors.distribution import weigh
from emvb.priors.part import Setting
from emvb.protocols import DRAWS, EXACT_Q, Local, Q, Shard, Span

#: Two components leave far fewer optima than more do.
RESTARTS, RESTARTS_FOR_TWO = 30, 20


@dataclass(frozen=True, eq=False)
class LabelJoint(Joint):
    """Its statistics are the pair (structure's, family's).

    Attributes:
        labelled: The components that are tied to known labels.
        is_k_means: Whether its objective is the very one that a partition of the rows lowers.
    """

    structure: Structure
    family: Family
    labelled: tuple[int, ...]
    is_k_means: bool = False

    has_labels: ClassVar[bool] = True

    @property
    def has_vb(self) -> bool:
        return bool(set(self.named(Role.POSTERIOR)) & set(self.family.blocks))

    @property
    def families(self) -> tuple[str, ...]:
        return self.structure.families

    @property
    def restarts(self) -> int:
        return {1: 1, 2: RESTARTS_FOR_TWO}.get(self.k, RESTARTS)

    def graph(self, data: Data) -> Graph:
        rows = min(len(data), SKETCHED)
        factors = [
            Factor("emission", {"labels": each(rows)}, cost=self.family.size(len(data.columns)))
        ]
        factors += [
            Factor(name, {"labels": np.arange(max(lags), rows)[:, None] - np.array(lags)}, cost=0)
            for name, lags in self.structure.lags.items()
            if lags
        ]
        return Graph([Variable("labels", rows, self.k)], factors, len(data) / rows)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        parameters = sum(block.guess.size for block in self.blocks.values())
        # Forward-backward and the integration of missing cells each cost several plain passes.
        burden = (3 if self.layout.sequential else 1) * (2 if data.missing else 1)
        return len(data) * (
            burden * (4 * self.k + parameters // 8) + self.structure.work(self.k, q)
        )

    def check_estimable(self, data: Data) -> None:
        self.family.check_estimable(data)

    def memory(self, shard: Shard, q: Q) -> int:
        return self.structure.memory(self.k, shard, q)

    def is_conjugate(self, data: Data) -> bool:
        return set(self.free) <= self.conjugate(data)

    def conjugate(self, data: Data) -> set[str]:
        """The blocks that integrate out together in closed form, given z and the other blocks."""
        return set(self.structure.blocks) | self.family.conjugate(data)

    @cached_property
    def coords(self) -> dict[str, Any]:
        """Labels along each dimension that the blocks use."""
        every = dict.fromkeys(COMPONENT_DIMS, tuple(range(self.k))) | self.family.coords
        return {dim: every[dim] for block in self.blocks.values() for dim in block.dims}

    @property
    def width(self) -> int:
        return self.family.width

    def shard(self, data: Data, span: Span) -> Shard:
        encoded = self.family.encode(padded(data.cells(span.rows)))
        labels = None if data.labels is None else padded(data.labels[span.rows], -1)
        return Shard(span, encoded, padded(data.frequencies(span.rows), 0), labels)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        emission, latent = self.family.potential(beliefs), self.structure.potential(beliefs)

        def step(shard: Shard) -> Local:
            table, summarise = self.family.score(emission, shard.encoded)
            self.rule_out(table, shard)
            scores = table.copy() if q.family == DRAWS else None
            bound, normalisers, counts, own = self.structure.infer(latent, table, shard, q)
            if scores is not None:
                bound = weigh(table, scores) + self.structure.expected_log_prior(own, beliefs)
            return Local(bound, lambda: (own, summarise(table)), normalisers, table, counts)

        return step

    def rule_out(self, table: Array, shard: Shard) -> None:
        """Make every component but a row's known one impossible."""
        if shard.labels is not None:
            others = (shard.labels >= 0) & (shard.labels != np.arange(self.k)[:, None])
            np.copyto(table, IMPOSSIBLE, where=others)

    def assume(self, beliefs: Beliefs, shard: Shard, marginals: Array) -> tuple[Array, Any]:
        table, summarise = self.family.score(self.family.potential(beliefs), shard.encoded)
        self.rule_out(table, shard)
        weights = marginals * shard.frequencies
        statistics = self.structure.count(marginals, shard), summarise(weights)
        return weigh(weights, table), statistics

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        counts, sums = statistics
        return self.structure.update(counts, beliefs) | self.family.update(sums, beliefs)

    def soften(self, statistics: Any) -> Any:
        counts, sums = statistics
        return {name: count + 1 / self.k for name, count in counts.items()}, sums

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        counts, sums = statistics
        if name in self.structure.blocks:
            return self.structure.gradient(name, counts, points)
        return self.family.gradient(name, sums, points)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        return degeneracy.diagnose(self.family, beliefs, counts, self.order)

    @cached_property
    def classes(self) -> list[Array]:
        return self.swappable(self.labelled)

    def order(self, beliefs: Beliefs) -> Array:
        """By the first column's mean, with later columns for ties, within each of `classes`."""
        centres = self.family.expected_values({name: b.typical for name, b in beliefs.items()})
        keys = np.moveaxis(centres, -1, 0)[::-1]
        orders = np.empty(centres.shape[:2], dtype=np.intp)
        for members in self.classes:
            orders[:, members] = members[np.lexsort(keys[:, :, members])]
        return orders

    def embed(self, data: Data) -> Array:
        return self.family.embed(data.cells())

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        extra = [NO_ROWS if favoured is None else favoured]
        if data.labels is not None:
            # A few known labels are all that ties each component to its name.
            extra += [np.flatnonzero(data.labels == j)[:20] for j in self.labelled]
        return self.layout.subsample(data, rows, rng, np.concatenate(extra))

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """Labels and rows from the first of a batch of points; in place of `like`, if given."""
        values = {name: point.mean[0] for name, point in points.items()}
        labels = self.structure.sample(values, lengths, rng)
        if like is not None:
            return labels, self.family.redraw(values, labels, like, rng)
        return labels, self.family.sample(values, labels, rng)


@dataclass(frozen=True)
class LabelModel(Model):
    """A latent label for each row, and a family that draws the row given its label.

    Args:
        family: The components' distribution, such as `Gaussian()`.
        k: The number of components.

    The other arguments are those of `Model`.
    """

    family: Family
    k: int

    structure: ClassVar[Structure]

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise InputError(f"family must be one such as emvb.Gaussian(), not {self.family!r}")
        super().__post_init__()
        object.__setattr__(self, "k", require_count("k", self.k, most=MOST_COMPONENTS))

    def __str__(self) -> str:
        return f"{self.name} ({self.family}, k = {self.k})"

    @property
    def structure_options(self) -> dict[str, Any]:
        return {**self.family.options, "k": self.k}

    @classmethod
    def from_keys(cls, keys: dict[str, Any], family: Family | None = None) -> Self:
        if "family" not in cls.arguments():
            return super().from_keys(keys)
        own = {key: keys.pop(key) for key in cls.arguments() if key in keys and key != "family"}
        return super().from_keys(own | {"family": family or family_from_keys(keys)})

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        if columns is None and (required := self.family.required_columns):
            # In the source's order, since new rows without names are matched by position.
            table = to_table(source, self.sequential)
            source = source if isinstance(source, Data) else table
            columns = sorted(required, key=lambda name: table.positions.get(name, 0))
        return super().read(source, columns, **roles)

    @property
    def text(self) -> Any:
        return self.family.text

    def prepare(self, data: Data) -> Data:
        return self.family.prepare(super().prepare(data))

    def check(self, data: Data) -> None:
        """Refuse values and known labels that the model cannot have produced."""
        self.family.check(data)
        if data.labels is not None and data.labels.max() >= self.k:
            raise InputError(
                f"the known labels need k of at least {data.labels.max() + 1}, but k is {self.k}; "
                "numbered components start at 0"
            )

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        return self.family.transform(cells, columns)

    def refine(self, profile: Profile, data: Data) -> Profile:
        def transform(cells: Array) -> Array:
            return self.transform(cells, data.columns)

        self._require_size(len(data.columns))
        if not self.family.domain.discrete:
            profile = profile.with_quantiles(data, transform)
        if self.family.size(len(data.columns)) > len(data.columns):
            profile = profile.with_correlation(data, transform)
        return profile

    def condense(self, data: Data) -> Data:
        return self.layout.condense(data) if self.family.domain.discrete else data

    def _require_size(self, d: int) -> None:
        if self.k * self.family.size(d) > MOST_PARAMETERS:
            raise InputError(
                f"{self.k} components of {d} columns pass the limit of {MOST_PARAMETERS:,} "
                "parameters; use covariance 'diag', or fewer columns"
            )

    def assemble(self, setting: Setting) -> LabelJoint:
        self._require_size(len(setting.profile.columns))
        structure, family = self.structure.bind(setting), self.family.bind(setting)
        blocks = {**structure.blocks, **family.blocks}
        return LabelJoint(
            structure, family, setting.labelled, k=self.k, blocks=blocks, profile=family.profile
        )

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        return self.family.blank_columns(
            {key: value for key, value in stated.items() if key not in self.structure.lags}
        )
