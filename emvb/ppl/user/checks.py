"""Numerical tests of what was read from the graph, made before anything relies on it."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor
from pymc.logprob.utils import ParameterValueError

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.ppl.model import as_written
from emvb.ppl.user.reading import Reading, quietly
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.structure import Structure
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.pointwise import Check
from emvb.ppl.user.tape.program import Node, Program, ancestry, descendants, expand
from emvb.ppl.user.variables import Part, Sites

_PROBES, _AT_ONCE = 8, 12
_ROUNDS = 10


def without_idle_checks(
    tape: Tape, outputs: Sequence[Node], inputs: Sequence[Node], probe: Callable[[int], list[Array]]
) -> list[Node]:
    """The outputs without PyMC's checks on what the supports guarantee, such as sigma > 0.

    Those are most of a small graph. `probe` gives values of the inputs from all over their range.
    """
    nodes = ancestry(outputs)
    leaves = [each for each in nodes if not each.step and each.value is None]
    unknown = descendants(nodes, set(leaves) - set(inputs))
    idle = list({n.inputs[1]: None for n in nodes if isinstance(n.step, Check)}.keys() - unknown)
    for _ in range(_PROBES if idle else 0):
        holds = Program(inputs, idle)(*probe(_AT_ONCE))
        idle = [node for node, own in zip(idle, holds, strict=True) if own.all()]
    always = {node: tape.broadcast(tape.constant(True, node.ndim), node.shape) for node in idle}
    return tape.substitute(outputs, always)


def confirm_density(reading: Reading, points: Sequence[tuple[Theta, Array]]) -> None:
    """Each element of each term is what PyMC's own graph gives, at each (θ, z)."""
    source, sites = reading.source, Sites(reading.latents)
    variables = {each.name: each for each in reading.parameters + reading.latents}
    values = [variables[name].value for name in source.values]
    terms = {term.name: term.node for term in reading.terms}
    nodes = [*values, *(terms[name] for name in source.densities)]
    program = Program([*(each.node for each in reading.parameters), *sites.nodes], nodes)
    with quietly(), as_written():
        theirs = pytensor.function(
            list(source.values.values()),
            list(source.densities.values()),
            on_unused_input="ignore",
            allow_input_downcast=True,
            accept_inplace=True,
        )
        for theta, z in points:
            found = [
                expand(x, n.shape)[0, 0]
                for n, x in zip(nodes, program(*theta, *sites.inputs(z)), strict=True)
            ]
            try:
                expected = theirs(*map(np.array, found[: len(values)]))
            except (ParameterValueError, np.linalg.LinAlgError):
                continue
            except (ValueError, IndexError) as error:
                cause = str(error).partition("\n")[0]
                raise InputError(
                    f"PyMC cannot evaluate the model's log-density: {cause}"
                ) from error
            for name, ours, own in zip(
                source.densities, found[len(values) :], expected, strict=True
            ):
                # Far in a tail, PyMC's graph rounds unless it is compiled.
                is_far = (ours < -20) & ~(own > -20)
                is_same = ours.shape == own.shape and np.isclose(
                    ours, own, 1e-5, 1e-5, equal_nan=True
                )
                if not (
                    is_same | (is_far & ~np.isclose(ours / own, 0)) | (is_far & np.isinf(own))
                ).all():
                    raise InputError(f"cannot use {name}: emvb does not reproduce its log-density")


def is_confirmed(structure: Structure, whole: Sequence[Node], theta: Theta, rng: Rng) -> bool:
    """Whether the pieces add up to the `whole` terms, and no element of a piece is changed by a
    site that it is not said to touch."""
    sites, scores = structure.sites, structure.scores
    totals = [structure.tape.total(node) for node in whole]
    program = Program(scores.program.inputs, [*scores.terms, *totals])
    for turn in range(_ROUNDS):
        z = sites.random(2, rng)
        # Few enough that wide elements are spared too, in later rounds.
        changed = rng.random(sites.count) < 1 / (2 + structure.widest * (turn % 2))
        z[0, 1, ~changed] = z[0, 0, ~changed]
        values = program(*theta, *sites.inputs(z))
        pieces = [expand(x, (2, t.size))[0] for t, x in zip(scores.terms, values, strict=False)]
        for (before, after), scope in zip(pieces, structure.scopes, strict=True):
            spared = ~np.append(changed, False)[scope].any(axis=1) & np.isfinite(before + after)
            if not np.allclose(before[spared], after[spared], rtol=1e-9, atol=1e-9):
                return False
        ours, theirs = sum(p[0].sum() for p in pieces), sum(x[0, 0] for x in values[len(pieces) :])
        size = sum(np.abs(piece[0]).sum() for piece in pieces)
        if np.isfinite(theirs) and not abs(ours - theirs) < 1e-9 * (1 + size):
            return False
    return True


def impossible_data(reading: Reading, theta: Theta, rng: Rng) -> InputError:
    """For a model whose likelihood is 0 wherever it was tried, an error that says where."""
    sites, terms = Sites(reading.latents), [t for t in reading.terms if t.part is not Part.PRIOR]
    program = Program(
        [*(each.node for each in reading.parameters), *sites.nodes], [t.node for t in terms]
    )
    values = program(*theta, *sites.inputs(sites.random(32, rng)))
    for term, value in zip(terms, values, strict=True):
        never = np.broadcast_to(~np.isfinite(value).any(axis=(0, 1)), term.node.shape)
        if never.any():
            index = tuple(np.argwhere(np.atleast_1d(never))[0][: never.ndim].tolist())
            where = f"{term.name}[{', '.join(map(str, index))}]" if index else term.name
            held = "" if term.observed is None else f", which is {term.observed[index]},"
            return InputError(
                f"the log-density of {where}{held} is not finite at any values that were tried; "
                "look for data outside the support, or give the parameters an `initval`"
            )
    return InputError("no values of the latent variables are possible at the initial parameters")
