"""`as_corpus`: from counts of words in documents, in any usual form, to a `Corpus`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from emvb.arrays import Array
from emvb.data.choice import default_columns, named_columns
from emvb.data.columns import Column, Table, listing
from emvb.data.encoding import numbers
from emvb.data.roles import role_column, sequence_starts, to_weights
from emvb.data.sources import to_table
from emvb.data.table import Data
from emvb.data.values import to_cells
from emvb.errors import InputError

#: What the two columns of a corpus are called if the source has no such columns.
WORD, COUNT = "word", "occurrences"
MOST_COUNT, MOST_WORDS = 1e12, 5_000_000

_DOCUMENT_NAME = re.compile(r"(doc|document|text)([ _.]?(id|no|number|index))?", re.IGNORECASE)
_WORD_NAME = re.compile(r"(word|term|token)([ _.]?(id|index))?", re.IGNORECASE)
_WHOLE = "a count of words must be a whole number, from 0 to 1e12 (not a share or a tf-idf weight)"
_LONG = (
    "For a row for each word, name the documents' column in --sequence, and the words' and any "
    "counts' in --columns (sequence= and columns= in Python)"
)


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


class _Counts(NamedTuple):
    """A sparse matrix (documents, words), whose columns are only numbered if `words` is None."""

    matrix: Any
    words: Sequence[str] | None = None
    columns: tuple[str, str] = (WORD, COUNT)
    notes: tuple[str, ...] = ()
    weights: Array | None = None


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
            `as_data` reads; a long table, with a row for each word of each document; or a list of
            documents, each a list of strings.
        columns: The words to count; in a long table, the words' column and any counts' column.
        weights: How often each row of the source is repeated.
        sequence: In a long table, each row's document. Documents come in order of appearance.
        like: The training corpus's columns and vocabulary, to which any new words are added.
    """
    if isinstance(source, Corpus):
        if not (weights is sequence is None):
            raise InputError("these documents have been read already, with their weights")
        if like is None or source.vocabulary == like[1]:
            return source
        documents = np.repeat(np.arange(len(source.lengths)), source.lengths)  # type: ignore[arg-type]
        words, said = source.values.T
        matrix = _tally(documents, words, said, len(source.vocabulary))
        each = source.frequencies(np.unique(documents, return_index=True)[1])
        counts = _Counts(matrix, source.vocabulary, weights=each)
    elif (is_lists := _is_token_lists(source)) or sparse.issparse(source):
        if columns is not None and tuple(columns) != (WORD, COUNT):
            raise InputError("`columns` needs a table; select the words before passing these data")
        if sequence is not None and like is None:
            raise InputError("each row or list is a document already, so drop `sequence`")
        counts = _from_lists(source) if is_lists else _Counts(source)
        if weights is not None:
            rows = Table((Column("document", np.arange(counts.matrix.shape[0])),))
            counts = counts._replace(weights=_weights(rows, weights))
    else:
        counts = _from_table(to_table(source), columns, weights, sequence, like)
    return _corpus(counts, like)


def _is_token_lists(source: Any) -> bool:
    if not isinstance(source, list | tuple):
        return False
    if source and isinstance(source[0], str):
        raise InputError("split each text into a list of words, such as text.lower().split()")
    if not all(isinstance(each, list | tuple | np.ndarray) for each in source):
        return False
    first = next((each for each in source if len(each)), ())
    return len(source) > 0 and all(isinstance(word, str) for word in first)


def _from_lists(documents: Sequence[Sequence[str]]) -> _Counts:
    lengths = list(map(len, documents))
    said = [str(word) for document in documents for word in document]
    codes, words = Column(WORD, np.array(said, dtype=object)).coded
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return _Counts(_tally(owners, codes, np.ones(len(codes)), len(words), len(lengths)), words)


