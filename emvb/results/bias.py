"""What an approximate E-step costs, measured where the exact one is still affordable."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from emvb.arrays import Parameters
from emvb.inference.em import Ascent
from emvb.inference.information import information
from emvb.inference.loop import Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.relabel import Matcher
from emvb.inference.search import climb, search
from emvb.priors import Beliefs, Role
from emvb.priors.block import off_the_edge, permuted
from emvb.problem import Problem

if TYPE_CHECKING:
    from emvb.results.record import Record

#: Exact EM is taken to need this many E-steps from one start.
PASSES = 100


@dataclass(frozen=True, eq=False)
class Bias:
    """A fit by `vem` or `mcem`, against exact EM.

    Attributes:
        kl: KL(q(z) ‖ p(z | x; θ)) at the fit's own θ, which is ln p(x; θ) − F. Draws have none.
        shortfall: How far ln p(x; θ) at that θ is below its maximum.
        exact: The estimates at the maximum, with components matched.
        difference: The fit's estimates minus those.
        standard_errors: Those of the exact estimates, if they are cheap.
    """

    kl: float | None
    shortfall: float
    exact: Parameters
    difference: Parameters
    standard_errors: Parameters


def exact_maximum(problem: Problem, near: Beliefs, seed: int | None) -> Optimum:
    """The better of EM's own search and a climb from `near`, which a bound may have led astray."""
    ascent, stopping = Ascent(problem.sweep(Role.MAXIMUM)), Stopping(10 * PASSES, 1e-6)
    found = [
        climb(ascent, off_the_edge(ascent.sweep.joint.blocks, near), stopping),
        search(ascent, stopping, None, np.random.default_rng(seed)),
    ]
    return max(found, key=lambda optimum: (not optimum.reason, optimum.value))


def against(fit: "Record", problem: Problem, maximum: Beliefs, work: float) -> Bias:
    """Standard errors are left out if they would take more than `work` nanoseconds."""
    density, joint, own = problem.density(Role.MAXIMUM), fit.joint, fit.log_likelihood or 0.0
    maximum = joint.nearest(maximum, fit.beliefs)
    maximum = permuted(joint.blocks, maximum, Matcher(density.sweep, fit.beliefs).orders(maximum))
    exact = {name: value[0, ...] for name, value in joint.report(maximum).items()}
    cheap = 0 < 2 * joint.size * (density.sweep.work + joint.size**2) <= work
    return Bias(
        kl=None if fit.elbo is None else own - fit.elbo,
        shortfall=float(density.sweep.log_likelihood(maximum)[0]) - own,
        exact=exact,
        difference={n: np.asarray(fit.parameters[n] - value) for n, value in exact.items()},
        standard_errors=information(density, maximum).standard_errors if cheap else {},
    )
