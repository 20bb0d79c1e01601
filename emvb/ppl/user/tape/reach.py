"""Which latent scalars, or sites, each element of a node depends on.

A node's reach is an array (elements, most) of sites, with −1 to fill the shorter rows. It may list
a site that makes no difference, but never leaves out one that does.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.ppl.user.tape.algebra import MatMul
from emvb.ppl.user.tape.movement import Concatenate
from emvb.ppl.user.tape.program import Node, ancestry, numbered

#: A node's reach may hold this many entries, and `_EACH` more for each of its elements.
_ENTRIES, _EACH = 2**22, 32


class _TooWideError(Exception):
    pass


def reaches(outputs: Sequence[Node], sources: Mapping[Node, Array]) -> list[Array | None]:
    """Each output's reach, or None if it is too large to list. `sources` numbers the sites."""
    found: dict[Node, Array | None] = {n: s.reshape(-1, 1) for n, s in sources.items()}
    for node in ancestry(outputs):
        inputs = {index: found[each] for index, each in enumerate(node.inputs) if each in found}
        if inputs:
            try:
                found[node] = _reach(node, inputs)
            except _TooWideError:
                found[node] = None
    return [found.get(node, np.empty((node.size, 0), int)) for node in outputs]


def _reach(node: Node, inputs: Mapping[int, Array | None]) -> Array:
    known = {index: reach for index, reach in inputs.items() if reach is not None}
    if len(known) < len(inputs):
        raise _TooWideError
    if isinstance(node.step, Concatenate):
        joined = np.full(
            (*node.shape, _allow(node.size, *(r.shape[1] for r in known.values()))), -1
        )
        for index, reach in known.items():
            window: Any = *[slice(None)] * node.step.axis, node.step.window(node, index), ...
            joined[*window, : reach.shape[1]] = reach.reshape(*node.inputs[index].shape, -1)
        return joined.reshape(node.size, -1)
    first, *others = (_through(node, index, reach) for index, reach in known.items())
    others = [each for each in others if not np.array_equal(each, first)]
    return tidy(np.concatenate([first, *others], axis=1)) if others else first


def _allow(rows: int, *widths: int) -> int:
    if rows * max(widths) > _ENTRIES + _EACH * rows and rows > 1:
        raise _TooWideError
    return max(widths)


def _through(node: Node, index: int, reach: Array) -> Array:
    """What one input adds to a node's reach."""
    assert node.step
    if isinstance(node.step, MatMul) and (links := node.step.links(node, index)):
        _allow(links[0].size, reach.shape[1])
        return _united(reach[links[0].ravel()], links[1].ravel(), node.size)
    into, out = node.step.groups(node, index)
    if into is not None:
        most = node.size if out is None else max(into.max(initial=0), out.max(initial=0)) + 1
        reach = _united(reach, into.ravel(), most)
    if out is None:
        return reach
    _allow(node.size, reach.shape[1])
    return np.where(out.reshape(-1, 1) >= 0, reach[out.ravel()], -1)


def _united(reach: Array, groups: Array, count: int) -> Array:
    """The union of the rows in each of `count` groups."""
    base = reach.max(initial=0) + 1
    groups, sites = np.divmod(np.unique((groups[:, None] * base + reach)[reach >= 0]), base)
    places = numbered(groups.shape) - np.searchsorted(groups, groups)
    united = np.full((count, _allow(count, int(places.max(initial=-1)) + 1)), -1)
    united[groups, places] = sites
    return united


def tidy(reach: Array) -> Array:
    """Each row's distinct sites first, in falling order, with no column that is all filling."""
    reach = -np.sort(-reach, axis=1)
    reach[:, 1:][reach[:, 1:] == reach[:, :-1]] = -1
    reach = -np.sort(-reach, axis=1)
    return reach[:, : (reach >= 0).any(axis=0).sum()]


def degrees(outputs: Sequence[Node], sources: Collection[Node]) -> list[float]:
    """Each output's degree as a polynomial in the sources, or ∞ if it cannot be seen to be one."""
    found: dict[Node, float] = dict.fromkeys(sources, 1)
    for node in ancestry(outputs):
        if node.step:
            found[node] = node.step.degree([found.get(each, 0) for each in node.inputs])
    return [found.get(node, 0) for node in outputs]
