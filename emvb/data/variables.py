"""The columns that a formula uses, as `Data`: numbers as they are, labels and groups as codes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.choice import default_columns
from emvb.data.columns import Column, Table, listing
from emvb.data.encoding import Encoded, encode, numbers
from emvb.data.expressions import Name, names_in
from emvb.data.formula import REPEATS, Formula, is_labelled, label_column
from emvb.data.groups import (
    as_labels,
    combined,
    group_column,
    is_nested,
    labels_like,
    labels_of,
    with_own_groups,
)
from emvb.data.observed import Data
from emvb.data.roles import grouped, role_column, to_weights
from emvb.data.sources import to_table
from emvb.errors import InputError

type Levels = Mapping[str, tuple[str, ...]]


class Repeated(Data):
    """Grouped rows with a column of `REPEATS`, since a weight is the frequency of a whole unit."""

    @cached_property
    def n(self) -> float:
        return float(self.frequencies() @ self.values[:, self.columns.index(REPEATS)])


def read_training(
    source: Any,
    formula_for: Callable[[Sequence[str]], Formula],
    weights: Any = None,
    binomial: bool = False,
    columns: Sequence[str] | None = None,
) -> Data:
    """The rows that are complete and have weight, with those of each group together.

    Args:
        formula_for: Gives the formula, from the columns that "." may stand for.
        binomial: Whether the response may be two labels, of which the second is a success.
        columns: What "." stands for. By default, all but the identifiers and dates.
    """
    formula = formula_for(())
    named = {*formula_for(("pi",)).variables, *[weights] * isinstance(weights, str | int)}
    table = to_table(source, only=() if formula.has_dot else named).without_spacers()
    notes = list(table.notes)
    weights = table.name_of(weights) if type(weights) is int else weights
    if formula.has_dot:
        # Looking a removed column up refuses a misspelt one. Data that were read before lack it.
        removed = [table[name].name for name in formula.removed if not isinstance(source, Data)]
        taken = {*formula.variables, *formula.groupings, *removed}
        taken.update([weights] * isinstance(weights, str))
        others, left_out = _other_columns(table, taken, columns)
        others.update(formula.variables)
        formula = formula_for([name for name in table.names if name in others])
        notes += left_out
    else:
        formula = formula_for(table.names)
    if isinstance(weights, str) and formula.trials == Name(weights):
        raise InputError(f"column {weights!r} gives the trials, so leave it out of the weights")

    encoded = _encode(table, formula, table.categorical, binomial)
    data = _assemble(table, source, encoded, weights, notes)
    if not len(kept := _complete(data)):
        if not np.isnan(data.values).any(axis=1).all():
            raise InputError("every complete row has weight zero, so there is nothing to fit")
        raise InputError(f"no row is complete: every one has an empty cell among {_gaps(data)}")
    if len(kept) < len(data):
        predictors = {group_column(name, data.columns) for name in names_in(*formula.factors)}
        kept = _without_unused_levels(kept, predictors)
    return _gathered(kept, formula, renumber=True)


def read_part(
    source: Any, formula: Formula, columns: Sequence[str], levels: Levels, weights: Any = None
) -> Data:
    """Some of the training rows, coded like the whole."""
    # A label that only incomplete rows have is not among the levels, and goes with those rows.
    data = _complete(_like(source, formula, columns, levels, weights, is_open=True))
    for name, own in levels.items():
        if (data.values[:, data.columns.index(name)] >= len(own)).any():
            raise InputError(f"column {name!r} has too many labels to stream: over {len(own):,}")
    return _gathered(replace(data, levels=levels), formula)


def read_new(
    source: Any, formula: Formula, columns: Sequence[str], levels: Levels, weights: Any = None
) -> Data:
    """Every row of new data, coded like the training data's `columns` and `levels`.

    The response may be absent, and is then NaN. Groups that training did not see are numbered
    after those that it did, and a row without a group is a new group of its own.
    """
    data = _like(source, formula, columns, levels, weights)
    for name in formula.groupings:
        data = with_own_groups(data, group_column(name, data.columns))
    return _gathered(data, formula)


def _like(
    source: Any,
    formula: Formula,
    columns: Sequence[str],
    levels: Levels,
    weights: Any,
    is_open: bool = False,
) -> Data:
    table = to_table(source)
    needed, notes = set(names_in(*formula.factors, *formula.offsets)), list(table.notes)
    predictors = {*needed, *formula.outcomes}
    encoded: dict[str, Encoded] = {}
    for name in formula.variables:
        if name not in table.positions and name not in needed:
            encoded[name] = Encoded(np.full(len(table), np.nan), levels.get(name, ()))
            if name not in predictors:
                notes.append(f"there is no column {name!r}, so every row is from a new group")
        elif name in levels:
            encoded[name] = labels_like(
                table[name], levels[name], is_open or name not in predictors
            )
        else:
            encoded[name] = Encoded(numbers(table[name], table.decimal))
        if (twin := label_column(name)) in levels:
            is_factor = any(is_labelled(f) and name in names_in(f) for f in formula.factors)
            encoded[twin] = labels_like(table[name], levels[twin], is_open or not is_factor)
    for name, parts in formula.groupings.items():
        if len(parts) > 1:
            encoded[name] = combined([as_labels(encoded, part) for part in parts], levels[name])
    ordered = {name: encoded[name] for name in columns if name != REPEATS}
    return _assemble(table, source, ordered, weights, notes)


def _gaps(data: Data) -> str:
    return listing(list(compress(data.columns, np.isnan(data.values).any(axis=0))))


def _complete(data: Data) -> Data:
    """The rows that have every value and some weight."""
    kept = data.frequencies() > 0
    if cells := data.missing:
        kept &= ~(incomplete := np.isnan(data.values).any(axis=1))
        note = f"left out {incomplete.sum()} row(s) with an empty cell in {_gaps(data)}"
        data = replace(data, notes=(*data.notes, note), dropped_cells=cells)
    return data if kept.all() else data.take(kept)


def _other_columns(
    table: Table, taken: Collection[str], columns: Sequence[str] | None
) -> tuple[set[str], list[str]]:
    """What "." stands for, and notes on what it does not."""
    if columns is not None:
        # A fit's spec lists the columns that reading makes, too.
        made = {REPEATS, *map(label_column, table.names), *taken}
        names = map(table.name_of, [columns] if isinstance(columns, str) else columns)
        return {table[name].name for name in names if name not in made}, []
    if set(table.names) <= set(taken):
        return set(), []
    kept, notes = default_columns(table, taken, text=table.names)
    remedy = "; to include it, name it in the formula"
    left_out = [note.split("; ")[0] + remedy for note in notes if note.startswith("left out")]
    return {column.name for column in kept}, left_out


def _encode(
    table: Table, formula: Formula, declared: Collection[str], binomial: bool
) -> dict[str, Encoded]:
    numeric, labelled = formula.as_numbers, formula.as_labels
    computed = [part for part in formula.numeric if not isinstance(part, Name)]
    response = None if binomial and formula.trials is None else formula.response
    never_text = set(names_in(*computed, *formula.offsets, formula.trials, response))

    encoded = {}
    for name in formula.variables:
        column = table[name]
        if column.is_empty:
            raise InputError(f"column {name!r} is empty: leave it out of the formula")
        if name in never_text or (name in numeric and column.is_dates):
            encoded[name] = Encoded(_numbers(column, table.decimal))
        elif name in numeric and name not in declared:
            encoded[name] = encode(table, column, may_be_text=True)
        else:
            encoded[name] = labels_of(column)
        if name in labelled and not encoded[name].levels:
            encoded[label_column(name)] = labels_of(column)
    for name, parts in formula.groupings.items():
        if len(parts) > 1:
            encoded[name] = combined([as_labels(encoded, part) for part in parts], ())
    if isinstance(formula.response, Name) and len(encoded[formula.response.name].levels) > 2:
        labels = listing(encoded[formula.response.name].levels)
        raise InputError(f"the response must have two labels, but {formula.response} has {labels}")
    return encoded


def _numbers(column: Column, decimal: str | None) -> Array:
    column = column.parsed(decimal)
    if not (column.is_numeric or column.is_dates or column.is_mostly_numbers):
        raise column.error(column.first_unreadable(decimal) or 0, "the formula needs numbers there")
    return numbers(column, decimal)


def _assemble(
    table: Table, source: Any, encoded: Mapping[str, Encoded], weights: Any, notes: Sequence[str]
) -> Data:
    data = Data(
        values=np.array([part.values for part in encoded.values()], dtype=np.float64).T,
        columns=tuple(encoded),
        levels={name: part.levels for name, part in encoded.items() if part.levels},
        notes=(*notes, *(note for part in encoded.values() for note in part.notes)),
    )
    if isinstance(source, Data):
        kept = {key: getattr(source, key) for key in ("weights", "source_rows", "dropped_cells")}
        data = replace(data, **kept)
        weights = REPEATS if weights is None and REPEATS in source.columns else weights
    if weights is not None:
        column = role_column(table, weights, "weights")
        data = replace(data, weights=to_weights(column, table.decimal))
    if (infinite := np.isinf(data.values)).any():
        row, position = np.argwhere(infinite)[0]
        raise data.cell_error(row, position, "values must be finite or missing")
    return data


def _without_unused_levels(data: Data, names: Collection[str]) -> Data:
    """A label with no row would give a predictor a column of zeros."""
    values, levels = data.values.copy(), dict(data.levels)
    for name in levels.keys() & names:
        position = data.columns.index(name)
        used, values[:, position] = np.unique(values[:, position], return_inverse=True)
        levels[name] = tuple(levels[name][int(code)] for code in used)
    return replace(data, values=values, levels=levels)


def _gathered(data: Data, formula: Formula, renumber: bool = False) -> Data:
    """The rows gathered by the grouping that all the others nest in, or else by the first.

    With `renumber`, nested groups are put in the order of those that hold them.
    """
    if not formula.groupings or not len(data):
        return data
    names = [group_column(name, data.columns) for name in formula.groupings]
    codes = [data.values[:, data.columns.index(name)].astype(np.intp) for name in names]
    outer = next((a for a in codes if all(a is b or is_nested(b, a) for b in codes)), None)
    for name, inner in zip(names, codes, strict=True):
        if renumber and outer is not None and inner is not outer:
            parents = np.zeros(len(data.levels[name]), dtype=np.intp)
            parents[inner] = outer
            order = np.argsort(parents, kind="stable")
            data.values[:, data.columns.index(name)] = np.argsort(order)[inner]
            labels = tuple(data.levels[name][code] for code in order)
            data = replace(data, levels={**data.levels, name: labels})
    if data.weights is not None:
        values, columns = np.column_stack([data.values, data.weights]), (*data.columns, REPEATS)
        data = replace(data, values=values, columns=columns, weights=None)
        data = Repeated(**{each.name: getattr(data, each.name) for each in fields(data)})
    return grouped(data, codes[0] if outer is None else outer)
