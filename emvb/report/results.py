"""What a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from importlib.metadata import version
from platform import python_version

import numpy as np

from emvb.arrays import Array
from emvb.bounds.diagnosis import Diagnosis
from emvb.bounds.marginal import Evidence
from emvb.bounds.trust import Trust
from emvb.held_out import HeldOut
from emvb.inference.loop import CONVERGED
from emvb.problem import Problem
from emvb.results import Fit
from emvb.results.bias import Bias
from emvb.stepwise import HalfStep
from emvb.tables import some
from emvb.tractability import Explanation


@dataclass(frozen=True, eq=False)
class Column:
    """One method's view of every parameter. Each array is (parameters,), NaN where unknown.

    Attributes:
        sd: A standard error, or a posterior standard deviation.
        low, high: The ends of a 95% interval.
        missing_information: The share of the variance that is due to the latent variables.
        bootstrap: The standard error from refits to new versions of the data.
        notes: Why a parameter has no `sd`, such as "on the boundary".
    """

    value: Array
    sd: Array
    low: Array
    high: Array
    missing_information: Array
    bootstrap: Array
    notes: Sequence[str]


@dataclass(frozen=True, eq=False)
class Estimates:
    """The free parameters under each method, with components numbered as in the `reference`.

    Attributes:
        orders: For each method, which of its own components each of the reference's is.
        yardstick: The method whose uncertainty the others are measured against, if any.
    """

    names: Sequence[str]
    methods: Mapping[str, Column]
    orders: Mapping[str, Array]
    reference: str | None
    yardstick: str | None

    def scale(self, methods: Sequence[str]) -> Array:
        """The yardstick's sd of each parameter or, where it has none, the methods' largest."""
        largest = np.fmax.reduce([self.methods[name].sd for name in methods])
        own = self.methods[self.yardstick].sd if self.yardstick else largest
        scale = np.where(own > 0, own, largest)
        return np.where(scale > 0, scale, np.nan)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """One model and one data set under several methods.

    Attributes:
        fits: Each method that ran to its end, whatever its status.
        errors: Each method that raised, and the message.
        left_out: Each default method that was not run, and the reason.
        held_out: The methods' predictive scores, or None if there are none.
        staircase: The terms of the bound along plain EM, from a rough start.
        evidence: ln p(x), or None where there is no estimate.
        diagnoses: For each variational fit, its ladder of bounds, its gap and whether to trust it.
        biases: For each approximate E-step, its true KL and the bias that it causes in θ.
        notes: What the reader should know about the comparison as a whole.
    """

    problem: Problem
    fits: Mapping[str, Fit]
    errors: Mapping[str, str]
    left_out: Mapping[str, str]
    explain: Explanation
    estimates: Estimates
    held_out: HeldOut | None
    staircase: Sequence[HalfStep]
    evidence: Evidence | None
    diagnoses: Mapping[str, Diagnosis]
    biases: Mapping[str, Bias]
    seed: int | None
    notes: tuple[str, ...]

    @property
    def usable(self) -> dict[str, Fit]:
        """The fits that are neither degenerate nor failed."""
        return {name: fit for name, fit in self.fits.items() if fit.usable}

    @property
    def judged(self) -> dict[str, Fit]:
        """The usable fits, less any that stopped early if EM and another can do without them."""
        settled = {name: fit for name, fit in self.fits.items() if fit.status == CONVERGED}
        suffice = len(settled) > 1 and ("em" in settled or "em" not in self.usable)
        return settled if suffice else self.usable

    @property
    def trusts(self) -> dict[str, Trust]:
        """The checks on each variational posterior that was measured."""
        return {name: each.trust for name, each in self.diagnoses.items() if each.trust}

    @property
    def reference(self) -> Fit | None:
        """The fit that numbers the components, and stands for all where a plot shows only one."""
        return self.fits.get(self.estimates.reference or "")

    @property
    def subject(self) -> str:
        """The model and the data, in a line."""
        data = self.problem.data
        return f"{self.problem.model}; n = {data.n:,.10g}; columns: {some(data.columns, 8)}"

    @property
    def versions(self) -> dict[str, str]:
        packages = ("emvb", "numpy", "scipy", "numba", "pymc")
        return {name: version(name) for name in packages} | {"python": python_version()}


class Tone(StrEnum):
    GOOD = auto()
    NEUTRAL = auto()
    CAUTION = auto()


@dataclass(frozen=True)
class Finding:
    """One computed claim, in plain words."""

    topic: str
    tone: Tone
    text: str


@dataclass(frozen=True)
class Verdict:
    """The answer in a sentence, and the findings behind it."""

    headline: str
    findings: tuple[Finding, ...]

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {f.topic}: {f.text}" for f in self.findings)])
