"""The one loop: monotone steps, extrapolation and stopping, for many runs side by side."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from emvb.arrays import Array
from emvb.errors import InputError, require_count
from emvb.inference.acceleration import Extrapolator
from emvb.inference.states import States
from emvb.inference.watch import Watch
from emvb.protocols import EXACT

RUNNING, CONVERGED, MAX_ITER, DEGENERATE, FAILED = (
    "running",
    "converged",
    "max_iter",
    "degenerate",
    "failed",
)

_STOPS = ("gain", "parameters")
_HALVINGS = 40
#: A shortcut needs room for this many E-steps, and is tried again after a pause.
_ROOM, _PAUSE = 45, 15
#: The largest relative change in θ that confirms a start. A change of s gains about 100 s² nats.
_STILL = 1e-5
_ROUNDING = 4 * np.finfo(float).eps


@dataclass(frozen=True)
class Stopping:
    """When a run ends, and how it gets there.

    Attributes:
        max_iter: The most E and M steps in one run.
        tol: The threshold; 0 never stops early.
        stop: "gain" compares it with the projected remaining rise in F, in nats, and "parameters"
            with the length of one step, in units of the data's spread.
        accelerate: Whether to extrapolate.
        watch: What is told of the best state after each step.
        settled: Whether the start is known to be an optimum, and not a slow stretch.
    """

    max_iter: int
    tol: float
    stop: str = "gain"
    accelerate: bool = True
    watch: Watch | None = None
    settled: bool = False

    def __post_init__(self) -> None:
        require_count("max_iter", self.max_iter, least=0)
        if not isinstance(self.tol, Real) or not 0 <= self.tol < math.inf:
            raise InputError(f"tol must be a number of at least 0, not {self.tol!r}")
        if self.stop not in _STOPS:
            raise InputError(f"stop must be {' or '.join(map(repr, _STOPS))}, not {self.stop!r}")


class Runs:
    """Runs from several starts. Each attribute has one entry for each run.

    Attributes:
        state, value, counts: The current θ, F there, and the components' effective rows.
        following: The result of an M-step from `state`.
        progress: The rise in F over the last call of `advance`.
        reasons: Why a run is degenerate or failed.
    """

    def __init__(self, states: States, starts: Array, stopping: Stopping) -> None:
        self.states, self.stopping, self.starts = states, stopping, starts
        self.state = starts.copy()
        self._bold = stopping.accelerate and states.joint.leaps
        self.value, self.counts, self.following = states.step(starts, self._bold)
        size = len(starts)
        self.iterations = np.zeros(size, dtype=int)
        self.status = np.full(size, RUNNING, dtype=object)
        self.reasons = np.full(size, "", dtype=object)
        self.progress = np.full(size, 0.0 if stopping.settled else np.inf)
        self._gain = np.zeros(size)
        tries = stopping.accelerate and states.ascent.q.family == EXACT
        self._due = np.full(size, states.joint.patience if tries else np.inf, dtype=float)
        self._extrapolator = Extrapolator(states, size)
        self._log: list[tuple[Array, ...]] = []
        self._record(everyone := np.arange(size))
        self._finish(everyone[~np.isfinite(self.value)], FAILED, self.state)
        if stopping.settled and stopping.stop == "gain" and stopping.tol and stopping.max_iter:
            self._confirm_starts()
        for run in everyone[self._due == 0]:
            self._take_shortcut(run)
        self._enforce_limit(everyone)

    def advance(self, runs: Array) -> None:
        """Take some runs through one plain step and then, if allowed, one extrapolation."""
        before, value = self.state[runs, : self.states.size], self.value[runs]
        self._plain_step(runs)
        if self.stopping.accelerate:
            room = self.iterations[runs] + 2 <= self.stopping.max_iter
            if (going := (self.status[runs] == RUNNING) & room).any():
                self._extrapolate(runs[going], before[going])
        for run in runs[self.iterations[runs] >= self._due[runs]]:
            self._take_shortcut(run)
        self.progress[runs] = self.value[runs] - value
        self._enforce_limit(runs)
        if watch := self.stopping.watch:
            # A run that is still climbing may be collapsing, so a finished one is preferred.
            sound = self.status == (CONVERGED if CONVERGED in self.status else RUNNING)
            best = int(np.argmax(values := np.where(sound, self.value, -np.inf)))
            watch.offer(self.states, self.state[best], values[best], self.iterations[best])

    def unfinished(self, among: Array | bool = True) -> Array:
        """Which runs are still going, of those in a mask."""
        return np.flatnonzero((self.status == RUNNING) & among)

    def complete(self, among: Array | bool = True) -> Self:
        while len(runs := self.unfinished(among)):
            self.advance(runs)
        return self

    def admit(self, starts: Array) -> None:
        """Begin more runs, after those that are under way."""
        late = Runs(self.states, starts, self.stopping)
        self._log += [(runs + len(self.value), *rest) for runs, *rest in late._log]
        for own, other in ((self, late), (self._extrapolator, late._extrapolator)):
            for name, array in vars(other).items():
                if isinstance(array, np.ndarray):
                    setattr(own, name, np.concatenate([getattr(own, name), array]))

    def history(self, run: int) -> Array:
        """(steps, 2) the iterations so far and F, after each of a run's accepted steps."""
        runs, iterations, values = map(np.concatenate, zip(*self._log, strict=True))
        return np.column_stack([iterations, values])[runs == run]

    def _confirm_starts(self) -> None:
        """End the runs whose first step hardly moves them, without the E-step that would follow."""
        still = min(_STILL, math.sqrt(self.stopping.tol / 100))
        runs = self.unfinished(self.states.change(self.state, self.following) <= still)
        self.iterations[runs] = 1
        self._record(runs)
        self._finish(runs, CONVERGED, self.state)

    def _plain_step(self, runs: Array) -> None:
        value, counts, following = self._step_without_falling(runs)
        if not (sound := np.isfinite(value)).all():
            # Such a run keeps its last sound state, and the one after it shows what went wrong.
            self._finish(runs[~sound], FAILED, self.following)
            runs, value, counts, following = (a[sound] for a in (runs, value, counts, following))
        gain = value - self.value[runs]
        self.iterations[runs] += 1
        self._move(runs, self.following[runs], value, counts, following)
        if self.stopping.tol > 0 and len(runs):
            self._finish(runs[self._has_converged(runs, gain)], CONVERGED, self.state)

    def _step_without_falling(self, runs: Array) -> tuple[Array, ...]:
        """The step from `following`, after any retreat: from leap to update, then by halves."""
        value, counts, following = self.states.step(self.following[runs], self._bold)
        theta, now = slice(self.states.size), self.value[runs]
        for retreat in range(self._bold + _HALVINGS * self.states.joint.overshoots):
            if not (fell := ~(value >= now - 1e-12 * np.abs(now))).any():
                break
            back = runs[fell]
            if self._bold and not retreat:
                self.following[back] = self.states.step(self.state[back])[2]
            else:
                self.following[back, theta] += self.state[back, theta]
                self.following[back, theta] /= 2
            again = self.states.step(self.following[back], self._bold)
            value[fell], counts[fell], following[fell] = again
        return value, counts, following

    def _has_converged(self, runs: Array, gain: Array) -> Array:
        if self.stopping.stop == "parameters":
            here, there = (self.states.position(s[runs]) for s in (self.state, self.following))
            return np.linalg.norm(there - here, axis=1) < self.stopping.tol
        if self.stopping.accelerate:
            remaining = np.maximum(gain * self._extrapolator.horizon[runs], self.progress[runs])
        else:
            # Gains shrink by r² a step, so those to come sum to r² / (1 − r²) times this one.
            fall = self._gain[runs] - gain
            remaining = np.where(fall > 0, np.maximum(gain, gain**2 / fall), np.inf)
            self._gain[runs] = gain
        return (remaining < self.stopping.tol) | (gain <= _ROUNDING * np.abs(self.value[runs]))

    def _extrapolate(self, runs: Array, x0: Array) -> None:
        """Jump ahead of the last two steps, take an EM step from there, and keep it if F rose."""
        jump = self._extrapolator.guess(runs, x0, self.state[runs], self.following[runs])
        # The jump may leave the parameter space. Only an M-step's result is ever judged or kept.
        landing, _, settled = self.states.step(jump, self._bold)
        value, counts, following = self.states.step(settled, self._bold)
        self.iterations[runs] += 2
        better = (value >= self.value[runs]) & np.isfinite(value) & np.isfinite(landing)
        self._extrapolator.learn(runs, better)
        self._move(runs[better], settled[better], value[better], counts[better], following[better])
        if self.stopping.stop == "gain":
            # The step from the jump is a plain one. If it gains next to nothing, none need follow.
            remaining = np.abs(value - landing) * self._extrapolator.horizon[runs]
            done = better & (100 * remaining < self.stopping.tol)
            self._finish(runs[done], CONVERGED, self.state)

    def _take_shortcut(self, run: int) -> None:
        states, one, done = self.states, np.array([run]), int(self.iterations[run])
        # A line search may overrun its allowance by some twenty steps.
        most = min(self.stopping.max_iter - done - 30, max(3 * done, _ROOM))
        if most < _ROOM or self.status[run] != RUNNING:
            return
        here = states.unpack(self.state[one])
        points, spent = states.joint.shortcut(here, states.ascent.e_step, most)
        if not spent:  # The model has none.
            self._due[run] = np.inf
            return
        value, counts, following = states.step(state := states.pack(points), self._bold)
        self.iterations[run] += spent + 1
        self._due[run], gain = self.iterations[run] + _PAUSE, value[0] - self.value[run]
        if gain > 0:
            self._move(one, state, value, counts, following)
        if abs(gain) < 100 * self.stopping.tol:  # Neither method can do better.
            self._finish(one, CONVERGED, self.state)

    def _move(
        self, runs: Array, state: Array, value: Array, counts: Array, following: Array
    ) -> None:
        self.state[runs], self.value[runs] = state, value
        self.counts[runs], self.following[runs] = counts, following
        self._record(runs)

    def _record(self, runs: Array) -> None:
        self._log.append((runs, self.iterations[runs], self.value[runs]))

    def _enforce_limit(self, runs: Array) -> None:
        spent = (self.status[runs] == RUNNING) & (self.iterations[runs] >= self.stopping.max_iter)
        self._finish(runs[spent], MAX_ITER, self.state)

    def _finish(self, runs: Array, status: str, examined: Array) -> None:
        if not len(runs):
            return
        findings = self.states.diagnose(examined[runs], self.counts[runs])
        for run, finding in zip(runs, findings, strict=True):
            self.status[run], self.reasons[run] = outcome(status, finding)


def outcome(status: str, finding: str) -> tuple[str, str]:
    """A finished run's status and the reason for it, given what `Joint.diagnose` found."""
    if finding:
        return DEGENERATE, finding
    return status, "the objective stopped being finite" if status == FAILED else ""
