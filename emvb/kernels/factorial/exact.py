"""q(z) = p(z | x) for coupled chains, in O(rows × M × k^(M+1)) time and bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from emvb.arrays import Array
from emvb.kernels import chain
from emvb.kernels.factorial import recursions
from emvb.kernels.factorial.joined import Joined, has_few_states
from emvb.kernels.factorial.potential import Expectations, Potential, joint_states
from emvb.kernels.factorial.recursions import Moves, Scores, Stretch
from emvb.kernels.simd import LANES, padded

#: How many filtered probabilities are held at once, and how many at each level of checkpoints.
CELLS = 2**20
CHECKPOINT_CELLS = 2**23

# With every joint state's forecast at least this, what the scaled recursion rounds to 0 (emissions
# below e⁻⁵⁰⁰ of the best) is lost in the next forecast anyway.
_FLOOR = 1e-90
# The score of the lanes that hold no state.
_NEVER = -1e200


def solve(potential: Potential) -> tuple[Array, Callable[[], Expectations]]:
    """The rows' log normalisers ln p(x_t | x_<t), and the backward pass that gives the rest."""
    if has_few_states(potential):
        return _solve_as_one_chain(potential)
    states = potential.k**potential.chains
    batch, step = len(potential.fields), max(1, CELLS // (potential.edges[-1] * states))
    if batch <= step:
        return _solve_together(potential)
    # Filtering these parts twice is the price of holding only one part's probabilities.
    parts = [potential.take(slice(start, start + step)) for start in range(0, batch, step)]

    @cache
    def smooth() -> Expectations:
        results = [_solve_together(part)[1]() for part in parts]
        return Expectations(*map(np.concatenate, zip(*results, strict=True)))

    return np.concatenate([_solve_together(part)[0] for part in parts]), smooth


def _solve_as_one_chain(potential: Potential) -> tuple[Array, Callable[[], Expectations]]:
    joined = Joined.all_of(potential)
    table, *rest = joined.arguments(potential.fields)
    terms, pairs = chain.smooth(table, *rest)
    terms[:, potential.edges[-1] :] = 0.0
    return terms, cache(lambda: joined.expectations(terms, table, pairs))


def _solve_together(potential: Potential) -> tuple[Array, Callable[[], Expectations]]:
    """The scaled recursion raises every forecast by `_FLOOR`. If that changes no row's normaliser,
    its answer is exact; if it does, the recursion in logs takes over."""
    scaled, in_logs = _Pass(potential, _FLOOR), {}
    terms, rarest = scaled.filter().copy(), potential.log_transitions.min(axis=(2, 3)).sum(axis=1)
    for s in np.flatnonzero((rarest < np.log(1e20 * _FLOOR)) & np.isfinite(terms).all(axis=1)):
        one = potential.take(slice(s, s + 1))
        if not np.allclose(_Pass(one, 0.0).filter(), terms[s], rtol=1e-15, atol=1e-13):
            in_logs[s] = _Pass(one, None)
            terms[s] = in_logs[s].filter()[0]

    @cache
    def smooth() -> Expectations:
        result = scaled.smooth()
        for s, slow in in_logs.items():
            result.put(slice(s, s + 1), slow.smooth())
        return result

    return terms, smooth


@lru_cache(maxsize=2)
def _indicators(chains: int, k: int) -> tuple[Array, Array, int]:
    """One-hot vectors of the heads (heads, M k) and tails (width, M k), and the head's chains."""
    merged = next(count for count in range(1, 4) if k**count > LANES // 2)
    depth = chains - merged
    heads = np.pad(joint_states(depth, k), ((0, 0), (0, merged * k)))
    tails = np.pad(joint_states(merged, k), ((0, -(k**merged) % LANES), (depth * k, 0)))
    return heads, tails, depth


@dataclass(eq=False)
class _Pass:
    """One run over the rows: scaled, with forecasts raised by `floor`, or in logs if it is None."""

    potential: Potential
    floor: float | None

    def __post_init__(self) -> None:
        potential, k = self.potential, self.potential.k
        self.heads, self.tails, self.depth = _indicators(potential.chains, k)
        self.fields, self.result = potential.opened(), Expectations.zeros(potential)
        self.batch, self.size = len(potential.fields), len(self.heads) * len(self.tails)
        self.rows = int(potential.edges[-1])
        self.span = min(max(1, CELLS // (self.batch * self.size)), self.rows)
        self.alphas = np.empty(self.batch * (self.span + 1) * self.size)
        self.marks = np.zeros(self.rows + 1, dtype=bool)
        self.marks[potential.edges] = True
        # (tail chains, tails, k): which state each of the merged chains is in.
        merged = self.tails[: k ** (potential.chains - self.depth), self.depth * k :]
        self.merged = merged.reshape(len(merged), -1, k).transpose(1, 0, 2)
        head, tail = np.split(potential.log_transitions, [self.depth], axis=1)
        tail = (self.merged @ tail @ self.merged.mT).sum(axis=1)
        self.log_moves = Moves(np.ascontiguousarray(head), padded(tail, _NEVER))
        self.moves = Moves(*map(np.exp, self.log_moves))
        self.counts = Moves(*map(np.zeros_like, self.moves))
        self._joint: tuple[Array, Array] | None = None

    @cached_property
    def reverse(self) -> Moves:
        head, tail = self.moves
        return Moves(head.mT.copy(), padded(tail[..., : tail.shape[1]].mT, 0.0))

    def filter(self) -> Array:
        self._kept = self._checkpoints(0, self.rows, np.zeros((self.batch, self.size)))
        return self.result.terms

    def smooth(self) -> Expectations:
        """Once, after `filter`."""
        self._unwind(self._kept, self.rows, np.zeros((self.batch, self.size)))
        head, tail = self.counts
        if self.floor is not None:
            head, tail = head * self.moves.head, tail * self.moves.tail
        tail = self.merged.mT @ tail[:, None, :, : tail.shape[1]] @ self.merged
        return self.result._replace(pairs=np.concatenate([head, tail], axis=1))

    def _checkpoints(self, start: int, stop: int, alpha: Array) -> list[tuple[int, Array]]:
        """Filter the rows that follow `alpha`, and keep it at as many of them as memory allows."""
        spans = range(start, stop, self.span)
        every = -(-len(spans) // max(2, CHECKPOINT_CELLS // alpha.size))
        kept = []
        for index, cut in enumerate(spans):
            if index % every == 0:
                kept.append((cut, alpha))
            alpha = self._forward(cut, min(cut + self.span, stop), alpha)[:, -1].copy()
        return kept

    def _unwind(self, kept: list[tuple[int, Array]], stop: int, gammas: Array) -> None:
        """Smooth backwards from `stop`, filtering again from each checkpoint."""
        while kept:
            start, alpha = kept.pop()
            if stop - start > self.span:
                self._unwind(self._checkpoints(start, stop, alpha), stop, gammas)
            else:
                held = (
                    self._held[1] if self._held[0] == start else self._forward(start, stop, alpha)
                )
                self._backward(start, stop, held, gammas)
            stop = start

    def _stretch(self, start: int, stop: int) -> tuple[Array, Stretch]:
        """The patterns that some rows have, and the rows with theirs numbered among those."""
        present, patterns = np.zeros(1, dtype=int), self.potential.patterns[start:stop]
        if self.potential.couplings.shape[1] > 1:
            present, patterns = np.unique(patterns, return_inverse=True)
        opens, closes = self.marks[start:stop], self.marks[start + 1 : stop + 1]
        return present, Stretch(patterns, opens, closes, self.potential.frequencies[start:stop])

    def _joint_scores(self, present: Array) -> Array:
        """½ sᵀ couplings s for each joint state. The next rows mostly need the same."""
        if self._joint is None or not np.array_equal(present, self._joint[0]):
            couplings = self.potential.couplings[:, present]
            by_head = self.heads @ couplings
            joint = by_head @ self.tails.T + np.vecdot(by_head, self.heads)[..., None] / 2
            joint += np.vecdot(self.tails @ couplings, self.tails)[..., None, :] / 2
            joint[..., self.merged.shape[1] :] = _NEVER
            self._joint = present, np.ascontiguousarray(joint).reshape(self.batch, len(present), -1)
        return self._joint[1]

    def _forward(self, start: int, stop: int, alpha: Array) -> Array:
        present, rows = self._stretch(start, stop)
        fields = self.fields[..., start:stop].mT
        scores = Scores(fields @ self.heads.T, fields @ self.tails.T, self._joint_scores(present))
        alphas = self.alphas[: alpha.size * (stop - start + 1)].reshape(self.batch, -1, self.size)
        alphas[:, 0] = alpha
        self.result.terms[:, start:stop] = (
            recursions.forward_in_logs(scores, self.log_moves, rows, alphas)
            if self.floor is None
            else recursions.forward(scores, self.moves, rows, self.floor, alphas)
        )
        self._held: tuple[int, Array] = start, alphas
        return alphas

    def _backward(self, start: int, stop: int, alphas: Array, gammas: Array) -> None:
        (present, rows), heads, tails = self._stretch(start, stop), self.heads, self.tails
        shapes = (stop - start, len(heads)), (stop - start, len(tails)), (len(present), self.size)
        found = Scores(*(np.zeros((self.batch, *shape)) for shape in shapes))
        if self.floor is None:
            recursions.backward_in_logs(found, self.counts, self.log_moves, rows, alphas, gammas)
        else:
            moves = self.moves, self.reverse
            recursions.backward(found, self.counts, *moves, rows, self.floor, alphas, gammas)
        weighted = (found.head @ heads + found.tail @ tails).mT
        self.result.marginals[..., start:stop] = weighted * self.potential.per_frequency[start:stop]
        joint = found.joint.reshape(self.batch, len(present), len(heads), -1)
        across = heads.T @ joint @ tails
        within = heads.T * joint.sum(axis=3)[..., None, :] @ heads
        within += tails.T * joint.sum(axis=2)[..., None, :] @ tails
        self.result.products[:, present] += across + across.mT + within
