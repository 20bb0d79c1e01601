"""A latent structure and a family, bound to the same data: the joint that inference climbs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.families import Family
from emvb.kernels.simd import padded
from emvb.models import degeneracy
from emvb.models.structure import NO_ROWS, Structure
from emvb.priors import IMPOSSIBLE, Beliefs, Block, Role
from emvb.priors.block import COMPONENT_DIMS
from emvb.priors.distribution import weigh
from emvb.protocols import Local, Shard, Span


@dataclass(frozen=True, eq=False)
class Joint:
    """Implements `protocols.Joint`. Its statistics are the pair (structure's, family's).

    Attributes:
        prior: Every hyperparameter, stated or default.
        labelled: The components that are tied to known labels.
    """

    k: int
    structure: Structure
    family: Family
    prior: Parameters
    labelled: tuple[int, ...]

    @cached_property
    def blocks(self) -> Mapping[str, Block]:
        return {**self.structure.blocks, **self.family.blocks}

    @property
    def free(self) -> list[str]:
        """The blocks that have anything to learn."""
        return [n for n, b in self.blocks.items() if b.role is not Role.FIXED and b.support.size]

    @property
    def size(self) -> int:
        """The number of free parameters."""
        return sum(self.blocks[name].support.size for name in self.free)

    def named(self, role: Role) -> list[str]:
        """The free blocks that have a role."""
        return [name for name in self.free if self.blocks[name].role is role]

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

    def spans(self, data: Data, rows: int) -> list[Span]:
        return self.structure.spans(data, rows)

    def shard(self, data: Data, span: Span) -> Shard:
        encoded = self.family.encode(padded(data.cells(span.rows)))
        labels = None if data.labels is None else padded(data.labels[span.rows], -1)
        return Shard(span, encoded, padded(data.frequencies(span.rows), 0), labels)

    def local_step(self, beliefs: Beliefs, hard: bool = False) -> Callable[[Shard], Local]:
        emission, latent = self.family.potential(beliefs), self.structure.potential(beliefs)

        def step(shard: Shard) -> Local:
            table, summarise = self.family.score(emission, shard.encoded)
            self.rule_out(table, shard)
            bound, normalisers, counts, own = self.structure.infer(latent, table, shard, hard)
            return Local(bound, normalisers, table, counts, lambda: (own, summarise(table)))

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
        return degeneracy.diagnose(self.family, beliefs, counts, self.order(beliefs))

    @cached_property
    def classes(self) -> list[Array]:
        """Sets of components that can swap labels without changing the prior or the likelihood."""
        fixed = [block for block in self.blocks.values() if block.role is Role.FIXED]

        def swappable(i: int, j: int) -> bool:
            order = np.arange(self.k)
            order[[i, j]] = j, i
            same = (np.array_equal(b.permute(b.guess, order[None]), b.guess) for b in fixed)
            return i not in self.labelled and j not in self.labelled and all(same)

        classes: list[list[int]] = []
        for j in range(self.k):
            if (own := next((c for c in classes if swappable(c[0], j)), None)) is None:
                classes.append([j])
            else:
                own.append(j)
        return [np.array(members) for members in classes]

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
        return self.structure.subsample(data, rows, rng, np.concatenate(extra))

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """Labels and rows from the first of a batch of points; in place of `like`, if given."""
        values = {name: point.mean[0] for name, point in points.items()}
        labels = self.structure.sample(values, lengths, rng)
        if like is not None:
            return labels, self.family.redraw(values, labels, like, rng)
        return labels, self.family.sample(values, labels, rng)
