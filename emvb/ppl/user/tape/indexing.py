"""NumPy's indexing, as flat positions in a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytensor.scalar as ps

from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.movement import Concatenate, Scatter, Take
from emvb.ppl.user.tape.program import Node, Shape


@dataclass(frozen=True)
class Selection:
    """Where the elements of `table[indices]` lie in a table of some shape.

    Attributes:
        kept, varying, positions, base: As in `Indexing`.
        in_range: For each index that is an array, whether it is within the table.
    """

    tape: Tape
    table: Shape
    kept: int
    varying: tuple[int, ...]
    positions: Node
    base: Node
    in_range: tuple[Node, ...]

    @classmethod
    def of(
        cls, tape: Tape, table: Shape, indices: Sequence[slice | Node], kept: int = 0
    ) -> "Selection":
        """The indices apply after the first `kept` axes, which those that are nodes have too."""
        indices = [*indices, *[slice(None)] * (len(table) - kept - len(indices))]
        arrays = [axis for axis, index in enumerate(indices) if isinstance(index, Node)]
        depth = max((each.ndim - kept for each in indices if isinstance(each, Node)), default=0)
        # The arrays' axes stand in their place if they are neighbours, and otherwise come first.
        at = kept + (arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0)
        rank = len(table) - len(arrays) + depth
        places = iter([*range(kept, at), *range(at + depth, rank)])
        offsets, in_range = {}, []
        for axis, index in enumerate(indices, start=kept):
            length = table[axis]
            if isinstance(index, slice):
                place = next(places)
                lengths = [-1 if each == place else 1 for each in range(rank)]
                along = tape.constant(np.arange(length)[index].reshape(lengths))
            else:
                index = tape.cast(index, "i")
                bounds = (ps.ge, -length), (ps.lt, length)
                holds = (tape.point(op, index, bound, kind="b") for op, bound in bounds)
                in_range.append(tape.point(ps.and_, *holds, kind="b"))
                along = tape.pad(tape.point(ps.mod, index, length, kind="i"), kept + depth, kept)
                along = tape.pad(tape.pad(along, at + depth, kept), rank, at + depth)
            offsets[axis] = tape.point(ps.mul, along, math.prod(table[axis + 1 :]), kind="i")

        def total(nodes: list[Node]) -> Node:
            zero = tape.constant(0, rank)
            return reduce(lambda a, b: tape.point(ps.add, a, b, kind="i"), nodes, zero)

        varying = tuple(axis for axis, offset in offsets.items() if offset.value is None)
        base = total([offset for axis, offset in offsets.items() if axis not in varying])
        positions = total([base, *(offsets[axis] for axis in varying)])
        return cls(tape, table, kept, varying, positions, base, tuple(in_range))

    def _shape(self, *heads: Shape) -> Shape:
        own = self.positions.shape
        head = np.broadcast_shapes(*(each[: self.kept] for each in (own, self.table, *heads)))
        return head + own[self.kept :]

    def take(self, table: Node) -> Node:
        if not (self.kept or self.varying):
            return take(self.tape, table, self.positions.array)
        shape = self._shape()
        table = self.tape.broadcast(table, shape[: self.kept] + table.shape[self.kept :])
        return self.tape.apply(
            Take(self.kept, self.varying), [table, self.positions, self.base], shape
        )

    def _scatter(self, values: Node) -> Node:
        tape = self.tape
        shape = self._shape(values.shape)
        values = tape.broadcast(tape.pad(tape.cast(values, "f"), len(shape), self.kept), shape)
        inputs = [values, tape.broadcast(self.positions, shape), self.base]
        step = Scatter(self.kept, self.varying)
        return tape.apply(step, inputs, shape[: self.kept] + self.table[self.kept :])

    def add(self, table: Node, values: Node) -> Node:
        """The table with values added to the selection."""
        return self.tape.cast(self.tape.point(ps.add, table, self._scatter(values)), table.kind)

    def set(self, table: Node, values: Node) -> Node:
        """The table with values in place of the selection."""
        tape = self.tape
        if self.kept or self.varying:
            written = self._scatter(tape.constant(1.0, self.kept))
            chosen = tape.cast(written, "b"), self._scatter(values), table
            return tape.cast(tape.point(ps.switch, *chosen), table.kind)
        values = tape.broadcast(tape.pad(values, self.positions.ndim), self.positions.shape)
        sources = np.arange(table.size)
        sources[self.positions.array.ravel()] = table.size + np.arange(values.size)
        both = [tape.reshape(each, (each.size,)) for each in (table, tape.cast(values, table.kind))]
        return take(tape, tape.concatenate(both), sources.reshape(table.shape))


def take(tape: Tape, table: Node, positions: np.ndarray) -> Node:
    """The elements at constant flat positions, from as near to their origin as can be seen."""
    while positions.size:
        if table.step == Take(0, ()):
            table, positions = table.inputs[0], table.inputs[1].array.ravel()[positions]
        elif table.step == Concatenate(0):
            starts = np.cumsum([0, *(each.size for each in table.inputs)])
            first, last = np.searchsorted(starts, [positions.min(), positions.max()], "right") - 1
            if first != last:
                break
            table, positions = table.inputs[first], positions - starts[first]
        else:
            break
    if not positions.size:
        return tape.constant(np.zeros(positions.shape))
    if positions.size == table.size and (positions.ravel() == np.arange(table.size)).all():
        return tape.reshape(table, positions.shape)
    constant = tape.constant(positions)
    return tape.apply(Take(0, ()), [table, constant, constant], positions.shape)
