"""Taking a log-density apart into terms that add up, so that each touches few latent variables."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pytensor.scalar as ps

from emvb.ppl.user.tape.algebra import MatMul
from emvb.ppl.user.tape.build import Tape, axes_of, is_reduction, op_of
from emvb.ppl.user.tape.indexing import Selection
from emvb.ppl.user.tape.movement import Broadcast, Concatenate, Reshape, View
from emvb.ppl.user.tape.pointwise import Check, Pointwise
from emvb.ppl.user.tape.program import Node, ancestry, descendants, numbered
from emvb.ppl.user.variables import Part, Term, Variable

#: (node, weight) stands for Σ weight × node, over the shape that the two broadcast to.
type Weighted = tuple[Node, Node]

#: A matrix product, such as a table of transition counts, is written out up to this many terms.
_MOST_PRODUCTS = 2**22


def summands(tape: Tape, root: Node, varying: Collection[Node]) -> Iterator[Weighted]:
    """Nodes and weights whose products add up to the sum of the root's elements.

    Only the `varying` nodes are taken apart, and no weight is one of them.
    """
    pending = [(root, tape.constant(1.0, root.ndim))]
    while pending:
        node, weight = pending.pop()
        if node in varying and (inner := _opened(tape, node, weight, varying)):
            pending += [_narrowed(tape, each, own, shape) for each, own, shape in reversed(inner)]
        else:
            yield node, weight


def _narrowed(tape: Tape, node: Node, weight: Node, shape: tuple[int, ...]) -> Weighted:
    """The weight, summed over the axes along which the node was only repeated to fill a shape."""
    axes = [axis for axis, length in enumerate(node.shape) if length != shape[axis]]
    wide = tuple(shape[axis] if axis in axes else 1 for axis in range(node.ndim))
    return node, tape.reduce("sum", tape.broadcast(weight, wide), axes, keep=True)


def _opened(
    tape: Tape, node: Node, weight: Node, varying: Collection[Node]
) -> list[tuple[Node, Node, tuple[int, ...]]]:
    """(node, weight, the shape over which they are summed) for the parts of a sum, if it is one."""
    inputs, shape, first = node.inputs, node.shape, next(iter(node.inputs), node)
    if node.kind != "f":
        # A count, such as that of equal neighbours, is a sum too.
        is_count = isinstance(op_of(node), ps.Cast) or node.kind == first.kind == "i"
        if node.kind == "b" or not is_count:
            return []
    match node.step:
        case Broadcast():
            return [(first, weight, shape)]
        case View() as view:
            return [(first, tape.view(weight, view.inverse(first.ndim).order), first.shape)]
        case Reshape():
            return [(first, tape.reshape(tape.broadcast(weight, shape), first.shape), first.shape)]
        case Concatenate(axis) as step:
            whole, before = tape.broadcast(weight, shape), [slice(None)] * axis
            windows = ([*before, step.window(node, index)] for index in range(len(inputs)))
            if weight.shape[axis] == 1:
                return [(each, weight, each.shape) for each in inputs]
            weights = (Selection.of(tape, shape, window).take(whole) for window in windows)
            return [(each, own, each.shape) for each, own in zip(inputs, weights, strict=True)]
        case MatMul() if node.size * first.shape[-1] <= _MOST_PRODUCTS and all(
            x in varying for x in inputs
        ):
            products = tape.products(*inputs)
            return [(products, tape.pad(weight, node.ndim + 1, node.ndim - 1), products.shape)]
        case Check() if not first.is_all(0):
            guard = tape.check(tape.constant(0.0, node.ndim), inputs[1])
            return [(first, weight, shape), (guard, tape.constant(1.0, node.ndim), guard.shape)]
    if is_reduction(node, "sum"):
        return [(first, weight, first.shape)]
    others = [each for each in inputs if each not in varying]
    match op_of(node):
        case ps.Add():
            return [(each, weight, shape) for each in inputs]
        case ps.Sub():
            return [(first, weight, shape), (inputs[1], tape.point(ps.neg, weight), shape)]
        case ps.Neg():
            return [(first, tape.point(ps.neg, weight), shape)]
        case ps.Cast() if first.kind == "i" and node.kind == "f":
            return [(first, weight, shape)]
        case ps.Mul() if len(others) == len(inputs) - 1:
            (own,) = (each for each in inputs if each in varying)
            return [(own, tape.point(ps.mul, weight, *others), shape)]
        case ps.TrueDiv() if inputs[1] not in varying:
            return [(first, tape.point(ps.true_div, weight, inputs[1]), shape)]
    return []


def split(tape: Tape, terms: list[Term], sources: Collection[Node]) -> list[Term]:
    """The terms, taken apart as far as they depend on the sources."""
    varying = descendants(ancestry(term.node for term in terms), sources)
    return [
        replace(term, node=product, observed=None)
        for term in terms
        for node, weight in summands(tape, term.node, varying)
        if not (product := tape.point(ps.mul, weight, node)).is_all(0)
    ]


def with_labels(tape: Tape, terms: list[Term]) -> tuple[list[Term], list[Variable]]:
    """Where a term of the data is ln Σ_j exp(a_j), as in `pm.Mixture`, a_z for a new label z.

    The likelihood is the same, and EM and its starts then have labels to work with.
    """
    labels: list[Variable] = []
    replaced = []
    for term in terms:
        nodes, chosen = ancestry([term.node]), dict[Node, Node]()
        sums = [node for node in nodes if term.part is Part.DATA and _is_mixture(node)]
        parts = list(summands(tape, term.node, descendants(nodes, sums))) if sums else []
        # A sum that is used in any other way as well has to stay a sum.
        used = Counter([*(n for n, _ in parts), *ancestry(x for n, _ in parts for x in n.inputs)])
        for node, weight in parts:
            if node in sums and weight.is_all(1) and used[node] == 1:
                suffix = f"_{len(chosen)}" if chosen else ""
                label, chosen[node] = _labelled(tape, node, f"{term.name}_component{suffix}")
                labels.append(label)
        replaced.append(replace(term, node=tape.substitute([term.node], chosen)[0]))
    return replaced, labels


def _is_mixture(node: Node) -> bool:
    return is_reduction(node, "logsumexp") and node.size > 1 and len(axes_of(node)) == 1


def _labelled(tape: Tape, total: Node, name: str) -> tuple[Variable, Node]:
    """A label for each element of a sum, and the term that it picks."""
    (axis,), (scores,) = axes_of(total), total.inputs
    label = Node(total.shape[:axis] + total.shape[axis + 1 :], "i")
    index, picked = tape.pad(label, total.ndim, axis), dict[Node, Node]()

    def pick(node: Node) -> Node:
        """Picking before the arithmetic does it for one component at a time."""
        if node.shape[axis] > 1 and node not in picked:
            if isinstance(node.step, Pointwise | Check | Broadcast):
                inputs = list(map(pick, node.inputs))
                shape = np.broadcast_shapes(*(each.shape for each in inputs))
                picked[node] = tape.apply(node.step, inputs, shape, node.kind)
            else:
                indices = [tape.constant(numbered(_along(node, a))) for a in range(node.ndim)]
                indices[axis] = index
                picked[node] = Selection.of(tape, node.shape, indices).take(node)
        return picked.get(node, node)

    states = tuple(range(scores.shape[axis]))
    variable = Variable(name, (), label, label, np.zeros(label.shape, int), states=states)
    return variable, tape.broadcast(pick(scores), total.shape)


def _along(node: Node, axis: int) -> tuple[int, ...]:
    return tuple(length if each == axis else 1 for each, length in enumerate(node.shape))
