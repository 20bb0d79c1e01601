"""What a fit found: its estimates, their uncertainty, and how it went."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.inference.density import Density
from emvb.inference.information import Information, information
from emvb.inference.loop import CONVERGED, MAX_ITER
from emvb.inference.optimum import Optimum, Tally
from emvb.joint import Joint
from emvb.methods import METHODS
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Beliefs, Role
from emvb.priors.block import batch_size, public_values
from emvb.priors.supports import Count
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, UNUSED, Q
from emvb.results.bias import PASSES, Bias, against, exact_maximum
from emvb.results.labelling import Labeller
from emvb.results.prediction import Predictor

if TYPE_CHECKING:
    from emvb.inference.gaussian_q import GaussianQ
    from emvb.stepwise import HalfStep

#: Standard errors and the bias are found unasked if they take at most about so many nanoseconds.
_QUICK = 5e9
#: Derived quantities come from 4,000 draws, or fewer if those would hold this many numbers.
_DRAWN_NUMBERS = 5_000_000


@dataclass(frozen=True)
class Objective:
    """A figure in nats, the quantity that it is about, and whether it is that or a bound on it."""

    value: float | None
    target: str | None
    kind: str | None


@dataclass(frozen=True)
class Timings:
    """Seconds spent fitting, and seconds spent compiling or loading code."""

    fit: float = 0.0
    compile: float = 0.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record:
    """The attributes of a `Fit`. Figures are totals in nats, with every constant.

    Attributes:
        spec: The model, and the names of the columns that it read.
        status: "converged", "max_iter", "degenerate" or "failed".
        n: The number of observations, with their weights.
        missing: The number of empty cells that were integrated out.
        iterations: E and M steps in the winning run; for ADVI, gradients; for NUTS, draws.
        counts: (k,) each component's effective number of rows.
        starts: How the restarts fared.
        history: (steps, 2) the iteration and the objective, along the winning run.
        trace: With `trace=True`, the terms of the bound after each half step.
        diagnostics: For NUTS, `r_hat`, `ess_bulk`, `ess_tail` and `divergences`; for mcem, `draws`.
        notes: What the reader should know, such as why a fit is degenerate.
        beliefs: Each block's point, posterior distribution or draws, with a leading batch axis.
        latents: The moments of the latent variables that predictions need, such as group effects.
        q_family: The family of q(z), under a method of emvb's own loop.
        lifted: Whether latent variables were among the coordinates of ADVI or NUTS.
        problem: The training data. A loaded fit has none.
        stored_information, stored_bias, stored_derived, stored_prior: What a loaded fit answers
            with, in place of working those out from the training data.
    """

    spec: Spec
    method: str
    status: str
    n: float
    missing: int
    iterations: int
    objective: Objective
    counts: Array
    seed: int | None
    history: Array
    beliefs: Beliefs
    profile: Profile
    latents: Beliefs = field(default_factory=dict)
    q_family: str | None = None
    lifted: bool = False
    labelled: tuple[int, ...] = ()
    label_names: tuple[str, ...] = ()
    log_likelihood: float | None = None
    elbo: float | None = None
    elbo_se: float | None = None
    inertia: float | None = None
    starts: Tally | None = None
    trace: Sequence["HalfStep"] | None = None
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    sample_stats: Parameters = field(default_factory=dict)
    q: "GaussianQ | None" = None
    notes: tuple[str, ...] = ()
    timings: Timings = Timings()
    problem: Problem | None = None
    stored_information: Information | None = None
    stored_bias: Bias | None = None
    stored_derived: Parameters = field(default_factory=dict)
    stored_prior: Parameters = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.spec.model

    @property
    def columns(self) -> tuple[str, ...]:
        return self.profile.columns

    @property
    def usable(self) -> bool:
        """Whether the estimates mean anything: the fit is neither degenerate nor failed."""
        return self.status in (CONVERGED, MAX_ITER)

    @cached_property
    def prior(self) -> Parameters:
        """Every hyperparameter, stated or default, whether or not this method used it."""
        return self.stored_prior if self.problem is None else self.problem.joint().prior

    @cached_property
    def joint(self) -> Joint:
        """The model as this method saw it: its blocks, their priors and their roles."""
        role = METHODS[self.method].role
        if self.problem is not None:
            return self.problem.joint(role)
        return self.model.bind(self.profile, role, self.labelled, self.lifted)

    @cached_property
    def predictor(self) -> Predictor:
        threads = self.problem.threads if self.problem else None
        kind: Any = Labeller if self.joint.has_labels else Predictor
        return kind(self.joint, self.beliefs, self.latents, threads)

    @property
    def labeller(self) -> Labeller:
        """The `predictor` of a model with a label for each row."""
        assert isinstance(self.predictor, Labeller)
        return self.predictor

    @cached_property
    @numerics()
    def derived(self) -> Parameters:
        """The derived quantities at the point, or at draws from the posterior."""
        if self.stored_derived or not self.joint.derived:
            return self.stored_derived
        size = sum(math.prod(each.support.public_shape) for each in self.joint.quantities.values())
        count = int(np.clip(_DRAWN_NUMBERS // size, 100, 4000))
        points = self.predictor.draws(count, np.random.default_rng(self.seed))
        return self.joint.derive({name: point.mean for name, point in points.items()})

    def _kept(self, moment: str) -> Parameters:
        shapes = {name: self.joint.kept[name].support.public_shape for name in self.latents}
        return {n: getattr(self.latents[n], moment).reshape(1, *s) for n, s in shapes.items()}

    @cached_property
    @numerics()
    def parameters(self) -> Parameters:
        """Each quantity's estimate: the point, or the posterior mean."""
        values = public_values(self.joint.blocks, self.beliefs) | self.derived | self._kept("mean")
        return {name: np.asarray(value.mean(axis=0)) for name, value in values.items()}

    @cached_property
    @numerics()
    def latent_sd(self) -> Parameters:
        """The posterior standard deviations of the latent variables among the `parameters`."""
        return self._as_errors({n: np.sqrt(v[0]) for n, v in self._kept("variance").items()})

    @cached_property
    @numerics()
    def posterior_sd(self) -> Parameters | None:
        """For a Bayesian method, each parameter's posterior standard deviation."""
        if not METHODS[self.method].is_bayesian:
            return None
        deviations = {}
        for name, block in self.joint.blocks.items():
            belief, support = self.beliefs[name], block.support
            if batch_size(self.beliefs) > 1:
                deviations[name] = support.publish(belief.mean).std(axis=0)
            else:
                variance = block.variance(belief, self.beliefs)
                deviations[name] = support.deviations(belief, variance)[0]
        deviations |= {name: values.std(axis=0) for name, values in self.derived.items()}
        return self._as_errors(deviations) | self.latent_sd

    def _as_errors(self, deviations: Parameters) -> Parameters:
        """Standard deviations as they are reported: a count of things has none."""
        quantities = self.joint.quantities
        return {
            name: np.where(isinstance(quantities[name].support, Count), np.nan, sd)
            for name, sd in deviations.items()
        }

    @cached_property
    def information(self) -> Information | None:
        """Standard errors, boundary flags and the missing information, for `em` and `map`."""
        if (density := self._curved) is None:
            return self.stored_information
        with numerics():
            now, exact = density.ascent.e_step(self.beliefs).value[0], self.q_family == EXACT
            then = self.objective.value or 0.0
            if exact and not math.isclose(now, then, rel_tol=1e-9, abs_tol=1e-6):
                raise InputError("the training array has been changed since the fit; fit it again")
            return information(density, self.beliefs)

    @cached_property
    def _curved(self) -> Density | None:
        """The function whose curvature at this fit gives its standard errors, if there is one."""
        method, problem, bound = METHODS[self.method], self.problem, self.joint.curved_by
        if problem is None or method.on_pymc or self.status != CONVERGED or not self.joint.size:
            return None
        if method.kind == "exact":
            return problem.density(method.role)
        tight = method.approximates_e_step and bound and self.q_family in (bound, DRAWS)
        usable = tight and not problem.summable
        return Density(problem.sweep(method.role), Q(bound or EXACT)) if usable else None

    @property
    def quick_information(self) -> Information | None:
        """`information` if it is known or takes no more than a few seconds, and otherwise None."""
        return None if self.has_costly_errors else self.information

    @property
    def has_costly_errors(self) -> bool:
        if not (density := self._curved) or "information" in vars(self):
            return False
        return 2 * self.joint.size * (density.ascent.work + self.joint.size**2) > _QUICK

    @cached_property
    @numerics()
    def bias(self) -> Bias | None:
        """For `vem` and `mcem`: the true KL and the bias in θ, if exact EM takes only seconds."""
        if self.problem is None or (exact := self.exact_optimum) is None:
            return self.stored_bias
        return None if exact.reason else against(self, self.problem, exact.beliefs, _QUICK)

    @cached_property
    @numerics()
    def exact_optimum(self) -> Optimum | None:
        """Where exact EM ends, for a fit that approximates its E-step."""
        problem, approximate = self.problem, METHODS[self.method].approximates_e_step
        if problem is None or not (approximate and self.usable and problem.summable):
            return None
        if PASSES * (1 + self.joint.restarts / 4) * problem.sweep(Role.MAXIMUM).work > _QUICK:
            return None
        return exact_maximum(problem, self.beliefs, self.seed)

    @property
    def standard_errors(self) -> Parameters | None:
        """From the observed information; NaN for a parameter on the edge of its range.

        A latent variable that is shown among the parameters has its posterior sd, given θ.
        """
        if self.information is None:
            return None
        shown = {name: sd for name, sd in self.latent_sd.items() if name in self.joint.shown}
        return shown | self.information.standard_errors

    @property
    def n_parameters(self) -> int:
        """The number of free parameters. Fixed blocks and rotations do not count."""
        return self.joint.size - self.joint.redundant

    @property
    def bic(self) -> float | None:
        """−2 ln p(x; θ) + parameters × ln n. Lower is better."""
        return self._penalised(math.log(self.n))

    @property
    def aic(self) -> float | None:
        """−2 ln p(x; θ) + 2 × parameters. Lower is better."""
        return self._penalised(2.0)

    def _penalised(self, price: float) -> float | None:
        likelihood = self.log_likelihood
        return None if likelihood is None else price * self.n_parameters - 2 * likelihood

    @property
    def active_components(self) -> int:
        """How many components explain half a row or more. VB can leave the others empty."""
        return int((self.counts >= UNUSED).sum())

    @cached_property
    def conditional_problem(self) -> Problem:
        """The training problem with any point blocks of a Bayesian fit held at their estimates."""
        if self.problem is None:
            raise InputError("this needs the training data, which a loaded fit does not have")
        points = self.joint.named(Role.MAXIMUM) if METHODS[self.method].is_bayesian else []
        values = public_values(
            {name: self.joint.blocks[name] for name in points}, self.predictor.centre
        )
        return self.problem.holding({name: value[0] for name, value in values.items()})
