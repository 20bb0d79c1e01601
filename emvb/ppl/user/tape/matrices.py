"""Linear algebra, and the operations for which there is no rule, as nodes."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.ppl.user.tape import algebra
from emvb.ppl.user.tape.algebra import MatMul, Whole
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.pointwise import kind_of
from emvb.ppl.user.tape.program import KINDS, LEAD, Function, Node, Program, Shape

if TYPE_CHECKING:
    from emvb.ppl.user.tape.lowering import Lowering

#: Products of many matrices up to this size are quicker as sums of whole arrays.
_TINY = 4


def product(lowering: "Lowering", left: Node, right: Node) -> Node:
    """left @ right, for matrices."""
    tape, rank = lowering.tape, left.ndim
    left, right = tape.cast(left, "f"), tape.cast(right, "f")
    shape = (
        *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
        left.shape[-2],
        right.shape[-1],
    )
    # An inner product is written as a sum, so that its terms can be told apart.
    if shape[-2:] == (1, 1) or (np.prod(shape[:-2]) > 1 and left.shape[-1] <= _TINY):
        return tape.reduce("sum", tape.products(left, right), [rank - 1])
    if np.prod(left.shape[:-2]) == 1 < np.prod(right.shape[:-2]) and right.shape[-1] == 1:
        # One matrix times many vectors is one product.
        rows = tape.reshape(right, (right.size // right.shape[-2], right.shape[-2]))
        matrix = tape.transpose(tape.reshape(left, left.shape[-2:]))
        return tape.reshape(product(lowering, rows, matrix), shape)
    return tape.apply(MatMul(), [left, right], shape)


def lower(lowering: "Lowering", op: Any, inputs: list[Node], kind: str) -> Node | None:
    """The node for an operation of linear algebra, or None for any other."""
    tape = lowering.tape

    def step(op: Any, function: Function, x: Node, shape: Shape, is_linear: bool = False) -> Node:
        pullback = partial(_pullback, type(lowering))
        whole = Whole(op, 0, lowering.kept, is_linear, function, pullback)
        return tape.apply(whole, [tape.cast(x, "f")], shape)

    def invert(matrix: Node) -> Node:
        return step(MatrixInverse(), algebra.inverse, matrix, matrix.shape)

    def triangle(matrix: Node) -> Node:
        size, is_unit = matrix.shape[-1], getattr(op, "unit_diagonal", False)
        mask = np.tri(size, k=-is_unit, dtype=bool)
        others = lowering.constant(is_unit * np.eye(size))
        return tape.point(
            ps.switch, lowering.constant(mask if op.lower else mask.T), matrix, others
        )

    def times(matrix: Node, right: Node) -> Node:
        if right.ndim == matrix.ndim:
            return product(lowering, matrix, right)
        column = product(lowering, matrix, tape.pad(right, matrix.ndim, right.ndim))
        return tape.view(column, range(right.ndim))

    match op, inputs:
        case MatrixInverse(), (matrix,):
            return invert(matrix)
        case Det(), (matrix,):
            return step(op, np.linalg.det, matrix, matrix.shape[:-2])
        case Cholesky(), (matrix,):
            turn = (lambda x: x) if op.lower else tape.transpose
            return turn(step(Cholesky(lower=True), algebra.cholesky, turn(matrix), matrix.shape))
        case SolveTriangular(), (matrix, right):
            return times(invert(triangle(matrix)), right)
        case CholeskySolve(), (matrix, right):
            factor = invert(triangle(matrix))
            factor = factor if op.lower else tape.transpose(factor)
            return times(tape.transpose(factor), times(factor, right))
        case Solve(), (matrix, right) if op.assume_a == "gen" or op.assume_a in ("sym", "pos"):
            return times(invert(matrix), right)
        case CumOp(), (x,) if op.axis is not None:
            # As a vector operation on the last axis, so that different series stay unlinked.
            (axis,) = lowering.axes([op.axis], x)
            order = list(range(x.ndim))
            order[axis], order[-1] = order[-1], order[axis]
            x, is_sum = tape.view(x, order), op.mode == "add"
            lowering = lowering.deeper(x.ndim - 1 - lowering.kept)
            function = partial(np.cumsum if is_sum else np.cumprod, axis=-1)
            return tape.view(step(CumOp(axis=0, mode=op.mode), function, x, x.shape, is_sum), order)
    return None


def whole(lowering: "Lowering", apply: Any, inputs: list[Node]) -> list[Node]:
    """An operation's results by its own Python code, which is called once for each point."""
    kept, op = lowering.kept, apply.op
    if any(each is None for each in inputs):
        raise InputError(f"the operation {op} is not supported")

    def perform(*arrays: Array) -> list[Array]:
        storage: list[list[Any]] = [[None] for _ in apply.outputs]
        typed = (np.array(a, dtype=v.dtype) for a, v in zip(arrays, apply.inputs, strict=True))
        op.perform(apply, list(typed), storage)
        return [np.asarray(cell[0]) for cell in storage]

    try:
        examples = perform(*(_example(each, kept) for each in inputs))
    except Exception as error:
        raise InputError(f"the operation {op} is not supported ({error})") from error
    if not kept and all(each.value is not None for each in inputs):
        return list(map(lowering.constant, examples))

    def repeated(output: int, *arrays: Array) -> Array:
        head = np.broadcast_shapes(*(array.shape[: LEAD + kept] for array in arrays))
        arrays = tuple(np.broadcast_to(a, head + a.shape[len(head) :]) for a in arrays)
        example = examples[output]
        results: Array = np.zeros(head + example.shape, KINDS[kind_of(example.dtype)])
        for index in np.ndindex(head):
            try:
                result = perform(*(array[index] for array in arrays))[output]
            except (ValueError, ArithmeticError):  # One bad point must not stop the others.
                result = np.full(example.shape, np.nan if results.dtype.kind == "f" else 0)
            if result.shape != example.shape:
                raise InputError(f"the shape of {op} depends on a random variable")
            results[index] = result
        return results

    head = np.broadcast_shapes(*(each.shape[:kept] for each in inputs))
    pullback = partial(_pullback, type(lowering))
    return [
        lowering.tape.apply(
            Whole(op, index, kept, False, partial(repeated, index), pullback),
            inputs,
            head + example.shape,
            kind_of(example.dtype),
        )
        for index, example in enumerate(examples)
    ]


