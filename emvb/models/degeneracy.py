"""When a maximum of the likelihood is an artefact. No rule here depends on the data's units.

A component with a covariance block of b columns is degenerate if it is

- empty: it explains almost no rows;
- collapsed: in some direction its spread is zero to working precision; or
- spurious: it has fewer than b + `FEW_ROWS` effective rows, and in some direction less than
  `THIN` of the other components' pooled variance. Rows are discounted by the share of the emptiest
  column that is missing.

So a tight cluster with many rows stands, and so does a small one of ordinary spread. Priors bound
the likelihood, so the rules apply only to blocks that are estimated without theirs.
"""

from collections.abc import Callable

import numpy as np

from emvb.arrays import Array
from emvb.families import Family
from emvb.kernels.linalg import diagonal, whiten
from emvb.priors import Beliefs
from emvb.priors.normal import grouped

EMPTY = 1e-6
FEW_ROWS = 9
THIN = 1e-3


def diagnose(
    family: Family, beliefs: Beliefs, counts: Array, order: Callable[[Beliefs], Array]
) -> list[str]:
    """For each member of the batch, what is wrong with it, numbering components in `order`."""
    unprotected = not any(block.role.uses_prior for block in family.blocks.values())
    empty = counts < EMPTY * np.minimum(counts.sum(axis=1, keepdims=True), 1)
    collapsed, spurious = np.zeros((2, *counts.shape), dtype=bool)
    for centres, blocks in family.spreads(beliefs):
        collapsed |= _is_singular(centres, blocks)
        few = counts * family.profile.seen.min() < blocks.shape[-1] + FEW_ROWS
        if blocks.shape[1] > 1 and few.any():
            spurious |= few & (_relative_spread(blocks, counts) < THIN)
    reasons = [""] * len(counts)
    if not (collapsed | spurious | empty).any():
        return reasons
    findings = {
        "has collapsed onto {:.3g} row(s), which have no spread in some direction": collapsed,
        "is a thin spike on only {:.3g} effective row(s)": spurious,
    }
    findings = {phrase: flags & ~empty for phrase, flags in findings.items()}
    ranks = np.argsort(order(beliefs), axis=1)
    for phrase, flags in (findings | {"is empty": empty & unprotected}).items():
        for member, j in np.argwhere(flags):
            if not reasons[member]:
                reasons[member] = f"component {ranks[member, j]} {phrase.format(counts[member, j])}"
    return reasons


def _is_singular(centres: Array, blocks: Array) -> Array:
    """Whether a column's variance given the earlier ones is lost in rounding, (batch, k)."""
    conditional = diagonal(whiten(blocks)[0]) ** -2.0
    resolution = (1e-14 * grouped(centres, blocks.shape[-1])) ** 2 + 1e-12 * diagonal(blocks)
    return ~(conditional > resolution).all(axis=(2, 3))


def _relative_spread(blocks: Array, counts: Array) -> Array:
    """The least ratio, over directions, of each component's variance to the others' pooled one."""
    others = counts[:, None, :] * (1 - np.eye(counts.shape[1]))
    pooled = np.einsum("sij,sj...->si...", others / others.sum(axis=2, keepdims=True), blocks)
    factors, _ = whiten(pooled)
    ratios = factors @ blocks @ factors.mT
    usable = np.isfinite(ratios).all(axis=(-2, -1), keepdims=True)
    return np.linalg.eigvalsh(np.where(usable, ratios, np.eye(blocks.shape[-1]))).min(axis=(2, 3))
