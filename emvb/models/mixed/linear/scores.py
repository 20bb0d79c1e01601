"""Log densities of rows under a linear mixed model."""

import numpy as np
from scipy.special import logsumexp

from emvb.arrays import Array
from emvb.data.design import Matrices
from emvb.models.mixed.layout import Crossing
from emvb.models.mixed.linear.posterior import Posterior
from emvb.protocols import Fitted

#: The nanoseconds to spend on draws of θ. If they allow too few, θ is held at its centre.
_WORK, _FEWEST, _MOST = 5e8, 20, 500


def row_scores(found: Posterior, rows: Matrices, constant: Array) -> Array:
    """(batch, rows) ln p(y | b) + ln p(b) − ln p(b | y) at the mean of b, shared among the rows."""
    residuals, shares = rows.y - rows.offset + found.last[:, :-1] @ rows.x.T, 0.0
    for g, (mean, _) in enumerate(found.moments):
        codes = found.reduced.groups[g].codes
        residuals -= np.vecdot((mean @ found.roots[g].mT)[:, codes], rows.z[g])
        shares += ((np.vecdot(mean, mean) + found.log_dets[g]) / np.bincount(codes))[:, codes]
    return (
        -(rows.repeats * (constant[:, None] + found.precision[:, None] * residuals**2) + shares) / 2
    )


def given_training(fitted: Fitted, held: Crossing, work: float) -> Array:
    """(rows,) shares of ln p(held-out rows | training rows), where an E-step takes `work`.

    The two share effects, so the marginal likelihood would reward a fit for having learned those.
    """
    count = min(int(_WORK / work), _MOST)
    draws = fitted.draws(count, np.random.default_rng(0)) if count >= _FEWEST else fitted.centre
    whole, train = (
        np.sum([local.bound for _, local in fitted.infer(rows, draws)], axis=0)
        for rows in (held.whole, held.train)
    )
    [(_, local)] = fitted.infer(held.whole, fitted.centre)
    shares = local.normalisers()[0, : len(held)]
    return shares + (logsumexp(whole - train, b=1 / len(whole)) - shares.sum()) / len(held)