def _example(node: Node, kept: int) -> Array:
    """A value that most operations accept, to learn the shapes of their results."""
    if node.value is not None:
        return node.array[(0,) * kept]
    own = node.shape[kept:]
    is_square = len(own) > 1 and own[-1] == own[-2]
    return np.broadcast_to(np.eye(own[-1]) if is_square else 0.5, own)


def _pullback(make_lowering: Any, node: Node, index: int) -> Function:
    """PyTensor's graph for the cotangent of one input of a `Whole` step, as a program."""
    step = node.step
    assert isinstance(step, Whole)
    nodes = [node, *node.inputs]
    cotangent, *variables = (
        pt.tensor(dtype=np.dtype(KINDS[each.kind]).name, shape=each.shape[step.kept :])
        for each in nodes
    )
    output = step.op.make_node(*variables).outputs[step.output]
    try:
        slope = pytensor.grad(
            None, variables[index], known_grads={output: cotangent}, disconnected_inputs="ignore"
        )
    except (NotImplementedError, NullTypeGradError):
        raise InputError(f"PyTensor has no gradient for {step.op}") from None
    leaves = [Node(each.shape, each.kind) for each in (node, *nodes)]
    known = dict(zip([cotangent, output, *variables], leaves, strict=True))
    if output.owner.nout > 1:  # The gradient may need the other results too.
        del known[output]
    program = Program(leaves, make_lowering(Tape(), step.kept).graph([slope], known))
    return lambda *arrays: program(*arrays)[0]
