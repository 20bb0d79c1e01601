"""From a PyTensor graph to nodes.

A graph may be repeated over `kept` first axes, which every node then has before the variable's
own. That is how a `Blockwise` operation, or a `scan` without a recurrence, becomes one pass.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, special, subtensor
from pytensor.tensor import math as tensor_math
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Reshape, Shape_i, SpecifyShape
from pytensor.tensor.shape import Shape as ShapeOf

from emvb.errors import InputError
from emvb.ppl.user.tape import matrices, scans
from emvb.ppl.user.tape.build import Tape, is_reduction
from emvb.ppl.user.tape.indexing import Selection
from emvb.ppl.user.tape.movement import Concatenate, View
from emvb.ppl.user.tape.pointwise import kind_of
from emvb.ppl.user.tape.program import Node, Shape

_REDUCTIONS = {
    ps.Add: "sum",
    ps.Mul: "prod",
    ps.Maximum: "max",
    ps.Minimum: "min",
    ps.AND: "all",
    ps.OR: "any",
}
_UNCHANGED = (
    basic.ScalarFromTensor | basic.TensorFromScalar | SpecifyShape | TypeCastingOp
) | CheckAndRaise


class Lowering:
    """Translates graphs onto one tape.

    Attributes:
        in_range: The conditions under which indices that are not constants lie within their arrays.
    """

    def __init__(self, tape: Tape, kept: int = 0, in_range: list[Node] | None = None) -> None:
        self.tape, self.kept = tape, kept
        self.in_range = [] if in_range is None else in_range

    def deeper(self, axes: int) -> "Lowering":
        return Lowering(self.tape, self.kept + axes, self.in_range)

    def graph(self, outputs: Sequence[Any], known: dict[Any, Any]) -> list[Node]:
        """The outputs' nodes, given the inputs'. `known` gains every variable on the way."""
        for apply in toposort(outputs, blockers=known):
            if apply.outputs[0] not in known:
                inputs = [self._leaf(each, known) for each in apply.inputs]
                known.update(zip(apply.outputs, self.apply(apply, inputs), strict=True))
        return [self._leaf(each, known) for each in outputs]

    def _leaf(self, variable: Any, known: Mapping[Any, Any]) -> Any:
        if variable in known:
            return known[variable]
        if not isinstance(variable, Constant | SharedVariable):
            raise InputError(f"{variable} is neither a variable of the model nor data")
        value = variable.data if isinstance(variable, Constant) else variable.get_value()
        if hasattr(value, "toarray"):
            raise InputError("sparse matrices are not supported; make the matrix dense")
        return (
            self.constant(value)
            if isinstance(value, np.ndarray | np.generic | int | float)
            else None
        )

    def constant(self, array: Any) -> Node:
        return self.tape.constant(array, self.kept + np.ndim(array))

    def fixed(self, node: Node, op: Any) -> Any:
        """The value of an argument that sets a shape."""
        if node.value is None or max(node.value.shape[: 2 + self.kept]) > 1:
            raise InputError(
                f"the shape of {op} depends on a random variable, which is not supported; in place "
                "of a slice such as y[:tau], use switch(arange(n) < tau, ...)"
            )
        return node.array[(0,) * self.kept]

    def own(self, node: Node) -> Shape:
        return node.shape[self.kept :]

    def axes(self, axes: Sequence[int] | None, node: Node) -> list[int]:
        rank = node.ndim - self.kept
        return [self.kept + axis % rank for axis in (range(rank) if axes is None else axes)]

    def apply(self, apply: Any, inputs: list[Node]) -> list[Node]:
        """The nodes for one operation's results."""
        op = apply.op
        if isinstance(op, RNGConsumerOp):
            raise InputError(f"it draws from {op}, which is not a variable of the model")
        if isinstance(op, Blockwise):
            core = op.core_op.make_node(
                *(
                    pt.tensor(dtype=each.dtype, shape=each.type.shape[each.ndim - len(dims) :])
                    for each, dims in zip(apply.inputs, op.inputs_sig, strict=True)
                )
            )
            return self.deeper(op.batch_ndim(apply)).apply(core, inputs)
        if isinstance(op, Scan):
            return scans.lower(self, apply, inputs)
        kind = kind_of(getattr(apply.outputs[0].type, "dtype", float))
        for rule in (
            self._pointwise,
            self._movement,
            self._indexing,
            partial(matrices.lower, self),
        ):
            if node := rule(op, inputs, kind):
                return [self.tape.cast(node, kind)]
        if isinstance(op, basic.Split):
            ends = np.cumsum([0, *self.fixed(inputs[1], op)])
            before = [slice(None)] * (op.axis % len(self.own(inputs[0])))
            return [self.index(inputs[0], [*before, slice(*w)]) for w in zip(ends, ends[1:])]  # noqa: B905, RUF007
        if isinstance(op, OpFromGraph):
            return self.graph(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        return matrices.whole(self, apply, inputs)

    def _pointwise(self, op: Any, inputs: list[Node], kind: str) -> Node | None:
        tape, first = self.tape, next(iter(inputs), None)
        match op:
            case CheckParameterValue():
                return reduce(tape.check, self._conditions(inputs[1:], inputs[0]), inputs[0])
            case _ if isinstance(op, _UNCHANGED):
                return first
            case Elemwise():
                return self._pointwise(op.scalar_op, inputs, kind)
            case ps.Cast() | ps.Identity():
                return first
            case ps.Second():
                return tape.broadcast(inputs[1], inputs[0].shape)
            case ps.ScalarOp() if op.nout == 1:
                return tape.point(op, *inputs, kind=kind)
            case CAReduce() if name := _REDUCTIONS.get(type(op.scalar_op)):
                return tape.reduce(name, tape.cast(inputs[0], kind), self.axes(op.axis, inputs[0]))
            case special.LogAddExp():
                rank = max(each.ndim for each in inputs)
                terms = [tape.pad(tape.pad(x, rank, self.kept), rank + 1, rank) for x in inputs]
                return tape.reduce(
                    "logsumexp", tape.cast(tape.concatenate(terms, rank), "f"), [rank]
                )
            case special.LogSumExp() | special.LogSoftmax() | special.Softmax():
                x, is_sum = tape.cast(inputs[0], "f"), isinstance(op, special.LogSumExp)
                total = tape.reduce("logsumexp", x, self.axes(op.axis, x), keep=not is_sum)
                logs = total if is_sum else tape.point(ps.sub, x, total)
                return tape.point(ps.exp, logs) if isinstance(op, special.Softmax) else logs
        return None

    def _conditions(self, conditions: Sequence[Node], value: Node) -> list[Node]:
        """PyMC makes one condition of a check on every row, which would link all their latent
        variables. Each row is given its own, so that the total is the same."""
        found, pending = [], list(conditions)
        while pending:
            node = pending.pop()
            inner = node.inputs[0] if isinstance(node.step, View) else node
            if is_reduction(inner, "all"):
                source = inner.inputs[0]
                is_list = source.step == Concatenate(self.kept) and source.ndim == self.kept + 1
                pending += source.inputs if is_list else [source]
                continue
            if node.ndim > value.ndim:
                node = self.tape.reduce("all", node, range(value.ndim, node.ndim))
            node = self.tape.pad(node, value.ndim, self.kept)
            others = [a for a in self.axes(None, node) if node.shape[a] != value.shape[a]]
            found.append(self.tape.reduce("all", node, others, keep=True))
        return found

    def _movement(self, op: Any, inputs: list[Node], kind: str) -> Node | None:
        tape, kept = self.tape, self.kept
        match op:
            case DimShuffle():
                order = (None if axis == "x" else kept + axis for axis in op.new_order)
                return tape.view(inputs[0], [*range(kept), *order])
            case ShapeOf():
                return self.constant(np.array(self.own(inputs[0]), dtype=int))
            case Shape_i():
                return self.constant(self.own(inputs[0])[op.i])
            case basic.Alloc():
                lengths = [self.fixed(each, op) for each in inputs[1:]]
                padded = tape.pad(inputs[0], kept + len(lengths), kept)
                return tape.broadcast(padded, (*padded.shape[:kept], *lengths))
            case basic.AllocEmpty():
                return self.constant(np.zeros([self.fixed(each, op) for each in inputs]))
            case basic.MakeVector() if inputs:
                return tape.concatenate([tape.pad(x, kept + 1, kept) for x in inputs], kept)
            case basic.Join():
                return tape.concatenate(inputs, *self.axes([op.axis], inputs[0]))
            case Reshape():
                model = np.broadcast_to(0, self.own(inputs[0])).reshape(self.fixed(inputs[1], op))
                return tape.reshape(inputs[0], inputs[0].shape[:kept] + model.shape, kept)
            case tensor_math.Dot():
                return matrices.product(self, *inputs)
        return None

    def _indexing(self, op: Any, inputs: list[Node], kind: str) -> Node | None:
        match op:
            case subtensor.Subtensor() | subtensor.AdvancedSubtensor():
                return self.index(inputs[0], self._indices(op, inputs[1:]))
            case subtensor.IncSubtensor() | subtensor.AdvancedIncSubtensor():
                selection = self._select(inputs[0], self._indices(op, inputs[2:]))
                return (selection.set if op.set_instead_of_inc else selection.add)(*inputs[:2])
            case basic.ExtractDiag():
                positions = np.arange(np.prod(own := self.own(inputs[0]))).reshape(own)
                flat = self.tape.reshape(
                    inputs[0], (*inputs[0].shape[: self.kept], positions.size), self.kept
                )
                chosen = positions.diagonal(op.offset, op.axis1, op.axis2)
                return self.index(flat, [self.constant(chosen)])
        return None

    def _indices(self, op: Any, inputs: list[Node]) -> list[slice | Node]:
        indices: list[slice | Node] = []
        for index in subtensor.unflatten_index_variables(inputs, op.idx_list):
            if isinstance(index, slice):
                ends = index.start, index.stop, index.step
                indices.append(slice(*(end and int(self.fixed(end, op)) for end in ends)))
            elif index.kind == "b":
                indices += map(self.constant, np.nonzero(self.fixed(index, op)))
            else:
                indices.append(index)
        return indices

    def _select(self, table: Node, indices: Sequence[slice | Node]) -> Selection:
        selection = Selection.of(self.tape, table.shape, indices, self.kept)
        if any(each.value is not None and not each.value.all() for each in selection.in_range):
            raise InputError(f"an index lies outside an array of shape {self.own(table)}")
        self.in_range += [each for each in selection.in_range if each.value is None]
        return selection

    def index(self, table: Node, indices: Sequence[slice | Node]) -> Node:
        return self._select(table, indices).take(table)
