"""The evidence for a comparison, and each variational fit measured against it."""

from collections.abc import Mapping
from typing import NamedTuple

from emvb.bounds.asymptotic import approximations
from emvb.bounds.diagnosis import Diagnosis, evidence_for, measure
from emvb.bounds.marginal import Evidence, estimate
from emvb.errors import InputError, describe
from emvb.fitting import Options
from emvb.methods import EVIDENCE, METHODS
from emvb.numerics import numerics
from emvb.problem import Problem
from emvb.progress import steps
from emvb.results import Fit
from emvb.results.bias import Bias, against

#: Nanoseconds for the standard errors against which a bias is judged.
_ERRORS_WORK = 5e9
#: A ladder takes some 500 passes over the data, so it is left out if one takes longer than this.
_SLOWEST_PASS = 2e7


class Truth(NamedTuple):
    evidence: Evidence | None
    diagnoses: dict[str, Diagnosis]
    notes: list[str]


@numerics()
def measure_all(
    problem: Problem, fits: Mapping[str, Fit], options: Options, progress: bool
) -> Truth:
    """Fits that keep different blocks as points have different targets, and an evidence each."""
    if problem.model.only_method:
        return Truth(None, {}, [])
    usable = {name: fit for name, fit in fits.items() if fit.usable}
    groups: dict[str, list[Fit]] = {}
    for fit in usable.values():
        if fit.elbo is not None and METHODS[fit.method].is_bayesian and fit.joint.size:
            groups.setdefault(str(fit.objective.target), []).append(fit)
    found, diagnoses, notes = dict[str, Evidence](), dict[str, Diagnosis](), list[str]()
    for target in steps(list(groups) or [EVIDENCE], "Evidence", progress, str):
        try:
            group = groups.get(target, [])
            found[target], own = _measure(problem, group, usable, options)
            diagnoses |= own
            notes += dict.fromkeys(_why_no_ladder(fit) for fit in group if fit.method not in own)
        except InputError as error:
            notes.append(str(error))
        except Exception as error:  # The fits are worth reporting without it.
            notes.append(f"there is no estimate of {target}: {describe(error)}")
    whole = found.get(EVIDENCE) or next(iter(found.values()), None)
    return Truth(whole, {name: diagnoses[name] for name in fits if name in diagnoses}, notes)


def _has_ladder(fit: Fit) -> bool:
    problem = fit.conditional_problem
    return problem.summable and problem.density().work <= _SLOWEST_PASS


def _why_no_ladder(fit: Fit) -> str:
    if fit.conditional_problem.summable:
        return "the ladder of bounds would take minutes; emvb.diagnose gives it"
    return f"{fit.method} has no ladder of bounds, which needs z summed out"


@numerics()
def biases(problem: Problem, fits: Mapping[str, Fit]) -> dict[str, Bias]:
    """Each approximate E-step against exact EM, whose fit is used if it is among them."""
    em, found = fits.get("em"), dict[str, Bias]()
    for name, fit in fits.items():
        if fit.usable and METHODS[name].approximates_e_step:
            if (bias := fit.bias) is None and em and em.usable:
                bias = against(fit, problem, em.beliefs, _ERRORS_WORK)
            found |= {name: bias} if bias else {}
    return found


def _measure(
    problem: Problem, group: list[Fit], usable: Mapping[str, Fit], options: Options
) -> tuple[Evidence, dict[str, Diagnosis]]:
    if not group:
        return estimate(problem, seed=options.seed, budget=options.budget), {}
    best = max(group, key=lambda fit: fit.elbo or 0.0)
    evidence = evidence_for(best, seed=options.seed, budget=options.budget)
    group = [fit for fit in group if _has_ladder(fit)]
    if not group:
        return evidence, {}
    held, nuts = best.conditional_problem, usable.get("nuts")
    em = usable.get("em") if held.model == problem.model else None
    extra = approximations(held, options.seed, em)

    def measured(truth: Evidence) -> dict[str, Diagnosis]:
        return {fit.method: measure(fit, truth, nuts, extra, options.rng()) for fit in group}

    diagnoses = measured(evidence)
    # If one fit's bound shows the estimate to be too low, it is too low for them all.
    for each in diagnoses.values():
        if evidence.reliable and each.evidence and not each.evidence.reliable:
            return each.evidence, measured(each.evidence)
    return evidence, diagnoses
