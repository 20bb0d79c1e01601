"""PyTensor's scalar operations on whole arrays, with PyTensor's own derivatives."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy.special
from pytensor.graph import Constant
from pytensor.graph.null_type import NullType

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.ppl.user.tape.program import KINDS, LEAD, Function, Node, Step, numbered

#: Beyond this, ln Γ is rounded by more than 1e-5.
_LARGEST_SHAPE = 1e10


def _log_gamma(x: Array) -> Array:
    """NaN where a density's ln Γ terms would cancel to noise, which a search would climb."""
    return scipy.special.gammaln(np.where(x < _LARGEST_SHAPE, x, np.nan))


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Array) -> Array:
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


_FUNCTIONS: dict[type, Function] = {
    ps.Add: np.add,
    ps.Mul: np.multiply,
    ps.Switch: np.where,
    ps.Softplus: _softplus,
    ps.Log1mexp: _log1mexp,
    ps.Sigmoid: scipy.special.expit,
    ps.TriGamma: lambda x: scipy.special.polygamma(1, x),
    ps.Clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    ps.Reciprocal: lambda x: 1.0 / x,
    ps.Identity: lambda x: x,
    ps.Second: lambda _, y: y,
}


def kind_of(dtype: Any) -> str:
    return {"b": "b", "i": "i", "u": "i"}.get(np.dtype(dtype).kind, "f")


def function_of(op: Any, arity: int) -> Function:
    """The NumPy or SciPy function that does a scalar operation."""
    if isinstance(op, ps.Cast):
        return operator.methodcaller("astype", KINDS[kind_of(op.o_type.dtype)])
    if function := _FUNCTIONS.get(type(op)):
        pairwise = isinstance(op, ps.Add | ps.Mul) and arity != 2
        return (lambda *terms: reduce(function, terms)) if pairwise else function
    if name := (getattr(op, "nfunc_spec", None) or [""])[0]:
        return getattr(scipy.special if "scipy" in name else np, name.rpartition(".")[2])
    return np.vectorize(op.impl, otypes=[float] * op.nout)


@cache
def _pullback(op: Any, arity: int, index: int) -> Function:
    """PyTensor's rule for the derivative, as a function of (cotangent, output, *inputs)."""
    inputs, cotangent = [ps.float64() for _ in range(arity)], ps.float64()
    output = op(*inputs)
    try:
        slope = op.pullback(inputs, [output], [cotangent])[index]
    except NotImplementedError:
        slope = None
    if slope is None or isinstance(slope.type, NullType):
        raise InputError(f"PyTensor has no gradient for argument {index + 1} of {op}")
    arguments = [cotangent, output, *inputs]

    def translate(variable: Any) -> Callable[[Sequence[Array]], Any]:
        if variable in arguments:
            return operator.itemgetter(arguments.index(variable))
        if isinstance(variable, Constant):
            constant = np.float64(variable.data)
            return lambda _: constant
        owner = variable.owner
        if owner.op == op and owner.inputs == inputs:
            return operator.itemgetter(1)
        function, parts = function_of(owner.op, owner.nin), list(map(translate, owner.inputs))
        if owner.nout > 1:
            return lambda values: function(*[part(values) for part in parts])[variable.index]
        return lambda values: function(*[part(values) for part in parts])

    if slope is cotangent:
        return lambda *values: values[0]
    evaluate = translate(slope)

    def pull(*values: Array) -> Array:
        result = evaluate(values)
        return result if result.shape == values[0].shape else result + np.zeros_like(values[0])

    return pull


def _rows_innermost(node: Node, function: Function) -> Function:
    """NumPy loops fastest over a long last axis, but users put the rows first."""
    if node.ndim < 2 or node.shape[0] <= 4 * node.shape[-1]:
        return function
    order = (*range(LEAD), *range(LEAD + node.ndim - 1, LEAD - 1, -1))
    return lambda *arrays: function(*[a.transpose(order) for a in arrays]).transpose(order)


@dataclass(frozen=True)
class Pointwise(Step):
    """A scalar operation on inputs of equal rank."""

    op: Any

    def forward(self, node: Node) -> Function:
        if self.op == ps.gammaln and node.inputs[0].value is None:
            return _rows_innermost(node, _log_gamma)
        return _rows_innermost(node, function_of(self.op, len(node.inputs)))

    def pull(self, node: Node, index: int) -> Function:
        return _rows_innermost(node, _pullback(self.op, len(node.inputs), index))

    def groups(self, node: Node, index: int) -> tuple[Array | None, Array | None]:
        source, first = node.inputs[index], node.inputs[0]
        masks = []
        if isinstance(self.op, ps.Mul):
            masks = [each.array != 0 for each in node.inputs if each.value is not None]
        elif isinstance(self.op, ps.Switch) and first.value is not None:
            masks = [(first.array != 0) == (index == 1)]
        if not (masks := [mask for mask in masks if not mask.all()]) and source.shape == node.shape:
            return None, None
        positions = numbered(source.shape, node.shape)
        return None, reduce(lambda kept, mask: np.where(mask, kept, -1), masks, positions)

    def degree(self, degrees: Sequence[float]) -> float:
        match self.op:
            case ps.Add() | ps.Sub() | ps.Neg():
                return max(degrees)
            case ps.Mul():
                return sum(degrees)
            case ps.Sqr():
                return 2 * degrees[0]
            case ps.TrueDiv() if not degrees[1]:
                return degrees[0]
            case ps.Switch() if not degrees[0]:
                return max(degrees)
        return super().degree(degrees)


@dataclass(frozen=True)
class Check(Step):
    """PyMC's check of a parameter: a log-density where a condition holds, and −∞ elsewhere."""

    def forward(self, node: Node) -> Function:
        def check(value: Array, holds: Array) -> Array:
            if holds.all():
                return np.broadcast_to(value, np.broadcast_shapes(value.shape, holds.shape))
            return np.where(holds, value, -np.inf)

        return check

    def pull(self, node: Node, index: int) -> Function:
        return lambda cotangent, _, __, holds: cotangent if holds.all() else cotangent * holds

    def groups(self, node: Node, index: int) -> tuple[Array | None, Array | None]:
        return None, numbered(node.inputs[index].shape, node.shape)

    def degree(self, degrees: Sequence[float]) -> float:
        return math.inf if degrees[1] else degrees[0]
