"""From a factor graph to the cheapest exact route to p(z | x; θ), and what that route costs.

Nothing here knows which model the graph came from.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from emvb.arrays import Array
from emvb.graph import Factor, Form, Graph

CLOSED_FORM, ENUMERATION, QUADRATURE = "closed form", "enumeration", "quadrature"
FORWARD_BACKWARD, KALMAN, COUNT_RECURSION = "forward-backward", "Kalman smoother", "count recursion"

#: A route is affordable up to this power of ten in operations, each of a nanosecond or two.
AFFORDABLE = 9.0
#: Adaptive quadrature takes about this many nodes along each coordinate, in at most so many.
NODES, MOST_INTEGRATED = 15, 4
#: Tables of more variables than this are not followed any further.
_WIDEST, _SMALL_TABLE = 64, 2**10
#: BLAS reaches its speed on Gaussian blocks of the first size, and takes a second on the second.
_SMALL_BLOCK, _LARGE_BLOCK = 300, 2000


@dataclass(frozen=True)
class Route:
    """A way to an exact answer, and the logarithm to base 10 of the operations that it takes.

    Attributes:
        linear: Whether it costs only a modest amount for each row.
        open: False if it cannot be taken at any cost.
    """

    name: str
    log10_operations: float
    formula: str
    reason: str
    linear: bool = False
    open: bool = True

    @property
    def affordable(self) -> bool:
        """A cost that is linear in the rows is affordable whenever reading them is."""
        return self.open and (self.linear or self.log10_operations <= AFFORDABLE)

    @property
    def operations(self) -> float:
        return 10 ** min(self.log10_operations, 300)

    @property
    def cost(self) -> str:
        power = self.log10_operations
        size = f"{float(f'{10**power:.2g}'):,.0f}" if power < 6 else f"10^{power:,.0f}"
        return f"about {size} operations ({self.formula})"


def route(graph: Graph) -> Route:
    """The route that the kinds of the variables, and the forms of the factors, allow."""
    discrete = [bool(variable.states) for variable in graph.variables]
    if not discrete:
        cost = sum(factor.cost for factor in graph.factors) * graph.scale
        return Route(CLOSED_FORM, _log10(cost), "one pass", "nothing is latent", linear=True)
    if any(factor.form is Form.COUNTS for factor in graph.factors):
        return _by_counts(graph)
    if all(discrete):
        return _by_sums(graph)
    if not any(discrete) and all(factor.form is Form.GAUSSIAN for factor in graph.factors):
        return _gaussian(graph)
    return _by_quadrature(graph)


def _log10(value: float) -> float:
    return math.log10(max(value, 1.0))


def _log10_sum(powers: Array | list[float]) -> float:
    return float(np.logaddexp.reduce(np.multiply(powers, math.log(10)))) / math.log(10)


def _names(graph: Graph) -> str:
    return " and ".join(variable.name for variable in graph.variables)


def _scopes(graph: Graph, factor: Factor) -> Array:
    """(factors, m) the variables that each factor touches, numbered through the whole graph."""
    first, start = {}, 0
    for variable in graph.variables:
        first[variable.name], start = start, start + variable.copies
    columns = [first[name] + np.asarray(links) for name, links in factor.links.items()]
    return np.concatenate(columns, axis=1) if columns else np.empty((1, 0), dtype=int)


def _of_each(graph: Graph, values: list[float]) -> Array:
    """A value for each kind of variable, repeated for each of its copies."""
    return np.array(values).repeat([variable.copies for variable in graph.variables])


def _widest(graph: Graph) -> tuple[Factor, int]:
    """The factor that touches the most variables, and their number."""
    factor = max(graph.factors, key=lambda each: each.width)
    return factor, factor.width


def tables_formed(graph: Graph) -> list[list[int]]:
    """The variables of each table that is formed, in the declared order or by fewest neighbours."""
    size = sum(variable.copies for variable in graph.variables)
    joining = [row for f in graph.factors if f.width > 1 for row in _scopes(graph, f).tolist()]

    def tables(greedy: bool) -> list[list[int]]:
        near: list[set[int]] = [set() for _ in range(size)]
        for scope in joining:
            for v in scope:
                near[v].update(scope)
        queue, done, formed = [(greedy * len(near[v]), v) for v in range(size)], set(), []
        heapq.heapify(queue)
        while queue:
            degree, v = heapq.heappop(queue)
            if v in done or degree != greedy * len(near[v]):
                continue
            done.add(v)
            formed.append([v, *(others := near[v] - {v})])
            if len(others) >= _WIDEST:
                break
            for other in others:
                near[other] = (near[other] | others) - {v}
                if greedy:
                    heapq.heappush(queue, (len(near[other]), other))
        return formed

    declared = tables(greedy=False)
    if max(map(len, declared)) <= 2:
        return declared
    return min(declared, tables(greedy=True), key=lambda formed: max(map(len, formed)))


def _by_sums(graph: Graph) -> Route:
    """Discrete variables, summed out one at a time. Sizes are kept as powers of ten."""
    powers = _of_each(graph, [math.log10(v.states) for v in graph.variables]).tolist()
    (factor, width), names = _widest(graph), _names(graph)
    k, count = max(v.states for v in graph.variables), f"{len(powers) * graph.scale:,.0f}"
    if 1 < width <= _WIDEST:
        tables = tables_formed(graph)
        sums, largest = [sum(powers[v] for v in table) for table in tables], max(map(len, tables))
    else:
        sums, largest = [powers[0] + math.log10(len(powers))], width
    for own in graph.factors:
        if own.width and own.copies and own.cost:
            entries = sum(powers[v] for v in _scopes(graph, own)[0])
            sums.append(entries + math.log10(own.copies * own.cost))
    cost = _log10_sum(sums) + math.log10(graph.scale)
    if largest <= 1:
        reason = f"given θ, no factor links two {names}, so each is summed out on its own"
        return Route(ENUMERATION, cost, f"{count} × {k}", reason, linear=True)
    formula = f"{count} × {k}^{largest}" if width <= _WIDEST else f"{k}^{largest:,}"
    if largest == 2:
        reason = (
            f"given θ, the {names} are linked only to their neighbours, so summing them out in "
            f"order never needs a table of more than {k}^2 entries"
        )
        return Route(FORWARD_BACKWARD, cost, formula, reason, linear=True)
    reason = (
        f"given θ, the factor {factor.name} links {width:,} of the {names}, and summing them out "
        f"needs a table of {k}^{largest:,} entries"
    )
    name = FORWARD_BACKWARD if largest > width else ENUMERATION
    return Route(name, cost, formula, reason, linear=k ** min(largest, _WIDEST) <= _SMALL_TABLE)


class _Pieces(NamedTuple):
    """The connected parts of a graph: each variable's, and each part's number of coordinates."""

    of: Array
    dimensions: Array


def _pieces(graph: Graph) -> _Pieces:
    sizes = _of_each(graph, [0 if v.states else v.dimension for v in graph.variables])
    part = np.arange(len(sizes))
    if wide := [_scopes(graph, f) for f in graph.factors if f.width > 1 and f.copies]:
        from scipy.sparse import coo_array, csgraph

        ends = np.hstack([[s[:, :-1].ravel(), s[:, 1:].ravel()] for s in wide])
        links = coo_array((np.ones(ends.shape[1], dtype=bool), ends), shape=(len(sizes),) * 2)
        _, part = csgraph.connected_components(links, directed=False)
    return _Pieces(part, np.bincount(part, sizes))


def _gaussian(graph: Graph) -> Route:
    """Cholesky factors of blocks: along a chain, or with the commonest variable going first."""
    sizes, names = _of_each(graph, [v.dimension for v in graph.variables]), _names(graph)
    chained = any(np.shape(links)[1] > 1 for f in graph.factors for links in f.links.values())
    forming = sum(factor.copies * factor.cost for factor in graph.factors)
    reason = f"given θ, every factor is Gaussian in the {names}, and so is their posterior"
    if chained and _widest(graph)[1] <= _WIDEST:
        blocks = np.array([sizes[table].sum() for table in tables_formed(graph)], dtype=float)
        name, solving = KALMAN, (blocks**3).sum()
        reason += "; they form a chain, which is solved a step at a time"
    else:
        pieces, most = _pieces(graph), max(graph.variables, key=lambda v: v.copies * v.dimension)
        first = _of_each(graph, [v is most and not chained for v in graph.variables]) * sizes
        alone = np.bincount(pieces.of, first)
        blocks = pieces.dimensions - alone + most.dimension * (not chained)
        name, solving = CLOSED_FORM, ((alone + blocks) * blocks**2).sum() / 3
    formula = f"blocks of up to {blocks.max():,.0f} coordinate(s)"
    cost = _log10((forming + solving) * graph.scale)
    # Dense linear algebra runs at ten operations a nanosecond or more.
    largest = float(blocks.max())
    return Route(name, cost - (largest > _SMALL_BLOCK), formula, reason, largest <= _LARGE_BLOCK)


def _by_quadrature(graph: Graph) -> Route:
    """A grid over each connected part, with any discrete variables in it listed too."""
    pieces, names = _pieces(graph), _names(graph)
    listed = _of_each(graph, [math.log10(variable.states or 1) for variable in graph.variables])
    grids = pieces.dimensions * math.log10(NODES) + np.bincount(pieces.of, listed)
    each = np.ones(len(grids))
    for factor in graph.factors:
        if factor.width and factor.copies:
            parts_touched = pieces.of[_scopes(graph, factor)[:, 0]]
            each += factor.cost * np.bincount(parts_touched, minlength=len(grids))
    cost = _log10_sum(grids + np.log10(each * graph.scale))
    size, parts = int(pieces.dimensions.max()), f"{len(grids) * graph.scale:,.0f}"
    awkward = [factor for factor in graph.factors if factor.form is not Form.GAUSSIAN]
    factor, width = _widest(graph._replace(factors=awkward or graph.factors))
    reason = f"given θ, the factor {factor.name} is not Gaussian in the {names}"
    if width > 1 or size > MOST_INTEGRATED:
        reason += f", and links them into an integral of dimension {size:,}"
    else:
        reason += f", but they fall into {parts} separate integrals of dimension {size}"
    formula = f"{parts} × {NODES}^{size:,} nodes"
    small = bool(grids.max() <= 3 * math.log10(NODES) + 1e-9)
    return Route(QUADRATURE, cost, formula, reason, small, size <= MOST_INTEGRATED)


def _by_counts(graph: Graph) -> Route:
    """Exchangeable labels whose probabilities integrate out, so that only their counts matter."""
    label = next(variable for variable in graph.variables if variable.states)
    shared = " and ".join(variable.name for variable in graph.variables if not variable.states)
    k, lengths = label.states, np.ones(label.copies) if label.repeats is None else label.repeats
    # Over N steps, the counts take C(N + k, k) values in all, and each has k successors.
    tables = (gammaln(lengths + k + 1) - gammaln(lengths + 1) - gammaln(k + 1)) / math.log(10)
    each = k * sum(factor.cost for factor in graph.factors) * graph.scale
    reason = (
        f"given θ, the {shared} link up to {lengths.max():,.0f} {label.name}, though only through "
        f"their {k} counts, which take about 10^{tables.max():.1f} values"
    )
    formula = f"{label.copies * graph.scale:,.0f} × up to 10^{tables.max():.1f} counts × {k}"
    cost = _log10_sum(tables) + _log10(each)
    largest = float(tables.max())
    return Route(COUNT_RECURSION, cost, formula, reason, largest <= 3, largest + _log10(k) <= 7.5)
