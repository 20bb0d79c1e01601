"""Drawing data from a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.errors import InputError, require_count
from emvb.models.joint import Joint
from emvb.priors.block import prior_beliefs, public_values, sample_blocks


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated rows and the truth behind them.

    Attributes:
        data: (rows, columns).
        labels: (rows,) each row's component.
        sequence: (rows,) each row's sequence, which `fit` takes as `sequence=`.
        parameters: The θ that was used, shaped like `Fit.parameters`.
    """

    data: Array
    labels: Array
    sequence: Array
    parameters: Parameters


def sequence_lengths(n: int | Sequence[int]) -> Array:
    """One length or several, checked."""
    return np.array([require_count("n", size) for size in (n if np.ndim(n) else [n])])  # type: ignore[union-attr]


def simulate(joint: Joint, n: int | Sequence[int], rng: Rng) -> Simulation:
    """Draw the blocks that are not fixed from their priors, and then labels and rows."""
    beliefs = prior_beliefs(joint.blocks, 1)
    for name, belief in beliefs.items():
        if any(np.isnan(array).any() for array in belief.arrays.values()):
            unknown = [key for key, value in joint.prior.items() if np.isnan(value).any()]
            raise InputError(
                f"cannot draw {name!r}: default priors follow the data's scale, and there are no "
                f"data. Give its value in `parameters`, or state the prior's {', '.join(unknown)}"
            )
    points, lengths = sample_blocks(joint.blocks, beliefs, rng), sequence_lengths(n)
    labels, rows = joint.sample(points, lengths, rng)
    parameters = {name: value[0] for name, value in public_values(joint.blocks, points).items()}
    return Simulation(rows, labels, np.repeat(np.arange(len(lengths)), lengths), parameters)
