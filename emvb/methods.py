"""The methods, each a choice of q(z) and of what θ becomes, and which models they suit."""

from dataclasses import dataclass, replace
from typing import Any

from emvb.data.columns import suggestion
from emvb.errors import InputError
from emvb.models import Model
from emvb.priors import Role
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, MODE

LIKELIHOOD = "ln p(x; theta)"
JOINT = "ln p(x; theta) + ln p(theta)"
EVIDENCE = "ln p(x)"
EXPECTED = "Q(theta, theta)"
UNPENALISED = "ln p(x; coefficients, theta)"

#: The most free parameters for a method on the PyMC model, whose cost grows as their cube.
MOST_COORDINATES = 1000

#: What a method's q(z) is, until a model says which family that means.
RESTRICTED, BEST = "restricted", "best"


@dataclass(frozen=True)
class Method:
    """
    Attributes:
        role: What the random blocks of θ become. On the PyMC model they are points under the prior.
        target, kind: What its objective is about, and how it relates to that.
        q: Its family of q(z).
        on_pymc: Whether it works on the PyMC model's density, and not in emvb's own loop.
    """

    name: str
    summary: str
    role: Role
    target: str | None
    kind: str | None
    q: str = EXACT
    on_pymc: bool = False

    @property
    def is_bayesian(self) -> bool:
        return self.on_pymc or self.role is Role.POSTERIOR

    @property
    def approximates_e_step(self) -> bool:
        """Whether it stands in for EM where p(z | x; θ) is out of reach."""
        return self.role is Role.MAXIMUM and self.q not in (EXACT, MODE)


class _Methods(dict[str, Method]):
    def __missing__(self, name: str) -> Method:
        """`vem:FAMILY` and `vb:FAMILY` name their family of q(z)."""
        base, _, family = name.partition(":")
        if not family or base not in ("vem", "vb"):
            raise KeyError(name)
        return replace(self[base], name=name, q=family)


_BOUND, _POINT = "lower bound", Role.MAXIMUM
_ADVI = Role.MODE, EVIDENCE, _BOUND
METHODS = _Methods(
    (method.name, method)
    for method in (
        Method("em", "maximum likelihood by EM", _POINT, LIKELIHOOD, "exact"),
        Method("map", "the posterior mode by EM", Role.MODE, JOINT, "exact"),
        Method("hard-em", "EM with one label a row", _POINT, LIKELIHOOD, _BOUND, MODE),
        Method("least-squares", "regression with no prior", _POINT, UNPENALISED, "exact"),
        Method("mcem", "Monte Carlo EM", _POINT, EXPECTED, "estimate", DRAWS),
        Method("vem", "variational EM", _POINT, LIKELIHOOD, _BOUND, RESTRICTED),
        Method("vb", "closed-form variational Bayes", Role.POSTERIOR, EVIDENCE, _BOUND, BEST),
        Method("advi", "mean-field ADVI", *_ADVI, on_pymc=True),
        Method("fullrank-advi", "full-rank ADVI", *_ADVI, on_pymc=True),
        Method("stock-advi", "pm.fit with PyMC's defaults", *_ADVI, on_pymc=True),
        Method("nuts", "the reference posterior by NUTS", Role.MODE, None, None, on_pymc=True),
    )
)


def choose(name: Any, model: Model) -> Method:
    """The method of that name. For a model that is a special case of EM, "em" means that case."""
    try:
        return METHODS[model.only_method if model.only_method and name == "em" else str(name)]
    except KeyError:
        hint = suggestion(str(name), list(METHODS))
        raise InputError(f"there is no method {name!r}{hint}") from None


def posed(method: Method, problem: Problem) -> Problem:
    """The problem as the method sees it."""
    if method.target == UNPENALISED and (model := problem.model.unpenalised()):
        return problem.with_model(model)
    return problem.for_sampling if method.on_pymc else problem


def family_of(method: Method, problem: Problem) -> str | None:
    """The family of q(z) that the method takes, if the model offers it at an affordable cost."""
    joint = problem.joint(method.role)
    offered = [f for f in joint.families if f != EXACT or problem.summable]
    if method.q == RESTRICTED:
        offered = joint.restricted
    elif method.q == BEST:
        offered = [name for name in offered if name not in (MODE, DRAWS)]
    elif ":" in method.name and method.q in (MODE, DRAWS):
        return None
    else:
        offered = [name for name in offered if name == method.q]
    return next(iter(offered), None)


def objection(method: Method, problem: Problem) -> str | None:
    """Why the method cannot fit this model, and what can; or None if it can."""
    reason = _obstacle(method, problem)
    if reason is None or "; use " in reason:
        return reason
    usual = ("em", "vem", "mcem", "vb", "advi", "nuts")
    working = [name for name in usual if not _obstacle(METHODS[name], problem)]
    return f"{reason}; use {', '.join(working)}" if working else reason


def _obstacle(method: Method, problem: Problem) -> str | None:
    model = problem.model
    if model.only_method not in (None, method.name):
        return (
            f"{model.name} is {model.only_method} by definition; use a Gaussian mixture with "
            f"covariance 'spherical' for {method.name}"
        )
    if method.target == UNPENALISED and model.unpenalised() is None:
        return f"{method.name} is for regression"
    problem = posed(method, problem)
    joint = problem.joint(method.role)
    if family_of(method, problem) is None:
        return _no_such_step(method, problem)
    if method.target == JOINT:
        for name in joint.named(Role.MODE):
            if not getattr(joint.blocks[name].prior, "has_mode", True):
                return (
                    f"the prior density of {name} is infinite at 0 (a concentration or shape "
                    "below 1), so there is no posterior mode; use vb, which handles sparse priors"
                )
    if method.role is Role.POSTERIOR:
        points = [name for name in joint.named(Role.MAXIMUM) if name not in model.points]
        if points and not joint.has_vb:
            return (
                f"closed-form VB needs a conjugate prior, and there is none for {', '.join(points)}"
                "; use advi or nuts for a posterior, or em or map for a point"
            )
    if method.on_pymc:
        if not joint.named(Role.MODE):
            return "every block is fixed or a point, so there is no posterior to find; use em"
        if joint.size > MOST_COORDINATES:
            latent = " and latent variables" * problem.lifted
            return (
                f"the model has {joint.size:,} free parameters{latent}, past the limit of "
                f"{MOST_COORDINATES:,} for {method.name}"
            )
    return None


def _no_such_step(method: Method, problem: Problem) -> str:
    restricted = problem.joint(method.role).restricted
    if method.q in (EXACT, BEST):
        route = problem.route
        return (
            "this needs p(z | x; θ), and no affordable exact route was found: "
            f"{route.reason}. One E-step would take {route.cost}"
        )
    if ":" in method.name and restricted:
        return f"this model has no such family of q(z){suggestion(method.q, restricted)}"
    if method.q == MODE:
        return f"{method.name} needs a label for each row"
    if method.q == DRAWS:
        return f"{method.name} has no way to draw this model's latent variables"
    return f"{method.name} restricts q(z), but this model's exact E-step leaves nothing to restrict"


def target_of(method: Method, points: list[str]) -> str | None:
    """What the objective is about. A bound on the evidence is conditional on any point blocks."""
    return (
        f"ln p(x; {', '.join(points)})" if method.target == EVIDENCE and points else method.target
    )
