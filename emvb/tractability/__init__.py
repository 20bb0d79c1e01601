"""`explain`: where an exact answer can be had, at what cost, and which methods follow."""

from dataclasses import dataclass, fields, replace
from typing import Any

from emvb.elimination import Route
from emvb.frozen import plain
from emvb.methods import METHODS, objection
from emvb.models import Model, Spec
from emvb.priors import Role
from emvb.problem import Problem
from emvb.tables import Grid, Tabulated, some
from emvb.tractability.routes import posterior_routes

NO_ROUTE = "no exact route found"
#: The nanoseconds that a pass takes, however few its rows.
_CALL = 4e5


@dataclass(frozen=True)
class Tractability:
    """Whether a distribution has an affordable exact route.

    The cost is the cheapest route's, and `seconds` estimates one pass along it on one core.
    """

    tractable: bool
    route: str
    cost: str
    reason: str
    log10_operations: float
    seconds: float

    @classmethod
    def of(cls, routes: list[Route]) -> "Tractability":
        route = routes[0]
        power, tractable, cost = route.log10_operations, route.affordable, route.cost
        seconds = 1e-9 * (_CALL + route.operations)
        if tractable:
            return cls(True, route.name, cost, route.reason, power, seconds)
        reasons = (each.reason for each in sorted(routes, key=lambda each: each.name))
        return cls(False, NO_ROUTE, cost, "; or ".join(reasons), power, seconds)


@dataclass(frozen=True, repr=False)
class Explanation(Tabulated):
    """The result of `explain`.

    Attributes:
        latent: The verdict on p(z | x; θ), which EM needs.
        posterior: The verdict on p(z, θ | x), which a Bayesian needs.
        recommended: The methods to use.
        advice: Why those.
        unavailable: Each method that cannot fit this model, and the reason.
        families: The restricted families of q(z), of which `vem` takes the first.
    """

    model: str
    n: float
    columns: tuple[str, ...]
    latent: Tractability
    posterior: Tractability
    recommended: list[str]
    advice: str
    unavailable: dict[str, str]
    families: list[str]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {field.name: plain(getattr(self, field.name)) for field in fields(self)}

    def grid(self) -> Grid:
        verdicts = {"p(z | x; θ)": self.latent, "p(z, θ | x)": self.posterior}
        rows = [(n, "yes" if v.tractable else "no", v.route, v.cost) for n, v in verdicts.items()]
        above = [f"{self.model}; n = {self.n:,.10g}; columns: {some(self.columns)}"]
        below = [f"{name}: {verdict.reason}." for name, verdict in verdicts.items()]
        below.append(f"Recommended: {', '.join(self.recommended)}. {self.advice}")
        header = ("distribution", "tractable", "route", "cost")
        return Grid(header, rows, above, self.notes, left=4, below=below)


def explain(model: Model | Spec, data: Any = None, **roles: Any) -> Explanation:
    """Derive from the model's structure and the data's size what can be computed exactly.

    `roles` are `columns`, `weights`, `sequence` and `labels`.
    """
    return explain_problem(Problem.of(model, data, stream=True, **roles))


def explain_problem(problem: Problem) -> Explanation:
    latent = Tractability.of([problem.route])
    posterior = Tractability.of(posterior_routes(_in_memory(problem)))
    objections = {name: objection(method, problem) for name, method in METHODS.items()}
    unavailable = {name: why for name, why in objections.items() if why}
    if problem.model.only_method:
        wanted, advice = [problem.model.only_method], "The model is defined by that method."
    else:
        points = ["em"] if latent.tractable else ["mcem", "vem"]
        wanted = [*points, "vb" if "vb" not in unavailable else "advi", "nuts"]
        advice = _advice(latent, posterior, unavailable)
    data = problem.data
    return Explanation(
        str(problem.model),
        data.n,
        data.columns,
        latent,
        posterior,
        [name for name in wanted if name not in unavailable],
        advice,
        unavailable,
        problem.joint(Role.MAXIMUM).restricted,
        data.notes,
    )


def _in_memory(problem: Problem) -> Problem:
    """For streamed data, a sample that is weighted to stand for them."""
    if (rows := problem.data.glimpse) is problem.data:
        return problem
    return problem.with_data(replace(rows, weights=rows.frequencies() * problem.data.n / rows.n))


def _advice(latent: Tractability, posterior: Tractability, unavailable: dict[str, str]) -> str:
    if not latent.tractable:
        advice = "The E-step has to be approximated."
        if "mcem" not in unavailable:
            advice += " mcem still aims at the maximum of the likelihood."
        if bounds := [name for name in ("vem", "vb") if name not in unavailable]:
            advice += f" Climbing a lower bound ({', '.join(bounds)}) is fast, but biased."
        return advice
    point = "The E-step is exact, so EM gives a point estimate with no approximation."
    if posterior.tractable:
        return f"{point} The evidence is exact too, so any approximate posterior can be measured."
    return f"{point} A posterior over θ needs an approximation, which NUTS can check."
