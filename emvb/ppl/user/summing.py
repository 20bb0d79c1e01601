"""The exact E-step for discrete latent variables: enumeration, or elimination one at a time."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emvb import elimination
from emvb.arrays import Array
from emvb.kernels.categorical import softmax
from emvb.kernels.elimination import eliminate
from emvb.ppl.user.scores import Buckets, Expected, Scores, Theta
from emvb.ppl.user.structure import Structure
from emvb.priors import IMPOSSIBLE

#: The most numbers in one table of settings × elements; and in one whose settings are built in.
MOST_CELLS, _BUILT_IN = 2**27, 2**24


@dataclass(frozen=True, eq=False)
class Summation:
    """The sites in one table have different colours, and a setting gives each colour a state.

    Attributes:
        buckets: One for each site, in the order of elimination.
        strides, radices, parents: For each bucket, as in `kernels.elimination`.
    """

    structure: Structure
    scores: Scores
    buckets: Buckets
    settings: int
    strides: Array
    radices: Array
    parents: Array

    @classmethod
    def of(cls, structure: Structure) -> "Summation | None":
        """None if the tables would be too large."""
        radices, count = structure.sites.radices, structure.sites.count
        if structure.widest > math.log2(MOST_CELLS):
            return None
        order, parents, colours = np.arange(count), np.full(count, -1), np.zeros(count, dtype=int)
        if structure.widest > 1:
            if len(tables := elimination.tables_formed(structure.graph)) < count:
                return None
            order, parents, colours = _junctions(tables, radices.tolist())
        kinds, colours = np.unique(radices * count + colours, return_inverse=True)
        sizes = (kinds // max(count, 1)).tolist()
        if math.prod(sizes) * structure.scores.elements > MOST_CELLS:
            return None
        strides = np.cumprod([1, *sizes])
        buckets = structure.buckets(np.argsort(order), count)
        own = strides[colours][order], radices[order], parents
        return cls(structure, structure.scores, buckets, int(strides[-1]), *own)

    @cached_property
    def z(self) -> Array:
        """(1, settings, sites)."""
        ranks, numbers = self.buckets.of_sites, np.arange(self.settings)[None, :, None]
        return numbers // self.strides[ranks] % self.radices[ranks]

    def specialised(self) -> "Summation":
        """The same, with all that depends only on the settings and the data worked out once."""
        if self.settings * self.scores.elements > _BUILT_IN:
            return self
        tape, sites = self.structure.tape, self.structure.sites
        given = zip(sites.nodes, sites.inputs(self.z), strict=True)
        terms = tape.substitute(self.scores.terms, {n: tape.stored(x, n.shape) for n, x in given})
        return replace(self, scores=replace(self.scores, terms=terms, built_in=self.settings))

    @cached_property
    def is_flat(self) -> bool:
        return bool((self.radices == self.settings).all())

    @cached_property
    def _counted(self) -> Array:
        return (np.arange(self.buckets.width) < self.buckets.count).astype(float)

    @cached_property
    def _columns(self) -> tuple[Array, Array, Array]:
        """The kernel's arguments, with the spare bucket and the padding as sites of one state."""
        extra = 0, self.buckets.width - self.buckets.count
        own = (self.strides, 1), (self.radices, 1), (self.parents, -1)
        return tuple(np.pad(array, extra, constant_values=fill) for array, fill in own)  # type: ignore[return-value]

    def _normalise(self, table: Array) -> Array:
        """Turn scores into weights, and return ln of their total over the latent variables."""
        if not self.is_flat:
            return eliminate(table, *self._columns).sum(axis=1)
        spare = table[:, 0, self.buckets.count].copy()
        total = softmax(table, np.zeros(table.shape[:2]), self._counted)[1]
        table[:, 0, self.buckets.count] = 1.0
        return total + spare

    def infer(self, theta: Theta) -> tuple[Array, Expected]:
        """ln p(x; θ), and p(z | x; θ)."""
        table, run = self.scores.table(theta, self.z, self.buckets)
        return self._normalise(table), Expected(self.scores, self.buckets, self.z, table, run)

    def assume(self, theta: Theta, leanings: Array) -> Expected:
        """A q(z) that gives each site's states the log-odds `leanings` (batch, states, sites), as
        far as the data allow at one θ."""
        possible = self.scores.table(theta, self.z, self.buckets)[0] > IMPOSSIBLE / 2
        table = np.where(possible, 0.0, IMPOSSIBLE).repeat(len(leanings), axis=0)
        table[..., self.buckets.of_sites] += np.take_along_axis(leanings, self.z, axis=1)
        self._normalise(table)
        return Expected(self.scores, self.buckets, self.z, table)


def _junctions(tables: list[list[int]], radices: list[int]) -> tuple[Array, Array, Array]:
    """The sites in order, the position of the table that each passes its message to, and each
    site's colour among those with as many states."""
    order = [table[0] for table in tables]
    ranks, colours = np.argsort(order).tolist(), [0] * len(order)
    parents = [min((ranks[other] for other in table[1:]), default=-1) for table in tables]
    for site, *others in reversed(tables):
        taken = {colours[other] for other in others if radices[other] == radices[site]}
        colours[site] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return np.array(order), np.array(parents), np.array(colours)
