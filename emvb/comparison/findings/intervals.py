"""Findings on whether each method's uncertainty can be believed."""

from collections.abc import Iterator

import numpy as np

from emvb.arrays import Array
from emvb.bounds.trust import NARROW
from emvb.methods import EVIDENCE, METHODS
from emvb.report import Finding, Results, Tone
from emvb.report.words import listed, percent
from emvb.tables import counted

#: A standard error under this share of the bootstrap's is far beyond the bootstrap's own noise.
OPTIMISTIC = 0.6

INTERVALS, POSTERIORS = "Intervals", "Posteriors"


def widths(results: Results) -> Iterator[Finding]:
    """Each approximate posterior's sds as shares of the yardstick's."""
    found = results.estimates
    approximate = [name for name in results.judged if METHODS[name].target == EVIDENCE]
    if not approximate:
        return
    if not found.yardstick:
        remedy = "" if "nuts" in results.explain.unavailable else "; a converged nuts would serve"
        text = f"Without em's standard errors, the posteriors' widths have no yardstick{remedy}."
        yield Finding(INTERVALS, Tone.NEUTRAL, text)
        return
    truth = found.methods[found.yardstick].sd
    against = "em's standard errors" if found.yardstick == "em" else "the sds from nuts"
    sound, trusts = {}, results.trusts
    for name in approximate:
        ratios = found.methods[name].sd / np.where(truth > 0, truth, np.nan)
        if (ratios < NARROW).any():
            yield _narrow(results, name, ratios, against)
        # A posterior that its own checks find too narrow is left to `trust`.
        elif (ratios > 0).any() and not (name in trusts and trusts[name].too_narrow):
            sound[name] = np.nanmin(ratios), np.nanmax(ratios)
    if sound:
        low, high = np.min(list(sound.values())), np.max(list(sound.values()))
        span = " to ".join(dict.fromkeys([f"{low:.0%}", f"{high:.0%}"]))
        text = (
            f"The intervals of {listed(sound)} are not too narrow: their sds are {span} of "
            f"{against}."
        )
        yield Finding(INTERVALS, Tone.GOOD if high <= 1 / NARROW else Tone.NEUTRAL, text)


def _narrow(results: Results, name: str, ratios: Array, against: str) -> Finding:
    """The finding on a posterior that has some sd well under the yardstick's."""
    found, least, check = results.estimates, percent(np.nanmin(ratios)), results.trusts.get(name)
    if found.yardstick == "em" and check and check.trusted:
        text = (
            f"{name}'s sds are as little as {least} of {against}, which assume many rows and no "
            "prior. They pass the checks against the posterior itself."
        )
        return Finding(INTERVALS, Tone.NEUTRAL, text)
    text = (
        f"{name}'s intervals are too narrow for {(ratios < NARROW).sum():,} of "
        f"{counted(np.isfinite(ratios).sum(), 'parameter')}. Its sds are typically "
        f"{percent(np.nanmedian(ratios))} of {against}, and only {least} for "
        f"{found.names[int(np.nanargmin(ratios))]}."
    )
    if found.yardstick == "em" and results.problem.data.n < 10 * results.problem.joint().size:
        text += " With so few rows, em's standard errors are themselves rough."
    return Finding(INTERVALS, Tone.CAUTION, text)


def resampling(results: Results) -> Iterator[Finding]:
    """Whether the bootstrap contradicts EM's standard errors."""
    if not (em := results.estimates.methods.get("em")):
        return
    ratios = em.sd / np.where(em.bootstrap > 0, em.bootstrap, np.nan)
    if (ratios < OPTIMISTIC).any():
        text = (
            f"em's standard error for {results.estimates.names[int(np.nanargmin(ratios))]} is only "
            f"{percent(np.nanmin(ratios))} of the bootstrap's. The likelihood may be far from "
            "quadratic there, or the model may fit the data poorly."
        )
        yield Finding(INTERVALS, Tone.NEUTRAL, text)


def trust(results: Results) -> Iterator[Finding]:
    """Whether each variational posterior can be used as it is, and if not, the chief reason."""
    trusts = {name: each for name, each in results.trusts.items() if name in results.judged}
    if sound := {name: each for name, each in trusts.items() if each.trusted}:
        text = f"The posterior from {listed(sound, 'or')} can be used as it is."
        if any(each.shape is None for each in sound.values()):
            text += " Without a reliable evidence, though, a missed mode cannot be ruled out."
        yield Finding(POSTERIORS, Tone.GOOD, text)
    for name, each in trusts.items():
        if name not in sound:
            text = f"{each.conclusion} {each.doubts[0]} {each.remedy}"
            yield Finding(POSTERIORS, Tone.CAUTION, text)
