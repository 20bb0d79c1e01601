"""`as_corpus`: from counts of words in documents, in any usual form, to a `Corpus`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from emvb.arrays import Array
from emvb.data.columns import Column, Table
from emvb.data.observed import Data
from emvb.data.sources import to_table
from emvb.data.values import to_cells
from emvb.data.word_tables import (
    COUNT,
    WHOLE,
    WORD,
    Counts,
    from_table,
    is_count,
    numbered,
    read_weights,
    tally,
)
from emvb.errors import InputError

MOST_WORDS = 5_000_000
_LISTS = list, tuple, np.ndarray


@dataclass(frozen=True, eq=False)
class Corpus(Data):
    """A row (word, count) for each distinct word of each document; `lengths` gives the documents.

    An empty document has one row, with a count of 0. A weight is a whole document's frequency.
    """

    @cached_property
    def n(self) -> float:
        """The number of words said."""
        return float(self.sizes() @ self.frequencies())

    def sizes(self) -> Array:
        return self.values[:, 1]

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return self.levels[self.columns[0]]

    def only(self, known: Array) -> "Corpus":
        """The same rows, with (0, 0) in place of words that are not `known` (vocabulary,)."""
        return replace(self, values=self.values * known[self.values[:, :1].astype(int)])


def as_corpus(
    source: Any,
    columns: Iterable[str | int] | None = None,
    weights: Any = None,
    sequence: Any = None,
    like: tuple[Sequence[str], Sequence[str]] | None = None,
) -> Corpus:
    """Read documents.

    Args:
        source: Counts with a row for each document, as a SciPy sparse matrix or anything that
            `as_data` reads; a long table, with a row for each word of each document; or a list or
            series of documents, each a list of strings.
        columns: The words to count; in a long table, the words' column and any counts' column.
        weights: How often each row of the source is repeated.
        sequence: In a long table, each row's document. Documents come in order of appearance.
        like: The training corpus's columns and vocabulary, to which any new words are added.
    """
    if len(getattr(source, "shape", ())) == 1 and isinstance(next(iter(source), None), _LISTS):
        source = list(source)
    if isinstance(source, Corpus):
        if not (weights is sequence is None):
            raise InputError("these documents have been read already, with their weights")
        if like is None or source.vocabulary == like[1]:
            return source
        documents = np.repeat(np.arange(len(source.lengths)), source.lengths)  # type: ignore[arg-type]
        words, said = source.values.T
        matrix = tally(documents, words, said, len(source.vocabulary))
        each = source.frequencies(np.unique(documents, return_index=True)[1])
        counts = Counts(matrix, source.vocabulary, weights=each)
    elif (is_lists := _is_token_lists(source)) or sparse.issparse(source):
        if columns is not None and tuple(columns) != (WORD, COUNT):
            raise InputError("`columns` needs a table; select the words before passing these data")
        if sequence is not None and like is None:
            raise InputError("each row or list is a document already, so drop `sequence`")
        counts = _from_lists(source) if is_lists else Counts(source)
        if weights is not None:
            rows = Table((Column("document", np.arange(counts.matrix.shape[0])),))
            counts = counts._replace(weights=read_weights(rows, weights))
    else:
        counts = from_table(to_table(source), columns, weights, sequence, like)
    return _corpus(counts, like)


def _is_token_lists(source: Any) -> bool:
    if not isinstance(source, list | tuple):
        return False
    if source and isinstance(source[0], str):
        raise InputError("split each text into a list of words, such as text.lower().split()")
    if not (source and all(isinstance(each, _LISTS) for each in source)):
        return False
    first: Sequence[Any] = next((each for each in source if len(each)), [])
    if all(isinstance(word, str) for word in first):
        return True
    if len(set(map(len, source))) > 1 or isinstance(first[0], _LISTS):
        raise InputError(
            "a document in a list must be its words as strings, or a count for every word of the "
            "vocabulary; turn numbered words into strings, or pass a sparse matrix of counts"
        )
    return False


def _from_lists(documents: Sequence[Sequence[str]]) -> Counts:
    lengths = list(map(len, documents))
    said = [str(word) for document in documents for word in document]
    codes, words = Column(WORD, np.array(said, dtype=object)).coded
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return Counts(tally(owners, codes, np.ones(len(codes)), len(words), len(lengths)), words)


def _corpus(counts: Counts, like: tuple[Sequence[str], Sequence[str]] | None) -> Corpus:
    if counts.matrix.ndim != 2 or 0 in counts.matrix.shape[: 1 if like else 2]:
        raise InputError(f"the data have shape {counts.matrix.shape}, not (documents, words)")
    if (width := counts.matrix.shape[1]) > MOST_WORDS:
        raise InputError(f"{width:,} words pass the limit of {MOST_WORDS:,}; drop the unused ones")
    entries = sparse.coo_array(counts.matrix)
    cells = to_cells(entries.data, "the counts").astype(np.float64)
    words = counts.words or numbered(width)
    if (invalid := ~is_count(cells)).any():
        first = int(invalid.argmax())
        raise InputError(
            f"row {entries.row[first] + 1}, column {words[entries.col[first]]!r} holds "
            f"{cells[first]:.10g}, but {WHOLE}"
        )
    codes, columns = entries.col, counts.columns
    if like is not None:
        places, words = _placed(counts.words, width, like[1])
        codes, columns = places[codes], tuple(like[0])  # type: ignore[assignment]
    matrix = tally(entries.row, codes, cells, len(words), entries.shape[0]).tocsr()
    matrix.eliminate_zeros()
    lengths = np.diff(matrix.indptr).astype(np.int64)
    values = np.column_stack([matrix.indices, matrix.data])
    values = np.insert(values, matrix.indptr[:-1][lengths == 0], 0, axis=0)
    lengths = np.maximum(lengths, 1)
    weights = None if counts.weights is None else counts.weights.repeat(lengths)
    return Corpus(values, columns, {columns[0]: tuple(words)}, weights, lengths, notes=counts.notes)


def _placed(
    words: Sequence[str] | None, width: int, known: Sequence[str]
) -> tuple[Array, Sequence[str]]:
    """The places of new data's words in the `known` vocabulary, extended by those that it lacks."""
    if words is not None:
        index = {word: place for place, word in enumerate(known)}
        places = np.array([index.setdefault(word, len(index)) for word in words], dtype=int)
        is_numbered = list(known) == numbered(len(known))
        if not (is_numbered and width == len(known) <= places.min()):
            return places, list(index)
    if width != len(known):
        raise InputError(
            f"the model was fitted to {len(known):,} words, but the new data have {width:,} "
            "columns; columns without names are matched by position"
        )
    return np.arange(width), known
