"""Findings on held-out prediction, the evidence and its bounds."""

from collections.abc import Iterator

import numpy as np

from emvb.methods import EVIDENCE
from emvb.report import Finding, Results, Tone
from emvb.report.tables import by_target
from emvb.report.words import listed, sentence
from emvb.tables import nats

PREDICTION, BOUNDS = "Prediction", "Bounds"


def prediction(results: Results) -> Iterator[Finding]:
    """Whether any method predicts held-out rows better, by the paired 95% interval."""
    if not (held := results.held_out):
        return
    for name, score in held.scores.items():
        if not np.isfinite(score.total.value):
            text = f"{name} has no finite held-out total: {'; '.join(score.notes)}"
            yield Finding(PREDICTION, Tone.CAUTION, sentence(text))
    gaps, among = held.differences, f"{held.n:,.10g} held-out observations"
    if behind := {name: gap for name, gap in gaps.items() if gap.is_clear}:
        losses = listed(f"{name} by {nats(-gap.value, gap.se, 1)}" for name, gap in behind.items())
        text = f"On {among}, {held.best} beats {losses} nats, which is more than chance explains."
        yield Finding(PREDICTION, Tone.CAUTION, text)
    elif gaps:
        last, gap = min(gaps.items(), key=lambda item: item[1].value)
        low, high = (nats(end - gap.value) for end in (-gap.margin, gap.margin))
        why = f"chance can explain (95% interval {low} to {high})"
        text = (
            f"No method predicts clearly better. On {among} the widest gap, {held.best} over "
            f"{last}, is {nats(-gap.value)} nats, which "
            f"{'is too small to matter' if -gap.value > gap.margin else why}."
        )
        yield Finding(PREDICTION, Tone.GOOD, text)


def bounds(results: Results) -> Iterator[Finding]:
    """The tightest lower bound on the evidence. Likelihoods have another target, and stay out."""
    fits = by_target(results.usable.values()).get(EVIDENCE, [])
    if len(fits) > 1 and not (results.evidence and results.evidence.reliable):
        best, worst = fits[0], fits[-1]
        lead = (best.elbo or 0.0) - (worst.elbo or 0.0)
        text = (
            f"{best.method} has the highest lower bound on the evidence ln p(x), "
            f"{nats(best.elbo, best.elbo_se)} nats, which is {nats(lead)} above {worst.method}'s."
        )
        yield Finding(BOUNDS, Tone.NEUTRAL, text)


def truth(results: Results) -> Iterator[Finding]:
    """The evidence, or why there is none to rely on."""
    if (evidence := results.evidence) and evidence.reliable:
        value = nats(evidence.log_evidence, evidence.log_evidence_se)
        text = f"The evidence {evidence.target} is {value} nats, by {evidence.method}."
        if evidence.prior_follows_scale:
            text += " The default prior was set from the data's own scale."
        if changes := [abs(each.change) for each in evidence.sensitivity if each.reliable]:
            text += f" A prior half or twice as wide moves it by up to {max(changes):.1f} nats."
        yield Finding(BOUNDS, Tone.NEUTRAL, text)
    elif evidence:
        state = "out of reach" if np.isnan(evidence.log_evidence) else "not reliable"
        text = f"The evidence is {state}, so no gap to it is given: {evidence.notes[0]}"
        yield Finding(BOUNDS, Tone.CAUTION, sentence(text))


def shortfalls(results: Results) -> Iterator[Finding]:
    """How far below the evidence each bound is, and for one of them, why."""
    totals = {name: d.gap.total.value for name, d in results.diagnoses.items() if d.gap.total}
    first, sentences = "vb" if "vb" in totals else next(iter(totals), None), []
    if (evidence := results.evidence) and evidence.reliable:
        for fit in by_target(results.usable.values()).get(evidence.target, []):
            if fit.posterior_sd and fit.elbo is not None:
                totals.setdefault(fit.method, evidence.log_evidence - fit.elbo)
    if first:
        sentences.append(results.diagnoses[first].gap_in_words)
    if others := [f"{nats(gap)} for {name}" for name, gap in totals.items() if name != first]:
        sentences.append(f"The gap to the evidence, in nats, is {listed(others)}.")
    if sentences:
        yield Finding(BOUNDS, Tone.NEUTRAL, " ".join(sentences))
