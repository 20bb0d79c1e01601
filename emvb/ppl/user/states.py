"""The values that a discrete latent variable can take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.ppl.user.tape.program import Node, Program, ancestry

#: The most states of one scalar, and how far from 0 those of a custom distribution are sought.
MOST_STATES, _WINDOW = 100_000, 256

#: For each distribution, the parameters that set its values: the greatest, and before it the least.
_LIMITS = {
    "categorical": [0],
    "binomial": [0],
    "betabinomial": [0],
    "multinomial": [0],
    "dirichlet_multinomial": [0],
    "discrete_uniform": [0, 1],
    "hypergeometric": [2],
}
#: Counts with no greatest value, so that any list of their states cuts some off.
ENDLESS = ("poisson", "negative_binomial", "geometric", "discrete_weibull")
_REMEDY = "list them, as in from_pymc(..., states={{{name!r}: range(50)}})"


def family_of(variable: Any) -> str:
    return str(getattr(variable.owner.op, "name", "")).lower().replace("beta_b", "betab")


def stated(name: str, given: Any) -> tuple[int, ...]:
    """The user's list."""
    values = np.asarray(given)
    if values.ndim != 1 or values.dtype.kind not in "iu" or not 0 < len(values) <= MOST_STATES:
        raise InputError(f"the states of {name} must be 1 to {MOST_STATES:,} whole numbers")
    return tuple(np.unique(values).tolist())


def limiting(variable: Any) -> list[Any]:
    """The parameters from which `declared` reads a variable's states."""
    indices = _LIMITS.get(family_of(variable), [])
    return [variable.owner.op.dist_params(variable.owner)[index] for index in indices]


def _values(limit: Node, known: Mapping[Node, Sequence[int]]) -> Array | None:
    """All that a limit can be, if it depends on no more than a few scalars with `known` states."""
    if limit.value is not None:
        return limit.array
    parents = [node for node in ancestry([limit]) if not node.step and node.value is None]
    if not all(known.get(node) and node.size == 1 for node in parents):
        return None
    if math.prod(len(known[node]) for node in parents) * limit.size > 10 * MOST_STATES:
        return None
    grids = np.meshgrid(*(known[node] for node in parents))
    inputs = (x.reshape(1, -1, *node.shape) for x, node in zip(grids, parents, strict=True))
    return Program(parents, [limit])(*inputs)[0]


def declared(
    variable: Any, limits: Sequence[Node], known: Mapping[Node, Sequence[int]]
) -> tuple[int, ...]:
    """The states that one of PyMC's own distributions has, or none for any other.

    `known` has those of the variables before it.
    """
    if not limits:
        return (0, 1) if family_of(variable) == "bernoulli" else ()
    if family_of(variable) == "categorical":
        return tuple(range(limits[0].shape[-1]))
    ends = [values for limit in limits if (values := _values(limit, known)) is not None]
    if len(ends) < len(limits):
        remedy = _REMEDY.format(name=variable.name)
        raise InputError(f"the values of {variable.name} depend on another variable; {remedy}")
    low, high = int(ends[0].min()) if ends[1:] else 0, int(ends[-1].max())
    if high - low >= MOST_STATES:
        raise InputError(f"{variable.name} has more than {MOST_STATES:,} possible values")
    return tuple(range(low, high + 1))


def probed(
    name: str, node: Node, density: Node, in_range: Sequence[Node], others: dict[Node, Array]
) -> tuple[int, ...]:
    """The states of a custom distribution, found by giving every element each value in turn.

    An index runs from 0 to the end of the shortest array that it is used on.
    """
    program = Program([node, *others], [density, *in_range])

    def at(state: int) -> tuple[bool, list[bool]]:
        own = np.full((1, 1, *[1] * node.ndim), state)
        scores, *holds = program(own, *(value[None, None] for value in others.values()))
        return bool(np.isfinite(scores).any()), [bool(each.all()) for each in holds]

    if (usual := at(0)[1]) != at(MOST_STATES)[1]:
        if (count := next(s for s in range(MOST_STATES + 1) if at(s)[1] != usual)) == 1:
            raise InputError(
                f"{name} is an index into an axis of length 1; a CustomDist without a `signature` "
                "puts such an axis before its parameters' own"
            )
        return tuple(range(count))
    window = () if at(-_WINDOW)[0] or at(_WINDOW)[0] else range(-_WINDOW, _WINDOW)
    if found := tuple(state for state in window if at(state)[0]):
        return found
    raise InputError(
        f"no limit was found to the values of {name}, so they cannot be summed over; "
        + _REMEDY.format(name=name)
    )
