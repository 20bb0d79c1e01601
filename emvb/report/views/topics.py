"""Latent Dirichlet allocation: each topic's likeliest words, and how documents mix the topics."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, INK, LOOKS, PALETTE, WIDE
from emvb.report.results import Results
from emvb.report.words import shortened

_MOST_TOPICS, _TOP_WORDS, _MOST_DOCUMENTS = 12, 10, 200
_SIZE = (4.4, 2.6)


def section(results: Results) -> Iterator[Block]:
    reference = results.reference
    assert reference is not None
    vocabulary, shares = reference.joint.coords["word"], reference.counts / reference.counts.sum()
    orders = results.estimates.orders
    topics = {name: fit.parameters["topics"][orders[name]] for name, fit in results.usable.items()}
    by_size = np.argsort(-shares, kind="stable")
    coloured = np.sort(by_size[: len(PALETTE)])
    colours = dict(zip(coloured, PALETTE, strict=False))

    panels = []
    for j in np.sort(by_size[:_MOST_TOPICS]):
        own = reference.parameters["topics"][j]
        top = np.argsort(-own, kind="stable")[:_TOP_WORDS]
        draw = partial(
            _words,
            title=f"topic {j}: {shares[j]:.0%} of the words",
            words=[vocabulary[word] for word in top],
            chances={name: table[j, top] for name, table in topics.items()},
        )
        panels.append(Plot(f"The likeliest words of topic {j}", draw, _SIZE))
    caption = f"Each topic's likeliest words under {reference.method}, as each method sees them."
    if len(shares) > _MOST_TOPICS:
        caption += f" These are the largest {_MOST_TOPICS} of {len(shares):,} topics."
    yield Gallery(panels, caption, list(topics))

    proportions = reference.parameters["proportions"]
    some = proportions[:: -(-len(proportions) // _MOST_DOCUMENTS)]
    part = f"{len(some)} of " if len(some) < len(proportions) else ""
    caption = (
        f"The proportions of {part}the {len(proportions):,} documents under "
        f"{reference.method}, sorted by main topic. A bar of one colour is about one topic."
    )
    draw = partial(_mixes, proportions=some, colours=colours)
    yield Gallery([Plot("The documents' proportions of each topic", draw, WIDE)], caption)


def _words(axes: Axes, title: str, words: Sequence[str], chances: Mapping[str, Array]) -> None:
    rows = np.arange(len(words))
    for place, (method, own) in enumerate(chances.items()):
        axes.plot(own, rows + 0.5 * ((place + 0.5) / len(chances) - 0.5), **LOOKS[method].dot)
    axes.set_yticks(rows, [shortened(word, 20) for word in words])
    axes.tick_params(axis="y", length=0, labelcolor=INK)
    axes.grid(axis="y", linewidth=0.4)
    axes.locator_params(axis="x", nbins=5)
    axes.set(title=title, xlabel="probability", xlim=(0, None), ylim=(len(words) - 0.5, -0.5))


def _mixes(axes: Axes, proportions: Array, colours: Mapping[int, str]) -> None:
    """Stacked bars, with the topics that have no colour together at the top."""
    ordered = proportions[np.lexsort((-proportions.max(axis=1), proportions.argmax(axis=1)))]
    edges, floor = np.arange(len(ordered) + 1), np.zeros(len(ordered))
    bands = [(ordered[:, j], colours[j], f"topic {j}") for j in colours]
    if len(colours) < ordered.shape[1]:
        bands.append((1 - ordered[:, list(colours)].sum(axis=1), FAINT, "others"))
    for height, colour, label in bands:
        axes.stairs(floor + height, edges, baseline=floor, fill=True, color=colour, label=label)
        floor = floor + height
    axes.set(xlim=(0, len(ordered)), ylim=(0, 1), xlabel="documents", ylabel="proportion")
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1.05), fontsize=8.5, labelspacing=0.3)
