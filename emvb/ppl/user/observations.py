"""The data in a PyMC model, as a table for the report and as one unit for the E-step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.data import Data
from emvb.models.described import abridged
from emvb.ppl.user.reading import Reading
from emvb.ppl.user.tape.program import ancestry
from emvb.ppl.user.variables import Part

_MOST_COLUMNS = 50


@dataclass(frozen=True, eq=False)
class Unit(Data):
    """One row that stands for `count` observations. Its weight is the power of the likelihood."""

    count: float = 1.0

    @cached_property
    def n(self) -> float:
        return self.count * float(self.frequencies()[0])


def observations(reading: Reading) -> Data:
    """The observed variables that have the most rows, side by side.

    Scalars that a loop declared are one column. For a Potential, it is the longest array in it.
    """
    terms = [term for term in reading.terms if term.part is not Part.PRIOR]
    arrays = {term.name: term.observed for term in terms if term.observed is not None}
    if scalars := [name for name, array in arrays.items() if not array.ndim]:
        stacked = np.array([arrays.pop(name) for name in scalars])
        arrays[abridged(scalars)] = stacked
    for term in terms if not arrays else ():
        constants = [n.array for n in ancestry([term.node]) if n.value is not None and n.ndim]
        if term.part is Part.DATA and constants:
            longest = max(constants, key=lambda array: len(np.unique(array)))
            arrays[term.name] = np.atleast_1d(np.nan_to_num(longest.squeeze(), posinf=0, neginf=0))
    rows = max(map(len, arrays.values()), default=0)
    if not rows:
        return Data(np.zeros((1, 1)), ("nothing observed",))
    columns = {}
    for name, array in arrays.items():
        for index in np.ndindex(array.shape[1:]) if len(array) == rows else ():
            columns[f"{name}[{', '.join(map(str, index))}]" if index else name] = array[:, *index]
    names = tuple(columns)[:_MOST_COLUMNS]
    return Data(np.column_stack([columns[name] for name in names]).astype(float), names)
