"""The verdict. To add a sentence, write a rule that yields findings and list it in `RULES`."""

from collections.abc import Callable, Iterator

import numpy as np

from emvb.bounds.trust import NARROW
from emvb.inference.loop import CONVERGED, MAX_ITER
from emvb.methods import EVIDENCE, METHODS
from emvb.report import Finding, Results, Tone, Verdict
from emvb.report.tables import by_target, with_family
from emvb.report.words import listed, percent, sentence
from emvb.results.display import BOUNDARY, bias_in_words
from emvb.tables import nats

#: Estimates agree if none is further than this many standard deviations from the other's.
AGREEMENT = 1.0
#: An approximate E-step is flagged if it moves an estimate by this many standard errors.
BIASED = 0.25

FITS = "Fits"
ESTIMATES = "Estimates"
E_STEPS = "E-steps"
INTERVALS = "Intervals"
PREDICTION = "Prediction"
BOUNDS = "Bounds"
POSTERIORS = "Posteriors"


def trouble(results: Results) -> Iterator[Finding]:
    """Whatever failed, collapsed, stopped early or was not run."""
    for name, error in results.errors.items():
        yield Finding(FITS, Tone.CAUTION, sentence(f"{name} failed: {error}"))
    for name, fit in results.fits.items():
        if not fit.usable:
            why = next((n for n in fit.notes if n.startswith("the fit is")), f"it is {fit.status}")
            yield Finding(FITS, Tone.CAUTION, sentence(f"Do not use {name}'s estimates; {why}"))
        elif count := fit.diagnostics.get("divergences"):
            text = f"{name} had {count:,.0f} divergent transition(s), so its draws may be biased."
            yield Finding(FITS, Tone.CAUTION, text)
    if early := [name for name, fit in results.fits.items() if fit.status == MAX_ITER]:
        text = f"{listed(early)} stopped before converging, so what follows is provisional."
        yield Finding(FITS, Tone.CAUTION, text)
    if not results.errors and all(fit.status == CONVERGED for fit in results.fits.values()):
        yield Finding(FITS, Tone.GOOD, f"{listed(results.fits)} converged.")
    for why in dict.fromkeys(results.left_out.values()):
        names = listed(name for name, own in results.left_out.items() if own == why)
        yield Finding(FITS, Tone.NEUTRAL, sentence(f"Left out {names}: {why}"))


def identification(results: Results) -> Iterator[Finding]:
    """Where the data leave the estimates undecided, or on the edge of their range."""
    if flaw := _flaw_of_em(results):
        yield Finding(ESTIMATES, Tone.CAUTION, f"Under em, {flaw}.")
    idle = [n for n, fit in results.usable.items() if fit.active_components < fit.joint.k]
    if idle:
        fewest = min(results.fits[name].active_components for name in idle)
        text = (
            f"{listed(idle)} used as few as {fewest} of the {results.problem.joint().k} components"
        )
        yield Finding(ESTIMATES, Tone.CAUTION, f"{text}; a smaller k may do as well.")


def _flaw_of_em(results: Results) -> str | None:
    if not ("em" in results.usable and (known := results.fits["em"].quick_information)):
        return None
    if known.unidentified:
        return (
            f"the likelihood is flat in {known.unidentified} direction(s), so the data do not "
            "identify every parameter"
        )
    # A few sequences have a few first states, so their distribution often ends on the boundary.
    lengths = results.problem.data.lengths
    excused = "initial[" if lengths is None or len(lengths) < 10 * results.problem.joint().k else ()
    notes = zip(results.estimates.names, results.estimates.methods["em"].notes, strict=True)
    edge = [name for name, note in notes if note == BOUNDARY and not name.startswith(excused)]
    if not edge:
        return None
    which = f"{edge[0]} is" if len(edge) == 1 else f"{edge[0]} and {len(edge) - 1} more are"
    return f"{which} on the boundary, where there is no standard error"


def agreement(results: Results) -> Iterator[Finding]:
    """The largest distance from the yardstick's estimates, in the larger of the two sds."""
    found = results.estimates
    base = found.yardstick or found.reference
    others = [name for name in results.usable if name != base and name not in results.biases]
    if not (base and others and found.names):
        return
    own, theirs = found.methods[base], [found.methods[name] for name in others]
    spread = np.fmax(own.sd, [column.sd for column in theirs])
    gaps = np.abs([column.value - own.value for column in theirs])
    inside = np.array(own.notes) != BOUNDARY
    distances = gaps / np.where((spread > 0) & inside, spread, np.nan)
    if np.isnan(distances).all():
        return
    method, place = divmod(int(np.nanargmax(distances)), len(found.names))
    worst, where = distances[method, place], f"{found.names[place]} under {others[method]}"
    if worst <= AGREEMENT:
        text = (
            f"The methods agree within their uncertainty: the furthest from {base}'s estimate is "
            f"{where}, at {worst:.2f} standard deviations."
        )
        yield Finding(ESTIMATES, Tone.GOOD, text)
        return
    apart = (distances > AGREEMENT).any(axis=0).sum()
    text = (
        f"The methods differ: {apart:,} of {len(found.names):,} parameters are more than one "
        f"standard deviation from {base}'s estimate, most of all {where}, at {worst:,.1f}."
    )
    yield Finding(ESTIMATES, Tone.CAUTION, text)


