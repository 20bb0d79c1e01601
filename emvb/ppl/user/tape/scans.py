"""Loops written with `pytensor.scan`."""

from typing import TYPE_CHECKING, Any

from emvb.errors import InputError
from emvb.ppl.user.tape.program import Node

if TYPE_CHECKING:
    from emvb.ppl.user.tape.lowering import Lowering

#: A loop with a recurrence is written out step by step, up to this many operations.
MOST_UNROLLED = 60_000


def lower(lowering: "Lowering", apply: Any, inputs: list[Node]) -> list[Node]:
    """A loop's results. The log-density of a chain has no recurrence, since each step is given the
    previous state, and so all its steps are taken at once."""
    op, tape, kept = apply.op, lowering.tape, lowering.kept
    if op.info.as_while or op.info.n_mit_mot or op.info.n_untraced_sit_sot:
        raise InputError("a scan with `until`, or with updates of its own, is not supported")
    steps, inner = int(lowering.fixed(inputs[0], op)), op.inner_inputs
    constants = dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(inputs), strict=True))
    sequences = dict(zip(op.inner_seqs(inner), op.outer_seqs(inputs), strict=True))
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    if not buffers:
        known = {v: x and tape.pad(x, x.ndim + 1, kept) for v, x in constants.items()}
        known |= {v: lowering.index(x, [slice(steps)]) for v, x in sequences.items()}
        results = lowering.deeper(1).graph(op.inner_outputs, known)
        return [tape.broadcast(x, (*x.shape[:kept], steps, *x.shape[kept + 1 :])) for x in results]

    if steps * len(op.fgraph.apply_nodes) > MOST_UNROLLED:
        raise InputError(
            f"a scan that carries a value through {steps:,} steps is too long; declare the states "
            "as a latent variable, whose log-density needs no such value, and emvb sums them out"
        )

    def at(node: Node, step: int) -> Node:
        return lowering.index(node, [lowering.constant(step)])

    lags = op.info.tap_array
    series = [[at(x, t) for t in range(-min(own))] for x, own in zip(buffers, lags, strict=True)]
    series += [[] for _ in range(op.info.n_nit_sot)]
    lagged = [*op.inner_mitsot(inner), *op.inner_sitsot(inner)]
    for step in range(steps):
        past = [values[lag] for values, own in zip(series, lags, strict=False) for lag in own]
        known = constants | dict(zip(lagged, past, strict=True))
        known |= {variable: at(x, step) for variable, x in sequences.items()}
        for values, result in zip(series, lowering.graph(op.inner_outputs, known), strict=True):
            values.append(result)
    return [tape.concatenate([tape.pad(x, x.ndim + 1, kept) for x in own], kept) for own in series]
