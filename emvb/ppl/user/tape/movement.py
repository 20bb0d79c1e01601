"""Steps that rearrange, select or add up elements. Axes are counted without the leading ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array
from emvb.kernels.elimination import accumulate
from emvb.ppl.user.tape.program import LEAD, Function, Node, Shape, Step, expand, numbered

type Groups = tuple[Array | None, Array | None]


@dataclass(frozen=True)
class Linear(Step):
    def degree(self, degrees: Sequence[float]) -> float:
        return max(degrees)


@dataclass(frozen=True)
class Broadcast(Linear):
    """A larger shape, which changes nothing that is stored."""

    def forward(self, node: Node) -> Function:
        return lambda stored: stored

    def pull(self, node: Node, index: int) -> Function:
        return lambda cotangent, *_: cotangent

    def groups(self, node: Node, index: int) -> Groups:
        return None, numbered(node.inputs[0].shape, node.shape)


@dataclass(frozen=True)
class View(Linear):
    """The input's axes in a new order. None adds one; any left out have length 1."""

    order: tuple[int | None, ...]

    def inverse(self, rank: int) -> "View":
        return View(tuple(self.order.index(a) if a in self.order else None for a in range(rank)))

    def _function(self, rank: int) -> Function:
        dropped = [axis for axis in range(rank) if axis not in self.order]
        kept = [axis for axis in self.order if axis is not None]
        order = (*range(LEAD), *(LEAD + axis for axis in kept + dropped))
        index = (
            ...,
            *(None if a is None else slice(None) for a in self.order),
            *[0] * len(dropped),
        )
        return lambda stored, *_: stored.transpose(order)[index]

    def forward(self, node: Node) -> Function:
        return self._function(node.inputs[0].ndim)

    def pull(self, node: Node, index: int) -> Function:
        return self.inverse(node.inputs[0].ndim)._function(node.ndim)

    def groups(self, node: Node, index: int) -> Groups:
        return None, self.forward(node)(numbered((1, 1, *node.inputs[0].shape)))


@dataclass(frozen=True)
class Reshape(Linear):
    """A new shape for all but the first `kept` axes."""

    kept: int

    def _function(self, before: Shape, after: Shape) -> Function:
        head, before, after = LEAD + self.kept, before[self.kept :], after[self.kept :]
        return lambda stored, *_: expand(stored, before).reshape(stored.shape[:head] + after)

    def forward(self, node: Node) -> Function:
        return self._function(node.inputs[0].shape, node.shape)

    def pull(self, node: Node, index: int) -> Function:
        return self._function(node.shape, node.inputs[0].shape)

    def groups(self, node: Node, index: int) -> Groups:
        return None, None


@dataclass(frozen=True)
class Concatenate(Linear):
    axis: int

    def window(self, node: Node, index: int) -> slice:
        """Where an input lies along the axis."""
        start = sum(each.shape[self.axis] for each in node.inputs[:index])
        return slice(start, start + node.inputs[index].shape[self.axis])

    def forward(self, node: Node) -> Function:
        axis, ends = LEAD + self.axis, np.cumsum([each.shape[self.axis] for each in node.inputs])
        windows = [(*[slice(None)] * axis, slice(a, b)) for a, b in zip([0, *ends], ends)]  # noqa: B905

        def concatenate(*pieces: Array) -> Array:
            shape = list(map(max, zip(*{piece.shape for piece in pieces}, strict=True)))
            shape[axis] = ends[-1]
            joined = np.empty(shape, pieces[0].dtype)
            for window, piece in zip(windows, pieces, strict=True):
                joined[window] = piece
            return joined

        return concatenate

    def pull(self, node: Node, index: int) -> Function:
        window = (*[slice(None)] * (LEAD + self.axis), self.window(node, index))
        return lambda cotangent, *_: cotangent[window]

    def groups(self, node: Node, index: int) -> Groups:
        positions = np.full(node.shape, -1)
        window = (*[slice(None)] * self.axis, self.window(node, index))
        positions[window] = numbered(node.inputs[index].shape)
        return None, positions


