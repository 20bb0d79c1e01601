"""A Parquet file, or a folder of them, as a `Table`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from emvb.data.arrow import collect, from_numbers, from_strings
from emvb.data.columns import Table, listing
from emvb.errors import InputError

_BATCH_CELLS = 2**17
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Parquet:
    """Files with the same columns.

    Attributes:
        keys: For each file, the columns that its folders stand for, as in site=north/.
        names: The columns that hold numbers or labels, and then the keys.
    """

    files: Sequence[Path]
    keys: Sequence[dict[str, str]]
    names: Sequence[str]
    rows: int
    notes: tuple[str, ...]

    @classmethod
    def of(cls, top: Path, files: Sequence[Path]) -> "Parquet":
        keys = [_keys(file.relative_to(top).parts[:-1]) for file in files]
        rows, found = 0, []
        for file, own in zip(files, keys, strict=True):
            with _opened(file) as reader:
                schema, rows = reader.schema_arrow, rows + reader.metadata.num_rows
            found.append([*schema.names, *(key for key in own if key not in schema.names)])
            if set(found[-1]) != set(found[0]):
                raise InputError(
                    f"{file.name} has the columns {listing(found[-1])}, but {files[0].name} has "
                    f"{listing(found[0])}"
                )
        opaque = {field.name: field.type for field in schema if _is_opaque(field.type)}
        notes = (f"left out column {name!r}, which holds {kind}" for name, kind in opaque.items())
        return cls(files, keys, [n for n in found[0] if n not in opaque], rows, tuple(notes))

    @property
    def cells(self) -> int:
        return self.rows * len(self.names)

    def parts(self, cells: int | None) -> Iterator[Table]:
        """Parts of at most about so many cells, or else the whole."""
        if not self.cells:
            raise InputError(f"the data have no {'rows' if self.names else 'columns'}")
        step = max(_BATCH_CELLS // len(self.names), 4096)
        if cells is None:
            table = collect(partial(self._scan, step), self.names, {""}, rows=self.rows)
            yield replace(table, notes=self.notes)
            return
        rows = -(-cells // len(self.names))
        for some in _gathered(self._scan(min(step, rows), None), rows):
            table = collect(partial(_select, some), self.names, {""}, rows=sum(map(len, some)))
            yield replace(table, notes=self.notes)

    def _scan(self, rows: int, positions: Sequence[int] | None) -> Iterator[pa.RecordBatch]:
        """See `emvb.data.arrow.Batches`."""
        names = [self.names[j] for j in positions or ()] or list(self.names)
        for file, keys in zip(self.files, self.keys, strict=True):
            with _opened(file) as reader:
                for batch in reader.iter_batches(rows, columns=names, use_threads=False):
                    for key in keys.keys() - batch.schema.names if keys else ():
                        batch = batch.append_column(key, _repeated(keys[key], len(batch)))
                    yield batch.select(names) if len(self.files) > 1 or keys else batch


def members(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files that Dask, Spark or pyarrow wrote under a folder, with part 2 before part 10."""

    def is_member(file: Path) -> bool:
        is_hidden = any(re.match(r"[._][^=]*$", part) for part in file.relative_to(folder).parts)
        return file.suffix.lower() in suffixes and not is_hidden and file.is_file()

    def order(file: Path) -> list[str | int]:
        return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", str(file)))]

    return sorted(filter(is_member, folder.rglob("*")), key=order)


@contextmanager
def _opened(file: Path) -> Iterator[parquet.ParquetFile]:
    try:
        with pa.OSFile(str(file)) as stream:
            yield parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
    except pa.ArrowMemoryError:
        raise
    except pa.ArrowException as error:
        raise InputError(f"{file.name} is not readable Parquet ({error})") from error


def _keys(folders: Sequence[str]) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in folders if "=" in folder[1:])
    return {unquote(key): unquote(value.replace(_NO_KEY, "")) for key, _, value in pairs}


def _repeated(label: str, rows: int) -> pa.Array:
    zeros = np.zeros(rows, dtype=np.int32)
    return from_strings([label]).take(from_numbers(zeros, zeros > 0))


def _gathered(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[list[pa.RecordBatch]]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + len(batch)) >= rows:
            yield held
            held, size = [], 0
    if size:
        yield held


def _select(batches: list[pa.RecordBatch], positions: Sequence[int] | None) -> list[pa.RecordBatch]:
    return [batch.select(positions) for batch in batches] if positions else batches


def _is_opaque(kind: pa.DataType) -> bool:
    """Whether a type's values are neither numbers nor labels."""
    return pa.types.is_nested(kind) or "binary" in str(getattr(kind, "storage_type", kind))
