"""Reading a large source for a model, a part at a time, into `Partitioned` data."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data import Data, Table
from emvb.data.columns import Column
from emvb.data.partitioned import Census, Partitioned, concatenate
from emvb.data.parts import Parts
from emvb.data.profile import Profile
from emvb.data.roles import role_column
from emvb.data.scan import PART_CELLS, parts_of, with_role
from emvb.data.units import Key, are_apart, whole_units
from emvb.data.witnesses import Witnesses
from emvb.errors import EmvbWarning, InputError
from emvb.models import Model

#: The rows that stay in memory, for the checks and summaries that need no more; fewer if wide.
GLIMPSE_ROWS, _GLIMPSE_CELLS = 20_000, 2**23
_HEAD_ROWS = 5_000
#: How many partitions' results, such as predictions, are fetched together.
_AT_ONCE = 16
#: How an error names a row, and how a note counts rows or cells.
_ROW = re.compile(r"^row (\d+)")
_COUNTED = re.compile(r"(\D*?)([\d,]*\d)( (?:empty )?(?:row|cell)\(s\).*)")


def tables_for(
    model: Model, source: Any, roles: dict[str, Any], spacers: bool = True
) -> Parts[Table] | None:
    """The source in parts that hold whole units; or None if it is small or cannot be cut."""
    arrays = _arrays(roles)
    are_sequences = model.sequential and getattr(source, "ndim", 0) == 3
    unit: Any = () if are_sequences else model.unit_columns(_marked(roles))
    if unit is None or (tables := parts_of(source, are_sequences, spacers)) is None:
        return None
    for role, given in arrays.items():
        tables = with_role(tables, role, given)
    if not unit:
        return tables
    first = next(tables.in_turn(lambda table: table.take(slice(1))))
    name = first.name_of(unit[0]) if type(unit[0]) is int else unit[0]
    if isinstance(name, str) and name not in first.positions:
        # New rows need no group. Without its sequences, though, a series cannot be cut.
        return None if "sequence" in roles else tables

    def key(table: Table) -> Column:
        return role_column(table, name, "sequence")

    if are_apart(tables := whole_units(tables, key), key):
        return tables
    label, kind = key(first).name, model.layout.unit
    cause = f"the rows of each {kind} in {label!r} are not together"
    if tables.is_remote:
        raise InputError(
            f"{cause}, and some lie in several partitions; sort the rows by it, or use "
            f"frame.shuffle({label!r}) and put each partition back in order"
        )
    warnings.warn(f"{cause}, so all are read into memory; sort by it", EmvbWarning, stacklevel=2)
    return None


def _arrays(roles: dict[str, Any]) -> dict[str, Any]:
    """The roles that hold one value for each row, rather than name a column."""
    given = {role: v for role, v in roles.items() if role in ("weights", "sequence", "labels")}
    return {role: v for role, v in given.items() if not isinstance(v, str | int | None)}


def _marked(roles: dict[str, Any]) -> dict[str, Any]:
    """The roles, with a mark in place of those that travel beside the parts."""
    return {role: v for role, v in roles.items() if v is not None} | dict.fromkeys(
        _arrays(roles), ...
    )


def read(model: Model, source: Any, roles: dict[str, Any]) -> Partitioned | None:
    """Training data in parts; or None if the source is to be read whole."""
    if (tables := tables_for(model, source, roles, spacers=False)) is None:
        return None
    schema = _schema(model, tables, roles := _marked(roles))
    profile = Profile.blank(schema.columns, schema.levels)
    others = {key: value for key, value in roles.items() if key != "columns"}
    names = schema.label_names

    def training(table: Table) -> Data:
        if names:
            # In a part whose labels all look like numbers, they are still names.
            labels = role_column(table, others["labels"], "labels").as_written()
            table = replace(table, beside={**table.beside, "labels": labels})
        data = model.read_part(table, profile, **others)
        if len(data):
            model.check(data := data.with_label_names(names) if names else data)
        # Each pass reads a column at a time.
        return replace(data, values=np.asfortranarray(data.values), source_rows=None)

    parts = in_parts(tables, training)
    censuses, notes = zip(*parts.map(lambda part: (Census.of(part), part.notes)), strict=True)
    data = Partitioned(
        columns=schema.columns,
        levels=schema.levels,
        label_names=names,
        dropped_cells=sum(census.dropped_cells for census in censuses),
        notes=_merged([[n for n in schema.notes if not _COUNTED.match(n)], *notes]),
        parts=parts.only([census.rows > 0 for census in censuses]),
        censuses=[census for census in censuses if census.rows],
    )
    rows = min(GLIMPSE_ROWS, max(_GLIMPSE_CELLS // len(data.columns), 2 * len(data.columns)))
    sample = data.subsample(model.layout.subsample, rows, np.random.default_rng(0))
    return replace(data, sample=sample)


def in_parts[T](tables: Parts[Table], function: Callable[[Table], T], keep: bool = True) -> Any:
    """The function of each table, with errors that count rows from the top of the source.

    The results are `Parts` if they are to be kept for many passes, and otherwise come in turn.
    """

    def located(table: Table) -> T:
        with _counting(range(table.first_row, table.first_row + len(table))):
            return function(table)

    return tables.transform(located) if keep else tables.in_turn(located, _AT_ONCE)


@contextmanager
def _counting(positions: Array | range) -> Iterator[None]:
    """Renumber the row that an error names, from its place in a part to that in the source."""
    try:
        yield
    except InputError as error:
        text = _ROW.sub(lambda row: f"row {positions[int(row[1]) - 1] + 1}", str(error))
        raise InputError(text) from None


def _schema(model: Model, tables: Parts[Table], roles: dict[str, Any]) -> Data:
    """The first rows, and later ones that show what those lack, read as usual."""

    def column_of(role: str) -> Key:
        return partial(role_column, given=roles[role], role=role)

    sample = Witnesses.of(tables, _HEAD_ROWS, column_of("weights") if "weights" in roles else None)

    def as_usual() -> Data:
        with _counting(sample.positions):
            return model.read(sample.table, **roles)

    try:
        data = as_usual()
    except InputError as error:
        # No later row can mend a bad cell or name, but it may bring a value or a weight.
        if _ROW.match(str(error)) or str(error).startswith("there is no column"):
            raise
        sample = sample.with_values(tables)
        data = as_usual()
    names, units = sample.table.positions, model.unit_columns(roles) or ()
    labelled: list[tuple[Key, int | None]] = [
        (itemgetter(name), None if name in units else model.most_levels)
        for name in data.levels
        if name in names
    ]
    if "labels" in roles:
        labelled.append((column_of("labels"), model.most_levels))
    if not labelled:
        return data
    sample = sample.with_levels(tables, labelled, [name for name in data.columns if name in names])
    return as_usual()


def _merged(notes: list[Any]) -> tuple[str, ...]:
    """Each note once, with the parts' counts of rows added up."""
    totals: dict[tuple[str, str], int] = {}
    for note in (note for own in notes for note in own):
        found = _COUNTED.match(note)
        key = (found[1], found[3].partition(", the first")[0]) if found else (note, "")
        totals[key] = totals.get(key, 0) + (int(found[2].replace(",", "")) if found else 0)
    return tuple(f"{a}{total}{b}" if b else a for (a, b), total in totals.items())


def condense(model: Model, data: Partitioned) -> Data:
    """The parts condensed, and in memory, if that leaves few enough cells."""
    share = len(model.condense(data.glimpse)) * len(data.columns)
    if share > data.glimpse.values.size / 2 or share * len(data.censuses) > 4 * PART_CELLS:
        return data
    return model.condense(concatenate(list(data.map(model.condense))))