def _tally(documents: Array, words: Array, counts: Array, width: int, height: int = 0) -> Any:
    shape = height or documents.max() + 1, width
    return sparse.coo_array((counts, (documents, words.astype(np.int64))), shape=shape)


def _weights(table: Table, given: Any) -> Array:
    return to_weights(role_column(table, given, "weights"), table.decimal)


def _from_table(table: Table, columns: Any, weights: Any, sequence: Any, like: Any) -> _Counts:
    table = table.without_spacers()
    weights, sequence = (table.name_of(r) if type(r) is int else r for r in (weights, sequence))
    keys = [columns] if isinstance(columns, str | int) else columns
    names = None if keys is None else list(map(table.name_of, keys))
    taken = {role for role in (weights, sequence) if isinstance(role, str)}
    # A fit's spec lists the corpus's two columns, which its source need not have had.
    if names and names[1:] == [COUNT] and COUNT not in table.positions:
        names = names[:1] if sequence is not None or names[0] != WORD else None
    if sequence is not None:
        if like is not None and like[0][0] in table.positions:
            names = [name for name in like[0] if name in table.positions]
        if names and names[1:] == [weights]:
            names = names[:1]
        return _from_long(table, names, taken, weights, sequence)
    counts = _from_wide(table, names, taken, () if like is None else like[1])
    return counts if weights is None else counts._replace(weights=_weights(table, weights))


def _from_wide(
    table: Table, names: list[str] | None, taken: set[str], known: Sequence[str]
) -> _Counts:
    if names is None:
        chosen, notes = _word_columns(table, taken, set(known if table.has_names else ()) - taken)
    else:
        chosen, notes = named_columns(table, names, taken), []
    if not table.has_names and table.matrix is not None and len(chosen) == len(table.columns):
        cells = table.matrix
    elif len(chosen) < 3 and not all(column.parsed(table.decimal).is_numeric for column in chosen):
        raise InputError(f"read as a row for each document, these are not counts. {_LONG}")
    else:
        cells = np.stack([numbers(column, table.decimal) for column in chosen]).T
    matrix = sparse.coo_array(cells.astype(np.float32) if cells.dtype == np.float16 else cells)
    if (blank := np.isnan(matrix.data)).any():
        matrix.data[blank] = 0
        notes.append(f"read {blank.sum():,} empty cell(s) as counts of 0")
    words = [column.name for column in chosen] if table.has_names else None
    return _Counts(matrix, words, notes=(*table.notes, *notes))


def _word_columns(table: Table, taken: set[str], known: set[str]) -> tuple[list[Column], list[str]]:
    """The columns that count words, as those that are `known` do, and notes on the others."""
    chosen = [column for column in table.columns if column.name in known]
    others = [c for c in table.columns if c.name not in known and c.name not in taken]
    labels = [column.name for column in others if _DOCUMENT_NAME.fullmatch(column.name)]
    # In a wide table these could be words, but there would be many others.
    if labels and len(others) <= 4 and any(_WORD_NAME.fullmatch(c.name) for c in others):
        raise InputError(
            "this looks like a row for each word of each document; if so, add "
            f"--sequence {labels[0]} (sequence= in Python), and if not, list the words in --columns"
        )
    labels = [name for name in labels if 4 * len(table[name].coded[1]) > 3 * len(table)]
    notes = [f"left out column {name!r}, which names the documents" for name in labels]
    if len(others) > len(labels):
        with suppress(InputError):
            found, left_out = default_columns(table, {*taken, *known, *labels}, text=())
            chosen, notes = chosen + found, notes + left_out
    if not chosen or (len(chosen) < 3 and sum(not c.is_numeric for c in others) > len(labels)):
        listed = listing([column.name for column in chosen]) or "none"
        raise InputError(f"read as a row for each document, the only words are: {listed}. {_LONG}")
    return chosen, notes


