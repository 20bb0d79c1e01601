"""From pyarrow's blocks of rows to a `Table`, in little more memory than the result.

`pyarrow.array` and an array's `to_numpy` import pandas, so tensors and buffers stand in for them.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from emvb.arrays import Array
from emvb.data.columns import Table, column_at

# Reads a file from the top: every column in its own type, or the ones at some positions as text.
type Batches = Callable[[Sequence[int] | None], Iterable[pa.RecordBatch]]

_THREADS = 4
_PLAIN = {pa.float64().id, pa.int64().id}
_TEXT = {pa.string().id, pa.large_string().id, pa.dictionary(pa.int32(), pa.string()).id}


def collect(
    scan: Batches,
    names: Sequence[str],
    missing: Collection[str],
    decimal: str | None = None,
    rows: int | None = None,
) -> Table:
    """Gather the columns in one scan, and any that are text in only some blocks in a second."""
    parts: dict[int, list[Array]] = {}

    def numbers(batch: pa.RecordBatch) -> pa.RecordBatch:
        """The block with blanks in place of other cells, which go to `parts` if they are text."""
        if not (
            others := [j for j, kind in enumerate(batch.schema.types) if kind.id not in _PLAIN]
        ):
            return batch
        columns = batch.columns
        for j in others:
            if _is_number(columns[j].type):
                columns[j] = columns[j].cast(pa.float64(), safe=False)
                continue
            own = parts.setdefault(j, [])
            if columns[j].type.id in _TEXT:
                own.append(_labels(columns[j], missing))
            columns[j] = pa.nulls(len(batch), pa.float64())
        return pa.RecordBatch.from_arrays(columns, names)

    matrix = _joined(map(numbers, filter(len, scan(None))), len(names), rows)
    unread = [j for j in sorted(parts) if sum(map(len, parts[j])) < len(matrix)]
    texts = {j: np.concatenate(parts.pop(j)) for j in parts.keys() - unread}
    texts |= _texts(scan, unread, missing) if unread else {}
    columns = tuple(
        column_at(j, name, texts.get(j, cells), partial(_text, scan, j, missing)).parsed(decimal)
        for j, (name, cells) in enumerate(zip(names, matrix.T, strict=True))
    )
    is_whole = not texts and not any(column.is_empty for column in columns)
    return Table(columns, decimal=decimal, matrix=matrix if is_whole else None)


def _joined(batches: Iterable[pa.RecordBatch], width: int, rows: int | None) -> Array:
    """Blocks of numbers as one matrix, without ever holding them twice."""
    blocks = (b.to_tensor(null_to_nan=True, row_major=rows is None).to_numpy() for b in batches)
    if rows is None:
        # A large bytearray grows in place.
        buffer = bytearray()
        for block in blocks:
            buffer += np.asarray(block, np.float64).data
        return np.frombuffer(buffer).reshape(-1, width)
    matrix, done = np.empty((width, rows)).T, 0
    for block in blocks:
        matrix[done : (done := done + len(block))] = block
    return matrix[:done]


def _is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return not types.is_temporal(kind) and (types.is_primitive(kind) or types.is_decimal(kind))


def _text(scan: Batches, position: int, missing: Collection[str]) -> Array:
    return _texts(scan, [position], missing)[position]


def _texts(scan: Batches, positions: Sequence[int], missing: Collection[str]) -> dict[int, Array]:
    parts: dict[int, list[Array]] = {position: [np.empty(0, object)] for position in positions}
    for batch in scan(positions):
        for position, cells in zip(positions, batch.columns, strict=True):
            parts[position].append(_labels(cells, missing))
    return {position: np.concatenate(parts.pop(position)) for position in positions}


def _labels(cells: pa.Array, missing: Collection[str]) -> Array:
    """Cells as stripped strings or None, with one object for each distinct label."""
    plain = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    coded = plain.dictionary_encode(null_encoding="encode")
    distinct = coded.dictionary.cast(pa.string()).to_pylist()
    written = ((label or "").strip() for label in distinct)
    labels = np.array([None if label in missing else label for label in written], object)
    return labels[np.from_dlpack(coded.indices).astype(np.intp)]


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, a few items ahead. One item or one core is not worth a thread."""
    items, threads = iter(items), min(_THREADS, pa.cpu_count())
    first = list(islice(items, 2))
    if len(first) < 2 or threads < 2:
        yield from map(function, chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in chain(first, items):
            pending.append(pool.submit(function, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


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
