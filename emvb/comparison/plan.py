"""Which methods to run, and on how many rows to cross-validate them.

Costs are estimated from sizes and never timed, so one seed gives one result on any machine.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from emvb.errors import InputError
from emvb.fitting import Options
from emvb.held_out import MOST_ROWS
from emvb.inference.loop import MAX_ITER
from emvb.joint import Joint
from emvb.methods import METHODS, choose, family_of, objection, posed
from emvb.priors import Role
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, Q
from emvb.results import Fit

DEFAULT_METHODS = ("em", "vb", "advi", "fullrank-advi")
#: The default `budget`: seconds of one core for each optional method, and for the evidence.
BUDGET = 15.0
#: Estimates are rough, so work is skipped only if it is put at more than this many budgets.
_SLACK = 2
REPLICATES = 100
_BOOTSTRAP_SECONDS = 8.0
#: A subsample for cross-validation keeps at least this many rows, and ten for each parameter.
_FEWEST_ROWS = 1000
#: The passes that a model's own moves add to a fit.
_MOVES = 1500
#: Nanoseconds for each coordinate of a draw of θ, whatever the rows.
_COORDINATE_WORK = 300
_STREAMED_CELLS = 2**22
_ANYWAY = "name it in `methods` to run it anyway"


def affordable(problem: Problem, options: Options) -> Problem:
    """The problem, on a sample of its rows if they are so many that they were streamed."""
    data = problem.data
    if not data.streamed:
        return problem
    rows = _STREAMED_CELLS // len(data.columns)
    sample = data.subsample(problem.model.layout.subsample, rows, options.rng())
    note = (
        f"every figure is for a random {len(sample):,} of the {len(data):,} rows, since comparing "
        "needs them in memory; `fit` streams them all"
    )
    notes = (*data.notes, note) if len(sample) < len(data) else data.notes
    return problem.with_data(replace(sample, notes=notes))


def seconds(problem: Problem, name: str) -> float:
    """Roughly how long a fit takes on one core, from its number of passes over the data."""
    method = METHODS[name]
    problem = posed(method, problem)
    joint = problem.joint(method.role)
    passes = {
        "advi": 8_000 + 150 * joint.size,
        "fullrank-advi": 8_000 + 12 * joint.size**2,
        "nuts": 20_000,
    }.get(name, 200 if joint.has_labels else 60 * (1 + joint.restarts))
    passes += _MOVES * (type(joint).rivals is not Joint.rivals)
    q = Q(family_of(method, problem) or EXACT, draws=100 * (method.q == DRAWS))
    mapping = _COORDINATE_WORK * joint.size if method.on_pymc else 0
    return 1e-9 * passes * (joint.work(problem.condensed, q) + mapping)


def default_methods(problem: Problem) -> list[str]:
    """With labels the exact E-step is as cheap as any, so the approximate ones teach nothing."""
    if problem.joint().has_labels:
        return list(DEFAULT_METHODS)
    unpenalised = ["least-squares"] * (problem.model.unpenalised() is not None)
    others = problem.joint(Role.MAXIMUM).restricted[1:]
    approximate = ["vem", *(f"vem:{family}" for family in others), "mcem"]
    offered = [name for name in approximate if family_of(METHODS[name], problem)]
    return [*unpenalised, "em", *offered, *DEFAULT_METHODS[1:]]


def choose_methods(
    problem: Problem, wanted: str | Sequence[str] | None, budget: float = BUDGET
) -> tuple[list[str], dict[str, str]]:
    """The methods to run, and the reason for each default that is not among them."""
    names = default_methods(problem) if wanted is None else wanted
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = str(names).split(",")
    methods = list(dict.fromkeys(choose(str(name).strip(), problem.model).name for name in names))
    if not methods:
        raise InputError(f"name at least one method, such as {', '.join(DEFAULT_METHODS)}")
    if wanted is not None:
        return methods, {}
    reasons = {name: why for name in methods if (why := _against(problem, name, budget))}
    return [name for name in methods if name not in reasons], reasons


def _against(problem: Problem, name: str, budget: float) -> str | None:
    if reason := objection(METHODS[name], problem):
        return reason.partition("; use ")[0]  # The alternatives are being run already.
    if name == "mcem" and not _against(problem, "em", budget):
        reason = "it would only add noise to the exact E-step"
    elif name == "fullrank-advi" and problem.joint().redundant:
        reason = "it would spend its budget on a ridge of equivalent rotations"
    elif (needed := seconds(problem, name)) > _SLACK * budget * _budgets(problem, name):
        reason = f"it would take {_roughly(needed)}"
    return reason and f"{reason}; {_ANYWAY}"


def _budgets(problem: Problem, name: str) -> float:
    """How many a method may take: any number, unless a cheaper one gives a fit of its kind."""
    if METHODS[name].on_pymc or name == "mcem" or ":" in name:
        return 1
    has_stand_in = name == "em" and problem.joint(Role.MAXIMUM).restricted
    replaceable = has_stand_in and not problem.route.linear
    # Exact EM is what the approximations are measured against, so it is worth a longer wait.
    return 2 if replaceable else math.inf


def _roughly(duration: float) -> str:
    units = [("hours", 3600), ("minutes", 60), ("seconds", 1)]
    unit, length = next((each for each in units if duration >= 2 * each[1]), units[-1])
    return f"roughly {float(f'{duration / length:.1g}'):,.10g} {unit}"


def ran_out(fit: Fit, options: Options) -> bool:
    """Whether the fit was stopped by its `budget`."""
    budgeted = fit.method in ("advi", "fullrank-advi", "mcem") and options.max_iter is None
    return budgeted and fit.status == MAX_ITER


def pointless(name: str, fits: Mapping[str, Fit], options: Options) -> str | None:
    """Why a default method is not worth starting, given the fits so far."""
    if name == "fullrank-advi" and "advi" in fits and ran_out(fits["advi"], options):
        return f"even advi, which has less to fit, ran out of its budget; {_ANYWAY}"
    return None


def choose_held_out(
    problem: Problem, methods: list[str], folds: int, budget: float = BUDGET
) -> tuple[list[str], int, dict[str, str]]:
    """The methods to cross-validate, the most rows to use, and why any method is not among them."""
    rows, reasons = min(len(problem.data), MOST_ROWS), {}
    fewest = min(rows, max(_FEWEST_ROWS, 10 * problem.joint().size))
    for name in methods:
        needed = folds * seconds(problem, name)
        share = _SLACK * budget / needed
        if problem.model.only_method:
            reasons[name] = f"{problem.model.name} gives clusters, not a predictive density"
        elif name == "stock-advi":
            reasons[name] = "PyMC would have to compile and run it again for every fold"
        elif share >= 1 or (not METHODS[name].on_pymc and problem.joint().has_labels):
            continue
        elif (affordable := int(share * len(problem.condensed))) < fewest:
            reasons[name] = f"{folds} refits would take {_roughly(needed)}; raise `budget`"
        else:
            rows = min(rows, affordable)
    return [name for name in methods if name not in reasons], rows, reasons


def bootstrap_replicates(em: Fit | None) -> int:
    """`REPLICATES`, which give a standard error to 7%, if they take only a few seconds; else 0."""
    if em is None or em.problem is None or not em.model.layout.splits:
        return 0
    each = (em.iterations + 5) * (3e5 + em.problem.sweep(Role.MAXIMUM).work)
    return REPLICATES if 1e-9 * REPLICATES * each < _BOOTSTRAP_SECONDS else 0
