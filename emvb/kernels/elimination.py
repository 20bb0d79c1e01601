"""The E-step for discrete latent variables of any structure, by summing them out one at a time.

The variables are coloured so that no two in one step's table share a colour. A setting gives each
colour a value, so every table is a vector over the same settings, and constant in the colours that
it lacks. `table` is (batch, settings, variables), with the variables in the order in which they are
summed out. Variable i's colour has `radices[i]` values, which lie `strides[i]` settings apart.
What is left of its table goes to variable `parents[i]`, or to none if that is −1.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import kernel


@kernel
def eliminate(table: Array, strides: Array, radices: Array, parents: Array) -> Array:
    """Return the (batch, variables) terms of ln Σ_z exp(scores), and leave marginals in the table.

    Each marginal is a distribution over the settings that is p(z | x) on its table's own colours.
    """
    batch, settings, count = table.shape
    normalisers = np.zeros((batch, count))
    for s in range(batch):
        for i in range(count):
            stride, span, parent = strides[i], strides[i] * radices[i], parents[i]
            for block in range(0, settings, span):
                for first in range(block, block + stride):
                    top, mass = -np.inf, 0.0
                    for c in range(first, block + span, stride):
                        top = max(top, table[s, c, i])
                    for c in range(first, block + span, stride):
                        gap = table[s, c, i] - top
                        table[s, c, i] = np.exp(gap) if gap > -500 else 0.0
                        mass += table[s, c, i]
                    message = top + np.log(mass)
                    for c in range(first, block + span, stride):
                        table[s, c, i] /= mass
                        if parent >= 0:
                            table[s, c, parent] += message
                    if parent < 0 and first == 0:
                        normalisers[s, i] = message
        # Each column now holds p(variable | the later ones), so the marginals follow in reverse.
        for i in range(count - 1, -1, -1):
            stride, span, parent = strides[i], strides[i] * radices[i], parents[i]
            for block in range(0, settings, span):
                for first in range(block, block + stride):
                    mass = 1.0 if parent < 0 and first == 0 else 0.0
                    for c in range(first, block + span if parent >= 0 else first, stride):
                        mass += table[s, c, parent]
                    for c in range(first, block + span, stride):
                        table[s, c, i] *= mass
    return normalisers


@kernel
def accumulate(totals: Array, positions: Array, values: Array) -> None:
    """totals[r, positions[r, e]] += values[r, e]. One row of positions may serve every row."""
    for row in range(len(totals)):
        own = positions[row if len(positions) > 1 else 0]
        for element in range(len(own)):
            totals[row, np.uint64(own[element])] += values[row, element]
