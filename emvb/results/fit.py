"""`Fit`: what any method returns."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data, as_data
from emvb.data.profile import Profile
from emvb.data.sources import to_table
from emvb.errors import (
    EmvbWarning,
    InputError,
    require_count,
    require_keywords,
    require_seed,
)
from emvb.frozen import plain
from emvb.inference.em import Ascent
from emvb.inference.information import Information, information
from emvb.inference.loop import CONVERGED, MAX_ITER
from emvb.inference.search import Tally
from emvb.inference.sweep import numerics
from emvb.methods import METHODS
from emvb.models import Model, Spec
from emvb.models.joint import Joint
from emvb.models.simulation import Simulation, sequence_lengths
from emvb.priors import Beliefs, Role
from emvb.priors.block import batch_size, public_values
from emvb.problem import Problem
from emvb.results import display
from emvb.results.prediction import Predictor

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from emvb.inference.gaussian_q import GaussianQ
    from emvb.stepwise import HalfStep

#: `to_dict` and `save` include standard errors if they take at most about this many nanoseconds.
_QUICK = 5e9
#: No training data reach this size, and its square is near the largest double.
_LARGEST = 1e150
#: A component with at least this many effective rows is in use.
ACTIVE_ROWS = 1.0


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
class Fit:
    """The result of `emvb.fit`. Figures are totals in nats, with every constant.

    Attributes:
        spec: The model, and the names of the columns that it read.
        status: "converged", "max_iter", "degenerate" or "failed".
        n: The number of observations, with their weights.
        missing: The number of empty cells that were integrated out.
        iterations: E and M steps in the winning run; for ADVI, gradients; for NUTS, draws.
        prior: Every hyperparameter, stated or default.
        counts: (k,) each component's effective number of rows.
        starts: How the restarts fared.
        history: (steps, 2) the iteration and the objective, along the winning run.
        trace: With `trace=True`, the terms of the bound after each half step.
        diagnostics: For NUTS, `r_hat`, `ess_bulk`, `ess_tail` and `divergences`.
        notes: What the reader should know, such as why a fit is degenerate.
        beliefs: Each block's point, posterior distribution or draws, with a leading batch axis.
        problem: The training data. A loaded fit has none.
    """

    spec: Spec
    method: str
    status: str
    n: float
    missing: int
    iterations: int
    objective: Objective
    prior: Parameters
    counts: Array
    seed: int | None
    history: Array
    beliefs: Beliefs
    profile: Profile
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
    def joint(self) -> Joint:
        """The model as this method saw it: its blocks, their priors and their roles."""
        role = METHODS[self.method].role or Role.MODE
        return self.model.bind(self.profile, role, self.labelled)

    # Estimates and their uncertainty.

    @cached_property
    def parameters(self) -> Parameters:
        """Each block's estimate: the point, or the posterior mean."""
        with numerics():
            values = public_values(self.joint.blocks, self.beliefs)
        return {name: value.mean(axis=0) for name, value in values.items()}

    @cached_property
    def posterior_sd(self) -> Parameters | None:
        """For a Bayesian method, each parameter's posterior standard deviation."""
        if not METHODS[self.method].is_bayesian:
            return None
        deviations = {}
        with numerics():
            for name, block in self.joint.blocks.items():
                belief, drawn = self.beliefs[name], batch_size(self.beliefs) > 1
                variance = (
                    belief.mean.var(axis=0)[None] if drawn else block.variance(belief, self.beliefs)
                )
                deviations[name] = block.support.publish(np.sqrt(variance))[0]
        return deviations

    @cached_property
    def information(self) -> Information | None:
        """For `em` and `map`: standard errors, boundary flags and the missing information."""
        role = METHODS[self.method].role
        if self.problem is None or role is None or not self._has_curvature:
            return self.stored_information
        density = self.problem.density(role)
        with numerics():
            now = Ascent(density.sweep).e_step(self.beliefs).value[0]
            if not math.isclose(now, self.objective.value or 0.0, rel_tol=1e-9, abs_tol=1e-6):
                raise InputError("the training array has been changed since the fit; fit it again")
            return information(density, self.beliefs)

    @property
    def _has_curvature(self) -> bool:
        return self.objective.kind == "exact" and self.status == "converged" and self.joint.size > 0

    @property
    def quick_information(self) -> Information | None:
        """`information` if it is known or takes no more than a few seconds, and otherwise None."""
        if self.problem is not None and self._has_curvature and "information" not in vars(self):
            size = self.joint.size
            if 2 * size * (self.problem.sweep(Role.MODE).work + size**2) > _QUICK:
                return None
        return self.information

    @property
    def standard_errors(self) -> Parameters | None:
        """From the observed information; NaN for a parameter on the edge of its range."""
        return self.information.standard_errors if self.information else None

    @property
    def n_parameters(self) -> int:
        """The number of free parameters. Fixed blocks do not count."""
        return self.joint.size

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
        """How many components explain at least one row. VB can leave the others empty."""
        return int((self.counts >= ACTIVE_ROWS - 1e-6).sum())

    def draws(self, count: int = 4000) -> Parameters:
        """Up to `count` posterior draws of each block, on a leading axis. A point has one."""
        count = require_count("count", count)
        with numerics():
            points = self.predictor.draws(count, np.random.default_rng(self.seed))
        return public_values(self.joint.blocks, points)

    # New data. Columns are matched by name, and results come in the order of the rows given.

    @cached_property
    def predictor(self) -> Predictor:
        threads = self.problem.threads if self.problem else None
        return Predictor(self.joint, self.beliefs, self.model.sequential, threads)

    def read(self, source: Any, **roles: Any) -> Data:
        """New rows in the training data's form. `roles` are `sequence`, `weights` and `labels`."""
        require_keywords(roles, ("sequence", "weights", "labels"))
        if self.spec.sequence and not isinstance(source, Data | np.ndarray | list | tuple):
            roles.setdefault("sequence", self.spec.sequence)
        like = self.columns, self.profile.levels
        data = as_data(source, like=like, sequences=self.model.sequential, **roles)
        if data.label_names:
            data = data.with_label_names(self.label_names)
        with numerics():
            self.model.check(data)
            self._refuse_overflow(data)
        return data

    def _refuse_overflow(self, data: Data) -> None:
        for rows, cells, _ in data.chunks():
            huge = np.abs(self.model.family.transform(cells, data.columns)) > _LARGEST
            if huge.any():
                row, column = np.argwhere(huge.T)[0]
                raise data.cell_error(rows.start + row, column, "its density would overflow")

    def predict(self, data: Any, **roles: Any) -> Array:
        """Each row's likeliest component; for an HMM, the likeliest path (Viterbi)."""
        rows = self.read(data, **roles)
        with numerics():
            return rows.in_source_order(self.predictor.labels(rows))

    def predict_proba(self, data: Any, **roles: Any) -> Array:
        """(rows, k) the probability of each component; for an HMM, smoothed over its sequence."""
        rows = self.read(data, **roles)
        with numerics():
            if self.inertia is not None:
                return rows.in_source_order(np.eye(self.model.k)[self.predictor.labels(rows)])
            return rows.in_source_order(self.predictor.scores(rows, marginals=True)[1])

    def predictions(self, data: Any, *, threads: int | None = None, **roles: Any) -> Parameters:
        """Named columns, ready for a data frame: `row`, `component`, any known `label` of it, and
        (except for k-means) each `probability_<j>` and `log_density`."""
        rows, predictor = self.read(data, **roles), self.predictor
        if threads is not None:
            predictor = replace(predictor, threads=require_count("threads", threads, most=1024))
        for note in rows.notes:
            warnings.warn(note, EmvbWarning, stacklevel=2)
        with numerics():
            table = {"component": predictor.labels(rows)}
            if self.label_names:
                names = np.array([*self.label_names, *[""] * self.model.k], dtype=object)
                table["label"] = names[table["component"]]
            if self.inertia is None:
                densities, chances = predictor.scores(rows, marginals=True)
                table |= {f"probability_{j}": column for j, column in enumerate(chances.T)}
                table["log_density"] = densities
        ordered = {name: rows.in_source_order(column) for name, column in table.items()}
        return {"row": np.arange(1, len(rows) + 1), **ordered}

    def score_samples(self, data: Any, **roles: Any) -> Array:
        """Each row's log predictive density; in a sequence, given the rows before it.

        A Bayesian fit averages the density over its posterior.
        """
        rows = self.read(data, **roles)
        with numerics():
            return rows.in_source_order(self.predictor.scores(rows)[0])

    def score(self, data: Any, **roles: Any) -> float:
        """The weighted total of `score_samples`, in nats.

        Rows that have the training data's column of weights are weighted by it.
        """
        if self.spec.weights and not isinstance(data, Data | np.ndarray | list | tuple):
            data = to_table(data, self.model.sequential)
            if self.spec.weights in data.positions:
                roles.setdefault("weights", self.spec.weights)
        rows = self.read(data, **roles)
        weights = rows.frequencies()
        with numerics():
            return float(self.predictor.scores(rows)[0][weights > 0] @ weights[weights > 0])

    def sample(self, n: int | Sequence[int], *, seed: int | None = 0) -> Simulation:
        """Draw n rows, or sequences of the listed lengths, from the predictive distribution."""
        lengths, rng = sequence_lengths(n), np.random.default_rng(require_seed(seed))
        with numerics():
            labels, rows = self.predictor.sample(lengths, rng)
        return Simulation.of(rows, labels, lengths, self.parameters, self.profile)

    # Other forms.

    def to_dict(self) -> dict[str, Any]:
        """The fit as strict JSON values, under the names of its attributes."""
        always = ("method", "status", "n", "missing", "columns", "iterations", "objective")
        optional = ("log_likelihood", "elbo", "elbo_se", "inertia", "bic", "aic", "n_parameters")
        rest = (
            "parameters",
            "posterior_sd",
            "counts",
            "prior",
            "starts",
            "trace",
            "seed",
            "timings",
        )
        record = {"model": self.model.options} | {name: getattr(self, name) for name in always}
        record |= {name: v for name in (*optional, *rest) if (v := getattr(self, name)) is not None}
        if known := self.quick_information:
            record["standard_errors"] = known.standard_errors
            record["boundary"] = {
                name: flags for name, flags in known.boundary.items() if flags.any()
            }
            record["missing_information"] = known.missing_fractions
        extras = {
            "levels": self.profile.levels,
            "label_names": self.label_names,
            "diagnostics": self.diagnostics,
        }
        record |= {name: value for name, value in extras.items() if value}
        return plain(record | {"notes": display.all_notes(self)})

    def summary(self) -> "pd.DataFrame":
        """One row for each parameter, named by component and column, with its uncertainty."""
        import pandas as pd

        return pd.DataFrame([entry._asdict() for entry in display.entries(self)]).set_index("name")

    def to_datatree(self) -> "xr.DataTree":
        """The fit for ArviZ. Its `posterior` group holds draws, or the one point estimate."""
        from emvb.results.storage import to_datatree

        return to_datatree(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write `to_datatree` as netCDF, atomically. The training rows are not stored."""
        from emvb.results.storage import save

        save(self, path)

    @cached_property
    def approximation(self) -> Any:
        """For ADVI, the fitted q as PyMC's own `MeanField` or `FullRank`, on the PyMC model."""
        if self.q is None or self.problem is None:
            raise InputError("only an ADVI fit that still has its training data has one of these")
        from emvb.ppl.advi import to_approximation

        return to_approximation(self.conditional_problem, self.q, self.method == "fullrank-advi")

    @cached_property
    def conditional_problem(self) -> Problem:
        """The training problem with any point blocks of a Bayesian fit held at their estimates."""
        if self.problem is None:
            raise InputError("this needs the training data, which a loaded fit does not have")
        points = self.joint.named(Role.MAXIMUM) if METHODS[self.method].is_bayesian else []
        return self.problem.holding({name: self.parameters[name] for name in points})

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)