@dataclass(frozen=True)
class Reduce(Step):
    """ "sum", "prod", "max", "min", "all", "any" or "logsumexp" over axes, which keep length 1."""

    name: str
    axes: tuple[int, ...]

    def _widen(self, node: Node) -> Function:
        lengths = {LEAD + axis: node.inputs[0].shape[axis] for axis in self.axes}

        def widen(stored: Array) -> Array:
            shape = tuple([lengths.get(axis, length) for axis, length in enumerate(stored.shape)])
            return stored if shape == stored.shape else np.broadcast_to(stored, shape)

        return widen

    def forward(self, node: Node) -> Function:
        axes, widen = tuple(LEAD + axis for axis in self.axes), self._widen(node)
        if self.name in ("max", "min", "all", "any"):
            return lambda stored: getattr(stored, self.name)(axes, keepdims=True)
        if self.name != "logsumexp":
            return lambda stored: getattr(widen(stored), self.name)(axes, keepdims=True)

        def log_sum_exp(stored: Array) -> Array:
            top = stored.max(axes, keepdims=True)
            top = np.where(np.isfinite(top), top, 0.0)
            return top + np.log(widen(np.exp(stored - top)).sum(axes, keepdims=True))

        return log_sum_exp

    def pull(self, node: Node, index: int) -> Function:
        axes, widen = tuple(LEAD + axis for axis in self.axes), self._widen(node)
        count = node.inputs[0].size // max(node.size, 1)

        def extreme(cotangent: Array, output: Array, stored: Array) -> Array:
            ties = stored == output
            return cotangent * ties / ties.sum(axes, keepdims=True)

        return {
            "sum": lambda g, out, x: g * (count * out.size / max(x.size, 1)),
            "prod": lambda g, out, x: widen(g * out / x),
            "logsumexp": lambda g, out, x: widen(g * np.exp(x - out)),
        }.get(self.name, extreme)

    def groups(self, node: Node, index: int) -> Groups:
        return numbered(node.shape, node.inputs[0].shape), None

    def degree(self, degrees: Sequence[float]) -> float:
        return degrees[0] if self.name == "sum" else super().degree(degrees)


@dataclass(frozen=True)
class Indexing(Step):
    """A link between a table and a selection from it. The second input holds flat positions.

    Attributes:
        kept: The number of first axes that table and selection share.
        varying: The table's axes whose index is not a constant. The third input, a constant, holds
            the positions with those indices at 0.
    """

    kept: int
    varying: tuple[int, ...]

    def _positions(self, positions: Array, head: Shape, tail: Shape) -> Array:
        """Positions in a table (*head, *tail), counted within each member of the batch."""
        if math.prod(head[1:]) == 1:
            return positions
        starts = numbered((1, *head[1:])) * math.prod(tail)
        return positions + starts.reshape(starts.shape + (1,) * (positions.ndim - starts.ndim))

    def _take(self, table: Array, positions: Array, shape: Shape) -> Array:
        tail = shape[self.kept :]
        positions = self._positions(positions, table.shape[: LEAD + self.kept], tail)
        flat = expand(table, tail).reshape(len(table), -1)
        if len(positions) == 1:
            return flat.take(positions[0], axis=1)
        members = np.arange(len(flat)).reshape(-1, *[1] * (positions.ndim - 1))
        return flat[members, positions]

    def _add(self, selection: Array, positions: Array, head: Shape, shape: Shape) -> Array:
        tail = shape[self.kept :]
        positions = self._positions(positions, head, tail)
        table = np.zeros((len(selection), *head[1:], *tail))
        accumulate(
            table.reshape(len(table), -1),
            flattened(expand(positions, selection.shape[1:])),
            flattened(selection),
        )
        return table

    def _links(self, table: Shape, selection: Shape, base: Node) -> Groups:
        """The groups of the table's elements, and of the selection's."""
        head = table[: self.kept]
        starts = numbered(head) * math.prod(table[self.kept :])
        starts = starts.reshape(head + (1,) * (len(selection) - self.kept))
        chosen = np.broadcast_to(starts + base.array, selection)
        first = tuple(slice(1 if axis in self.varying else None) for axis in range(len(table)))
        return np.broadcast_to(numbered(table)[first], table) if self.varying else None, chosen

    def degree(self, degrees: Sequence[float]) -> float:
        return math.inf if degrees[1] else degrees[0]


def flattened(array: Array) -> Array:
    """(batch, everything else), laid out as a kernel wants it."""
    flat = array.reshape(len(array), -1)
    return flat if flat.flags.c_contiguous and flat.flags.writeable else flat.copy()


@dataclass(frozen=True)
class Take(Indexing):
    """The selection from a table."""

    def forward(self, node: Node) -> Function:
        shape = node.inputs[0].shape
        return lambda table, positions, _: self._take(table, positions, shape)

    def pull(self, node: Node, index: int) -> Function:
        shape, head = node.inputs[0].shape, LEAD + self.kept
        return lambda g, _, table, positions, __: self._add(g, positions, table.shape[:head], shape)

    def groups(self, node: Node, index: int) -> Groups:
        if index:
            return None, numbered(node.inputs[1].shape, node.shape)
        return self._links(node.inputs[0].shape, node.shape, node.inputs[2])


@dataclass(frozen=True)
class Scatter(Indexing):
    """A table of zeros, with the selection added at its positions."""

    def forward(self, node: Node) -> Function:
        tail = node.inputs[0].shape[self.kept :]

        def scatter(selection: Array, positions: Array, _: Array) -> Array:
            head = np.broadcast_shapes(selection.shape, positions.shape)[: LEAD + self.kept]
            return self._add(np.broadcast_to(selection, head + tail), positions, head, node.shape)

        return scatter

    def pull(self, node: Node, index: int) -> Function:
        tail = node.inputs[0].shape[self.kept :]
        return lambda g, _, __, positions, ___: expand(self._take(g, positions, node.shape), tail)

    def groups(self, node: Node, index: int) -> Groups:
        table, selection = self._links(node.shape, node.inputs[0].shape, node.inputs[2])
        return selection, numbered(node.shape) if table is None else table
