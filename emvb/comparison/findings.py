"""The verdict's findings. To add one, write a rule that yields it and list the rule in `RULES`."""

from collections.abc import Callable, Iterator

import numpy as np

from emvb.arrays import Array
from emvb.bounds.trust import NARROW
from emvb.inference.loop import CONVERGED, MAX_ITER
from emvb.methods import EVIDENCE, METHODS
from emvb.report import Finding, Results, Tone
from emvb.report.tables import by_target, with_family
from emvb.report.words import grouped, listed, percent, sentence
from emvb.results import Fit
from emvb.results.display import BOUNDARY, bias_in_words
from emvb.tables import counted, nats

#: Estimates agree if none is further than this many standard deviations from the other's.
AGREEMENT = 1.0
#: An approximate E-step is flagged if it moves an estimate by this many standard errors.
BIASED = 0.25
#: A standard error under this share of the bootstrap's is far beyond the bootstrap's own noise.
OPTIMISTIC = 0.6

FITS = "Fits"
ESTIMATES = "Estimates"
COMPONENTS = "Components"
IDENTIFICATION = "Identification"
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
            text = f"{name} had {counted(count, 'divergent transition')}"
            yield Finding(FITS, Tone.CAUTION, f"{text}, so its draws may be biased.")
    if early := [name for name, fit in results.fits.items() if fit.status == MAX_ITER]:
        provisional = early[0] in results.judged
        then = "what follows is provisional" if provisional else "the verdict rests on the others"
        yield Finding(FITS, Tone.CAUTION, f"{listed(early)} stopped before converging, so {then}.")
    if not results.errors and all(fit.status == CONVERGED for fit in results.fits.values()):
        yield Finding(FITS, Tone.GOOD, f"{listed(results.fits)} converged.")
    for names, why in grouped(results.left_out):
        yield Finding(FITS, Tone.NEUTRAL, sentence(f"Left out {names}: {why}"))


def agreement(results: Results) -> Iterator[Finding]:
    """The largest distance from the yardstick's estimates, in the larger of the two sds.

    An approximate E-step that has been measured against the exact one is left to `e_steps`, and
    estimates that are not identified are arbitrary.
    """
    found = results.estimates
    base = found.yardstick or found.reference
    others = [
        name
        for name, fit in results.judged.items()
        if name not in (base, *results.biases) and not unidentified(fit)
    ]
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
    furthest = (
        f"The furthest is {found.names[place]} under {others[method]}, "
        f"{distances[method, place]:,.2f} standard deviations away."
    )
    judged = {name: row for name, row in zip(others, distances, strict=True) if (row >= 0).any()}
    if differing := [name for name, row in judged.items() if (row > AGREEMENT).any()]:
        text = (
            f"Under {listed(differing, 'or')}, {(distances > AGREEMENT).any(axis=0).sum():,} of "
            f"{counted(len(found.names), 'parameter')} moved more than one standard deviation "
            f"from {base}'s estimate."
        )
        yield Finding(ESTIMATES, Tone.CAUTION, f"{text} {furthest}")
    else:
        text = f"The estimates of {listed(judged)} agree with {base}'s, within their uncertainty."
        yield Finding(ESTIMATES, Tone.GOOD, f"{text} {furthest}")


def unidentified(fit: Fit) -> int:
    """The number of directions in which the fit's objective is known to be flat."""
    return known.unidentified if (known := fit.quick_information) else 0


def identification(results: Results) -> Iterator[Finding]:
    """Where the data leave EM's estimates undecided, or on the edge of their range."""
    if "em" not in results.usable:
        return
    # A few sequences have a few first states, so their distribution often ends on the boundary.
    lengths = results.problem.data.lengths
    excused = "initial[" if lengths is None or len(lengths) < 10 * results.problem.joint().k else ()
    notes = zip(results.estimates.names, results.estimates.methods["em"].notes, strict=True)
    edge = [name for name, note in notes if note == BOUNDARY and not name.startswith(excused)]
    if flat := unidentified(results.fits["em"]):
        text = (
            f"Under em, the likelihood is flat in {counted(flat, 'direction')}, so "
            "the data do not identify every parameter."
        )
        yield Finding(IDENTIFICATION, Tone.CAUTION, text)
    elif edge:
        which = f"{edge[0]} is" if len(edge) == 1 else f"{edge[0]} and {len(edge) - 1} more are"
        text = f"Under em, {which} on the boundary, where there is no standard error."
        yield Finding(IDENTIFICATION, Tone.CAUTION, text)


def components(results: Results) -> Iterator[Finding]:
    """The methods that left some components empty."""
    k = results.problem.joint().k
    used = {name: fit.active_components for name, fit in results.usable.items()}
    if idle := [name for name, count in used.items() if count < k]:
        text = f"{listed(idle)} used as few as {min(used.values())} of the {k} components"
        yield Finding(COMPONENTS, Tone.CAUTION, f"{text}; a smaller k may do as well.")


def e_steps(results: Results) -> Iterator[Finding]:
    """What each approximate E-step costs or, if the exact one is out of reach, that it is."""
    for name, fit in results.usable.items():
        if bias := results.biases.get(name):
            errors = bias.standard_errors.items()
            far = any((np.abs(bias.difference[n]) > BIASED * se)[se > 0].any() for n, se in errors)
            text = f"Under {with_family(fit)}, {bias_in_words(fit.joint, bias)}."
            yield Finding(E_STEPS, Tone.CAUTION if far else Tone.NEUTRAL, text)
        elif METHODS[name].approximates_e_step and fit.log_likelihood and fit.elbo:
            kl = nats(fit.log_likelihood - fit.elbo, digits=3)
            text = f"Under {with_family(fit)}, KL(q ‖ p(z | x; θ)) is {kl} nats."
            yield Finding(E_STEPS, Tone.NEUTRAL, text)
    if not results.explain.latent.tractable:
        text = "No exact E-step is affordable, so the approximate ones cannot be measured by it."
        yield Finding(E_STEPS, Tone.NEUTRAL, text)


def widths(results: Results) -> Iterator[Finding]:
    """Each approximate posterior's sds as shares of the yardstick's."""
    found = results.estimates
    approximate = [name for name in results.judged if METHODS[name].target == EVIDENCE]
    if not approximate:
        return
    if not found.yardstick:
        remedy = "" if "nuts" in results.explain.unavailable else "; a converged nuts would serve"
        text = f"There are no standard errors to check the posteriors' widths against{remedy}."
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
        text = (
            f"The intervals of {listed(sound)} are not too narrow: their sds are {low:.0%} to "
            f"{high:.0%} of {against}."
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
    """The evidence, and how far below it each bound is."""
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
    if totals := {name: total for name, d in results.diagnoses.items() if (total := d.gap.total)}:
        first = "vb" if "vb" in totals else next(iter(totals))
        others = [f"{nats(gap.value)} for {name}" for name, gap in totals.items() if name != first]
        rest = f" The gap is {listed(others)}." if others else ""
        yield Finding(BOUNDS, Tone.NEUTRAL, results.diagnoses[first].gap_in_words + rest)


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


RULES: list[Callable[[Results], Iterator[Finding]]] = [
    trouble,
    agreement,
    identification,
    components,
    e_steps,
    widths,
    resampling,
    prediction,
    bounds,
    truth,
    trust,
]
