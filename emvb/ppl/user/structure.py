"""Which latent scalars each term links: the model's factor graph, read from its tape."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pytensor.scalar as ps
from scipy.sparse import coo_array, csgraph, csr_array

from emvb.arrays import Array
from emvb.graph import Factor, Form, Graph, Variable
from emvb.models.described import abridged
from emvb.ppl.user.additive import split
from emvb.ppl.user.scores import Buckets, Scores
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.program import Node, ancestry
from emvb.ppl.user.tape.reach import degrees, reaches, tidy
from emvb.ppl.user.variables import Sites, Term

#: Terms of up to this many elements are evaluated as one array.
_TINY = 16
#: Roughly the operations for one element of a term at one setting.
_ELEMENT_COST = 8.0
#: Gaussian blocks of up to this many sites are declared as one vector.
_VECTOR = 16


@dataclass(frozen=True, eq=False)
class Piece:
    """Part of a term, and each element's sites (elements, most), with −1 to fill short rows."""

    name: str
    node: Node
    scope: Array
    degree: float


def connected(count: int, scopes: Sequence[Array]) -> Array:
    """For each of some things, the number of its part of the graph that rows of scopes make."""
    pairs = [np.stack([np.broadcast_to(s[:, :1], s.shape)[s >= 0], s[s >= 0]]) for s in scopes]
    ends = np.concatenate([np.empty((2, 0), int), *pairs], axis=1)
    links = coo_array((np.ones(ends.shape[1], dtype=bool), ends), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]


