"""`emvb.bracket`: bidirectional Monte Carlo (Grosse, Ghahramani and Adams, 2015).

Annealing from the prior gives an unbiased estimate of p(x), whose logarithm is on average too low.
The θ that generated the data is an exact posterior draw, so annealing back from it gives an
unbiased estimate of 1 / p(x), and a logarithm that is on average too high. Neither bound depends on
the moves mixing well; poor mixing only widens the bracket.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.coordinates import prior_draws
from emvb.bounds.marginal.replicates import Effort
from emvb.bounds.marginal.tempering import Stage, log_likelihoods, plan, rises
from emvb.errors import InputError
from emvb.fitting.options import Options
from emvb.frozen import plain
from emvb.inference.density import Density
from emvb.models import Model
from emvb.models.simulation import Simulation
from emvb.numerics import numerics
from emvb.priors.block import read_points
from emvb.problem import Problem
from emvb.tables import Grid, Tabulated

#: Chains are averaged on the scale of p(x) in small groups, which tames the odd very bad chain.
_GROUPS, _GROUP_SIZE = 128, 2
_MOST_SUBSTEPS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Bracket(Tabulated):
    """Stochastic bounds on the evidence of `simulation.data`, and their standard errors."""

    lower: float
    lower_se: float
    upper: float
    upper_se: float
    temperatures: int
    simulation: Simulation

    def to_dict(self) -> dict[str, Any]:
        names = "lower", "lower_se", "upper", "upper_se", "temperatures"
        return {name: plain(getattr(self, name)) for name in names}

    def grid(self) -> Grid:
        rows = [
            ("lower bound", f"{self.lower:.3f}", f"{self.lower_se:.3f}"),
            ("upper bound", f"{self.upper:.3f}", f"{self.upper_se:.3f}"),
        ]
        above = [f"{len(self.simulation.data):,} simulated rows; {self.temperatures} temperatures"]
        return Grid(("", "ln p(x)", "se"), rows, above)


def bracket(
    model: Model,
    n: int | Sequence[int],
    *,
    seed: int | None = 0,
    budget: float = 10.0,
    threads: int | None = None,
) -> Bracket:
    """Simulate data from the model's explicit prior, and bound their evidence from both sides.

    Args:
        n: The number of rows or, for an HMM, the lengths of several sequences.
        budget: The most seconds of one core to spend. More gives a narrower bracket.
    """
    if not isinstance(model, Model) or model.points:
        raise InputError("bracket needs a model in which every block is fixed or has a prior")
    rng = Options(seed=seed).rng()
    simulation = model.simulate(n, seed=int(rng.integers(2**63)))
    sequence = simulation.sequence if model.sequential else None
    problem = Problem.of(
        model, simulation.to_frame(), threads, columns=simulation.columns, sequence=sequence
    )
    if not problem.joint().free:
        raise InputError(
            "every block is fixed, so `evidence` is exact and there is nothing to bound"
        )
    with numerics():
        density, effort = problem.density(), Effort.of(1.0, budget, threads)
        if (planned := plan(density, effort.share(0.2), rng)) is None:
            raise InputError(
                "the bracket does not fit within the budget; raise `budget` or lower n"
            )
        stages, spent = planned
        chains = _GROUPS * _GROUP_SIZE
        affordable = (effort.work - spent) / (2 * sum(stage.work(chains) for stage in stages))
        stages = _refined(stages, int(np.clip(affordable, 1, _MOST_SUBSTEPS)))
        truth = density.locate(
            read_points(density.blocks, simulation.parameters, density.joint.derived)
        )
        lower, lower_se = _bound(_forward(density, stages, prior_draws(density, chains, rng), rng))
        upper, upper_se = _bound(_backward(density, stages, truth.repeat(chains, axis=0), rng))
    return Bracket(lower, lower_se, -upper, upper_se, len(stages), simulation)


def _refined(stages: list[Stage], substeps: int) -> list[Stage]:
    """Each rise in β cut into equal parts, all with the stage's moves."""
    return [
        replace(stage, beta=beta)
        for stage, rise in rises(stages)
        for beta in np.linspace(stage.beta - rise, stage.beta, substeps + 1)[1:]
    ]


def _forward(density: Density, stages: list[Stage], u: Array, rng: Rng) -> Array:
    """ln of each chain's estimate of p(x)."""
    logs = np.zeros(len(u))
    for stage, rise in rises(stages):
        logs += rise * log_likelihoods(density, u)
        u = stage.move(u, rng)
    return logs


def _backward(density: Density, stages: list[Stage], u: Array, rng: Rng) -> Array:
    """ln of each chain's estimate of 1 / p(x)."""
    logs = np.zeros(len(u))
    for stage, rise in reversed(rises(stages)):
        u = stage.move(u, rng)
        logs -= rise * log_likelihoods(density, u)
    return logs


def _bound(logs: Array) -> tuple[float, float]:
    groups = logsumexp(logs.reshape(_GROUPS, _GROUP_SIZE), axis=1) - np.log(_GROUP_SIZE)
    return float(groups.mean()), float(groups.std(ddof=1) / np.sqrt(_GROUPS))
