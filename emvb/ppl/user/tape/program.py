"""Nodes, and the programs that evaluate and differentiate them.

A node of shape s is stored as an array (batch, settings, *s): θ varies along the first axis, and
the latent variables along the second. Any axis along which the values are equal may be stored
with length 1. So if every row is given the label j, `mu[z]` is one number, whatever the rows.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array

type Shape = tuple[int, ...]
type Function = Callable[..., Array]

#: The stored axes that come before a node's own.
LEAD = 2
KINDS: dict[str, type] = {"b": np.bool_, "i": np.int64, "f": np.float64}

# Until it has freed one large block, glibc gives every run's arrays back to the system, and
# touching fresh pages then takes twice as long as the arithmetic.
np.empty(30_000_000, dtype=np.uint8)


@dataclass(frozen=True)
class Step:
    """An operation. Its functions take and return stored arrays."""

    def forward(self, node: "Node") -> Function:
        """The function of the inputs."""
        raise NotImplementedError

    def pull(self, node: "Node", index: int) -> Function:
        """(cotangent, output, *inputs) to the cotangent of one input, up to broadcasting."""
        raise NotImplementedError

    def groups(self, node: "Node", index: int) -> tuple[Array | None, Array | None]:
        """A number for each element of one input, and for each element of the output.

        An output may depend on the inputs that have its number, and on none if that is −1. None
        stands for 0, 1, 2, ...
        """
        raise NotImplementedError

    def degree(self, degrees: Sequence[float]) -> float:
        """The output's degree as a polynomial, given the inputs'."""
        return math.inf if any(degrees) else 0


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A step's result; or else a constant, if it has a value; or else an input.

    Attributes:
        kind: "b", "i" or "f", for Booleans, whole numbers and reals.
    """

    shape: Shape
    kind: str
    step: Step | None = None
    inputs: tuple["Node", ...] = ()
    value: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def array(self) -> Array:
        """A constant's value in full, without the leading axes."""
        assert self.value is not None
        return np.broadcast_to(self.value[0, 0], self.shape)

    def is_all(self, number: float) -> bool:
        return self.value is not None and self.value.size == 1 and self.value.item() == number


def numbered(shape: Shape, within: Shape | None = None) -> Array:
    """The positions of an array's elements, broadcast to the shape `within`."""
    positions = np.arange(math.prod(shape)).reshape(shape)
    return positions if within is None else np.broadcast_to(positions, within)


def expand(stored: Array, tail: Shape) -> Array:
    """A stored array with its last axes at their full lengths."""
    head = stored.shape[: stored.ndim - len(tail)]
    return stored if stored.shape[len(head) :] == tail else np.broadcast_to(stored, head + tail)


def compress(array: Array) -> Array:
    """The array with length 1 on each axis along which nothing changes."""
    for axis, length in enumerate(array.shape):
        first = array[(slice(None),) * axis + (slice(1),)]
        if length > 1 and (array.strides[axis] == 0 or (array == first).all()):
            array = first
    return array


def ancestry(outputs: Iterable[Node]) -> list[Node]:
    """Every node that the outputs need, each after its inputs."""
    found: dict[Node, None] = {}
    stack = [(node, False) for node in outputs][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            stack += [(node, True), *((each, False) for each in node.inputs)]
    return list(found)


def descendants(nodes: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and the nodes of an `ancestry` that depend on any of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class Program:
    """Outputs as a function of inputs.

    Attributes:
        steps: The number of NumPy calls, roughly, in one pass.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs = list(inputs)
        self._nodes = list(dict.fromkeys([*inputs, *ancestry(outputs)]))
        self._slot = {node: slot for slot, node in enumerate(self._nodes)}
        self._outputs = [self._slot[node] for node in outputs]
        self._constants = [node.value for node in self._nodes]
        self._forward = [
            (slot, node.step.forward(node), self._slots(node))
            for slot, node in enumerate(self._nodes)
            if node.step
        ]
        self._backward: dict[range, list[tuple[int, list[int], int, Function]]] = {}
        self._careful = False
        self.steps = len(self._forward)

    def _slots(self, node: Node) -> list[int]:
        return [self._slot[each] for each in node.inputs]

    def run(self, *arrays: Array) -> list[Array]:
        """The value of every node, for `outputs` and `pull`."""
        values: list = [*arrays, *self._constants[len(arrays) :]]
        for slot, function, slots in self._forward:
            values[slot] = function(*[values[each] for each in slots])
        return values

    def outputs(self, values: list[Array]) -> list[Array]:
        return [values[slot] for slot in self._outputs]

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.outputs(self.run(*arrays))

    def cells(self, values: list[Array]) -> int:
        """How many numbers a run computed."""
        return sum(values[slot].size for slot, _, _ in self._forward)

    def pull(self, values: list[Array], cotangents: Sequence[Array], wanted: range) -> list[Array]:
        """The gradient of Σ cotangent × output in each `wanted` input, shaped as that is stored.

        A branch that is not taken, or a setting that is impossible, can have an infinite slope and
        no weight. That product counts as 0, but is looked for only once it has been seen.
        """
        gradients = self._sweep(values, cotangents, wanted, self._careful)
        if not self._careful and (lost := _undefined(gradients)):
            gradients = self._sweep(values, cotangents, wanted, careful=True)
            self._careful = _undefined(gradients) < lost
        return gradients

    def _sweep(
        self, values: list[Array], cotangents: Sequence[Array], wanted: range, careful: bool
    ) -> list[Array]:
        slopes: list = [None] * len(values)

        def receive(slot: int, slope: Array) -> None:
            slope = _fitted(slope, values[slot].shape)
            slopes[slot] = slope if slopes[slot] is None else slopes[slot] + slope

        for slot, cotangent in zip(self._outputs, cotangents, strict=True):
            receive(slot, cotangent)
        for slot, slots, target, function in self._reversed(wanted):
            slope = function(slopes[slot], values[slot], *[values[each] for each in slots])
            receive(target, np.where(np.isnan(slope), 0.0, slope) if careful else slope)
        return [np.zeros(values[i].shape) if slopes[i] is None else slopes[i] for i in wanted]

    def _reversed(self, wanted: range) -> list[tuple[int, list[int], int, Function]]:
        """(node, its inputs, one of them, function) for each link that carries a slope."""
        if wanted not in self._backward:
            active = {self.inputs[index] for index in wanted}
            for node in self._nodes:
                if node.kind == "f" and not active.isdisjoint(node.inputs):
                    active.add(node)
            reached, links = {self._nodes[slot] for slot in self._outputs}, []
            for node in reversed(self._nodes):
                for index, source in enumerate(node.inputs):
                    if node.step and node in reached and node in active and source in active:
                        function = node.step.pull(node, index)
                        links.append(
                            (self._slot[node], self._slots(node), self._slot[source], function)
                        )
                        reached.add(source)
            self._backward[wanted] = links
        return self._backward[wanted]


def _undefined(arrays: list[Array]) -> int:
    return sum(int(np.count_nonzero(np.isnan(array))) for array in arrays)


def _fitted(slope: Array, shape: Shape) -> Array:
    """A cotangent, summed over the axes that its node does not store."""
    if slope.shape == shape:
        return slope
    if axes := tuple(
        [axis for axis, length in enumerate(shape) if length == 1 < slope.shape[axis]]
    ):
        slope = np.add.reduce(slope, axes, keepdims=True)
    return slope if slope.shape == shape else np.broadcast_to(slope, shape)
