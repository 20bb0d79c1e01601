"""Counts of words from a table, with a row for each document (wide) or each word (long)."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from emvb.arrays import Array
from emvb.data.choice import default_columns, named_columns
from emvb.data.columns import Column, Table, listing
from emvb.data.encoding import numbers
from emvb.data.roles import role_column, sequence_starts, to_weights
from emvb.errors import InputError

#: What the two columns of a corpus are called if the source has no such columns.
WORD, COUNT = "word", "occurrences"
MOST_COUNT = 1e12

_DOCUMENT_NAME = re.compile(r"(doc|document|text)([ _.]?(id|no|number|index))?", re.IGNORECASE)
_WORD_NAME = re.compile(r"(word|term|token)([ _.]?(id|index))?", re.IGNORECASE)
WHOLE = "a count of words must be a whole number, from 0 to 1e12 (not a share or a tf-idf weight)"
_LONG = (
    "For a row for each word, name the documents' column in --sequence, and the words' and any "
    "counts' in --columns (sequence= and columns= in Python)"
)


class Counts(NamedTuple):
    """A sparse matrix (documents, words), whose columns are only numbered if `words` is None."""

    matrix: Any
    words: Sequence[str] | None = None
    columns: tuple[str, str] = (WORD, COUNT)
    notes: tuple[str, ...] = ()
    weights: Array | None = None


def tally(documents: Array, words: Array, counts: Array, width: int, height: int = 0) -> Any:
    """A sparse matrix (documents, words), in which repeated places add up."""
    shape = height or documents.max() + 1, width
    return sparse.coo_array((counts, (documents, words.astype(np.int64))), shape=shape)


def read_weights(table: Table, given: Any) -> Array:
    return to_weights(role_column(table, given, "weights"), table.decimal)


def from_table(table: Table, columns: Any, weights: Any, sequence: Any, like: Any) -> Counts:
    table = table.without_spacers()
    weights, sequence = (table.name_of(r) if type(r) is int else r for r in (weights, sequence))
    keys = [columns] if isinstance(columns, str | int) else columns
    names = None if keys is None else list(map(table.name_of, keys))
    taken = {role for role in (weights, sequence) if isinstance(role, str)}
    # A fit's spec lists the corpus's two columns, which its source need not have had.
    if names and names[1:] == [COUNT] and COUNT not in table.positions:
        names = names[:1] if sequence is not None or names[0] != WORD else None
    # New documents may come wide, whatever form the training documents had.
    is_wide = (
        like is not None and len(table.positions.keys() & like[1]) > len(table.columns) / 2 > 2
    )
    if sequence is not None and not is_wide:
        if like is not None and like[0][0] in table.positions:
            names = [name for name in like[0] if name in table.positions]
        if names and names[1:] == [weights]:
            names = names[:1]
        return _from_long(table, names, taken, weights, sequence)
    counts = _from_wide(table, names, taken, () if like is None else like[1])
    return counts if weights is None else counts._replace(weights=read_weights(table, weights))


def _from_wide(
    table: Table, names: list[str] | None, taken: set[str], known: Sequence[str]
) -> Counts:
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
    return Counts(matrix, words, notes=(*table.notes, *notes))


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
) -> Counts:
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
        if (invalid := ~is_count(cells)).any():
            raise column.error(int(invalid.argmax()), WHOLE)
        counts *= cells
    _, documents = np.unique(
        sequence_starts(role_column(table, sequence, "sequence")), return_inverse=True
    )
    codes, words = _coded(word)
    notes = list(table.notes)
    if (blank := codes < 0).any():
        notes.append(f"left out {blank.sum():,} row(s) whose word is empty, or spelled as missing")
    matrix = tally(documents, np.maximum(codes, 0), counts * ~blank, len(words))
    named = word.name, (chosen[1].name if chosen[1:] else weights)
    columns = named if isinstance(named[1], str) else (word.name, COUNT)
    return Counts(matrix, words, columns, tuple(notes))


def _coded(column: Column) -> tuple[Array, list[str]]:
    """Each row's word, or -1, and the vocabulary. Small whole numbers are their own codes."""
    if column.is_empty:
        raise InputError(f"column {column.name!r} holds no words")
    codes, distinct = column.coded
    if not column.is_numeric:
        return codes, list(map(str, distinct))
    if not (column.is_whole and np.isfinite(distinct).all()):
        wrong = ~column.missing() & ~is_count(np.abs(column.cells))
        raise column.error(int(wrong.argmax()), "a word must be text or a whole number")
    whole = list(map(int, distinct))
    if whole[0] >= 0 and whole[-1] < 2 * len(whole) + 10:
        return np.array([*whole, -1])[codes], numbered(whole[-1] + 1)
    return codes, list(map(str, whole))


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def is_count(cells: Array) -> Array:
    return (cells >= 0) & (cells <= MOST_COUNT) & (cells == np.floor(cells))
