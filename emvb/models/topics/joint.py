"""The joint of latent Dirichlet allocation, with k topics β over a vocabulary:

    β_j ~ Dirichlet(η),  π_d ~ Dirichlet(α),  z_dn ~ Categorical(π_d),  w_dn ~ Categorical(β_z)

Its statistics are the expected counts (batch, k, vocabulary) of words by topic.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.graph import Factor, Form, Graph, Variable, each
from emvb.joint import Joint, Quantity
from emvb.models.topics import allocation, completion
from emvb.models.topics.allocation import Allocation, Odds
from emvb.models.topics.documents import Bags, lengths_of, vocabulary_of
from emvb.models.topics.starts import starting_topics
from emvb.priors import Beliefs, Block, Dirichlet, Moments, Point
from emvb.priors.block import batch_size
from emvb.priors.distribution import reveal
from emvb.priors.part import Setting
from emvb.priors.supports import Simplex
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

MEAN_FIELD = "mean-field"
#: Gibbs chains hold a topic for each word said, and are offered up to this many.
MOST_DRAWN = 5_000_000
#: Starts are made on about this many rows, and race by default only on fewer words than this.
_START_ROWS, _FEW_WORDS = 400_000, 2000
#: From this many words on, the mean field's default `tol` is so many nats a word.
_MANY_WORDS, _WORD_TOL = 100_000, 1e-4
#: Topics nearer than this Hellinger distance are duplicates.
_DUPLICATE = 0.01
_HEADLINES, _TOP_WORDS = 50, 8
_PREDICTED_ROWS = 2**16
#: A leap repeats this much of each count's relative change.
_OVERSHOOT = 0.9


@dataclass(frozen=True, eq=False, kw_only=True)
class TopicJoint(Joint):
    """
    Attributes:
        alpha, eta: The concentrations of a document's proportions, and of a topic.
    """

    alpha: float
    eta: float

    def declare(self, setting: Setting) -> dict[str, Block]:
        shape = self.k, len(vocabulary_of(setting.profile))
        prior, dims = Dirichlet(np.broadcast_to(self.eta, shape)), ("component", "word")
        return setting.block("topics", prior, Simplex(shape), dims, guess=1 / shape[1])

    def conditional(self, name: str, statistics: Array, beliefs: Beliefs) -> Dirichlet:
        return self.blocks[name].base.updated(statistics)

    def leap(self, statistics: Array, beliefs: Beliefs) -> Beliefs:
        """On many words, each count's relative change is nearly doubled: most creep one way."""
        plain, block = self.update(statistics, beliefs), self.blocks["topics"]
        if self.profile.n <= _FEW_WORDS or "topics" not in self.free:
            return plain
        before = beliefs["topics"].mean
        ratios = np.where(before > 0, plain["topics"].mean / before, 1)
        counts = statistics * np.minimum(ratios, 2) ** _OVERSHOOT
        counts *= np.nan_to_num(statistics.sum(axis=-1) / counts.sum(axis=-1))[..., None]
        return {"topics": block.learn(block.base.updated(counts), beliefs["topics"])}

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return vocabulary_of(self.profile)

    @property
    def documents(self) -> int:
        """How many there were in training."""
        return int(self.profile.extras.get("documents", 0))

    # The E-step.

    @property
    def families(self) -> tuple[str, ...]:
        return (MEAN_FIELD, EXACT, DRAWS) if self.profile.n <= MOST_DRAWN else (MEAN_FIELD, EXACT)

    def graph(self, data: Data) -> Graph:
        if self.k == 1:
            return Graph([], [Factor("word", {}, cost=20 * len(data))])
        lengths = lengths_of(data)
        links = each(len(lengths))
        variables = [
            Variable("proportions", len(lengths), dimension=self.k - 1),
            Variable("words' topics", len(lengths), self.k, repeats=lengths),
        ]
        factors = [
            Factor("allocation", {"proportions": links, "words' topics": links}, Form.COUNTS, 2),
            Factor("word", {"words' topics": links}, cost=2),
        ]
        return Graph(variables, factors)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        tables = 30 * self.k * len(self.vocabulary)
        if q.family == EXACT:
            return tables + self.route(data).operations
        if q.family == DRAWS:
            return tables + allocation.sweeps(q.draws) * data.sizes().sum() * (20 + 6 * self.k)
        return tables + len(data) * (20 + 4 * self.k)

    @property
    def scratch(self) -> int:
        return 2

    def spans(self, data: Data, rows: int) -> list[Span]:
        # Every shard has statistics for the whole vocabulary, which its rows should outweigh.
        return super().spans(data, max(rows, 4 * len(self.vocabulary)))

    def shard(self, data: Data, span: Span) -> Shard:
        return Shard(span, Bags.of(data, len(self.vocabulary), span), data.frequencies(span.rows))

    def memory(self, shard: Shard, q: Q) -> int:
        lengths = shard.encoded.lengths
        return int(lengths.sum()) + 1 if q.family == DRAWS else len(lengths) * (self.k + 1)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        odds = Odds.of(beliefs["topics"].mean_log)

        def allocate(shard: Shard) -> Allocation:
            if q.family == EXACT:
                return allocation.exact(odds, shard.encoded, self.alpha)
            if q.family == MEAN_FIELD:
                return allocation.mean_field(odds, shard.encoded, self.alpha, shard.memory)
            chains = shard.memory, q.draws, q.rng(shard)
            return allocation.drawn(odds, shard.encoded, self.alpha, *chains)

        def step(shard: Shard) -> Local:
            found, copies = allocate(shard), shard.encoded.copies

            def latents() -> dict[str, Moments]:
                mean, variance = (m.reshape(len(m), -1, 1) for m in found.proportions(self.alpha))
                return {"proportions": Moments(mean, variance[..., None])}

            return Local(
                found.bounds @ copies,
                lambda: found.expected.mT,
                shared_out(found.bounds, shard),
                counts=copies @ found.uses,
                latents=latents,
            )

        return step

    # The search.

    @property
    def restarts(self) -> int:
        return 8 if self.k > 1 and self.profile.n <= _FEW_WORDS else 1

    @property
    def search_rows(self) -> int:
        return _START_ROWS

    def least_tol(self, q: Q) -> float:
        """On many words, the mean-field bound's local optima lie far further apart than this."""
        if q.family != MEAN_FIELD or (n := self.profile.n) <= _FEW_WORDS:
            return 0.0
        return _WORD_TOL * n * min(n / _MANY_WORDS, 1) ** 2

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        if "topics" not in self.free:
            return {"topics": Point(self.blocks["topics"].guess.repeat(count, axis=0))}
        bags = Bags.of(self.subsample(data, _START_ROWS, rng), len(self.vocabulary))
        return {"topics": Point(starting_topics(bags, self.k, self.alpha, self.eta, count, rng))}

    def order(self, beliefs: Beliefs) -> Array:
        """By the mean position of a topic's words in the vocabulary, within each of `classes`."""
        keys = beliefs["topics"].typical @ np.arange(len(self.vocabulary))
        orders = np.empty((batch_size(beliefs), self.k), dtype=np.intp)
        for members in self.classes:
            orders[:, members] = members[np.argsort(keys[:, members], kind="stable")]
        return orders

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        if "topics" not in self.free or self.k == 1:
            return []
        if lengths_of(data).max() < 2:
            return ["no document has two words, so the topics are not identified"]
        roots = np.sqrt(fitted.centre["topics"].mean[0])
        twins = np.argwhere(np.triu(roots @ roots.T > 1 - _DUPLICATE**2, 1))
        listed = "; ".join(f"{i} and {j}" for i, j in twins[:10])
        return [f"topics {listed} are duplicates, so a smaller k would fit as well"] * bool(listed)

    # What a fit reports.

    @cached_property
    def coords(self) -> dict[str, Any]:
        sizes = {"component": self.k, "document": self.documents}
        return {dim: tuple(range(size)) for dim, size in sizes.items()} | {"word": self.vocabulary}

    @property
    def kept(self) -> Mapping[str, Quantity]:
        support = Simplex((self.documents, self.k))
        return {"proportions": Quantity(support, ("document", "component"))}

    @property
    def shown(self) -> list[str]:
        return ["topics"]

    def headlines(self, parameters: Parameters) -> list[str]:
        tops = np.argsort(-parameters["topics"][:_HEADLINES], axis=1, kind="stable")[:, :_TOP_WORDS]
        words = (", ".join(self.vocabulary[word] for word in top) for top in tops)
        sizes = f"{self.documents:,} documents, and a vocabulary of {len(self.vocabulary):,} words"
        return [sizes, *(f"topic {j}: {listed}" for j, listed in enumerate(words))]

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        """One result for each document, under the topics' point estimate or posterior mean."""
        odds, size = Odds.of(fitted.centre["topics"].mean_log), len(self.vocabulary)
        bags = (Bags.of(data, size, span) for span in self.spans(data, _PREDICTED_ROWS))
        means = np.concatenate([completion.proportions(odds, own, self.alpha) for own in bags])
        return {
            "proportion": means,
            "topic": means.argmax(axis=1),
            "words": lengths_of(data).astype(np.int64),
            "log_density": self.layout.arrange(data, self.score(fitted, data)),
        }

    def score(self, fitted: Fitted, data: Data) -> Array:
        odds = Odds.of(fitted.centre["topics"].mean_log)
        pieces = (
            completion.complete(odds, data.cells(rows), np.asarray(edges), self.alpha)
            for rows, edges in self.spans(data, _PREDICTED_ROWS)
        )
        return reveal(np.concatenate(list(pieces)))

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """A row (word, 1) for each word said, and its topic."""
        if like is not None:
            raise InputError("simulated documents cannot replace these; resample documents instead")
        shares = Dirichlet(np.full((len(lengths), self.k), self.alpha)).sample(rng)
        uses, owners = rng.multinomial(lengths, shares), np.arange(len(lengths)).repeat(lengths)
        by_topic = np.tile(np.arange(self.k), len(lengths)).repeat(uses.ravel())
        labels = by_topic[np.lexsort((rng.random(len(owners)), owners))]
        rows = np.ones((len(owners), 2))
        for j, topic in enumerate(points["topics"].mean[0]):
            rows[labels == j, 0] = rng.choice(len(topic), np.count_nonzero(labels == j), p=topic)
        return labels, rows


def shared_out(totals: Array, shard: Shard) -> Array:
    """(batch, documents) as (batch, rows), with equal shares for a document's rows."""
    rows = np.diff(np.asarray(shard.span.edges))
    return (totals / rows).repeat(rows, axis=1)
