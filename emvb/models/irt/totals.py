"""Under the Rasch model, people with the same total score can be pooled.

With one slope a, a person's log-likelihood is Σ c x + a u Σ x, less terms that the answers x do not
enter. So all those who answer every item and reach one total share q(u), and together they have
the likelihood of as many copies of their mean answers.
"""

from dataclasses import replace

import numpy as np

from emvb.data import Data
from emvb.data.partitioned import concatenate
from emvb.layouts import Rows


def pooled_by_total(data: Data) -> Data:
    """One weighted row for each total, and then the people who left an item out."""
    totals = np.concatenate([cells.sum(axis=0) for _, cells, _ in data.chunks()])
    if (is_partial := np.isnan(totals)).all():
        return Rows().condense(data)
    # Rows that were pooled before have totals that are whole only to rounding.
    codes = np.where(is_partial, 0, totals.round()).astype(np.intp)
    weights = data.frequencies() * ~is_partial
    seen = np.flatnonzero(people := np.bincount(codes, weights))
    rights = np.array(
        [np.bincount(codes, weights * np.fmax(item, 0))[seen] for item in data.values.T]
    ).T
    pooled = replace(
        data, values=rights / people[seen, None], weights=people[seen], source_rows=None
    )
    return (
        concatenate([pooled, Rows().condense(data.take(is_partial))])
        if is_partial.any()
        else pooled
    )
