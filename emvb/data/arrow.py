"""From pyarrow's blocks of rows to a `Table`, in little more memory than the result.

`pyarrow.array` and an array's `to_numpy` import pandas, so tensors and buffers stand in for them.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from emvb.arrays import Array
from emvb.data.columns import Table, column_at

# Reads a file from the top: every column in its own type, or the ones at some positions as text.
type Scan = Callable[[Sequence[int] | None], Iterable[pa.RecordBatch]]


def collect(
    scan: Scan, names: Sequence[str], missing: Collection[str], decimal: str | None = None
) -> Table:
    """Gather the numbers in one scan, and any columns that hold something else in a second."""
    # A large bytearray grows in place, where joining the blocks would need twice the memory.
    buffer, textual = bytearray(), set()
    for batch in scan(None):
        numbers = [_as_numbers(cells) for cells in batch.columns]
        textual |= {j for j, cells in enumerate(numbers) if cells is None}
        blank = pa.nulls(len(batch), pa.float64())
        block = pa.RecordBatch.from_arrays([blank if c is None else c for c in numbers], names)
        if len(block):
            buffer += np.asarray(block.to_tensor(null_to_nan=True).to_numpy(), np.float64).data
    matrix = np.frombuffer(buffer).reshape(-1, len(names))

    texts = _texts(scan, sorted(textual), missing) if textual else {}
    columns = []
    for position, name in enumerate(names):
        column = column_at(position, name, texts.get(position, matrix[:, position])).parsed(decimal)
        columns.append(replace(column, spell=partial(_text, scan, position, missing)))
    is_whole = not texts and not any(column.is_empty for column in columns)
    return Table(tuple(columns), decimal=decimal, matrix=matrix if is_whole else None)


def _as_numbers(cells: pa.Array) -> pa.Array | None:
    kind, types = cells.type, pa.types
    if kind in (pa.float64(), pa.int64()):
        return cells
    if types.is_temporal(kind):
        return None
    if types.is_primitive(kind) or types.is_decimal(kind):
        return cells.cast(pa.float64(), safe=False)
    return None


def _text(scan: Scan, position: int, missing: Collection[str]) -> Array:
    return _texts(scan, [position], missing)[position]


def _texts(scan: Scan, positions: Sequence[int], missing: Collection[str]) -> dict[int, Array]:
    """Columns as stripped strings or None, with one object for each label of a block."""
    parts: dict[int, list[Array]] = {position: [np.empty(0, object)] for position in positions}
    for batch in scan(positions):
        for position, cells in zip(positions, batch.columns, strict=True):
            coded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
            written = ((label or "").strip() for label in coded.dictionary.to_pylist())
            labels = np.array([None if label in missing else label for label in written], object)
            parts[position].append(labels[np.from_dlpack(coded.indices).astype(np.intp)])
    return {position: np.concatenate(parts.pop(position)) for position in positions}


def from_numbers(values: Array, missing: Array) -> pa.Array:
    """Real numbers as an Arrow array that is null where `missing`."""
    dtype = np.float64 if values.dtype.kind == "f" else values.dtype.newbyteorder("=")
    buffers = np.packbits(~missing, bitorder="little"), np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(dtype), len(values), list(map(pa.py_buffer, buffers))
    )


def from_strings(strings: Iterable[str]) -> pa.Array:
    """Strings as an Arrow array."""
    encoded = [string.encode() for string in strings]
    buffers = np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded)
    return pa.Array.from_buffers(
        pa.large_string(), len(encoded), [None, *map(pa.py_buffer, buffers)]
    )