def e_steps(results: Results) -> Iterator[Finding]:
    """What each approximate E-step costs or, if the exact one is out of reach, that it is."""
    for name, bias in results.biases.items():
        fit, errors = results.fits[name], bias.standard_errors
        far = any(
            (np.abs(bias.difference[n]) > BIASED * se)[se > 0].any() for n, se in errors.items()
        )
        text = f"Under {with_family(fit)}, {bias_in_words(fit.joint, bias)}."
        yield Finding(E_STEPS, Tone.CAUTION if far else Tone.NEUTRAL, text)
    for name, fit in results.usable.items():
        if METHODS[name].approximates_e_step and name not in results.biases:
            if fit.log_likelihood is None or fit.elbo is None:
                continue
            kl = nats(fit.log_likelihood - fit.elbo, digits=3)
            text = f"Under {with_family(fit)}, KL(q ‖ p(z | x; θ)) is {kl} nats."
            yield Finding(E_STEPS, Tone.NEUTRAL, text)
    if not results.explain.latent.tractable:
        text = "No exact E-step is affordable, so the approximate ones cannot be measured by it."
        yield Finding(E_STEPS, Tone.NEUTRAL, text)


def widths(results: Results) -> Iterator[Finding]:
    """Each approximate posterior's sds as shares of the yardstick's."""
    found = results.estimates
    approximate = [name for name in results.usable if METHODS[name].target == EVIDENCE]
    if not approximate:
        return
    if not found.yardstick:
        remedy = "" if "nuts" in results.explain.unavailable else "; a converged nuts would serve"
        text = f"There are no standard errors to check the posteriors' widths against{remedy}."
        yield Finding(INTERVALS, Tone.NEUTRAL, text)
        return
    truth = found.methods[found.yardstick].sd
    against = "em's standard errors" if found.yardstick == "em" else "the sds from nuts"
    sound = {}
    for name in approximate:
        ratios = found.methods[name].sd / np.where(truth > 0, truth, np.nan)
        if np.isnan(ratios).all():
            continue
        if (least := np.nanmin(ratios)) >= NARROW:
            sound[name] = least, np.nanmax(ratios)
            continue
        text = (
            f"{name}'s intervals are too narrow for {(ratios < NARROW).sum():,} of "
            f"{np.isfinite(ratios).sum():,} parameters. Its sds are typically "
            f"{percent(np.nanmedian(ratios))} of {against}, and only {percent(least)} for "
            f"{found.names[int(np.nanargmin(ratios))]}."
        )
        check = results.diagnoses[name].trust if name in results.diagnoses else None
        if found.yardstick == "em" and check and check.trusted:
            text = (
                f"{name}'s sds are as little as {percent(least)} of {against}, but they pass the "
                "checks against its own posterior. Standard errors assume many rows and no prior."
            )
            yield Finding(INTERVALS, Tone.NEUTRAL, text)
        else:
            yield Finding(INTERVALS, Tone.CAUTION, text + _few_rows(results))
    if sound:
        low, high = np.min(list(sound.values())), np.max(list(sound.values()))
        text = (
            f"The intervals of {listed(sound)} are not too narrow: their sds are {low:.0%} to "
            f"{high:.0%} of {against}."
        )
        yield Finding(INTERVALS, Tone.GOOD if high <= 1 / NARROW else Tone.NEUTRAL, text)


def _few_rows(results: Results) -> str:
    if (
        results.estimates.yardstick != "em"
        or results.problem.data.n >= 10 * results.problem.joint().size
    ):
        return ""
    return " With so few rows, em's standard errors are themselves rough."


