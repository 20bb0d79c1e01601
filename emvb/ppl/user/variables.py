"""A model's variables and the terms of its log-density, once they are on a tape."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.ppl.user.tape.program import Node, Shape
from emvb.priors.supports import Support


@dataclass(frozen=True, eq=False)
class Variable:
    """A free variable.

    Attributes:
        node: The tape's input. That is the value itself for a parameter, the free coordinates for
            a continuous latent variable, and a number or label for a discrete one.
        value: What the model's other variables see.
        support: For a continuous variable, where its value lives.
        states: For a discrete one, what each element of `node` can be.
        initial: A value for `node`.
    """

    name: str
    dims: tuple[str, ...]
    node: Node
    value: Node
    initial: Array
    support: Support | None = None
    states: tuple[int, ...] = ()


class Part(Enum):
    """Where a term of the log-density belongs."""

    PRIOR = auto()  # in p(θ)
    LATENT = auto()  # in p(z | θ)
    DATA = auto()  # in p(x | z, θ)


@dataclass(frozen=True, eq=False)
class Term:
    """Log-densities that are to be added up, named for the variable or Potential that they are of.

    Attributes:
        observed: The data that they are the density of, if any.
    """

    name: str
    node: Node
    part: Part
    observed: Array | None = None


@dataclass(frozen=True, eq=False)
class Sites:
    """The latent variables' scalars, numbered in one run, which is an array's last axis."""

    variables: Sequence[Variable]

    @cached_property
    def slices(self) -> list[slice]:
        ends = np.cumsum([0, *(each.node.size for each in self.variables)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @property
    def count(self) -> int:
        return self.slices[-1].stop if self.variables else 0

    @property
    def nodes(self) -> list[Node]:
        return [each.node for each in self.variables]

    @cached_property
    def numbers(self) -> dict[Node, Array]:
        return {n: np.arange(s.start, s.stop) for n, s in zip(self.nodes, self.slices, strict=True)}

    @cached_property
    def radices(self) -> Array:
        """Each site's number of states, or 0 if it is continuous."""
        counts = np.array([len(each.states) for each in self.variables], dtype=int)
        return counts.repeat([node.size for node in self.nodes])

    @cached_property
    def initial(self) -> Array:
        """The continuous sites' initial values, and the discrete ones' positions in `states`."""
        pieces: list[Array] = [np.empty(0)]
        for each in self.variables:
            values = each.initial.ravel()
            pieces.append(
                np.argmax(values[:, None] == each.states, axis=1) if each.states else values
            )
        return np.concatenate(pieces)

    def inputs(self, z: Array) -> list[Array]:
        """(batch, settings, sites) as the tape's inputs. A label holds its state's position."""
        pieces = (z[..., own] for own in self.slices)
        return [
            (np.take(v.states, x.astype(np.intp)) if v.states else x).reshape(_stored(x, v.node))
            for v, x in zip(self.variables, pieces, strict=True)
        ]

    def random(self, count: int, rng: np.random.Generator, spread: float = 0.5) -> Array:
        """(1, count, sites) any states, and continuous values near their initial ones."""
        shape = 1, count, self.count
        states = rng.integers(np.maximum(self.radices, 1), size=shape)
        return np.where(self.radices, states, self.initial + spread * rng.standard_normal(shape))


def _stored(sites: Array, node: Node) -> Shape:
    return sites.shape[:2] + node.shape