def places(groups: Array) -> Array:
    """For each thing, how many of its group come before it."""
    order = np.argsort(groups, kind="stable")
    found = np.empty(len(groups), dtype=int)
    found[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return found


@dataclass(frozen=True, eq=False)
class Structure:
    """ln p(x, z | θ), in pieces."""

    tape: Tape
    parameters: Sequence[Node]
    sites: Sites
    pieces: Sequence[Piece]

    @classmethod
    def of(
        cls, tape: Tape, parameters: Sequence[Node], sites: Sites, terms: list[Term]
    ) -> "Structure":
        terms = split(tape, terms, sites.nodes)
        nodes = [term.node for term in terms]
        powers = degrees(nodes, [each.node for each in sites.variables if not each.states])
        pieces = []
        for term, reach, degree in zip(terms, reaches(nodes, sites.numbers), powers, strict=True):
            node = term.node
            if reach is None:
                used = [sites.numbers[each] for each in ancestry([node]) if each in sites.numbers]
                reach = np.concatenate(used)[None]
            if node.size:
                scope = tidy(reach)
                if (scope == scope[0]).all():
                    node, scope = tape.total(node), scope[:1]
                pieces.append(Piece(term.name, node, scope, degree))
        return cls(tape, parameters, sites, pieces)

    @cached_property
    def merged(self) -> list[tuple[Node, Array]]:
        """The pieces and their scopes, as few arrays as will hold them."""
        tape, alike = self.tape, dict[tuple, list[Piece]]()
        for piece in self.pieces:
            alike.setdefault((piece.scope.shape, piece.scope.tobytes()), []).append(piece)
        merged, tiny = list[tuple[Node, Array]](), list[tuple[Node, Array]]()
        for pieces in alike.values():
            # Those without data are the same for every row, and cheapest to add to each other.
            nodes = sorted((piece.node for piece in pieces), key=_data_size)
            flat = (tape.reshape(node, (node.size,)) for node in nodes)
            total = reduce(lambda left, right: tape.point(ps.add, left, right), flat)
            (tiny if total.size <= _TINY else merged).append((total, pieces[0].scope))
        if len(tiny) < 3:
            return merged + tiny or [(tape.constant([0.0]), np.empty((1, 0), int))]
        width = max(scope.shape[1] for _, scope in tiny)
        scopes = [np.pad(s, [(0, 0), (0, width - s.shape[1])], constant_values=-1) for _, s in tiny]
        return [*merged, (tape.concatenate([node for node, _ in tiny]), np.concatenate(scopes))]

    @property
    def scopes(self) -> list[Array]:
        return [scope for _, scope in self.merged]

    @cached_property
    def scores(self) -> Scores:
        return Scores(self.parameters, self.sites, [node for node, _ in self.merged])

    def buckets(self, of_sites: Array, count: int) -> Buckets:
        """Each element goes to the lowest-numbered bucket of any of its sites."""
        lookup = np.append(of_sites, count)
        owners = [lookup[scope].min(axis=1, initial=count) for scope in self.scopes]
        return Buckets(count, owners, of_sites)

    @cached_property
    def together(self) -> Buckets:
        """One bucket for everything."""
        return self.buckets(np.zeros(self.sites.count, dtype=int), 0)

    @cached_property
    def apart(self) -> Buckets:
        """A bucket for each element, and after those one for each site."""
        ends = np.cumsum([0, *map(len, self.scopes), self.sites.count])
        *owners, of_sites = map(np.arange, ends, ends[1:])
        return Buckets(int(ends[-1]), owners, of_sites)

    @cached_property
    def blocks(self) -> Array:
        """For each site, the number of its set of sites that are independent of all the others."""
        return connected(self.sites.count, self.scopes)

    @cached_property
    def colours(self) -> Array:
        """A colour for each site. Sites of different kinds, or in one term, never share one."""
        count, radices = self.sites.count, self.sites.radices
        rows = [
            row[row >= 0] for s in self.scopes if s.shape[1] > 1 for row in np.unique(s, axis=0)
        ]
        taken: list[set[int]] = [set() for _ in rows]
        incidence = csr_array((count, len(rows)))
        if rows:
            cells = np.concatenate(rows), np.arange(len(rows)).repeat(list(map(len, rows)))
            incidence = csr_array((np.ones(len(cells[0])), cells), shape=incidence.shape)
        colours, first = np.zeros(count, dtype=int), 0
        for site in range(count):
            if site and radices[site] != radices[site - 1]:
                first = colours.max() + 1
            own = [
                taken[row] for row in incidence.indices[slice(*incidence.indptr[site : site + 2])]
            ]
            colour = first
            while any(colour in each for each in own):
                colour += 1
            colours[site] = colour
            for each in own:
                each.add(colour)
        return colours

    @property
    def widest(self) -> int:
        """The most sites in one element of a term."""
        return max(scope.shape[1] for scope in self.scopes)

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether every term is at most quadratic in the continuous sites, as are their values."""
        continuous = [each for each in self.sites.variables if not each.states]
        values = degrees([each.value for each in continuous], [each.node for each in continuous])
        return all(piece.degree <= 2 for piece in self.pieces) and max(values, default=1) <= 1

    @cached_property
    def graph(self) -> Graph:
        """The factor graph, with a variable for each kind of site or of small Gaussian block."""
        radices, variables = self.sites.radices, self.sites.variables
        kinds, counts = np.unique(radices, return_counts=True)
        names = [abridged([v.name for v in variables if len(v.states) == kind]) for kind in kinds]
        declared = list(map(Variable, names, counts.tolist(), kinds.tolist()))
        pieces = [piece for piece in self.pieces if piece.scope.size]
        if len(kinds) and not radices.any() and (size := np.bincount(self.blocks).max()) <= _VECTOR:
            declared = [Variable(names[0], int(self.blocks.max()) + 1, dimension=int(size))]
            lookup = np.append(self.blocks, -1)
            pieces = [replace(piece, scope=lookup[piece.scope[:, :1]]) for piece in pieces]
        factors = [factor for piece in pieces for factor in _factors(piece, declared)]
        # Of equally wide factors, the analysis names the first.
        factors.sort(key=lambda factor: factor.name in (each.name for each in variables))
        return Graph(declared, factors or [Factor("the model", {}, cost=self.scores.elements)])


def _data_size(node: Node) -> int:
    return max((each.value.size for each in ancestry([node]) if each.value is not None), default=0)


def _factors(piece: Piece, variables: Sequence[Variable]) -> Iterator[Factor]:
    """A piece's elements, in sets that touch equally many variables of each kind."""
    starts = np.cumsum([0, *(each.copies for each in variables)])
    kinds = np.searchsorted(starts, piece.scope, side="right") - 1
    form = Form.GAUSSIAN if piece.degree <= 2 else Form.GENERAL
    is_even = (kinds == kinds[0]).all()
    for pattern in kinds[:1] if is_even else np.unique(kinds, axis=0):
        rows = piece.scope[(kinds == pattern).all(axis=1)]
        used = np.unique(pattern[pattern >= 0])
        links = {variables[kind].name: rows[:, pattern == kind] - starts[kind] for kind in used}
        if links:
            yield Factor(piece.name, links, form, _ELEMENT_COST)
