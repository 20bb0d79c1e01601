"""`Fit`: what any method returns."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from emvb import streaming
from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.scan import parts_of
from emvb.data.sources import to_table
from emvb.errors import EmvbWarning, InputError, require_count, require_keywords, require_seed
from emvb.frozen import plain
from emvb.models.simulation import Simulation, sequence_lengths
from emvb.numerics import numerics
from emvb.results import display
from emvb.results.prediction import Predictor
from emvb.results.record import Record
from emvb.tables import Grid, Tabulated

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


#: No training data reach this size, and its square is near the largest double.
_LARGEST = 1e150

# The attributes in `to_dict`.
_ALWAYS = ("method", "status", "n", "missing", "columns", "iterations", "objective")
_FIGURES = ("log_likelihood", "elbo", "elbo_se", "inertia", "bic", "aic", "n_parameters")
_ESTIMATES = ("parameters", "posterior_sd", "bias", "counts", "prior")
_IF_KNOWN = ("q_family", *_FIGURES, *_ESTIMATES, "starts", "trace", "seed", "timings")


def _has_names(source: Any) -> bool:
    """Whether new data could hold the columns that had a role in training."""
    return not (isinstance(source, Data | np.ndarray | list | tuple) or hasattr(source, "tocsr"))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Record, Tabulated):
    """The result of `emvb.fit`: a `Record`, and what can be done with it.

    On new data, columns are matched by name, and results come in the order of the rows given.
    """

    def draws(self, count: int = 4000) -> Parameters:
        """Up to `count` posterior draws of each block, on a leading axis. A point has one."""
        count = require_count("count", count)
        with numerics():
            points = self.predictor.draws(count, np.random.default_rng(self.seed))
            return {name: values.copy() for name, values in self.joint.report(points).items()}

    def read(self, source: Any, **roles: Any) -> Data:
        """New rows in the training data's form. `roles` are `sequence`, `weights` and `labels`."""
        require_keywords(roles, ("sequence", "weights", "labels"))
        if self.spec.sequence and _has_names(source):
            roles.setdefault("sequence", self.spec.sequence)
        data = self.model.read_new(source, self.profile, **roles)
        if data.label_names:
            data = data.with_label_names(self.label_names)
        with np.errstate(all="ignore"):
            self.model.check(data)
            self._refuse_overflow(data)
        return data

    def _refuse_overflow(self, data: Data) -> None:
        for rows, cells, _ in data.chunks():
            huge = np.abs(self.model.transform(cells, data.columns)) > _LARGEST
            if huge.any():
                row, column = np.argwhere(huge.T)[0]
                raise data.cell_error(rows.start + row, column, "its density would overflow")

    def _each[T](
        self,
        source: Any,
        roles: dict[str, Any],
        job: Callable[[Predictor, Data], T],
        threads: Any = None,
    ) -> Iterator[T]:
        """The job's result on all the rows or, for a large source, on each part in turn."""
        named = {key: self.spec.roles[key] for key in self.spec.roles.keys() & {"sequence"}} | roles
        tables = streaming.tables_for(self.model, source, named)
        fit = replace(self, problem=None) if tables and tables.is_remote else self
        predictor = replace(fit.predictor, threads=threads) if threads else fit.predictor

        def one(part: Any) -> T:
            rows = fit.read(part, **roles)
            if note := fit.joint.scoring_note(rows):
                warnings.warn(note, EmvbWarning, stacklevel=2)
            with numerics():
                return job(predictor, rows)

        if tables is None:
            return iter([one(source)])
        return streaming.in_parts(tables, one, keep=False)

    def _gather(
        self, source: Any, roles: dict[str, Any], job: Callable[[Predictor, Data], Array]
    ) -> Array:
        layout = self.joint.layout
        parts = list(self._each(source, roles, lambda p, rows: layout.arrange(rows, job(p, rows))))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def predict(self, data: Any, **roles: Any) -> Array:
        """Each row's likeliest component; for an HMM, the likeliest path (Viterbi).

        A model without labels gives the first of its `predictions`.
        """
        return self._gather(data, roles, lambda predictor, rows: predictor.predict(rows))

    def predict_proba(self, data: Any, **roles: Any) -> Array:
        """(rows, k) the probability of each component; for an HMM, smoothed over its sequence."""
        if self.inertia is not None:
            return np.eye(self.joint.k)[self.predict(data, **roles)]
        return self._gather(data, roles, lambda predictor, rows: predictor.probabilities(rows))

    def predictions(self, data: Any, *, threads: int | None = None, **roles: Any) -> Parameters:
        """Named columns, ready for a data frame: `row` and what the model's page lists.

        With labels, those are `component`, any known `label` of it, and (except for k-means) each
        `probability_<j>` and `log_density`.
        """
        first, *rest = self.predictions_in_parts(data, threads=threads, **roles)
        if not rest:
            return first
        return {name: np.concatenate([part[name] for part in (first, *rest)]) for name in first}

    def predictions_in_parts(
        self, data: Any, *, threads: int | None = None, **roles: Any
    ) -> Iterator[Parameters]:
        """`predictions` for each part of a large source in turn, in bounded memory."""
        threads = None if threads is None else require_count("threads", threads, most=1024)
        layout, names, hard = self.joint.layout, self.label_names, self.inertia is not None

        def columns(predictor: Predictor, rows: Data) -> tuple[Parameters, tuple[str, ...]]:
            found = {"component": predictor.predict(rows)} if hard else predictor.columns(rows)
            if names:
                spelled = np.array([*names, *[""] * predictor.joint.k], dtype=object)
                component = found["component"]
                found = {"component": component, "label": spelled[component]} | found
            table = {}
            for name, values in found.items():
                values = layout.arrange(rows, values)
                for index in np.ndindex(values.shape[1:]):
                    table["_".join([name, *map(str, index)])] = values[:, *index]
            return table, rows.notes

        done, said = 0, set[str]()
        for table, notes in self._each(data, roles, columns, threads):
            for note in (*notes, *([] if self.usable else [f"this fit is {self.status}"])):
                if note not in said:
                    warnings.warn(note, EmvbWarning, stacklevel=3)
                    said.add(note)
            size = len(next(iter(table.values())))
            yield {"row": np.arange(done + 1, done + size + 1), **table}
            done += size

    def score_samples(self, data: Any, **roles: Any) -> Array:
        """Each row's log predictive density; in a sequence, given the rows before it.

        A Bayesian fit averages the density over its posterior. A group's rows share their total.
        """
        return self._gather(data, roles, lambda predictor, rows: predictor.score(rows))

    def score(self, data: Any, **roles: Any) -> float:
        """The weighted total of `score_samples`, in nats.

        Rows that have the training data's column of weights are weighted by it.
        """
        if self.spec.weights and _has_names(data):
            parts = parts_of(data)
            data = data if parts else to_table(data, self.model.sequential)
            if self.spec.weights in (parts.first() if parts else data).positions:
                roles.setdefault("weights", self.spec.weights)

        def total(predictor: Predictor, rows: Data) -> float:
            weights = rows.frequencies()
            return float(predictor.score(rows)[weights > 0] @ weights[weights > 0])

        return sum(self._each(data, roles, total))

    def sample(self, n: int | Sequence[int], *, seed: int | None = 0) -> Simulation:
        """Draw n rows, or sequences of the listed lengths, from the predictive distribution."""
        lengths, rng = sequence_lengths(n), np.random.default_rng(require_seed(seed))
        with numerics():
            labels, rows = self.predictor.sample(lengths, rng)
        return Simulation.of(rows, labels, lengths, self.parameters, self.profile)

    def to_dict(self) -> dict[str, Any]:
        """The fit as strict JSON values, under the names of its attributes."""
        record = {"model": self.model.options} | {name: getattr(self, name) for name in _ALWAYS}
        record |= {name: v for name in _IF_KNOWN if (v := getattr(self, name)) is not None}
        if known := self.quick_information:
            record["standard_errors"] = self.standard_errors
            record["boundary"] = {
                name: flags for name, flags in known.boundary.items() if flags.any()
            }
            record["missing_information"] = known.missing_fractions
        extras = {
            "latent_sd": self.latent_sd,
            "levels": self.profile.levels,
            "label_names": self.label_names,
            "diagnostics": self.diagnostics,
        }
        record |= {name: value for name, value in extras.items() if value}
        return plain(record | {"notes": display.all_notes(self)})

    def summary(self) -> "pd.DataFrame":
        """One row for each parameter, named by component and column, with its uncertainty."""
        import pandas as pd

        entries = list(display.entries(self))
        return pd.DataFrame(entries, columns=display.Entry._fields).set_index("name")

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

        # Reordering three or more weights mixes their coordinates, and then q needs a full root.
        full_rank = self.method == "fullrank-advi" or not self.q.is_mean_field
        return to_approximation(self.conditional_problem, self.q, full_rank)

    def grid(self) -> Grid:
        return display.grid(self)
