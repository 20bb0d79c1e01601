"""Drawing data from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data.profile import Profile
from emvb.errors import InputError, require_count
from emvb.joint import Joint
from emvb.priors.block import prior_beliefs, sample_blocks

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated rows and the truth behind them.

    Attributes:
        data: (rows, columns): numbers, or objects if the model was fitted to labels.
        columns: The columns' names.
        labels: (rows,) each row's component or, in a model without any, its latent variables.
        sequence: (rows,) each row's sequence, which `fit` takes as `sequence=`.
        parameters: The θ that was used, shaped like `Fit.parameters`.
    """

    data: Array
    columns: tuple[str, ...]
    labels: Array
    sequence: Array
    parameters: Parameters

    @classmethod
    def of(
        cls, rows: Array, labels: Array, lengths: Array, parameters: Parameters, profile: Profile
    ) -> "Simulation":
        """From a family's rows, in which categories are indices into their levels."""
        columns = [
            _spelled(profile.levels[name])[cells.astype(int)] if name in profile.levels else cells
            for name, cells in zip(profile.columns, rows.T, strict=True)
        ]
        sequence = np.repeat(np.arange(len(lengths)), lengths)
        return cls(np.column_stack(columns), profile.columns, labels, sequence, parameters)

    def to_frame(self) -> "pd.DataFrame":
        """The data under their columns' names."""
        import pandas as pd

        return pd.DataFrame(self.data, columns=list(self.columns)).infer_objects()


def _spelled(levels: tuple[str, ...]) -> Array:
    try:
        numbers = np.array(levels, dtype=float)
    except ValueError:
        return np.array(levels, dtype=object)
    return numbers if len(set(numbers)) == len(levels) else np.array(levels, dtype=object)


def sequence_lengths(n: int | Sequence[int]) -> Array:
    """One length or several, checked."""
    return np.array(
        [require_count("n", size) for size in np.array(n, dtype=object).ravel().tolist() or [0]]
    )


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
    try:
        labels, rows = joint.sample(points, lengths, rng)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"cannot draw rows from these parameters: {error}") from error
    parameters = {name: value[0] for name, value in joint.report(points).items()}
    return Simulation.of(rows, labels, lengths, parameters, joint.profile)
