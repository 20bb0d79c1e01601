"""What is checked before any fit, and pointed out after it."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from emvb.data import Data
from emvb.errors import InputError
from emvb.kernels.simd import padded
from emvb.methods import Method
from emvb.models.labels import LabelJoint
from emvb.priors import Role
from emvb.problem import Problem
from emvb.protocols import UNUSED
from emvb.results import Fit

#: Two components are duplicates if, on their own rows, their log-densities differ by less.
DUPLICATE_NATS = 0.02
#: They are compared on about this many rows, if no more than so many of them are in use.
_WITNESSES, _MOST_COMPARED = 200, 100


def require_enough_rows(problem: Problem, method: Method) -> None:
    """Without a prior, there must be a distinct row for each component."""
    joint = problem.joint(method.role)
    if method.role is not Role.MAXIMUM or not isinstance(joint, LabelJoint):
        return
    if problem.model.sequential or set(joint.free).isdisjoint(joint.family.blocks):
        return
    k = joint.k
    seen = _distinct_rows(problem.condensed.glimpse, k)
    if len(seen) < k:
        seen = seen.union(*problem.condensed.map(partial(_distinct_rows, enough=k)))
    if (distinct := len(seen)) < k:
        raise InputError(
            f"k is {k}, but the data have only {distinct} distinct row(s), so some component would "
            "be empty, duplicate or collapsed; lower k, or use vb"
        )


def _distinct_rows(data: Data, enough: int) -> set[bytes]:
    """The distinct rows, sought no further than needed."""
    seen: set[bytes] = set()
    start, size = 0, 2 * enough
    while len(seen) < enough and start < len(data):
        rows = np.ascontiguousarray(data.values[start : start + size], dtype=float) + 0.0
        seen.update(rows.view(f"V{rows[0].nbytes}").ravel().tolist())
        start, size = start + size, min(4 * size, 2**16)
    return seen


def missing_note(problem: Problem) -> str | None:
    # A model that conditions on some columns leaves incomplete rows out, with a note of its own.
    count = problem.data.missing_as_given * ("formula" not in problem.model.arguments())
    return f"{count:,} missing cell(s) were integrated out" if count else None


def notes(problem: Problem, fit: Fit) -> Iterator[str]:
    """Findings about a fit that its status does not show."""
    if note := missing_note(problem):
        yield note
    yield from fit.joint.remarks(fit.predictor, problem.condensed.glimpse)
    if isinstance(fit.joint, LabelJoint):
        yield from _about_components(problem, fit, fit.joint)


def _about_components(problem: Problem, fit: Fit, joint: LabelJoint) -> Iterator[str]:
    if fit.status == "converged" and fit.n >= 10 * joint.k:
        for j in np.flatnonzero(np.abs(fit.counts - 1) < 0.1):
            yield f"component {j} explains a single row, which may be an outlier"
    table = joint.family.outcomes - 1
    unidentified = not problem.model.sequential and joint.size > table
    if fit.status != "converged" and not unidentified:
        return
    pairs = _likeness(problem.condensed.glimpse, fit, joint)
    twins = [pair for gap, pair in pairs if gap < DUPLICATE_NATS]
    if unidentified:
        nearest = _listed([pair for _, pair in pairs[:1] if not twins])
        closest = nearest and f"; classes {nearest} are the nearest to duplicates"
        yield (
            f"the model is not identified: it has {joint.size} free parameters, but the table of "
            f"possible rows has only {table:.0f} free cells, so many estimates fit equally well"
            f"{closest}"
        )
    if twins:
        yield f"components {_listed(twins)} are duplicates, so a smaller k would fit as well"


def _listed(pairs: list[tuple[int, int]]) -> str:
    return "; ".join(f"{i} and {j}" for i, j in pairs[:10])


def _likeness(data: Data, fit: Fit, joint: LabelJoint) -> list[tuple[float, tuple[int, int]]]:
    """Pairs of components in use, nearest first, by the gap between their log-densities."""
    used, family = np.flatnonzero(fit.counts >= UNUSED), joint.family
    if not 1 < len(used) <= _MOST_COMPARED:
        return []
    cells = data.cells(slice(None, None, 1 + len(data) // max(_WITNESSES, 10 * len(used))))
    scored = family.score(family.potential(fit.predictor.centre), family.encode(padded(cells)))
    scores = scored.table[0, :, : cells.shape[1]]
    claims = np.exp(scores - scores.max(axis=0))
    first, second = np.array(list(combinations(used, 2))).T
    relevance = claims[first] + claims[second]
    gaps = (np.minimum(np.abs(scores[first] - scores[second]), 50) * relevance).sum(axis=1)
    gaps = np.fmin(gaps / relevance.sum(axis=1), np.inf)
    return [(gaps[p], (int(first[p]), int(second[p]))) for p in np.argsort(gaps)]
