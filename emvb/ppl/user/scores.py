"""The terms of ln p(x, z | θ) as one program, and their expectations under a q(z).

Every q(z) here is a list of settings of the latent variables, with weights. Each element of a term
belongs to a bucket, and each bucket has its own weights: those of the few sites that it touches.
So one pass over the data with every label at j serves for component j of every row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.kernels.elimination import accumulate
from emvb.kernels.simd import LANES
from emvb.ppl.user.tape.movement import flattened
from emvb.ppl.user.tape.program import LEAD, Node, Program, Shape, expand
from emvb.ppl.user.variables import Sites
from emvb.priors import IMPOSSIBLE

#: Values of θ, one array (batch, 1, *shape) for each parameter.
type Theta = Sequence[Array]
type Run = list[Array]

#: A pass takes as many members of a batch as keep its arrays near the first size, and at most as
#: many settings as keep them below the second.
_CACHED, _HELD = 2**16, 2**22


@dataclass(frozen=True, eq=False)
class Buckets:
    """For each term, its elements' buckets. Those that belong to none go to bucket `count`.

    Attributes:
        of_sites: The bucket whose weights give each site's own distribution.
    """

    count: int
    owners: Sequence[Array]
    of_sites: Array

    @property
    def width(self) -> int:
        """The columns of a table: the buckets, the spare one, and padding to whole lanes."""
        return (self.count // LANES + 1) * LANES

    @cached_property
    def windows(self) -> list[slice | None]:
        """For each term, its buckets as a slice if they are all one or are consecutive."""

        def window(owners: Array) -> slice | None:
            first, steps = int(owners[0]), np.diff(owners)
            is_run = (steps == 1).all() or not steps.any()
            return slice(first, int(owners[-1]) + 1) if is_run else None

        return list(map(window, self.owners))


@dataclass(frozen=True, eq=False)
class Scores:
    """Terms as functions of θ and then of the sites, unless the settings are `built_in`."""

    parameters: Sequence[Node]
    sites: Sites
    terms: Sequence[Node]
    built_in: int = 0

    @cached_property
    def program(self) -> Program:
        return Program([*self.parameters, *([] if self.built_in else self.sites.nodes)], self.terms)

    @cached_property
    def elements(self) -> int:
        """The length of the longest arrays of one setting."""
        return max(1, self.sites.count, *(term.size for term in self.terms))

    def members_at_once(self, settings: int) -> int:
        # A long program is slow to call, and worth calling on more than the cache holds.
        return max(
            1, _CACHED * min(1 + self.program.steps // 100, 16) // (settings * self.elements)
        )

    def passes(self, theta: Theta, z: Array | None) -> Iterator[tuple[slice, Run]]:
        """The program's values for some of the settings (batch or 1, settings, sites) at a time."""
        if z is None or self.built_in:
            yield slice(0, self.built_in), self.program.run(*theta)
            return
        step = max(1, _HELD // (self.elements * len(theta[0])))
        for start in range(0, z.shape[1], step):
            own = slice(start, min(start + step, z.shape[1]))
            yield own, self.program.run(*theta, *self.sites.inputs(z[:, own]))

    def tally(self, run: Run, buckets: Buckets, shape: Shape) -> Array:
        """(batch, settings, width) each bucket's total, with `IMPOSSIBLE` for −∞ and NaN."""
        table = np.zeros((*shape, buckets.width))
        values = self.program.outputs(run)
        for term, value, owners, window in zip(
            self.terms, values, buckets.owners, buckets.windows, strict=True
        ):
            if window and window.stop - window.start == 1:
                repeats = term.size / math.prod(value.shape[LEAD:])
                table[..., window.start] += repeats * value.sum(tuple(range(LEAD, value.ndim)))
            elif window:
                table[..., window] += expand(value, term.shape).reshape(*value.shape[:LEAD], -1)
            else:
                each = expand(value, shape + term.shape).reshape(-1, term.size)
                accumulate(table.reshape(-1, buckets.width), owners[None], flattened(each))
        return np.fmax(table, IMPOSSIBLE, out=table)

    def table(self, theta: Theta, z: Array | None, buckets: Buckets) -> tuple[Array, Run | None]:
        """The `tally` of every setting, and the run if one sufficed."""
        tables = []
        for own, run in self.passes(theta, z):
            tables.append(self.tally(run, buckets, (len(theta[0]), own.stop - own.start)))
        return (tables[0], run) if len(tables) == 1 else (np.concatenate(tables, axis=1), None)

    def pull(self, run: Run, buckets: Buckets, weights: Array, wanted: range) -> list[Array]:
        """The gradient of Σ weights × `tally` in some of the program's inputs."""
        cotangents, head = [], weights.shape[:LEAD]
        for term, owners, window in zip(self.terms, buckets.owners, buckets.windows, strict=True):
            own = weights[..., window] if window else weights.take(owners, axis=2)
            if own.shape[2] < term.size:
                own = np.broadcast_to(own, (*head, term.size))
            cotangents.append(own.reshape(head + term.shape))
        return self.program.pull(run, cotangents, wanted)

    def site_slopes(self, run: Run, buckets: Buckets, weights: Array) -> Array:
        """(batch, settings, continuous sites), which come before the discrete ones."""
        first = len(self.parameters)
        wanted = range(first, first + sum(not each.states for each in self.sites.variables))
        slopes = self.pull(run, buckets, weights, wanted)
        return np.concatenate([each.reshape(*each.shape[:LEAD], -1) for each in slopes], axis=2)


@dataclass(frozen=True, eq=False)
class Expected:
    """q(z) for each member of a batch, and so the function Q(θ) = E_q ln p(x, z | θ).

    Attributes:
        z: (batch or 1, settings, sites).
        weights: (batch, settings, width), which add up to 1 over the settings.
        run: The program's values at the E-step's own θ, if they were kept.
    """

    scores: Scores
    buckets: Buckets
    z: Array
    weights: Array
    run: Run | None = field(default=None, repr=False)

    def take(self, members: Array) -> "Expected":
        z, weights = (each if len(each) == 1 else each[members] for each in (self.z, self.weights))
        return replace(self, z=z, weights=weights, run=None)

    def _pull(self, run: Run, weights: Array, count: int) -> list[Array]:
        return self.scores.pull(run, self.buckets, weights, range(count))

    def own_slopes(self, theta: Theta) -> list[Array]:
        """The gradient of Q at the E-step's own θ."""
        if self.run is None:
            return self(theta)[1]
        return self._pull(self.run, self.weights, len(theta))

    def __call__(self, theta: Theta, members: Array | None = None) -> tuple[Array, list[Array]]:
        """Q and its gradient at each point, under the q(z) of the given member of the batch."""
        count, step = len(theta[0]), self.scores.members_at_once(self.weights.shape[1])
        members = np.arange(count) if members is None else members
        value, slopes = np.zeros(count), [np.zeros(each.shape) for each in theta]
        for start in range(0, count, step):
            some = slice(start, start + step)
            q, points = self.take(members[some]), [each[some] for each in theta]
            for own, run in self.scores.passes(points, q.z):
                weights = q.weights[:, own]
                table = self.scores.tally(run, self.buckets, (len(points[0]), weights.shape[1]))
                value[some] += np.vecdot(table, weights).sum(axis=1)
                weights = np.broadcast_to(weights, table.shape)
                for total, slope in zip(slopes, self._pull(run, weights, len(theta)), strict=True):
                    total[some] += slope
        return value, slopes

    def site_weights(self, sites: Array | slice = slice(None)) -> Array:
        """(batch, settings, sites) weights under which each site has its distribution under q."""
        return self.weights[..., self.buckets.of_sites[sites]]
