"""Racing runs: every start gets a short trial, and only those that could still win go on."""

import numpy as np

from emvb.arrays import Array
from emvb.inference.loop import CONVERGED, DEGENERATE, FAILED, RUNNING, Runs, Stopping
from emvb.inference.states import States

#: Runs whose F differ by less than this many nats have found the same optimum.
AGREEMENT = 0.01

_TRIAL_ITERATIONS = 6


def race(states: States, starts: Array, stopping: Stopping, bar: float = -np.inf) -> Runs:
    """Runs from the starts, of which all that could win, and beat `bar`, have finished."""
    return run_off(Runs(states, starts, stopping), bar)


def trial(runs: Runs) -> Runs:
    """Give every run a few iterations, before any is judged."""
    while len(young := runs.unfinished(runs.iterations < _TRIAL_ITERATIONS)):
        runs.advance(young)
    return runs


def run_off(runs: Runs, bar: float = -np.inf) -> Runs:
    """The hopeful are chosen afresh each round, so if the leader collapses, others resume."""
    if len(runs.value) == 1:
        return runs.complete()
    trial(runs)
    while len(hopeful := _hopeful(runs, bar)):
        runs.advance(hopeful)
    return runs


def standings(runs: Runs) -> Array:
    """F for each run that may win, and −∞ for the others."""
    return np.where((runs.status == DEGENERATE) | (runs.status == FAILED), -np.inf, runs.value)


def _hopeful(runs: Runs, bar: float) -> Array:
    """The unfinished runs that are near the lead, or gaining fast enough to reach it."""
    standing = standings(runs)
    # A run that leads a converged one only by its last digits does not count as ahead of it.
    standing += _tie(standing) * (runs.status == CONVERGED)
    order = np.argsort(-standing, kind="stable")
    ranks, leads = np.empty(len(order)), np.ones(len(order), dtype=bool)
    leads[order[1:]] = standing[order[:-1]] - standing[order[1:]] > AGREEMENT
    ranks[order] = np.cumsum(leads[order])
    # The field halves each time a run's age doubles.
    places = np.maximum(len(order) * _TRIAL_ITERATIONS / 2 / np.maximum(runs.iterations, 1), 3)
    # A run on a plateau gains slowly before it gains fast, hence the generous horizon.
    reach = standing + np.maximum(runs.iterations, 30) * runs.progress + _patience(runs)
    # One that has come to rest just behind another would only repeat its last digits.
    shadows = ~leads & (runs.progress < AGREEMENT / 10)
    return runs.unfinished((ranks <= places) & (reach >= max(standing.max(), bar)) & ~shadows)


def _tie(standing: Array) -> float:
    return 1e-7 + 1e-13 * abs(top) if np.isfinite(top := standing.max()) else 0.0


def _patience(runs: Runs) -> Array:
    """How many nats a run may trail, whatever its recent progress. It fades with age."""
    return 60 / np.maximum(runs.iterations, 1)


def winner(runs: Runs) -> int:
    """The best sound run; failing that, the degenerate one that went least far."""
    standing = standings(runs)
    if np.isfinite(standing.max()):
        # Among runs that tie to rounding, one that converged; and never by the last digit.
        tied = standing >= standing.max() - _tie(standing)
        return int(np.argmax(tied * (1 + (runs.status == CONVERGED) + (runs.status != RUNNING))))
    return int(np.argmin(np.where(np.isfinite(runs.value), runs.value, np.inf)))
