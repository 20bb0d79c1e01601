"""A conjugate model with θ integrated out, as populations of labellings that grow row by row.

Enumeration keeps every child of every labelling, the count recursion merges those with equal
statistics, and the particle filter prunes them at random. All three go through `Collapsed`.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from emvb.arrays import Array, Rng
from emvb.families.integrals import Collapse
from emvb.kernels import particles
from emvb.kernels.simd import padded
from emvb.models.labels import LabelJoint
from emvb.priors import Beliefs, Dirichlet, Point, Role
from emvb.priors.block import guesses
from emvb.problem import Problem

_CHUNK_CELLS = 2**20


class Population(NamedTuple):
    """Labellings of the rows so far, padded to whole SIMD lanes with copies of the last.

    Attributes:
        statistics: (width, k, particles) arrivals from each context, then the family's statistics.
        last: (particles,) the label of the latest row.
    """

    statistics: Array
    last: Array


class Step(NamedTuple):
    """One row: its features (width, k), its log base (k,), and whether it opens a sequence."""

    features: Array
    log_base: Array
    opens: bool


@dataclass(frozen=True, eq=False)
class Steps:
    """Rows whose labels are summed over, and the sequences they form, each listed once per copy."""

    features: Array
    log_base: Array
    rows: Array
    starts: Array
    stops: Array

    def in_order(self, sequences: Array | slice = slice(None)) -> list[Step]:
        spans = zip(self.starts[sequences], self.stops[sequences], strict=True)
        return [
            Step(self.features[row], self.log_base[row], row == start)
            for start, stop in spans
            for row in range(start, stop)
        ]


class Collapsed:
    """ln p(x, z) through statistics that add.

    A label is drawn from the urn of its context: 0 if its row opens a sequence, and otherwise 1 +
    the previous label. In a mixture every row is a sequence of its own.
    """

    def __init__(self, problem: Problem) -> None:
        self.joint = cast(LabelJoint, problem.joint())
        self.data, self.k = problem.data, self.joint.k
        self.edges = self.joint.layout.edges(self.data)
        self.urn_blocks = self.joint.structure.blocks
        urns, learned = [], []
        for block in self.urn_blocks.values():
            free = block.role is not Role.FIXED
            urns.append((block.prior.concentration if free else block.guess).reshape(-1, self.k))
            learned += [float(free)] * len(urns[-1])
        self.urns, self.learned = np.concatenate(urns), np.array(learned)
        self.twins = np.empty((self.k, 2), dtype=np.int64)
        for members in self.joint.classes:
            self.twins[members, 0] = -1, *members[:-1]
            self.twins[members, 1] = np.arange(len(members), 0, -1)

        self.terms = self.joint.family.collapse(self.data.cells(slice(1))).terms
        cuts = np.cumsum([len(self.urns), *(term.features.shape[1] for term in self.terms)])
        self.slots, self.width = [slice(*pair) for pair in pairwise(cuts)], int(cuts[-1])
        known = np.full(len(self.data), -1) if self.data.labels is None else self.data.labels
        self.labels = known if self.k > 1 else np.zeros_like(known)
        #: For each sequence, whether all its labels are known.
        self.settled = np.minimum.reduceat(self.labels, self.edges[:-1]) >= 0

    def _encode(self, rows: Array) -> tuple[Array, Array]:
        """Features (rows, width, k) and log bases (rows, k), with wrong labels ruled out."""
        collapse: Collapse = self.joint.family.collapse(self.data.cells(rows))
        features = np.zeros((len(rows), self.width, self.k))
        for slot, term in zip(self.slots, collapse.terms, strict=True):
            features[:, slot] = term.features
        known = self.labels[rows, None]
        allowed = (known < 0) | (known == np.arange(self.k))
        return features, np.where(allowed, collapse.log_base, -np.inf)

    def start(self) -> tuple[Population, float]:
        """The one labelling of the settled sequences, and its ln p(z) + Σ log_base."""
        statistics, log_weight = np.zeros((self.width, self.k)), 0.0
        contexts = np.roll(self.labels, 1) + 1
        contexts[self.edges[:-1]] = 0
        settled = np.flatnonzero(np.repeat(self.settled, np.diff(self.edges)))
        step = max(1, _CHUNK_CELLS // statistics.size)
        for rows in (settled[i : i + step] for i in range(0, len(settled), step)):
            (features, log_base), labels = self._encode(rows), self.labels[rows]
            each, frequencies = np.arange(len(rows)), self.data.frequencies(rows)
            own = features[each, :, labels]
            own[each, contexts[rows]] = 1
            statistics += own.T @ (frequencies[:, None] * (labels[:, None] == np.arange(self.k)))
            log_weight += frequencies @ log_base[each, labels]
        for urn, learned, counts in zip(self.urns, self.learned, statistics, strict=False):
            if learned:
                log_weight += Dirichlet(urn + counts).log_normaliser - Dirichlet(urn).log_normaliser
            else:
                log_weight += counts[counts > 0] @ np.log(urn[counts > 0])
        return Population(padded(statistics[..., None]), padded(np.zeros(1, int))), log_weight

    @property
    def open_rows(self) -> float:
        """The number of steps: the rows of sequences that are not settled, copies included."""
        return float(self.data.frequencies() @ np.repeat(~self.settled, np.diff(self.edges)))

    def steps(self) -> Steps:
        """The sequences that are not settled. Their frequencies must be whole numbers."""
        lengths, open_ = np.diff(self.edges), ~self.settled
        copies = self.data.frequencies(self.edges[:-1][open_]).astype(int)
        stops = np.cumsum(lengths[open_])
        spans = (np.repeat(ends, copies) for ends in (stops - lengths[open_], stops))
        rows = np.flatnonzero(np.repeat(open_, lengths))
        if not len(rows):
            return Steps(rows, rows, rows, *spans)
        return Steps(*self._encode(rows), rows, *spans)

    def contexts(self, population: Population, step: Step) -> Array:
        return np.zeros_like(population.last) if step.opens else population.last + 1

    def odds(self, population: Population, step: Step) -> Array:
        """(k, particles) p(label | earlier labels), with relabellings counted once, in bulk."""
        odds, contexts = np.empty(population.statistics.shape[1:]), self.contexts(population, step)
        particles.label_odds(
            population.statistics, contexts, self.urns, self.learned, self.twins, odds
        )
        return odds

    def gains(self, population: Population, step: Step) -> Array:
        """(k, particles) ln p(row | label, earlier rows and their labels)."""
        gains = step.log_base[:, None].repeat(len(population.last), axis=1)
        for slot, term in zip(self.slots, self.terms, strict=True):
            term.integral.add_gains(population.statistics[slot], step.features[slot], gains)
        return gains

    def extend(
        self, population: Population, step: Step, parents: Array, labels: Array
    ) -> Population:
        """The chosen parents, each with the row added under its label."""
        parents, labels, contexts = padded(parents), padded(labels), self.contexts(population, step)
        children = np.empty((self.width, self.k, len(parents)))
        particles.extend(population.statistics, contexts, step.features, parents, labels, children)
        return Population(children, labels)

    def log_marginal(self, statistics: Array) -> Array:
        """(particles,) ln p(x | z) − Σ log_base."""
        each = zip(self.slots, self.terms, strict=True)
        zero = np.zeros(statistics.shape[2])
        return sum((term.integral.log_marginal(statistics[slot]) for slot, term in each), zero)

    def draw(self, statistics: Array, rng: Rng) -> Beliefs:
        """θ ~ p(θ | x, z) for each particle."""
        counts, values = statistics[: len(self.urns)].transpose(2, 0, 1), {}
        for name, block in self.urn_blocks.items():
            own, counts = np.split(counts, [block.guess.size // self.k], axis=1)
            values[name] = block.prior.updated(own.reshape(-1, *block.support.shape)).sample(rng)
        for slot, term in zip(self.slots, self.terms, strict=True):
            values |= zip(term.blocks, term.integral.draw(statistics[slot], rng), strict=True)
        free = {name: Point(values[name]) for name in self.joint.free}
        return guesses(self.joint.blocks, statistics.shape[2]) | free

    @property
    def work(self) -> float:
        """Roughly the nanoseconds that the filter spends on one particle and row."""
        own = sum(term.integral.work for term in self.terms)
        return self.k * (own + 1.5 * self.width + 2 * len(self.urns) + 10)
