"""Columns as labels, whether they hold text or numbers: a formula's groups and factors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import LARGEST_EXACT_INTEGER, TRUTH, to_number
from emvb.data.columns import Column, listing
from emvb.data.encoding import Encoded
from emvb.data.formula import label_column
from emvb.data.observed import Data


def group_column(name: str, columns: Collection[str]) -> str:
    """Which of the columns holds the codes of a grouping or of factor(name)."""
    return label_column(name) if label_column(name) in columns else name


def is_nested(inner: Array, outer: Array) -> bool:
    """Whether each inner group lies within one outer group, from the rows' integer codes."""
    parents = np.empty(inner.max() + 1, dtype=outer.dtype)
    parents[inner] = outer
    return bool((parents[inner] == outer).all())


def labels_of(column: Column) -> Encoded:
    """Whole numbers keep their order, and have one spelling whatever their source."""
    is_plain = column.is_whole and not (np.abs(column.cells) >= LARGEST_EXACT_INTEGER).any()
    codes, distinct = (column if is_plain else column.as_written()).coded
    levels = map(str, map(int, distinct) if is_plain else distinct)
    return Encoded(np.where(codes < 0, np.nan, codes), tuple(levels))


def labels_like(column: Column, known: tuple[str, ...], is_open: bool) -> Encoded:
    """Codes into the labels of training, which new ones follow if the list `is_open`."""
    own = labels_of(column)
    if column.is_numeric and not set(own.levels) <= set(known):
        # A file that holds only the labels 01 and 02 of "01", "02", "other" is read as numbers.
        spelling = {_value(label): label for label in known}
        own = replace(own, levels=tuple(spelling.get(_value(k), k) for k in own.levels))
    matched = _renumbered(own, known)
    if not is_open and len(matched.levels) > len(known):
        row = int((matched.values >= len(known)).argmax())
        raise column.error(row, f"the model knows only the labels {listing(known)}")
    return matched


def _value(label: str) -> float | str:
    """The number that a label stands for. Long ones may be identifiers that would round alike."""
    value = TRUTH.get(label.lower(), to_number(label))
    return label if value is None or (len(label) > 15 and label.isdecimal()) else value


def _renumbered(own: Encoded, known: tuple[str, ...]) -> Encoded:
    """Codes into the known labels, which any others follow."""
    index = {label: code for code, label in enumerate(dict.fromkeys((*known, *own.levels)))}
    codes = np.array([*map(index.__getitem__, own.levels), np.nan])
    return Encoded(codes[np.nan_to_num(own.values, nan=-1).astype(np.intp)], tuple(index))


def as_labels(encoded: Mapping[str, Encoded], name: str) -> Encoded:
    return encoded[group_column(name, encoded)]


def combined(parts: Sequence[Encoded], known: tuple[str, ...]) -> Encoded:
    """The combinations of labels that occur."""
    whole, *others = parts
    for part in others:
        size = len(part.levels)
        codes, pairs = Column("", whole.values * size + part.values).coded
        # Escaping keeps ("a:b", "c") and ("a", "b:c") apart.
        right = [label.replace(":", r"\:") for label in part.levels]
        labels = (f"{whole.levels[int(pair // size)]}:{right[int(pair % size)]}" for pair in pairs)
        whole = Encoded(np.where(codes < 0, np.nan, codes), tuple(labels))
    return _renumbered(whole, known) if known else whole


def with_own_groups(data: Data, name: str) -> Data:
    """Each row that has no group in a column gets a new one to itself."""
    position, known = data.columns.index(name), data.levels[name]
    if not len(rows := np.flatnonzero(np.isnan(data.values[:, position]))):
        return data
    values = data.values.copy()
    values[rows, position] = len(known) + np.arange(len(rows))
    labels = (*known, *(f"(row {row + 1})" for row in rows))
    return replace(data, values=values, levels={**data.levels, name: labels})
