"""Which methods to run, and on how many rows to cross-validate them.

Costs are estimated from sizes and never timed, so one seed gives one result on any machine.
"""

from collections.abc import Sequence
from dataclasses import replace

from emvb.errors import InputError
from emvb.fitting import Options
from emvb.held_out import MOST_ROWS
from emvb.joint import Joint
from emvb.methods import METHODS, choose, family_of, objection, posed, restricted_families
from emvb.priors import Role
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, Q
from emvb.results import Fit

DEFAULT_METHODS = ("em", "vb", "advi", "fullrank-advi")
#: Estimated seconds allowed for one default method, and for one method's held-out folds.
FIT_SECONDS = 60.0
HELD_OUT_SECONDS = 30.0
ADVI_SECONDS = 12.0
REPLICATES = 100
_BOOTSTRAP_SECONDS = 8.0
#: A subsample for cross-validation keeps at least this many rows, and ten for each parameter.
_FEWEST_ROWS = 1000
#: The passes that a model's own moves add to a fit.
_MOVES = 1500
_STREAMED_CELLS = 2**22


def affordable(problem: Problem, options: Options) -> Problem:
    """The problem, on a sample of its rows if they are so many that they were streamed."""
    data = problem.data
    if data.glimpse is data:
        return problem
    rows = _STREAMED_CELLS // len(data.columns)
    sample = data.subsample(problem.model.layout.subsample, rows, options.rng())
    note = (
        f"every figure is for a random {len(sample):,} of the {len(data):,} rows, since comparing "
        "needs them in memory; `fit` streams them all"
    )
    return problem.with_data(
        replace(sample, notes=(*data.notes, *[note] * (len(sample) < len(data))))
    )


def seconds(problem: Problem, method: str) -> float:
    """Roughly how long a fit takes on one core, from its number of passes over the data."""
    chosen = METHODS[method]
    problem = posed(chosen, problem)
    joint = problem.joint(chosen.role or Role.MODE)
    passes = {
        "advi": 8_000 + 150 * joint.size,
        "fullrank-advi": 8_000 + 12 * joint.size**2,
        "nuts": 20_000,
    }.get(method, 200 if joint.has_labels else 60 * (1 + joint.restarts))
    passes += _MOVES * (type(joint).rivals is not Joint.rivals)
    q = Q(family_of(chosen, problem) or EXACT, draws=100 * (chosen.q == DRAWS))
    return 1e-9 * passes * joint.work(problem.condensed, q)


def default_methods(problem: Problem) -> list[str]:
    """With labels the exact E-step is as cheap as any, so the approximate ones teach nothing."""
    if problem.joint().has_labels:
        return list(DEFAULT_METHODS)
    unpenalised = ["least-squares"] * (problem.model.unpenalised() is not None)
    others = [f"vem:{family}" for family in restricted_families(problem)[1:]]
    return [*unpenalised, "em", "vem", *others, "mcem", *DEFAULT_METHODS[1:]]


def choose_methods(
    problem: Problem, wanted: str | Sequence[str] | None
) -> tuple[list[str], dict[str, str]]:
    """The methods to run, and the reason for each default that is not among them."""
    names = wanted.split(",") if isinstance(wanted, str) else wanted
    names = default_methods(problem) if names is None else [str(name).strip() for name in names]
    methods = list(dict.fromkeys(choose(name, problem.model).name for name in names))
    if not methods:
        raise InputError(f"name at least one method, such as {', '.join(DEFAULT_METHODS)}")
    if wanted is not None:
        return methods, {}
    reasons = {name: why for name in methods if (why := _against(problem, name))}
    return [name for name in methods if name not in reasons], reasons


def _against(problem: Problem, name: str) -> str | None:
    if reason := objection(METHODS[name], problem):
        return reason
    regardless = "a method that is named in `methods` runs regardless"
    if name == "mcem" and not _against(problem, "em"):
        return f"it would only add noise to the exact E-step; {regardless}"
    if name == "fullrank-advi" and problem.joint().redundant:
        return f"it would spend its budget on a ridge of equivalent rotations; {regardless}"
    if _is_optional(problem, name) and seconds(problem, name) > FIT_SECONDS:
        size = posed(METHODS[name], problem).joint().size
        rows = len(problem.data)
        return f"{size:,} parameters on {rows:,} rows would take minutes; {regardless}"
    return None


def _is_optional(problem: Problem, name: str) -> bool:
    """Whether a cheaper method would still give the model a fit of the same kind."""
    if METHODS[name].role is None or name == "mcem" or ":" in name:
        return True
    return name == "em" and not problem.route.linear and bool(restricted_families(problem))


def choose_held_out(
    problem: Problem, methods: list[str], folds: int
) -> tuple[list[str], int, dict[str, str]]:
    """The methods to cross-validate, the most rows to use, and why any method is not among them."""
    rows, reasons = min(len(problem.data), MOST_ROWS), {}
    fewest = min(rows, max(_FEWEST_ROWS, 10 * problem.joint().size))
    for name in methods:
        affordable = len(problem.condensed) * HELD_OUT_SECONDS / (folds * seconds(problem, name))
        if problem.model.only_method:
            reasons[name] = f"{problem.model.name} gives clusters, not a predictive density"
        elif name == "stock-advi":
            reasons[name] = "PyMC would have to compile and run it again for every fold"
        elif (METHODS[name].role and problem.joint().has_labels) or affordable >= len(
            problem.condensed
        ):
            continue
        elif affordable < fewest:
            reasons[name] = "refitting it for every fold would take minutes"
        else:
            rows = min(rows, int(affordable))
    return [name for name in methods if name not in reasons], rows, reasons


def bootstrap_replicates(em: Fit | None) -> int:
    """`REPLICATES`, which give a standard error to 7%, if they take only a few seconds; else 0."""
    if em is None or em.problem is None or not em.model.layout.splits:
        return 0
    each = (em.iterations + 5) * (3e5 + em.problem.sweep(Role.MAXIMUM).work)
    return REPLICATES if 1e-9 * REPLICATES * each < _BOOTSTRAP_SECONDS else 0
