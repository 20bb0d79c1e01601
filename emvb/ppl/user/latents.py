"""The posterior of the latent variables, as a fit keeps it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.models.described import Entry
from emvb.ppl.user.scores import Expected
from emvb.ppl.user.tape.program import Program, expand
from emvb.ppl.user.tape.reach import reaches
from emvb.ppl.user.variables import Sites, Variable
from emvb.priors import Moments

#: Each state's probability is kept for a variable that has no more of them than this in all.
_MOST_CHANCES = 2_000_000


def _has_chances(variable: Variable) -> bool:
    is_one_hot = variable.value is not variable.node
    return 0 < variable.node.size * len(variable.states) <= _MOST_CHANCES and not is_one_hot


@dataclass(frozen=True, eq=False)
class Summaries:
    """Each variable's mean and variance; and for a discrete one, `<name>_probabilities`."""

    sites: Sites

    @property
    def entries(self) -> dict[str, Entry]:
        entries = {}
        for each in self.sites.variables:
            entries[each.name] = Entry(each.value.shape, each.dims)
            if _has_chances(each):
                shape, dims = (
                    (*each.node.shape, len(each.states)),
                    (*each.dims, f"{each.name}_state"),
                )
                entries[f"{each.name}_probabilities"] = Entry(shape, dims)
        return entries

    @property
    def coords(self) -> dict[str, list[int]]:
        return {f"{v.name}_state": list(v.states) for v in self.sites.variables if _has_chances(v)}

    @cached_property
    def _program(self) -> Program:
        return Program(self.sites.nodes, [each.value for each in self.sites.variables])

    @cached_property
    def _owners(self) -> list[Array]:
        """For each element of each value, a site whose weights apply to it."""
        found = reaches([each.value for each in self.sites.variables], self.sites.numbers)
        return [
            np.full(v.value.size, own.start)
            if reach is None
            else np.maximum(reach.max(axis=1), own.start)
            for v, reach, own in zip(self.sites.variables, found, self.sites.slices, strict=True)
        ]

    def _moments(self, q: Expected) -> Iterator[tuple[Array, Array]]:
        """(batch, entries) means and variances."""
        values = self._program(*self.sites.inputs(q.z))
        for variable, stored, owners in zip(
            self.sites.variables, values, self._owners, strict=True
        ):
            x, weights = (
                expand(stored, variable.value.shape).reshape(*stored.shape[:2], -1),
                q.site_weights(owners),
            )
            x = np.where(weights > 0, x, 0)
            mean = (weights * x).sum(axis=1)
            yield mean, (weights * (x - mean[:, None]) ** 2).sum(axis=1)
            if _has_chances(variable):
                each = np.stack(
                    [(weights * (x == state)).sum(axis=1) for state in variable.states], -1
                )
                yield (each := each.reshape(len(x), -1)), each * (1 - each).clip(0)

    def pooled(self, qs: Iterable[Expected]) -> dict[str, Moments]:
        """The moments of an even mixture of all the members of some batches."""
        origins, sums, count = list[Array](), list[Array](), 0
        for q in qs:
            moments = list(self._moments(q))
            origins = origins or [mean[0] for mean, _ in moments]
            own = [
                np.stack([mean - origin, variance + (mean - origin) ** 2]).sum(axis=1)
                for (mean, variance), origin in zip(moments, origins, strict=True)
            ]
            sums, count = list(map(np.add, sums, own)) if sums else own, count + len(q.weights)
        shifts = [each / count for each in sums]
        return {
            name: Moments(
                (origin + shift)[None, :, None], (square - shift**2).clip(0)[None, :, None, None]
            )
            for name, origin, (shift, square) in zip(self.entries, origins, shifts, strict=True)
        }
