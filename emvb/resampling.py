"""`bootstrap`: standard errors and intervals from refits, which need no large-sample theory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import EmvbWarning, InputError, require_count
from emvb.fitting import Options
from emvb.fitting.own_loop import stopping_for
from emvb.frozen import plain
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED
from emvb.inference.relabel import Matcher
from emvb.inference.search import climb
from emvb.inference.sweep import Sweep
from emvb.methods import METHODS
from emvb.numerics import numerics
from emvb.priors import Point
from emvb.priors.block import off_the_edge, permuted
from emvb.progress import steps
from emvb.protocols import DRAWS, EXACT, Q
from emvb.results import Fit
from emvb.results.display import Place, is_learned, places
from emvb.tables import Grid, Tabulated, number

#: With fewer sequences than this, there are too few to resample, and they are simulated instead.
_ENOUGH_SEQUENCES = 20


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Tabulated):
    """What `bootstrap` returns.

    Attributes:
        draws: Each block's estimate in each sound replicate, with components matched to the fit's.
        failures: How many replicates were degenerate or did not converge, and so are left out.
        parametric: Whether the data were simulated from the fit, rather than resampled.
    """

    fit: Fit
    draws: Parameters
    failures: int
    parametric: bool

    @property
    def standard_errors(self) -> Parameters:
        return {name: values.std(axis=0, ddof=1) for name, values in self.draws.items()}

    def intervals(self, level: float = 0.95) -> Parameters:
        """Percentile intervals: each block with a leading axis for the two ends."""
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, not {level!r}")
        ends = [(1 - level) / 2, (1 + level) / 2]
        return {name: np.quantile(values, ends, axis=0) for name, values in self.draws.items()}

    @property
    def replicates(self) -> int:
        return len(next(iter(self.draws.values())))

    def to_dict(self) -> dict[str, Any]:
        names = ("replicates", "failures", "parametric", "standard_errors")
        record = {name: getattr(self, name) for name in names}
        return plain(record | {"intervals": self.intervals()})

    def grid(self) -> Grid:
        errors, ends, rows = self.standard_errors, self.intervals(), []
        for name, block, at in places(self.fit.joint):
            if block in errors and is_learned(self.fit.joint, Place(name, block, at)):
                values = self.fit.parameters[block][at], *(end[at] for end in ends[block])
                estimate, low, high = (number(value, errors[block][at]) for value in values)
                rows.append((name, estimate, number(errors[block][at]), low, high))
        kind = "simulated" if self.parametric else "resampled"
        above = [f"Bootstrap: {self.replicates:,} {kind} data sets, and {self.failures:,} left out"]
        return Grid(("parameter", "estimate", "standard error", "2.5%", "97.5%"), rows, above)


def bootstrap(
    fit: Fit,
    replicates: int = 200,
    *,
    parametric: bool | None = None,
    seed: int | None = 0,
    progress: bool = False,
) -> Bootstrap:
    """Refit an `em`, `map`, `hard-em` or `vem` fit to new versions of its data, starting from it.

    Args:
        parametric: Whether to simulate from the fit, keeping the pattern of missing cells, or to
            resample the rows (for an HMM, whole sequences). By default it resamples, unless there
            are fewer than 20 sequences.
    """
    is_point = isinstance(fit, Fit) and not METHODS[fit.method].is_bayesian
    if not (is_point and fit.usable and fit.q_family != DRAWS):
        raise InputError("bootstrap needs a usable fit by em, map or hard-em, or by vem")
    if not fit.model.layout.splits:
        raise InputError("the data are part of the model, so they cannot be resampled")
    replicates = require_count("replicates", replicates, least=2)
    options = Options(seed=seed, tol=1e-5)
    problem, joint, rng = fit.conditional_problem, fit.joint, options.rng()
    data, q = problem.data, Q(fit.q_family or EXACT)
    edges = joint.layout.edges(data)
    copies = data.frequencies()[edges[:-1]]
    if (copies % 1).any():
        raise InputError("bootstrap needs whole-number weights, which count repeated observations")
    if parametric is None:
        parametric = fit.model.sequential and bool(copies.sum() < _ENOUGH_SEQUENCES)
    if not parametric and copies.sum() < 2:
        raise InputError("one sequence cannot be resampled; use parametric=True")
    renew = _simulator(fit, data, edges, copies) if parametric else _resampler(data, edges, copies)

    stopping = stopping_for(problem, METHODS[fit.method], options)
    found, start = [], off_the_edge(joint.blocks, fit.beliefs)
    with numerics():
        matcher = Matcher(Sweep(joint, problem.condensed, problem.threads), fit.beliefs)
        for _ in steps(range(replicates), "Bootstrap", progress):
            sweep = Sweep(joint, problem.with_data(renew(rng)).condensed, problem.threads)
            best = climb(Ascent(sweep, q), start, stopping)
            if best.status == CONVERGED:
                matched = permuted(joint.blocks, best.beliefs, matcher.orders(best.beliefs))
                found.append(joint.nearest(matched, fit.beliefs))
    if len(found) < 2:
        raise InputError("almost every replicate was degenerate; try a smaller k, or map")
    if failures := replicates - len(found):
        message = f"{failures} of {replicates} replicates were degenerate or did not converge"
        warnings.warn(f"{message}, so the errors may be too small", EmvbWarning, stacklevel=2)
    # The fit goes first, since a model may align the members of a batch with the first.
    every = [fit.beliefs, *found]
    points = {n: Point(np.concatenate([each[n].mean for each in every])) for n in joint.blocks}
    draws = {name: values[1:] for name, values in joint.report(points).items()}
    return Bootstrap(fit, draws, failures, parametric)


def _resampler(data: Data, edges: Array, copies: Array) -> Callable[[Rng], Data]:
    """A unit that is drawn several times just weighs more, so no row is copied."""

    def resample(rng: Rng) -> Data:
        drawn = rng.multinomial(int(copies.sum()), copies / copies.sum())
        return replace(data, weights=np.repeat(drawn, np.diff(edges)).astype(float))

    return resample


def _simulator(fit: Fit, data: Data, edges: Array, copies: Array) -> Callable[[Rng], Data]:
    units = np.repeat(np.arange(len(copies)), copies.astype(int))
    lengths = np.diff(edges)[units]
    shifts = edges[units] - (np.cumsum(lengths) - lengths)
    rows = np.arange(lengths.sum()) + shifts.repeat(lengths)
    template = data.unweighted().take(rows, None if fit.model.layout.unit == "row" else lengths)

    def simulate(rng: Rng) -> Data:
        labels, values = fit.joint.sample(fit.beliefs, lengths, rng, template.values)
        known = None if template.labels is None else np.where(template.labels < 0, -1, labels)
        values = np.where(np.isnan(template.values), np.nan, values)
        return replace(template, values=values, labels=known)

    return simulate
