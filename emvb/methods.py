"""The methods, each a choice of q(z) and of what θ becomes, and which models they suit."""

from dataclasses import dataclass
from typing import Any

from emvb.data.columns import suggestion
from emvb.errors import InputError
from emvb.models import Model
from emvb.priors import Role
from emvb.problem import Problem

LIKELIHOOD = "ln p(x; theta)"
JOINT = "ln p(x; theta) + ln p(theta)"
EVIDENCE = "ln p(x)"

#: The most free parameters for a method on the PyMC model, whose cost grows as their cube.
MOST_COORDINATES = 1000


@dataclass(frozen=True)
class Method:
    """
    Attributes:
        role: What the random blocks of θ become, or None for a method on the PyMC model.
        hard: Whether q(z) is a point mass.
        target, kind: What its objective is about, and how it relates to that.
    """

    name: str
    summary: str
    role: Role | None
    target: str | None
    kind: str | None
    hard: bool = False

    @property
    def is_bayesian(self) -> bool:
        return self.role in (Role.POSTERIOR, None)


METHODS = {
    method.name: method
    for method in (
        Method("em", "maximum likelihood by EM", Role.MAXIMUM, LIKELIHOOD, "exact"),
        Method("map", "the posterior mode by EM", Role.MODE, JOINT, "exact"),
        Method("hard-em", "EM with one label a row", Role.MAXIMUM, LIKELIHOOD, "lower bound", True),
        Method("vb", "closed-form variational Bayes", Role.POSTERIOR, EVIDENCE, "lower bound"),
        Method("advi", "mean-field ADVI", None, EVIDENCE, "lower bound"),
        Method("fullrank-advi", "full-rank ADVI", None, EVIDENCE, "lower bound"),
        Method("stock-advi", "pm.fit with PyMC's defaults", None, EVIDENCE, "lower bound"),
        Method("nuts", "the reference posterior by NUTS", None, None, None),
    )
}


def choose(name: Any, model: Model) -> Method:
    """The method of that name. For a model that is a special case of EM, "em" means that case."""
    if name in ("vem", "mcem"):
        raise InputError(f"{name} approximates the E-step, but this model's is exact; use em")
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"there is no method {name!r}{suggestion(str(name), list(METHODS))}")
    return METHODS[model.only_method if model.only_method and name == "em" else name]


def objection(method: Method, problem: Problem) -> str | None:
    """Why the method cannot fit this model, and what can; or None if it can."""
    model = problem.model
    if model.only_method not in (None, method.name):
        return (
            f"{model.name} is {model.only_method} by definition; for {method.name}, use a Gaussian "
            "mixture with covariance 'spherical'"
        )
    joint = problem.joint(method.role or Role.MODE)
    if method.role is Role.MODE:
        for name in joint.named(Role.MODE):
            if not getattr(joint.blocks[name].prior, "has_mode", True):
                return (
                    f"the prior density of {name} is infinite at 0 (a concentration or shape "
                    "below 1), so there is no posterior mode; use vb, which handles sparse priors"
                )
    if method.role is Role.POSTERIOR:
        points = [name for name in joint.named(Role.MAXIMUM) if name not in model.points]
        if points and not set(joint.named(Role.POSTERIOR)) & set(joint.family.blocks):
            return (
                f"closed-form VB needs a conjugate prior, and there is none for {', '.join(points)}"
                "; use advi or nuts for a posterior, or em or map for a point"
            )
    if method.role is None:
        if not joint.named(Role.MODE):
            return "every block is fixed or a point, so there is no posterior to find; use em"
        if joint.size > MOST_COORDINATES:
            return (
                f"the model has {joint.size:,} free parameters, past the limit of "
                f"{MOST_COORDINATES:,} for {method.name}; use vb"
            )
    return None


def target_of(method: Method, points: list[str]) -> str | None:
    """What the objective is about. A bound on the evidence is conditional on any point blocks."""
    return (
        f"ln p(x; {', '.join(points)})" if method.target == EVIDENCE and points else method.target
    )
