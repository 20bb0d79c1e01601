"""`diagnose` and `ladder`: a variational answer measured against the truth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emvb.arrays import Rng
from emvb.bounds import asymptotic, posteriors
from emvb.bounds.marginal import Evidence, estimate
from emvb.bounds.marginal.symmetry import log_relabellings
from emvb.bounds.posteriors import Approximation
from emvb.bounds.relabelling import is_listed
from emvb.bounds.rungs import (
    LOWER,
    Nats,
    Rung,
    Weights,
    lower_bounds,
    upper_estimates,
)
from emvb.bounds.trust import Trust, assess
from emvb.errors import InputError
from emvb.fitting import Options, solve
from emvb.frozen import plain
from emvb.inference.density import Density
from emvb.methods import EVIDENCE, METHODS, objection
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Role
from emvb.problem import Problem
from emvb.results import Fit
from emvb.tables import Grid, Tabulated, nats


@dataclass(frozen=True)
class Gap:
    """ln p(x) − ELBO as three divergences, none of them negative.

    Attributes:
        factorisation: E KL(q(z) ‖ p(z | x, θ)), for treating z and θ as independent.
        symmetry: KL(q(θ) ‖ q′(θ)), for sitting on one of the relabellings that q′ averages over.
        shape: KL(q′(θ) ‖ p(θ | x)), for q's form and for the modes that it misses.
        total: Their sum. It and `shape` are None without a reliable evidence.
        most_symmetry: ln of the number of relabellings, which `symmetry` cannot pass.
        symmetry_is_exact: False if relabellings were sampled. Then `symmetry` errs low, and
            `shape` high by as much.
    """

    factorisation: Nats
    symmetry: Nats
    shape: Nats | None
    total: Nats | None
    most_symmetry: float
    symmetry_is_exact: bool


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Tabulated):
    """The `ladder` of bounds for one q, its `gap` to the `evidence`, and its `trust`."""

    method: str
    target: str
    ladder: tuple[Rung, ...]
    gap: Gap
    pareto_k: float
    evidence: Evidence | None
    trust: Trust | None = None

    def __getitem__(self, name: str) -> Rung:
        """The first rung whose name starts so."""
        for rung in self.ladder:
            if rung.name.startswith(name):
                return rung
        raise KeyError(name)

    def to_dict(self) -> dict[str, Any]:
        names = ("method", "target", "ladder", "gap", "pareto_k", "evidence")
        record = plain({name: getattr(self, name) for name in names})
        if self.trust:
            words = {"trusted": self.trust.trusted, "verdict": self.trust.verdict}
            record["trust"] = plain(self.trust) | words
        return record

    @property
    def gap_in_words(self) -> str:
        gap = self.gap
        causes = {
            "factorising z and θ": gap.factorisation if gap.factorisation.value else None,
            "symmetry": gap.symmetry if gap.most_symmetry else None,
            "q's shape and missed modes": gap.shape,
        }
        parts = "; ".join(f"{part} from {cause}" for cause, part in causes.items() if part)
        if gap.total:
            return f"{self.method}'s ELBO is {gap.total} nats below {self.target}: {parts}."
        unknown = f"There is no reliable {self.target}, so {self.method}'s gap is not known."
        return f"{unknown} It includes {parts}." if parts else unknown

    def grid(self) -> Grid:
        rows = [(rung.name, rung.kind, nats(rung.value, rung.se, 3)) for rung in self.ladder]
        if truth := self.evidence:
            kind = truth.method if truth.reliable else f"{truth.method}, not reliable"
            rows.append(("evidence", kind, nats(truth.log_evidence, truth.log_evidence_se, 3)))
        last = self.trust.verdict if self.trust else f"Pareto k is {self.pareto_k:.2f}."
        return Grid(("", "kind", self.target), rows, left=2, below=[self.gap_in_words, last])


def diagnose(
    fit: Fit, *, evidence: Evidence | bool = True, nuts: Fit | bool = False, seed: int | None = 0
) -> Diagnosis:
    """Measure a `vb` or ADVI fit: its bounds, why its ELBO falls short, and its intervals.

    Args:
        evidence: Whether to compute the evidence, or one of the same model and data.
        nuts: Whether to check the standard deviations against NUTS, or a NUTS fit to use.
    """
    if not isinstance(fit, Fit) or fit.elbo is None or fit.posterior_sd is None or not fit.usable:
        raise InputError("diagnose needs a usable variational fit: vb, advi or fullrank-advi")
    problem, options = fit.conditional_problem, Options(seed=seed)
    if evidence is True:
        evidence = evidence_for(fit, seed=seed, sensitivity=False)
    if nuts is True:
        nuts = solve(problem, "nuts", options)
    models = fit.model, problem.model
    if nuts and (nuts.method != "nuts" or nuts.n != fit.n or nuts.model not in models):
        raise InputError("`nuts` must be a NUTS fit of the same model and data")
    with numerics():
        extra = asymptotic.approximations(problem, seed)
        return measure(fit, evidence or None, nuts or None, extra, options.rng())


def evidence_for(fit: Fit, **options: Any) -> Evidence:
    """What the fit's ELBO bounds: the evidence, given any blocks that it keeps as points."""
    bound = (fit.elbo or 0.0) - 4 * (fit.elbo_se or 0.0)
    found = estimate(fit.conditional_problem, lower_bound=bound, **options)
    subject = fit.problem.fingerprint if fit.problem else ()
    return replace(found, target=str(fit.objective.target), subject=subject)


