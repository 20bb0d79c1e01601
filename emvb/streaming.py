"""Reading a large source for a model, a part at a time, into `Partitioned` data."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data import Data, Table
from emvb.data.partitioned import Census, Partitioned, concatenate
from emvb.data.parts import Lazy, Parts
from emvb.data.scan import PART_CELLS, parts_of, stacked, whole_units
from emvb.errors import InputError
from emvb.models import Model

#: The rows that stay in memory, for the checks and summaries that need no more.
GLIMPSE_ROWS = 20_000
_HEAD_ROWS = 5_000


def tables_for(model: Model, source: Any, roles: dict[str, Any]) -> Parts[Table] | None:
    """The source in parts that hold whole units; or None if it is small or cannot be cut."""
    by_name = all(isinstance(v, str) for key, v in roles.items() if key != "columns")
    if not by_name or (unit := model.unit_columns(roles)) is None:
        return None
    if (tables := parts_of(source)) is None or not unit:
        return tables
    if isinstance(local := tables, Lazy):
        tables = replace(local, make=lambda: whole_units(local.make(), unit[0]))
    labels = list(tables.map(lambda table: table[unit[0]].coded[1]))
    if len(set().union(*labels)) == sum(map(len, labels)):
        return tables
    if tables.is_remote:
        raise InputError(
            f"some values of {unit[0]!r} occur in several partitions, but each {model.layout.unit} "
            f"must lie within one; use frame.shuffle({unit[0]!r}) or set_index, and keep the order"
        )
    return None


def read(model: Model, source: Any, roles: dict[str, Any]) -> Partitioned | None:
    """Training data in parts; or None if the source is to be read whole."""
    if (tables := tables_for(model, source, roles)) is None:
        return None
    schema = _schema(model, tables, roles)
    profile = model.profile(schema)
    others = {key: value for key, value in roles.items() if key != "columns"}

    def training(table: Table) -> Data:
        data = model.read_part(table, profile, **others)
        data = data.with_label_names(schema.label_names) if data.label_names else data
        model.check(data)
        return replace(data, source_rows=None)

    parts = in_parts(tables, training)
    censuses, notes = zip(*parts.map(lambda part: (Census.of(part), part.notes)), strict=True)
    data = Partitioned(
        columns=schema.columns,
        levels=schema.levels,
        label_names=schema.label_names,
        dropped_cells=sum(census.dropped_cells for census in censuses),
        notes=_merged([[n for n in schema.notes if not _COUNTED.match(n)], *notes]),
        parts=parts,
        censuses=censuses,
    )
    sample = data.subsample(model.layout.subsample, GLIMPSE_ROWS, np.random.default_rng(0))
    return replace(data, sample=sample)


def in_parts[T](tables: Parts[Table], function: Callable[[Table], T], keep: bool = True) -> Any:
    """`transform`, or else `map`, with errors that count rows from the top of the source."""

    def located(table: Table, before: int | None = None) -> T:
        with _counting_from(table.first_row if before is None else before):
            return function(table)

    if isinstance(tables, Lazy):
        numbered = replace(tables, make=partial(_numbered, tables))
        return (numbered.transform if keep else numbered.map)(located)
    starts = np.cumsum([0, *tables.map(len)])[:-1].tolist()
    return (tables.transform if keep else tables.map)(located, starts)


def _numbered(tables: Lazy[Table]) -> Iterator[Table]:
    before = 0
    for table in tables.make():
        yield replace(table, first_row=before)
        before += len(table)


@contextmanager
def _counting_from(before: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        text = re.sub(r"^row (\d+)", lambda row: f"row {int(row[1]) + before}", str(error))
        raise InputError(text) from None


def _schema(model: Model, tables: Parts[Table], roles: dict[str, Any]) -> Data:
    """The first rows and, if any column has levels, a row for each of those, read as usual."""
    head = tables.first().take(slice(_HEAD_ROWS))
    try:
        data = model.read(head, **roles)
        named = [*data.levels, *([roles["labels"]] if data.label_names else [])]
        if not named:
            return data
        if roles.get("columns") is None and "formula" not in model.arguments():
            roles = roles | {"columns": data.columns}
        notes = data.notes
    except InputError:  # The first rows may lack what later ones have, such as any value.
        named, notes = list(head.names), ()
    unit = model.unit_columns(roles) or ()

    def witnesses(table: Table) -> Table:
        # Complete rows come first, since a model may leave the others out.
        order = np.argsort(sum(column.missing() for column in table.columns), kind="stable")
        rows: list[Array] = [order[:1]]
        for name in filter(table.positions.__contains__, named):
            codes, firsts = np.unique(table[name].coded[0][order], return_index=True)
            rows.append(order[firsts[codes >= 0]][: None if name in unit else model.most_levels])
        return stacked([table.take(np.unique(np.concatenate(rows)))])

    data = model.read(stacked([head, *tables.map(witnesses)]), **roles)
    return replace(data, notes=notes or data.notes)


_COUNTED = re.compile(r"(\D*?)([\d,]*\d)( (?:empty )?row\(s\).*)")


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