def prediction(results: Results) -> Iterator[Finding]:
    """Whether any method predicts held-out rows better, beyond the paired error."""
    if not (held := results.held_out):
        return
    for name, score in held.scores.items():
        if not np.isfinite(score.total.value):
            text = f"{name} has no finite held-out total: {'; '.join(score.notes)}"
            yield Finding(PREDICTION, Tone.CAUTION, sentence(text))
    gaps = held.differences
    if behind := {name: gap for name, gap in gaps.items() if gap.is_clear}:
        losses = listed(f"{name} by {nats(-gap.value, gap.se, 1)}" for name, gap in behind.items())
        text = f"On held-out data {held.best} beats {losses} nats, beyond the paired error."
        yield Finding(PREDICTION, Tone.CAUTION, text)
    elif gaps:
        last, gap = min(gaps.items(), key=lambda item: item[1].value)
        why = "too small to matter" if -gap.value > gap.margin else "within its paired error"
        text = (
            f"No method predicts held-out data clearly better: the widest gap, {held.best} over "
            f"{last}, is {why} ({nats(-gap.value, gap.se)} nats in {held.n:,.10g} observations)."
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
    """The evidence, and how far below it each bound is."""
    if (evidence := results.evidence) and evidence.reliable:
        value = nats(evidence.log_evidence, evidence.log_evidence_se)
        text = f"The evidence {evidence.target} is {value} nats, by {evidence.method}."
        if evidence.prior_follows_scale:
            text += " It depends on the data's scale, through the default prior."
        if changes := [abs(each.change) for each in evidence.sensitivity if each.reliable]:
            text += f" A prior half or twice as wide moves it by up to {max(changes):.1f}."
        yield Finding(BOUNDS, Tone.NEUTRAL, text)
    elif evidence:
        text = f"The evidence is not reliable, so no gap to it is given: {evidence.notes[0]}"
        yield Finding(BOUNDS, Tone.CAUTION, sentence(text))
    if measured := [each for each in results.diagnoses.values() if each.gap.total]:
        first = next((each for each in measured if each.method == "vb"), measured[0])
        others = [
            f"{nats(each.gap.total.value)} for {each.method}"
            for each in measured
            if each is not first and each.gap.total
        ]
        rest = f" The gap is {listed(others)}." if others else ""
        yield Finding(BOUNDS, Tone.NEUTRAL, first.gap_in_words + rest)


def trust(results: Results) -> Iterator[Finding]:
    """Whether each variational posterior can be used as it is."""
    verdicts = [each.trust for each in results.diagnoses.values() if each.trust]
    if sound := [each.method for each in verdicts if each.trusted]:
        text = f"The posterior from {listed(sound)} can be used as it is."
        if any(each.trusted and each.shape is None for each in verdicts):
            text += " Without a reliable evidence, though, a missed mode cannot be ruled out."
        yield Finding(POSTERIORS, Tone.GOOD, text)
    doubted = {each.method: each.remedy for each in verdicts if not each.trusted}
    for remedy in dict.fromkeys(doubted.values()):
        names = listed(name for name, own in doubted.items() if own == remedy)
        text = f"The posterior from {names} should not be used as it is. {remedy}"
        yield Finding(POSTERIORS, Tone.CAUTION, text)


RULES: list[Callable[[Results], Iterator[Finding]]] = [
    trouble,
    agreement,
    identification,
    e_steps,
    widths,
    prediction,
    bounds,
    truth,
    trust,
]


def judge(results: Results) -> Verdict:
    findings = tuple(finding for rule in RULES for finding in rule(results))
    return Verdict(_headline(results), findings)


def _headline(results: Results) -> str:
    usable = results.usable
    if not usable:
        return "No method gave a usable fit."
    if not results.explain.latent.tractable:
        apart = any(finding.tone is Tone.CAUTION for finding in agreement(results))
        how = "differ by more than their uncertainty" if apart else "do not clearly differ"
        rest = f"; the estimates of {listed(usable)} {how}" if len(usable) > 1 else ""
        return f"Exact EM is out of reach here, and the E-step has to be approximated{rest}."
    if "em" not in usable and ("em" in results.fits or "em" in results.errors):
        return f"EM is not enough here: it gave no usable fit, unlike {listed(usable)}."
    if len(usable) == 1:
        return f"Only {listed(usable)} gave a fit, so there is nothing to compare it with."
    if any(fit.status == MAX_ITER for fit in usable.values()):
        return "It is too early to say: not every method has converged."
    if "em" in usable and (shortfall := _shortfall_of_em(results)):
        return f"EM is not enough here: {shortfall}."
    tones = {finding.tone for finding in agreement(results)}
    if not tones and results.biases:
        return "The exact E-step is affordable here, and shows what each approximate one costs."
    if not tones:
        return "These methods give no uncertainty by which to judge their differences."
    if Tone.CAUTION in tones:
        return "The method matters here: the estimates differ by more than their uncertainty."
    narrow = any(finding.tone is Tone.CAUTION for finding in widths(results))
    caveat = " But some variational intervals are too narrow." if narrow else ""
    if not narrow and any(finding.tone is Tone.CAUTION for finding in trust(results)):
        caveat = " But not every variational posterior can be used as it is."
    if "em" not in usable or not any(METHODS[name].is_bayesian for name in usable):
        return f"The methods agree on the estimates.{caveat}"
    if _flaw_of_em(results):
        return "The methods agree where EM has standard errors, but it lacks some."
    held = results.held_out
    tested = held and held.differences and "em" in (held.best, *held.differences)
    alike = " and predict no better" if tested else ""
    return f"EM is enough here: the Bayesian fits reach the same estimates{alike}.{caveat}"


def _shortfall_of_em(results: Results) -> str | None:
    if (known := results.fits["em"].quick_information) and known.unidentified:
        return "the data alone do not identify the parameters"
    if not (held := results.held_out) or "em" not in held.scores or held.best in (None, "em"):
        return None
    if held.scores["em"].impossible:
        return "it gives some held-out observations no probability at all"
    beaten = "em" in held.differences and held.differences["em"].is_clear
    return f"{held.best} predicts held-out data better" if beaten else None
