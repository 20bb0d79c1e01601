"""What a search ends with: its best run, and how the others fared."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.inference.loop import DEGENERATE, Runs
from emvb.inference.race import AGREEMENT, standings, winner
from emvb.joint import Joint
from emvb.priors import Beliefs
from emvb.priors.block import permuted


@dataclass(frozen=True)
class Tally:
    """How the starts fared.

    Attributes:
        tried: How many there were.
        agreed: How many reached the optimum that is reported. Starts that trail are abandoned, so
            more might have. It is 0 if only a split-and-merge move reached it.
        degenerate: How many were set aside.
        moves: How many split-and-merge moves were accepted.
        rows: How many rows the search used.
        collapse: What was wrong with the first that was set aside.
    """

    tried: int
    agreed: int
    degenerate: int
    moves: int
    rows: int
    collapse: str = ""


@dataclass(frozen=True, eq=False)
class Optimum:
    """The winning run.

    Attributes:
        memory: What its last local step left, unless its components have since been reordered.
        draws: For Monte Carlo EM, the draws in its last E-step.
    """

    beliefs: Beliefs
    start: Beliefs
    value: float
    counts: Array
    status: str
    reason: str
    iterations: int
    history: Array
    tally: Tally
    memory: Array | None = None
    draws: int = 0

    def in_order(self, joint: Joint) -> "Optimum":
        """The standard one of its symmetric copies."""
        standard = joint.canonical(self.beliefs)
        order = joint.order(standard)
        if standard is self.beliefs and order[0].tolist() == list(range(joint.k)):
            return self
        return replace(
            self,
            beliefs=permuted(joint.blocks, standard, order),
            start=permuted(joint.blocks, self.start, order),
            counts=self.counts[order[0]] if joint.k > 1 else self.counts,
            memory=None,
        )


@dataclass(frozen=True, eq=False)
class Leader:
    """One of the `runs` of a finished race, which is `moves` away from the race of the starts."""

    runs: Runs
    run: int
    opening: Runs
    moves: int = 0

    @classmethod
    def of(cls, opening: Runs) -> "Leader":
        return cls(opening, winner(opening), opening)

    def beaten_by(self, rivals: Runs) -> "Leader":
        return Leader(rivals, winner(rivals), self.opening, self.moves + 1)

    @property
    def value(self) -> float:
        return float(self.runs.value[self.run])

    @property
    def status(self) -> str:
        return self.runs.status[self.run]

    @property
    def counts(self) -> Array:
        return self.runs.counts[self.run]

    @property
    def theta(self) -> Array:
        """Its state without the memory, which would mean nothing on other rows."""
        return self.runs.state[self.run, : self.runs.states.size]

    @property
    def beliefs(self) -> Beliefs:
        return self.runs.states.unpack(self.theta[None].copy())

    @cached_property
    def labels(self) -> Array:
        """(k, rows) q(z) where the run stood when first asked, for a joint with labels."""
        sweep = self.runs.states.sweep
        return sweep.marginals(self.beliefs)[0] / sweep.data.frequencies()

    @property
    def supporters(self) -> int:
        """How many of the starts have come to the same height."""
        return int(np.count_nonzero(np.abs(standings(self.opening) - self.value) < AGREEMENT))

    @property
    def tally(self) -> Tally:
        opening, rows = self.opening, len(self.runs.states.sweep.data)
        lost = opening.reasons[opening.status == DEGENERATE]
        return Tally(len(opening.value), self.supporters, len(lost), self.moves, rows, *lost[:1])

    def optimum(self) -> Optimum:
        """The run, with its components in the standard order."""
        runs, run, states = self.runs, self.run, self.runs.states
        return Optimum(
            beliefs=self.beliefs,
            start=states.unpack(runs.starts[[run]]),
            value=self.value,
            counts=self.counts,
            status=self.status,
            reason=runs.reasons[run],
            iterations=int(runs.iterations[run]),
            history=runs.history(run),
            tally=self.tally,
            memory=runs.following[[run], states.size :],
        ).in_order(states.joint)
