"""The verdict: every finding, under one sentence that sums them up."""

import math
from collections.abc import Sequence

from emvb.comparison.findings import RULES
from emvb.comparison.findings.fits import ESTIMATES, IDENTIFICATION, unidentified
from emvb.comparison.findings.intervals import INTERVALS, POSTERIORS
from emvb.held_out import HeldOut
from emvb.inference.loop import MAX_ITER
from emvb.methods import METHODS
from emvb.report import Finding, Results, Tone, Verdict
from emvb.report.words import listed


def judge(results: Results) -> Verdict:
    findings = tuple(finding for rule in RULES for finding in rule(results))
    return Verdict(_headline(results, findings), findings)


def _headline(results: Results, findings: Sequence[Finding]) -> str:
    usable = results.usable
    compared = any(finding.topic == ESTIMATES for finding in findings)
    cautions = {finding.topic for finding in findings if finding.tone is Tone.CAUTION}
    if not usable:
        return "No method gave a usable fit."
    if not results.explain.latent.tractable:
        how = "differ by more than" if ESTIMATES in cautions else "agree within"
        rest = f"; the methods' estimates {how} their uncertainty" if compared else ""
        return f"Exact EM is out of reach here, and the E-step has to be approximated{rest}."
    if "em" not in usable and ("em" in results.fits or "em" in results.errors):
        return f"EM is not enough here: it gave no usable fit, unlike {listed(usable)}."
    if len(usable) == 1:
        return f"Only {listed(usable)} gave a fit, so there is nothing to compare it with."
    if early := [name for name, fit in results.judged.items() if fit.status == MAX_ITER]:
        return f"It is too early to say: {listed(early)} stopped before converging."
    if "em" in usable and (shortfall := _shortfall_of_em(results)):
        return f"EM is not enough here: {shortfall}."
    if not compared and results.biases:
        return "The exact E-step is affordable here, and shows what each approximate one costs."
    if not compared:
        return "These methods give no uncertainty by which to judge their differences."
    if ESTIMATES in cautions:
        return "The method matters here: the estimates differ by more than their uncertainty."
    return _agreed(results, cautions) + _caveat(cautions)


def _shortfall_of_em(results: Results) -> str | None:
    if unidentified(results.fits["em"]):
        return "the data alone do not identify the parameters"
    if not (held := results.held_out) or "em" not in held.scores or held.best in (None, "em"):
        return None
    if held.scores["em"].impossible:
        return "it gives some held-out observations no probability at all"
    if math.isnan(held.scores["em"].total.value):
        return "it gives no usable fit once some of the rows are held out"
    if "em" not in held.differences or not held.differences["em"].is_clear:
        return None
    return f"{_winner(results, held)} predicts held-out data better"


def _winner(results: Results, held: HeldOut) -> str | None:
    """The best predictor, unless only a rival that ties with it, and beats EM, can be trusted."""
    tied = [name for name, gap in held.differences.items() if not gap.is_clear]
    trusted = [name for name, trust in results.trusts.items() if trust.trusted]
    for name in (held.best, *tied):
        if name in trusted:
            gain = held.scores[name].minus(held.scores["em"])
            if gain.is_clear and gain.value > 0:
                return name
    return held.best


def _agreed(results: Results, cautions: set[str]) -> str:
    """What follows for EM when the estimates agree."""
    judged, held = results.judged, results.held_out
    if "em" not in judged or not any(METHODS[name].is_bayesian for name in judged):
        return "The methods agree on the estimates."
    if IDENTIFICATION in cautions:
        return "The Bayesian fits agree with EM where it has standard errors, but it lacks some."
    tested = held and held.differences and "em" in (held.best, *held.differences)
    alike = ", and do not clearly predict better" if tested else ""
    return f"EM is enough here: the Bayesian fits agree with its estimates{alike}."


def _caveat(cautions: set[str]) -> str:
    if INTERVALS in cautions:
        return " Some variational intervals are too narrow."
    return " Not every variational posterior can be used as it is." * (POSTERIORS in cautions)
