"""The report's sections on the evidence, the gap to it, and whether to trust each posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from emvb.bounds.diagnosis import Diagnosis
from emvb.bounds.trust import HEAVY_TAIL
from emvb.report import plots
from emvb.report.page import Block, Gallery, Plot
from emvb.report.results import Results
from emvb.report.tables import MOST_PARAMETERS
from emvb.report.words import rounded
from emvb.results.display import is_learned, places
from emvb.tables import Grid


def evidence(results: Results) -> Iterator[Block]:
    groups: dict[str, list[Diagnosis]] = {}
    for each in results.diagnoses.values():
        groups.setdefault(each.target, []).append(each)
    if results.evidence:
        yield "The evidence is the probability of the data under the model and its prior."
        yield replace(results.evidence.grid(), above=())
    for target, group in groups.items():
        if results.evidence and target != results.evidence.target and (own := group[0].evidence):
            yield f"{group[0].method} keeps some blocks as points, so it bounds {target}."
            yield replace(own.grid(), above=())
        yield (
            "An ELBO falls short for three reasons: it may treat z and θ as independent; it sits "
            "on one of several equivalent labellings or signs, which is harmless; and the "
            "approximate posterior, q, has the wrong shape or misses a mode."
        )
        yield _gaps(group)
        size = plots.PANEL[0], 0.7 + 0.32 * max(len(each.ladder) for each in group)
        caption = (
            "The ladder. Filled marks are lower bounds; open ones are estimates or approximations, "
            "which can fall on either side, or off the plot. Rungs after the ELBO with symmetry "
            "use q averaged over the labellings. EUBO and CUBO estimate upper bounds, and the last "
            "rungs approximate the evidence from one point."
        )
        panel = Plot(f"Bounds on {target}", partial(plots.ladder, diagnoses=group), size)
        yield Gallery([panel], caption, [each.method for each in group])
        yield _ladder(group)


def _gaps(group: Sequence[Diagnosis]) -> Grid:
    gaps = [each.gap for each in group]
    rows = []
    for each, gap in zip(group, gaps, strict=True):
        parts = gap.factorisation, gap.symmetry, gap.shape, gap.total
        rows.append((each.method, *(str(part or "not known") for part in parts)))
    most = gaps[0].most_symmetry
    below = [f"Symmetry can cost at most {most:.2f} nats here."] if most else []
    if not gaps[0].symmetry_is_exact:
        below.append("There are too many labellings to list, so that term errs low.")
    header = ("method", "z–θ factorisation", "symmetry", "shape and modes", "whole gap")
    return Grid(header, rows, below=below)


def _ladder(group: Sequence[Diagnosis]) -> Grid:
    by_name = [{rung.name: rung for rung in each.ladder} for each in group]
    kinds = {name: rung.kind for rungs in by_name for name, rung in rungs.items()}
    rows = [
        (name, kind, *(str(rungs.get(name, "–")) for rungs in by_name))
        for name, kind in kinds.items()
    ]
    return Grid(("rung", "kind", *(each.method for each in group)), rows, left=2)


def trust(results: Results) -> Iterator[Block]:
    if not (verdicts := list(results.trusts.values())):
        return
    yield from (each.verdict for each in verdicts)
    yield (
        "Pareto k describes the tail of the ratio of the posterior to q. Above "
        f"{HEAVY_TAIL}, q is far too thin somewhere."
    )
    if corrected := [each.method for each in verdicts if each.linear_response]:
        yield (
            "Linear response corrects a standard deviation by how far q's mean moves when the "
            "posterior is tilted. Each cell gives a method's own sd, and then the corrected one."
        )
        yield _corrections(results, corrected)


def _corrections(results: Results, methods: Sequence[str]) -> Grid:
    joint, found = results.problem.joint(), results.estimates
    free = [place for place in places(joint) if is_learned(joint, place)][:MOST_PARAMETERS]
    rows = [[place.name] for place in free]
    for name in methods:
        corrected = results.trusts[name].linear_response or {}
        matched = results.fits[name].joint.reordered(corrected, found.orders[name])
        for row, place, own in zip(rows, free, found.methods[name].sd, strict=False):
            new = matched[place.block][place.position] if place.block in matched else 0
            row.append(f"{rounded(own, own)} → {rounded(new, own)}" if own > 0 and new > 0 else "–")
    return Grid(("parameter", *methods), rows)
