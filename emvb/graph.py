"""The factor graph of p(x, z | θ), as a model declares it. `elimination` finds its exact route."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array

#: A model whose units all look alike need list only this many, and give the graph a `scale`.
SKETCHED = 12


class Form(Enum):
    """What a factor's logarithm is, as a function of its continuous variables."""

    GENERAL = auto()
    GAUSSIAN = auto()  # a quadratic
    COUNTS = auto()  # linear in the logarithms of a probability vector


class Variable(NamedTuple):
    """Latent variables of one kind: discrete with so many `states`, or else real vectors.

    Attributes:
        repeats: (copies,) if each stands for several exchangeable variables, how many.
    """

    name: str
    copies: int
    states: int = 0
    dimension: int = 1
    repeats: Array | None = None


class Factor(NamedTuple):
    """Factors of one kind.

    Attributes:
        links: For each kind of variable, the indices (factors, m) of those that each one touches.
        cost: The operations to evaluate one factor at one value of its variables or, if it is
            Gaussian, to form its quadratic. An operation takes about a nanosecond.
    """

    name: str
    links: Mapping[str, Array]
    form: Form = Form.GENERAL
    cost: float = 1.0

    @property
    def copies(self) -> int:
        """How many factors there are. One that touches no variable counts once."""
        return min(map(len, self.links.values()), default=1)

    @property
    def width(self) -> int:
        """How many variables each one touches."""
        return sum(np.shape(indices)[1] for indices in self.links.values())


class Graph(NamedTuple):
    """Number the variables in a good order of elimination, such as that of time.

    Attributes:
        scale: How many times larger the whole data are than the part that is listed.
    """

    variables: Sequence[Variable]
    factors: Sequence[Factor]
    scale: float = 1.0


def each(count: int, together: int = 1) -> Array:
    """Links for factors that each have `together` consecutive variables to themselves."""
    return np.arange(count * together).reshape(count, together)


def neighbours(count: int, apart: int = 1) -> Array:
    """Links for factors that join each variable to the one `apart` places before it."""
    return np.arange(max(count - apart, 0))[:, None] + np.array([0, apart])
