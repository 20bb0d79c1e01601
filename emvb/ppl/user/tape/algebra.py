"""Steps on whole vectors and matrices, which are the last axes of their inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import whiten
from emvb.ppl.user.tape.movement import Groups
from emvb.ppl.user.tape.program import Function, Node, Step, expand, numbered


@dataclass(frozen=True)
class MatMul(Step):
    def _operands(self, node: Node) -> Callable[[Array, Array], tuple[Array, Array]]:
        first, second = (each.shape[-2:] for each in node.inputs)
        return lambda left, right: (expand(left, first), expand(right, second))

    def forward(self, node: Node) -> Function:
        operands = self._operands(node)
        return lambda left, right: np.matmul(*operands(left, right))

    def pull(self, node: Node, index: int) -> Function:
        operands = self._operands(node)
        if index:
            return lambda cotangent, _, left, right: operands(left, right)[0].mT @ cotangent
        return lambda cotangent, _, left, right: cotangent @ operands(left, right)[1].mT

    def groups(self, node: Node, index: int) -> Groups:
        """A row of the product needs a row of the left factor, and a column one of the right."""
        shape = node.inputs[index].shape
        lines = (*shape[:-2], 1, shape[-1]) if index else (*shape[:-1], 1)
        return numbered(lines, shape), numbered(lines, node.shape)

    def links(self, node: Node, index: int) -> tuple[Array, Array] | None:
        """(input, output) positions that a constant other factor joins, as in a design matrix."""
        other = node.inputs[1 - index]
        if other.value is None or math.prod(node.shape[:-2]) > 1:
            return None
        source, target = numbered(node.inputs[index].shape[-2:]), numbered(node.shape[-2:])
        rows, columns = np.nonzero(other.array.reshape(other.shape[-2:]))
        return (source[columns], target[rows]) if index else (source[:, rows], target[:, columns])

    def degree(self, degrees: Sequence[float]) -> float:
        return sum(degrees)


@dataclass(frozen=True)
class Whole(Step):
    """Any other operation, each of whose outputs may depend on all of its core inputs.

    Attributes:
        op, output: PyTensor's operation, and which of its results this is.
        kept: The number of first axes over which it is repeated.
        pullback: Makes the function for one input's cotangent.
    """

    op: Any
    output: int
    kept: int
    is_linear: bool
    function: Function = field(compare=False)
    pullback: Callable[[Node, int], Function] = field(compare=False)

    def forward(self, node: Node) -> Function:
        tails = [each.shape[self.kept :] for each in node.inputs]
        return lambda *inputs: self.function(*map(expand, inputs, tails))

    def pull(self, node: Node, index: int) -> Function:
        function, tail = self.pullback(node, index), node.inputs[index].shape[self.kept :]
        return lambda *arrays: expand(function(*arrays), tail)

    def groups(self, node: Node, index: int) -> Groups:
        source = node.inputs[index]
        head = source.shape[: self.kept]
        into, out = (head + (1,) * (each.ndim - self.kept) for each in (source, node))
        return numbered(into, source.shape), numbered(out, node.shape)

    def degree(self, degrees: Sequence[float]) -> float:
        return degrees[0] if self.is_linear else super().degree(degrees)


def inverse(matrices: Array) -> Array:
    """Each matrix's inverse, or NaN if it has none."""
    singular = ~np.isfinite(np.linalg.slogdet(matrices)[1])[..., None, None]
    if not singular.any():
        return np.linalg.inv(matrices)
    sound = np.where(singular, np.eye(matrices.shape[-1]), matrices)
    return np.where(singular, np.nan, np.linalg.inv(sound))


def cholesky(matrices: Array) -> Array:
    """Each matrix's lower factor, or NaN if it is not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.tril(inverse(whiten(matrices)[0]))