def _from_long(
    table: Table, names: list[str] | None, taken: set[str], weights: Any, sequence: Any
) -> _Counts:
    if names is None:
        free = [column for column in table.columns if column.name not in taken]
        free = [column for column in free if not (column.unnamed and table.has_names)]
        chosen = sorted(free, key=lambda c: (not _WORD_NAME.fullmatch(c.name), c.is_numeric))
    else:
        chosen = named_columns(table, names, taken)
    if len(chosen) not in (1, 2):
        raise InputError(f"{len(chosen)} columns are left besides the documents'. {_LONG}")
    word, *factors = chosen
    factors += [] if weights is None else [role_column(table, weights, "weights")]
    counts = np.ones(len(table))
    for column in factors:
        cells = numbers(column, table.decimal)
        if (invalid := ~_is_count(cells)).any():
            raise column.error(int(invalid.argmax()), _WHOLE)
        counts *= cells
    _, documents = np.unique(
        sequence_starts(role_column(table, sequence, "sequence")), return_inverse=True
    )
    codes, words = _coded(word)
    notes = list(table.notes)
    if (blank := codes < 0).any():
        notes.append(f"left out {blank.sum():,} row(s) whose word is empty, or spelled as missing")
    matrix = _tally(documents, np.maximum(codes, 0), counts * ~blank, len(words))
    named = word.name, (chosen[1].name if chosen[1:] else weights)
    columns = named if isinstance(named[1], str) else (word.name, COUNT)
    return _Counts(matrix, words, columns, tuple(notes))


def _coded(column: Column) -> tuple[Array, list[str]]:
    """Each row's word, or -1, and the vocabulary. Small whole numbers are their own codes."""
    if column.is_empty:
        raise InputError(f"column {column.name!r} holds no words")
    codes, distinct = column.coded
    if not column.is_numeric:
        return codes, list(map(str, distinct))
    if not (column.is_whole and np.isfinite(distinct).all()):
        wrong = ~column.missing() & ~_is_count(np.abs(column.cells))
        raise column.error(int(wrong.argmax()), "a word must be text or a whole number")
    whole = list(map(int, distinct))
    if whole[0] >= 0 and whole[-1] < 2 * len(whole) + 10:
        return np.array([*whole, -1])[codes], _numbered(whole[-1] + 1)
    return codes, list(map(str, whole))


def _numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def _is_count(cells: Array) -> Array:
    return (cells >= 0) & (cells <= MOST_COUNT) & (cells == np.floor(cells))


def _corpus(counts: _Counts, like: tuple[Sequence[str], Sequence[str]] | None) -> Corpus:
    if counts.matrix.ndim != 2 or 0 in counts.matrix.shape[: 1 if like else 2]:
        raise InputError(f"the data have shape {counts.matrix.shape}, not (documents, words)")
    if (width := counts.matrix.shape[1]) > MOST_WORDS:
        raise InputError(f"{width:,} words pass the limit of {MOST_WORDS:,}; drop the unused ones")
    entries = sparse.coo_array(counts.matrix)
    cells = to_cells(entries.data, "the counts").astype(np.float64)
    words = counts.words or _numbered(width)
    if (invalid := ~_is_count(cells)).any():
        first = int(invalid.argmax())
        raise InputError(
            f"row {entries.row[first] + 1}, column {words[entries.col[first]]!r} holds "
            f"{cells[first]:.10g}, but {_WHOLE}"
        )
    codes, columns = entries.col, counts.columns
    if like is not None:
        places, words = _placed(counts.words, width, like[1])
        codes, columns = places[codes], tuple(like[0])  # type: ignore[assignment]
    matrix = _tally(entries.row, codes, cells, len(words), entries.shape[0]).tocsr()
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
        is_numbered = list(known) == _numbered(len(known))
        if not (is_numbered and width == len(known) <= places.min()):
            return places, list(index)
    if width != len(known):
        raise InputError(
            f"the model was fitted to {len(known):,} words, but the new data have {width:,} "
            "columns; columns without names are matched by position"
        )
    return np.arange(width), known