def measure(
    fit: Fit, evidence: Evidence | None, nuts: Fit | None, extra: Sequence[Rung], rng: Rng
) -> Diagnosis:
    """`diagnose`, given the parts that several fits can share."""
    target = str(fit.objective.target)
    _require_own(evidence, fit.problem, target)
    elbo = Nats(fit.elbo or 0.0, fit.elbo_se or 0.0)
    density, factorised = fit.conditional_problem.density(), fit.q is None
    q = posteriors.of_fit(fit)
    found = _climb(fit.method, target, q, density, elbo, factorised, evidence, extra, rng)
    return replace(found, trust=assess(fit, found.pareto_k, found.gap.shape, nuts, rng))


def ladder(
    model: Model | Spec,
    data: Any,
    q: Any,
    *,
    evidence: Evidence | bool = True,
    seed: int | None = 0,
    threads: int | None = None,
    **roles: Any,
) -> Diagnosis:
    """Score a q(θ) of your own, with z summed out.

    `q.sample(count, rng)` returns a dict shaped like `Fit.parameters`, with a leading axis of
    draws. `q.log_density(draws)` returns the normalised density of each, in the prior's own
    coordinates: all weights but the last, and the distinct entries of each covariance.
    """
    if not all(callable(getattr(q, name, None)) for name in ("sample", "log_density")):
        raise InputError("q needs the methods sample(count, rng) and log_density(draws)")
    problem = Problem.of(model, data, threads, **roles)
    if points := problem.joint().named(Role.MAXIMUM):
        raise InputError(f"q cannot cover point blocks: fix {', '.join(points)}, or make it random")
    if reason := objection(METHODS["advi"], problem):
        raise InputError(reason)
    if evidence is True:
        evidence = estimate(problem, seed=seed, sensitivity=False)
    _require_own(truth := evidence or None, problem, EVIDENCE)
    with numerics():
        density, extra = problem.density(), asymptotic.approximations(problem, seed)
        own, rng = posteriors.Supplied(density, q), Options(seed=seed).rng()
        return _climb("q", EVIDENCE, own, density, None, False, truth, extra, rng)


def _require_own(evidence: Evidence | None, problem: Problem | None, target: str) -> None:
    if not (evidence and problem):
        return
    if (evidence.target, evidence.subject) != (target, problem.fingerprint):
        raise InputError(f"the evidence must be {target} for the same model, prior and data")


def _climb(
    method: str,
    target: str,
    q: Approximation,
    density: Density,
    elbo: Nats | None,
    factorised: bool,
    evidence: Evidence | None,
    extra: Sequence[Rung],
    rng: Rng,
) -> Diagnosis:
    """The ladder and the gap. Unless q is `factorised` over z, its ELBO has z summed out."""
    weights, classes = Weights.draw(q, density, rng), density.joint.classes
    summed = Nats.mean(weights.plain) if factorised or elbo is None else elbo
    elbo = elbo or summed
    symmetry = Nats.mean(np.nan_to_num(weights.symmetric - weights.plain))
    factorisation = summed - elbo if factorised else Nats(0.0, 0.0)

    elbos = {"ELBO": elbo, "ELBO with symmetry": elbo + symmetry}
    if factorised:
        elbos["z summed out"] = summed
        elbos["z summed out, with symmetry"] = Nats.mean(weights.symmetric)
    *_, tightest = elbos.values()
    rungs = [*(value.rung(name, LOWER) for name, value in elbos.items()), *lower_bounds(weights)]

    total = shape = None
    if evidence and evidence.reliable:
        truth = Nats(evidence.log_evidence, evidence.log_evidence_se)
        if beaten := [rung.name for rung in rungs if _exceeds(rung, truth)]:
            note = f"the estimate is below a lower bound ({beaten[0]}, from {method})"
            evidence = replace(evidence, reliable=False, notes=(note, *evidence.notes))
        else:
            total, shape = truth - elbo, truth - tightest
    draws = evidence.draws if evidence and evidence.reliable else None
    if draws and (draws.coordinates.shape[1] != density.size or density.joint.log_copies):
        draws = None
    rungs += [*upper_estimates(q, density, weights, draws, rng), *extra]
    most = log_relabellings(classes) + density.joint.log_copies * (not density.joint.redundant)
    gap = Gap(factorisation, symmetry, shape, total, most, is_listed(classes))
    return Diagnosis(method, target, tuple(rungs), gap, weights.pareto_k, evidence)


def _exceeds(rung: Rung, truth: Nats) -> bool:
    slack = 4 * math.hypot(rung.se, truth.se) + 0.01 + 1e-10 * abs(truth.value)
    return rung.value > truth.value + slack
