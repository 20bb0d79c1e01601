"""Findings on how the fits went, and on whether their estimates agree."""

from collections.abc import Iterator

import numpy as np

from emvb.inference.loop import CONVERGED, MAX_ITER
from emvb.methods import METHODS
from emvb.report import Finding, Results, Tone
from emvb.report.tables import with_family
from emvb.report.words import grouped, listed, sentence
from emvb.results import Fit
from emvb.results.display import BOUNDARY, bias_in_words
from emvb.tables import counted, nats

#: Estimates agree if none is further than this many standard deviations from the other's.
AGREEMENT = 1.0
#: An approximate E-step is flagged if it moves an estimate by this many standard errors.
BIASED = 0.25

FITS, ESTIMATES, E_STEPS = "Fits", "Estimates", "E-steps"
IDENTIFICATION, COMPONENTS = "Identification", "Components"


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
