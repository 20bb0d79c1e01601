"""Documents as the units of a corpus, and as the arrays that the kernels read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.counts import Corpus
from emvb.data.profile import Profile
from emvb.layouts import Groups, edges_of
from emvb.protocols import Fold, Span

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Documents(Groups):
    """The rows of a `Corpus`, each of which is one distinct word of one document."""

    unit: ClassVar[str] = "document"

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Whole documents, less the words that the fold's training documents never use."""
        folds = []
        for train, scored, weights in super().folds(data, count, rng):
            assert isinstance(scored, Corpus)
            if train.n:
                folds.append(Fold(train, scored.only(frequencies(train) > 0), weights))
        return folds

    def scheme(self, count: int) -> str:
        return (
            f"{super().scheme(count)}, each half of one predicted from its other half, without the "
            "words that are new to the fold"
        )

    def arrange(self, data: Data, results: Array) -> Array:
        """One result for each document: those for its rows are added."""
        starts = edges_of(data)[:-1]
        return results if len(results) == len(starts) else np.add.reduceat(results, starts)


def vocabulary_of(corpus: Data | Profile) -> tuple[str, ...]:
    return corpus.levels[corpus.columns[0]]


def lengths_of(corpus: Data) -> Array:
    """(documents,) the number of words in each."""
    return np.add.reduceat(corpus.sizes(), edges_of(corpus)[:-1])


def frequencies(corpus: Data) -> Array:
    """(vocabulary,) how often each word is said."""
    words, size = corpus.values[:, 0].astype(int), len(vocabulary_of(corpus))
    return np.bincount(words, corpus.sizes() * corpus.frequencies(), size)


@dataclass(frozen=True, eq=False)
class Bags:
    """Some documents, as a CSR `matrix` (documents, vocabulary), and how many each stands for."""

    matrix: Any
    copies: Array

    @classmethod
    def of(cls, data: Data, vocabulary: int, span: Span | None = None) -> "Bags":
        rows, edges = span or (slice(None), edges_of(data))
        assert edges is not None
        words, counts = data.cells(rows)
        shape = len(edges) - 1, vocabulary
        matrix = sparse.csr_array((counts, words.astype(np.int64), edges), shape, copy=True)
        matrix.eliminate_zeros()
        return cls(matrix, data.frequencies(rows)[edges[:-1]].astype(float))

    def take(self, documents: Array) -> "Bags":
        return replace(self, matrix=self.matrix[documents], copies=self.copies[documents])

    @cached_property
    def lengths(self) -> Array:
        return self.matrix.sum(axis=1)

    @cached_property
    def entries(self) -> tuple[Array, Array, Array, Array]:
        """The `starts`, `words`, `counts` and `copies` of `kernels.topics.mean_field`."""
        starts, words = (a.astype(np.int64) for a in (self.matrix.indptr, self.matrix.indices))
        return starts, words, self.matrix.data, self.copies

    @cached_property
    def tokens(self) -> tuple[Array, Array, Array]:
        """The `starts`, `tokens` and `copies` of `kernels.topics.urn`, with repeats spread out."""
        _, words, counts, _ = self.entries
        repeats, lengths = counts.astype(np.int64), self.lengths.astype(np.int64)
        tokens = words.repeat(repeats)
        turns = np.arange(len(tokens)) - (repeats.cumsum() - repeats).repeat(repeats)
        places = (turns + tokens * _GOLDEN % 1) / counts.repeat(repeats)
        order = np.lexsort((places, np.arange(len(lengths)).repeat(lengths)))
        return np.append(0, lengths.cumsum()), tokens[order], self.copies
