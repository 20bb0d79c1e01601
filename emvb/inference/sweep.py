"""Passes over the data: cache-sized shards, shared among threads and added in a fixed order.

Where the data are cut depends on the model alone, so no result depends on the number of threads.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from itertools import accumulate, batched, chain
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.inference.threads import available_threads, spread
from emvb.joint import Joint
from emvb.kernels.simd import LANES
from emvb.priors import Beliefs, Moments
from emvb.priors.block import batch_size
from emvb.priors.distribution import reveal
from emvb.protocols import EXACT_Q, Local, Q, Shard

#: Numbers in one shard's table or encoding; in the tables of one piece of a batch; and in all the
#: encodings, if they are to be kept between passes.
SHARD_CELLS = 2**17
PIECE_CELLS = 2**19
CACHED_CELLS = 2**23
#: Shards are added up in runs, of which there are about this many.
_TASKS = 64


class Sweep:
    """A model and the data that it passes over. Encoded shards are kept if `keep` and they fit."""

    def __init__(
        self,
        joint: Joint,
        data: Data,
        threads: int | None = None,
        *,
        keep: bool = True,
        origin: int = 0,
    ) -> None:
        self.joint, self.data, self._origin = joint, data, origin
        self.threads = threads or available_threads()
        widest = max(joint.scratch, joint.width)
        self.spans = joint.spans(data, max(32, SHARD_CELLS // widest // LANES) * LANES)
        longest = max(span.rows.stop - span.rows.start for span in self.spans)
        state = sum(block.guess.size for block in joint.blocks.values())
        self.piece = max(1, PIECE_CELLS // (longest * joint.scratch + 8 * state))
        small = len(self.spans) == 1 or len(data) * (joint.width + 1) <= CACHED_CELLS
        self._keep = keep and small
        self._shards: dict[int, Shard] = {}
        self._slots: dict[str, dict[int, slice]] = {}

    @staticmethod
    def of(joint: Joint, data: Data, threads: int | None = None) -> "Sweep":
        in_parts = data.streamed and not joint.pools_rows
        return (Streamed if in_parts else Sweep)(joint, data, threads)

    @cached_property
    def work(self) -> float:
        """Roughly the nanoseconds that one exact E-step takes."""
        return self.work_under(EXACT_Q)

    def work_under(self, q: Q) -> float:
        return self.joint.work(self.data.glimpse, q) * self.joint.beyond_glimpse(self.data)

    def _shard(self, index: int) -> Shard:
        if (shard := self._shards.get(index)) is None:
            shard = self.joint.shard(self.data, self.spans[index])
            shard = shard._replace(origin=self._origin) if self._origin else shard
            if self._keep:
                self._shards[index] = shard
        return shard

    def map[T](self, function: Callable[[Shard], T]) -> Iterator[T]:
        """The function of each shard, in order."""
        return spread(lambda i: function(self._shard(i)), range(len(self.spans)), self.threads)

    def total(self, function: Callable[[Shard], Any]) -> Any:
        """The sum over shards of a function whose values add, or are tuples or dicts of such."""
        if len(self.spans) == 1:
            return function(self._shard(0))

        def subtotal(indices: tuple[int, ...]) -> Any:
            return reduce(add, (function(self._shard(index)) for index in indices))

        # Subtotals spare the calling thread most of the additions.
        runs = batched(range(len(self.spans)), min(1 + len(self.spans) // _TASKS, 8))
        return reduce(add, spread(subtotal, list(runs), self.threads))

    def _memory_slots(self, q: Q) -> dict[int, slice]:
        """Each shard's part of the memory, by its first row."""
        if q.family not in self._slots:
            sizes = self.map(lambda shard: self.joint.memory(shard, q)) if q != EXACT_Q else ()
            ends = [0, *accumulate(sizes)]
            parts = zip(self.spans, ends, ends[1:], strict=False)
            self._slots[q.family] = {span.rows.start: slice(a, b) for span, a, b in parts if b > a}
        return self._slots[q.family]

    def blank_memory(self, batch: int, q: Q) -> Array:
        """What local steps start from when there have been none."""
        size = max((slot.stop for slot in self._memory_slots(q).values()), default=0)
        return np.full((batch, size), np.nan)

    def local(
        self, beliefs: Beliefs, q: Q = EXACT_Q, memory: Array | None = None
    ) -> Callable[[Shard], Local]:
        """The local step, which starts from the `memory` of an earlier one and overwrites it."""
        step, slots = self.joint.local_step(beliefs, q), self._memory_slots(q)

        def remembering(shard: Shard) -> Local:
            slot = slots.get(shard.span.rows.start, slice(0, 0))
            if memory is None:
                blank = np.full((batch_size(beliefs), slot.stop - slot.start), np.nan)
                return step(shard._replace(memory=blank))
            local = step(shard._replace(memory=(own := np.ascontiguousarray(memory[:, slot]))))
            memory[:, slot] = own
            return local

        return remembering if slots else step

    def log_likelihood(self, points: Beliefs, q: Q = EXACT_Q) -> Array:
        """(batch,) ln p(x; θ), or the bound on it that a family of q(z) gives."""
        infer = self.local(points, q)
        return reveal(self.total(lambda shard: infer(shard).bound))

    def marginals(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Array:
        """(batch, k, rows) frequency × q(z) for labels, for all the rows at once."""
        infer = self.local(beliefs, q)
        pieces = self.map(lambda shard: infer(shard).marginals[:, :, : shard.size])
        return np.concatenate(list(pieces), axis=2)

    def latents(self, beliefs: Beliefs, q: Q = EXACT_Q, memory: Array | None = None) -> Beliefs:
        """The moments of the latent variables that a fit keeps, pooled over the batch."""
        if not self.joint.kept:
            return {}
        infer = self.local(beliefs, q, memory)
        parts = list(
            self.map(lambda shard: {n: m.pooled() for n, m in infer(shard).latents().items()})
        )
        if len(parts) == 1:
            return parts[0]
        return {
            name: Moments(
                np.concatenate([part[name].mean for part in parts], axis=1),
                np.concatenate([part[name].covariance for part in parts], axis=1),
            )
            for name in parts[0]
        }

    def in_pieces(
        self, function: Callable[[Array], tuple[Array, ...]], batch: Array
    ) -> tuple[Array, ...]:
        """A function of a batch, applied to as many members at a time as fit in the cache."""
        if len(batch) <= self.piece:
            return function(batch)
        pieces = [batch[i : i + self.piece] for i in range(0, len(batch), self.piece)]
        # Threads take either the pieces or, inside the function, the shards.
        results = spread(function, pieces, self.threads if len(self.spans) == 1 else 1)
        return tuple(map(np.concatenate, zip(*results, strict=True)))


class Streamed(Sweep):
    """A sweep over parts, each with a sweep of its own where it lives. Only results travel.

    No memory is kept between local steps, since it would grow with the rows.
    """

    def __init__(self, joint: Joint, data: Any, threads: int | None = None) -> None:
        super().__init__(joint, data.glimpse, threads, keep=False)
        self.data, self._parts, self._starts = data, data.parts, data.starts

    def _each[T](self, job: Callable[[Sweep], T]) -> Iterator[T]:
        joint, threads = self.joint, 1 if self._parts.is_remote else self.threads

        def visit(part: Data, origin: int) -> T:
            return job(Sweep(joint, part, threads, keep=False, origin=origin))

        return self._parts.map(visit, self._starts)

    def map[T](self, function: Callable[[Shard], T]) -> Iterator[T]:
        return chain.from_iterable(self._each(lambda sweep: list(sweep.map(function))))

    def total(self, function: Callable[[Shard], Any]) -> Any:
        return reduce(add, self._each(lambda sweep: sweep.total(function)))

    def _memory_slots(self, q: Q) -> dict[int, slice]:
        return {}

    def local(
        self, beliefs: Beliefs, q: Q = EXACT_Q, memory: Array | None = None
    ) -> Callable[[Shard], Local]:
        joint, step, batch = self.joint, self.joint.local_step(beliefs, q), batch_size(beliefs)

        def afresh(shard: Shard) -> Local:
            return step(shard._replace(memory=np.full((batch, joint.memory(shard, q)), np.nan)))

        return step if q == EXACT_Q else afresh

    def in_pieces(
        self, function: Callable[[Array], tuple[Array, ...]], batch: Array
    ) -> tuple[Array, ...]:
        """Reading the parts is worth sharing among more members than fit in the cache."""
        pieces = [batch[i : i + 4 * self.piece] for i in range(0, len(batch), 4 * self.piece)]
        return tuple(map(np.concatenate, zip(*map(function, pieces), strict=True)))


def add(left: Any, right: Any) -> Any:
    if isinstance(left, tuple):
        return tuple(map(add, left, right))
    if isinstance(left, dict):
        return {key: add(value, right[key]) for key, value in left.items()}
    return left + right
