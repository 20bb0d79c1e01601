"""How integrating blocks of θ out links a model's labels, found by variable elimination.

Labels are the integers 0, 1, ..., one for each row; blocks of parameters are their names.
"""

from collections.abc import Collection, Iterable

from emvb.models.labels import LabelJoint

type Scope = frozenset[int | str]

# Two sizes of data are enough to see whether the largest table grows with the number of rows.
_FEW, _MORE = 6, 12


def factors(joint: LabelJoint, rows: int) -> list[Scope]:
    """The variables of each factor of p(x, z | θ) over a few rows. Fixed blocks are constants."""
    free, scopes = set(joint.free), list[Scope]()
    for row in range(rows):
        scopes.append(frozenset({row, *(free & set(joint.family.blocks))}))
        for block, lags in joint.structure.lags.items():
            if (row >= max(lags)) if lags else row == 0:
                scopes.append(frozenset({row, *(row - lag for lag in lags), *(free & {block})}))
    return scopes


def condition(scopes: Iterable[Scope], given: Collection[str]) -> list[Scope]:
    """The factors once some blocks are known."""
    return [scope - set(given) for scope in scopes]


def integrate(scopes: list[Scope], variable: int | str) -> tuple[list[Scope], Scope]:
    """Sum or integrate a variable out, which joins its factors. Also returns their joint scope."""
    joined = frozenset[int | str]().union(*(scope for scope in scopes if variable in scope))
    return [scope for scope in scopes if variable not in scope] + [joined - {variable}], joined


def largest_table(scopes: list[Scope]) -> int:
    """The most labels in one table, when the label with the fewest neighbours goes first."""
    labels, largest = {v for scope in scopes for v in scope if isinstance(v, int)}, 0
    while labels:
        label = min(sorted(labels), key=lambda v: len(integrate(scopes, v)[1]))
        scopes, joined = integrate(scopes, label)
        labels.remove(label)
        largest = max(largest, len(joined))
    return largest


def width(joint: LabelJoint, integrated: Collection[str] = ()) -> int | None:
    """The labels in the largest table, or None if that grows with the data.

    The `integrated` blocks are integrated out first, and the others are held.
    """

    def at(rows: int) -> int:
        scopes = condition(factors(joint, rows), set(joint.free) - set(integrated))
        for block in integrated:
            scopes, _ = integrate(scopes, block)
        return largest_table(scopes)

    return few if (few := at(_FEW)) == at(_MORE) else None
