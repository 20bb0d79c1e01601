"""What an E-step of the logistic mixed model leaves for the M-step and the gradient.

Slopes are those of the E-step's own bound. Curvatures come from the linear mixed model that fits
locally, with row weights n p (1 − p), and only set the length of a step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import outer
from emvb.models.logit.predictor import Inferred, System, Term, spread
from emvb.models.mixed.logistic.rows import Counts


def summarise(
    rows: Counts,
    frequencies: Array,
    origin: Array,
    roots: Sequence[Array],
    terms: Sequence[Term],
    q: Inferred,
    complete: Array | None = None,
) -> dict[str, Any]:
    """At β = `origin` and effects b = L u. Each array has a leading batch axis.

    Returns:
        pull, complete: Q as a quadratic in β: its gradient at 0, and minus its Hessian, which
            the caller gives if u follows β under q.
        observed: (p, p) the information on β that is left without u.
        counts, scatters: For each grouping, its groups and Σ E b bᵀ.
        excess: For each, Σ (E u uᵀ − I), which is twice the slope in S, where Var u = I + S.
        fisher: For each, Σ M ⊗ M, where M is the share of a group's effects that its rows reveal.
        coupling: For each, (p, q, q) the information that β and S share.
    """
    x, system = rows.x, System(terms, q.curvatures)
    if complete is None:
        complete = (x.T * (frequencies * q.precisions)[:, None]) @ x
    absorbed = system.absorb(x)
    left = (x - spread(terms, absorbed)).mT * frequencies
    own: dict[str, Any] = dict.fromkeys(("counts", "scatters", "excess", "fisher", "coupling"), ())
    for g, (term, moments) in enumerate(zip(terms, q.moments, strict=True)):
        copies, (batch, count, d, p) = rows.groups[g].copies, absorbed[g].shape
        each = moments.covariance - np.eye(d) + outer(moments.mean, moments.mean)
        excess = (copies @ each.reshape(batch, count, -1)).reshape(batch, d, d)
        shares = (np.eye(d) - system.inverses[g]).reshape(batch, count, -1)
        # More variance both spreads the effects' means and, where p is curved, moves E p.
        by_means = (moments.mean.mT * copies) @ absorbed[g].reshape(batch, count, -1)
        reach = term.to_rows(system.inverses[g])
        by_spread = left @ outer(reach, reach * q.skews[..., None] / 2).reshape(batch, -1, d * d)
        own["counts"] += (total := copies.sum(),)
        own["scatters"] += (roots[g] @ (excess + total * np.eye(d)) @ roots[g].mT,)
        own["excess"] += (excess,)
        own["fisher"] += (((shares.mT * copies) @ shares).reshape(batch, d, d, d, d),)
        own["coupling"] += (
            (by_means.reshape(batch, -1, p).mT + by_spread).reshape(batch, p, d, d),
        )
    pull = (frequencies * q.residuals) @ x + (complete @ origin[..., None])[..., 0]
    return own | {
        "pull": pull,
        "complete": complete,
        "observed": (left * q.curvatures[:, None]) @ x,
    }
