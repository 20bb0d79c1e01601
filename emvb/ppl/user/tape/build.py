"""Making nodes. Equal ones are made once, constants are folded, and logarithms are kept stable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps

from emvb.ppl.user.tape.movement import Broadcast, Concatenate, Reduce, Reshape, View
from emvb.ppl.user.tape.pointwise import Check, Pointwise, kind_of
from emvb.ppl.user.tape.program import KINDS, Node, Shape, Step, ancestry, compress

_CASTS = {"b": ps.convert_to_bool, "i": ps.convert_to_int64, "f": ps.convert_to_float64}
#: Constants of up to this many numbers are recognised when they come again.
_SMALL = 4096


def op_of(node: Node) -> Any:
    """The scalar operation that made a node, if any did."""
    return node.step.op if isinstance(node.step, Pointwise) else None


def is_reduction(node: Node, name: str) -> bool:
    return isinstance(node.step, Reduce) and node.step.name == name


def axes_of(node: Node) -> tuple[int, ...]:
    """The axes that a reduction is over."""
    return node.step.axes if isinstance(node.step, Reduce) else ()


class Tape:
    """A growing set of nodes."""

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}

    def stored(self, value: Any, shape: Shape) -> Node:
        """A constant, from an array that has the leading axes."""
        kind = kind_of(value.dtype)
        value = np.array(compress(value), dtype=KINDS[kind], order="K")
        node = Node(shape, kind, value=value)
        if value.size > _SMALL:
            return node
        return self._made.setdefault((shape, kind, value.shape, value.tobytes()), node)

    def constant(self, array: Any, rank: int = 0) -> Node:
        """A constant, with axes put in front until it has at least `rank`."""
        array = np.array(array, ndmin=rank, copy=None)
        return self.stored(array[None, None], array.shape)

    def apply(self, step: Step, inputs: Sequence[Node], shape: Shape, kind: str = "") -> Node:
        """The result of a step, which by default is of its first input's kind."""
        key = step, tuple(inputs), (shape := tuple(map(int, shape)))
        if key not in self._made:
            node = Node(shape, kind or inputs[0].kind, step, key[1])
            if all(each.value is not None for each in inputs):
                with np.errstate(all="ignore"):
                    value = step.forward(node)(*(each.value for each in inputs))
                node = self.stored(value.astype(KINDS[node.kind], copy=False), shape)
            elif simpler := self._simplified(node):
                node = self.broadcast(self.cast(simpler, node.kind), shape)
            self._made[key] = node
        return self._made[key]

    def point(self, op: Any, *inputs: Node | float, kind: str = "f") -> Node:
        """A scalar operation on nodes of equal rank, or on numbers."""
        rank = max(each.ndim for each in inputs if isinstance(each, Node))
        nodes = [each if isinstance(each, Node) else self.constant(each, rank) for each in inputs]
        if kind != "b" and not isinstance(op, ps.Cast):
            first = int(isinstance(op, ps.Switch))
            nodes[first:] = [
                self.cast(each, "f" if each.kind == "f" else kind) for each in nodes[first:]
            ]
        return self.apply(
            Pointwise(op), nodes, np.broadcast_shapes(*(n.shape for n in nodes)), kind
        )

    def cast(self, node: Node, kind: str) -> Node:
        return node if node.kind == kind else self.point(_CASTS[kind], node, kind=kind)

    def check(self, value: Node, holds: Node) -> Node:
        shape = np.broadcast_shapes(value.shape, holds.shape)
        return self.apply(Check(), [self.cast(value, "f"), self.cast(holds, "b")], shape)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if node.shape == tuple(shape):
            return node
        return self.apply(Broadcast(), [node], np.broadcast_shapes(node.shape, shape))

    def view(self, node: Node, order: Iterable[int | None]) -> Node:
        if (order := tuple(order)) == tuple(range(node.ndim)):
            return node
        if isinstance(inner := node.step, View):
            return self.view(node.inputs[0], (a if a is None else inner.order[a] for a in order))
        return self.apply(
            View(order), [node], tuple(1 if a is None else node.shape[a] for a in order)
        )

    def pad(self, node: Node, rank: int, at: int = 0) -> Node:
        """The node with axes of length 1 put in at a position, until it has that rank."""
        return self.view(node, [*range(at), *[None] * (rank - node.ndim), *range(at, node.ndim)])

    def transpose(self, node: Node) -> Node:
        return self.view(node, [*range(node.ndim - 2), node.ndim - 1, node.ndim - 2])

    def reshape(self, node: Node, shape: Shape, kept: int = 0) -> Node:
        long = [axis for axis in range(kept, node.ndim) if node.shape[axis] != 1]
        if [node.shape[axis] for axis in long] != [n for n in shape[kept:] if n != 1]:
            return self.apply(Reshape(kept), [node], shape)
        return self.view(
            node, [*range(kept), *(None if n == 1 else long.pop(0) for n in shape[kept:])]
        )

    def reduce(self, name: str, node: Node, axes: Iterable[int], keep: bool = False) -> Node:
        """A reduction whose axes are dropped, unless `keep`."""
        axes = set(axes)
        others = [axis for axis in range(node.ndim) if axis not in axes]
        if long := tuple(axis for axis in sorted(axes) if node.shape[axis] != 1):
            shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
            node = self.apply(Reduce(name, long), [node], shape)
        return node if keep else self.view(node, others)

    def products(self, left: Node, right: Node) -> Node:
        """(..., i, j, k) the terms of a matrix product, which is their sum over j."""
        rank = left.ndim
        return self.point(
            ps.mul, self.pad(left, rank + 1, rank), self.pad(right, rank + 1, rank - 2)
        )

    def total(self, node: Node) -> Node:
        return self.reduce("sum", node, range(node.ndim))

    def concatenate(self, nodes: Sequence[Node], axis: int = 0) -> Node:
        kind = max((each.kind for each in nodes), key="bif".index)
        nodes = [self.cast(each, kind) for each in nodes if each.shape[axis]] or nodes[:1]
        shape = list(map(max, zip(*(each.shape for each in nodes), strict=True)))
        whole = [
            self.broadcast(n, (*shape[:axis], n.shape[axis], *shape[axis + 1 :])) for n in nodes
        ]
        shape[axis] = sum(each.shape[axis] for each in nodes)
        return whole[0] if len(whole) == 1 else self.apply(Concatenate(axis), whole, tuple(shape))

    def substitute(self, outputs: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
        """The outputs with some nodes replaced, and simplified afresh."""
        new = dict(replaced)
        for node in ancestry(outputs):
            if node not in new:
                inputs = tuple(new[each] for each in node.inputs)
                new[node] = node
                if node.step and inputs != node.inputs:
                    new[node] = self.apply(node.step, inputs, node.shape, node.kind)
        return [new[node] for node in outputs]

    def _simplified(self, node: Node) -> Node | None:
        """Something equal to a node, up to broadcasting, that is cheaper or more accurate."""
        first, last = node.inputs[0], node.inputs[-1]
        if isinstance(node.step, Check):
            return first if last.is_all(True) else None
        match op_of(node):
            case ps.Switch() if first.value is not None and first.value.size == 1:
                return node.inputs[2 if first.is_all(0) else 1]
            case ps.AND() | ps.OR() as op if node.kind == "b":
                for one, other in ((first, last), (last, first)):
                    if one.is_all(True) or one.is_all(False):
                        return other if one.is_all(isinstance(op, ps.AND)) else one
            case ps.Add() | ps.Mul() as op if len(node.inputs) == 2:
                neutral = int(isinstance(op, ps.Mul))
                return first if last.is_all(neutral) else last if first.is_all(neutral) else None
            case ps.Sub() if last.is_all(0):
                return first
            case ps.TrueDiv() | ps.Pow() if last.is_all(1):
                return first
            case ps.Pow() if last.is_all(2):
                return self.point(ps.sqr, first, kind=node.kind)
            case ps.Log():
                return self._logarithm(first)
            case ps.Log1p() if op_of(first) == ps.neg:
                return self._logarithm(self.point(ps.sub, 1.0, first.inputs[0]))
            case ps.Log1p() if op_of(first) == ps.exp:
                return self.point(ps.softplus, first.inputs[0])
        return None

    def _logarithm(self, node: Node) -> Node | None:
        """ln of a node, where going through the node itself could round to ln 0."""
        if isinstance(node.step, View | Broadcast):
            inner = self._logarithm(node.inputs[0])
            return inner and self.apply(node.step, [inner], node.shape)
        if is_reduction(node, "sum") and op_of(node.inputs[0]) == ps.exp:
            return self.reduce("logsumexp", node.inputs[0].inputs[0], axes_of(node), keep=True)
        match op_of(node), node.inputs:
            case ps.Exp(), (x,):
                return x
            case ps.Sigmoid(), (x,):
                return self.point(ps.neg, self.point(ps.softplus, self.point(ps.neg, x)))
            case ps.Sub(), (one, p) if one.is_all(1) and op_of(p) == ps.sigmoid:
                return self.point(ps.neg, self.point(ps.softplus, p.inputs[0]))
            case ps.Add(), (one, e) if one.is_all(1) and op_of(e) == ps.exp:
                return self.point(ps.softplus, e.inputs[0])
        return None
