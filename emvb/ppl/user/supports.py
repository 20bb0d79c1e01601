"""Where a PyMC variable's values live, as one of emvb's supports."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob import transforms
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.traversal import ancestors
from scipy.special import expit, logit

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.lowering import Lowering
from emvb.ppl.user.tape.program import Node, Program, Shape, expand
from emvb.priors.supports import Positive, Real, Simplex, Support, UnitInterval, flatten

_EDGE = 1e-10


def default_transform(variable: Any) -> Any:
    """The transform whose range is the support of a variable's distribution, if it needs one."""
    return _default_transform(variable.owner.op, variable)


def links_of(transform: Any) -> list[Any]:
    """A transform as a chain of simple ones."""
    if isinstance(transform, transforms.ChainedTransform):
        return [link for each in transform.transform_list for link in links_of(each)]
    return [] if transform is None else [transform]


def is_ordered(transform: Any) -> bool:
    return isinstance(transform, Ordered)


@dataclass(frozen=True)
class Interval(UnitInterval):
    """Numbers between two limits."""

    low: float = 0.0
    high: float = 1.0

    @property
    def limits(self) -> tuple[float, float]:  # type: ignore[override]
        return self.low, self.high

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"between {self.low:g} and {self.high:g}"

    def _share(self, values: Array) -> Array:
        return (values - self.low) / (self.high - self.low)

    def forward(self, u: Array) -> Array:
        return self.low + (self.high - self.low) * expit(u)

    def inverse(self, values: Array) -> Array:
        return logit(self._share(values))

    def slope(self, values: Array) -> Array:
        return (self.high - values) * self._share(values)

    def bend(self, values: Array) -> Array:
        return super().bend(self._share(values))

    def margin(self, values: Array, unit: Array) -> Array:
        return np.minimum(values - self.low, self.high - values) / unit

    def interior(self, values: Array, unit: Array) -> Array:
        gap = max(_EDGE * (self.high - self.low), 4 * np.spacing(max(-self.low, self.high)))
        inside = (values > self.low) & (values < self.high)
        return np.where(inside, values, np.clip(values, self.low + gap, self.high - gap))


@dataclass(frozen=True)
class Transformed(Support):
    """The range of any of PyMC's transforms, which come as programs.

    Attributes:
        backward: From free coordinates to the value, and ln of the Jacobian's determinant.
        forward: From the value to free coordinates.
    """

    free: Shape = ()
    name: str = ""
    backward: Program = field(default=None, compare=False)  # type: ignore[assignment]
    forward: Program = field(default=None, compare=False)  # type: ignore[assignment]

    @property
    def free_shape(self) -> Shape:
        return self.free

    @property
    def description(self) -> str:
        return f"within the range of its {self.name} transform"

    def _run(self, u: Array) -> list[Array]:
        return self.backward.run(u.reshape(len(u), 1, *self.free))

    def _slope(self, run: list[Array], value: Array | float, jacobian: float) -> Array:
        weights = np.zeros((1, 1, *[1] * len(self.shape))) + value, np.full((1, 1), jacobian)
        return flatten(self.backward.pull(run, weights, range(1))[0])

    def constrain(self, u: Array) -> Array:
        return np.array(
            expand(self.backward.outputs(self._run(u))[0], (len(u), 1, *self.shape))[:, 0]
        )

    def unconstrain(self, values: Array) -> Array:
        return flatten(expand(self.forward(values[:, None])[0], (len(values), 1, *self.free)))

    def contains(self, values: Array) -> bool:
        u = self.unconstrain(values)
        scale = np.abs(values).max()
        return bool(np.isfinite(u).all()) and np.allclose(
            self.constrain(u), values, 1e-5, 1e-5 * scale
        )

    def pull_back(self, values: Array, gradient: Array) -> Array:
        return self._slope(self._run(self.unconstrain(values)), gradient[:, None], 0.0)

    def log_jacobian(self, values: Array) -> tuple[Array, Array]:
        run = self._run(self.unconstrain(values))
        logs = self.backward.outputs(run)[1][:, 0] + np.zeros(len(values))
        return logs, self._slope(run, 0.0, 1.0)

    @cached_property
    def straight(self) -> Array:
        """For each coordinate, whether the value is linear in it, and so shares its units."""
        start, axes = np.full(self.size, 0.3), np.eye(self.size)
        below, middle, above = (self.constrain(start + step * axes) for step in (-1, 0, 1))
        return np.abs(flatten(below + above - 2 * middle)).max(axis=1) < 1e-9

    def steps(self, values: Array, unit: Array) -> Array:
        return np.where(self.straight, unit.mean(), np.ones((len(values), 1)))


def straight_coordinates(support: Support) -> Array:
    """For each coordinate, whether it is in the value's own units rather than like a logarithm."""
    if isinstance(support, Transformed):
        return support.straight
    return np.full(support.size, isinstance(support, Real))


@dataclass(frozen=True)
class Transformation:
    """A variable's transform, on a tape."""

    variable: Any
    transform: Any

    def _lower(self, tape: Tape, name: str, given: Node) -> Node:
        argument = pt.tensor(dtype="float64", shape=given.shape)
        result = getattr(self.transform, name)(argument, *self.variable.owner.inputs)
        if rvs_in_graph([result]):
            parents = [each.name for each in ancestors([result]) if each.name and each.owner]
            raise InputError(
                f"its limits depend on {parents[0] if parents else 'another variable'}, which is "
                "not supported; declare the distance from the limit, or use an ordered transform"
            )
        return Lowering(tape).graph([pt.as_tensor(result)], {argument: given})[0]

    def forward(self, tape: Tape, value: Node) -> Node:
        return self._lower(tape, "forward", value)

    def backward(self, tape: Tape, free: Node) -> tuple[Node, Node]:
        """The value, and the terms of ln of the Jacobian's determinant."""
        return self._lower(tape, "backward", free), self._lower(tape, "log_jac_det", free)

    def support(self, shape: Shape) -> Support:
        match self.transform:
            case None:
                return Real(shape)
            case transforms.LogTransform():
                return Positive(shape)
            case transforms.LogOddsTransform():
                return UnitInterval(shape)
            case transforms.SimplexTransform():
                return Simplex(shape)
            case transforms.CircularTransform():
                raise InputError("circular variables are not supported")
        tape, value = Tape(), Node(shape, "f")
        coordinates = self.forward(tape, value)
        constrained, jacobian = self.backward(tape, free := Node(coordinates.shape, "f"))
        backward = Program([free], [constrained, tape.total(jacobian)])
        name = "-".join(getattr(each, "name", "own") for each in links_of(self.transform))
        support = Transformed(shape, free.shape, name, backward, Program([value], [coordinates]))
        if not isinstance(self.transform, transforms.IntervalTransform):
            return support
        with np.errstate(all="ignore"):
            ends = support.constrain(np.array([[-800.0], [800.0]]) * np.ones(support.size))
        (low, high), is_even = flatten(ends)[:, 0], (flatten(ends) == flatten(ends)[:, :1]).all()
        if is_even and (low, high) == (0, math.inf):
            return Positive(shape)
        return Interval(shape, low, high) if is_even and math.isfinite(high - low) else support
