"""What a worker does: run a batch of cells, and turn what each returns into rows."""

import functools
import io
import marshal
import pickle
import random
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from threadpoolctl import threadpool_limits

from emvb.errors import EmvbWarning, InputError, describe
from emvb.runner import inputs
from emvb.runner.experiment import RESERVED, Cell, Grid, Label

#: A batch is handed back after this long, finished or not, which bounds what a kill can lose.
BATCH_SECONDS = 0.2

_RECORDED = (EmvbWarning, RuntimeWarning)
# Warnings, the global generators and BLAS's threads belong to the process, so cells take turns.
_ONE_AT_A_TIME = threading.RLock()
_loaded: dict[str, "Work"] = {}


class Outcome(NamedTuple):
    """A cell's rows, or else its `error` and the `trace` that led there."""

    rows: Sequence[dict[str, Label]]
    seconds: float = 0.0
    warnings: str | None = None
    error: str | None = None
    trace: str | None = None


class Batch(NamedTuple):
    """The outcomes of the first few cells that were sent, and the files read on the way."""

    outcomes: list[Outcome]
    inputs: dict[str, str]


@dataclass(frozen=True, eq=False)
class Work:
    """A grid as it travels. The user's code goes by value, so a worker needs none of its files."""

    grid: Grid
    folder: Path | None
    named_files: Sequence[str]

    def pack(self) -> bytes:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(self)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"cannot send {self.grid.name} to a worker: {error}; make that inside the function"
            ) from error
        return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A cached function would go by name, and a worker cannot import an experiment.
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (value.__wrapped__, value.cache_parameters())
        # cloudpickle's own copy has no file name, which tracebacks and debuggers need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _cached(function: Any, parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def run_batch(token: str, packed: bytes | Path, cells: Sequence[Cell]) -> Batch:
    """Run cells until time is up. Work is unpacked once, so what it compiles or caches lasts."""
    with _ONE_AT_A_TIME:
        if token not in _loaded:
            _loaded.clear()
            _loaded[token] = _unpack(packed)
        work, outcomes = _loaded[token], []
        with _conditions(work.folder), inputs.watching(work.named_files) as files:
            wanted, end = work.grid.wanted, time.perf_counter() + BATCH_SECONDS
            for cell in cells:
                outcomes.append(_run(work.grid, wanted, cell))
                if time.perf_counter() > end:
                    break
        return Batch(outcomes, files)


def _unpack(packed: bytes | Path) -> Work:
    try:
        return pickle.loads(packed.read_bytes() if isinstance(packed, Path) else packed)
    except ImportError as error:
        raise InputError(
            f"a worker cannot load the experiment: {error}; install it there"
        ) from None


@contextmanager
def importing_from(folder: Path | None) -> Iterator[None]:
    """Let modules beside an experiment be imported, as they could be by a script."""
    with ExitStack() as stack:
        if folder:
            sys.path.insert(0, str(folder))
            stack.callback(sys.path.remove, str(folder))
        yield


@contextmanager
def _conditions(folder: Path | None) -> Iterator[None]:
    """The same on every kind of worker: sums in BLAS depend on its number of threads."""
    with ExitStack() as stack, threadpool_limits(1), redirect_stdout(sys.stderr):
        stack.enter_context(importing_from(folder))
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(random.setstate, random.getstate())
        yield


def _run(grid: Grid, wanted: Sequence[str], cell: Cell) -> Outcome:
    offered = {"seed": cell.seed, "replicate": cell.replicate}
    arguments = {name: grid.axes[name][label] for name, label in cell.labels.items()}
    for name in wanted:
        # A stream apart from the seed's own, so that a function can use both.
        arguments[name] = np.random.default_rng([cell.seed, 1]) if name == "rng" else offered[name]
    # For code that draws without being given a generator.
    np.random.seed(cell.seed)  # noqa: NPY002
    random.seed(cell.seed)

    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        for category in _RECORDED:
            warnings.simplefilter("always", category)
        try:
            outcome = Outcome(_rows(grid.function(**arguments), grid))
        except (Exception, SystemExit) as error:
            outcome = Outcome((), error=describe(error), trace=own_trace(error))
    said = dict.fromkeys(str(w.message) for w in caught if issubclass(w.category, _RECORDED))
    for other in caught:
        if not issubclass(other.category, _RECORDED):
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
    return outcome._replace(seconds=time.perf_counter() - start, warnings="; ".join(said) or None)


def own_trace(error: BaseException) -> str:
    """The calls that led to an error, less the runner's. It shows no folders, so can be shared."""
    return "\n".join(
        f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}: {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent
    )


def _rows(returned: Any, grid: Grid) -> list[dict[str, Label]]:
    single = hasattr(returned, "keys") or not isinstance(returned, Iterable)
    rows = [row for part in ([returned] if single else returned) for row in _spread(part, grid)]
    if not rows:
        raise InputError(f"{grid.name} gave no rows")
    return rows


def _spread(columns: Any, grid: Grid) -> list[dict[str, Label]]:
    """One row; or, if some values are columns, a row for each of their entries."""
    if not hasattr(columns, "keys"):
        raise InputError(f"{grid.name} must return or yield dicts, not {columns!r:.60}")
    values = {str(name): _plain(columns[name]) for name in columns.keys()}  # noqa: SIM118
    if taken := [name for name in values if name in grid.axes or name in RESERVED]:
        raise InputError(f"{grid.name} returned {taken[0]!r}, which is already a column; rename it")
    lengths = {len(value) for value in values.values() if isinstance(value, list)}
    if len(lengths) > 1:
        raise InputError(f"{grid.name} returned columns of different lengths: {sorted(lengths)}")
    rows = [
        {name: value[index] if isinstance(value, list) else value for name, value in values.items()}
        for index in range(max(lengths, default=1))
    ]
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, str | int | float | None):
                raise InputError(f"{name!r} must hold numbers or text, not {value!r:.60}")
    return rows


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple | range) else value
