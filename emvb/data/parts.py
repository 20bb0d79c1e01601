"""Ordered pieces of something too large to hold: made on demand, spooled to disk, or on Dask."""

import io
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, compress, count, repeat
from typing import Any, ClassVar
from uuid import uuid4

import numpy as np

from emvb.errors import InputError


class Parts[T]:
    """Each function is given a part and, if there are `extras`, that part's own."""

    is_remote: ClassVar[bool]

    def first(self) -> T:
        return next(self.in_turn(lambda part: part))

    def in_turn[R](self, function: Callable[[T], R], at_once: int = 1) -> Iterator[R]:
        """As `map`, but only so many parts ahead of the results that have been asked for."""
        return self.map(function)

    def map[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> Iterator[R]:
        """The results, brought here in order."""
        raise NotImplementedError

    def transform[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> "Parts[R]":
        """The results, kept where the parts are."""
        raise NotImplementedError

    def only(self, wanted: Sequence[bool]) -> "Parts[T]":
        raise NotImplementedError


@dataclass(frozen=True)
class Lazy[T](Parts[T]):
    """Parts that `make` yields afresh for each pass. If that is `costly`, results are spooled."""

    make: Callable[[], Iterator[T]]
    costly: bool = True
    is_remote: ClassVar[bool] = False

    def map[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> Iterator[R]:
        return map(function, self.make(), *([extras] if extras else []))

    def transform[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> "Lazy[R]":
        if not self.costly:
            return Lazy(lambda: self.map(function, extras), costly=False)
        return Lazy(_Spool(self.map(function, extras)).read)

    def only(self, wanted: Sequence[bool]) -> "Lazy[T]":
        return self.through(lambda parts: compress(parts, wanted))

    def through[R](self, stage: Callable[[Iterator[T]], Iterator[R]]) -> "Lazy[R]":
        """The parts as a further stage yields them, in each pass."""
        return Lazy(lambda: stage(self.make()), self.costly)


class _Spool:
    """Values in a temporary file that has no name, so nothing else can read, change or leak it."""

    def __init__(self, values: Iterator[Any]) -> None:
        with _spooling():
            self._file = tempfile.TemporaryFile(prefix="emvb-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._labels: dict[tuple[str, ...], int] = {}
        self._index = list(map(self._write, values))

    def _write(self, value: Any) -> tuple[int, list[slice]]:
        """Where the value starts in the file, and from there where its pickle and arrays are."""
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(outline := io.BytesIO(), 5, buffer_callback=buffers.append)
        pickler.labels = self._labels
        pickler.dump(value)
        places, end = [], 0
        with _spooling():
            start = self._file.seek(_rounded_up(self._file.tell(), mmap.ALLOCATIONGRANULARITY))
            for raw in (outline.getbuffer(), *(buffer.raw() for buffer in buffers)):
                begin = self._file.seek(start + _rounded_up(end, 64)) - start
                places.append(slice(begin, end := begin + len(raw)))
                while len(raw):
                    raw = raw[self._file.write(raw) :]
            self._file.truncate()
        return start, places

    def read(self) -> Iterator[Any]:
        """Each value over a map of its own, which goes when the value does."""
        labels = list(self._labels)
        for start, places in self._index:
            size, access = places[-1].stop, mmap.ACCESS_COPY
            view = memoryview(mmap.mmap(self._file.fileno(), size, access=access, offset=start))
            outline, *buffers = (view[place] for place in places)
            unpickler = _Unpickler(io.BytesIO(outline), buffers=buffers)
            unpickler.labels = labels
            yield unpickler.load()


class _Pickler(pickle.Pickler):
    """Leaves in memory the labels that parts share, since a vocabulary can outweigh a part."""

    labels: dict[tuple[str, ...], int]

    def persistent_id(self, value: Any) -> int | None:
        is_labels = type(value) is tuple and len(value) > 64 and type(value[0]) is str
        return self.labels.setdefault(value, len(self.labels)) if is_labels else None


class _Unpickler(pickle.Unpickler):
    labels: list[tuple[str, ...]]

    def persistent_load(self, position: int) -> tuple[str, ...]:
        return self.labels[position]


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot spool the rows to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a "
            "folder with 8 bytes free for each cell"
        ) from error


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step


@dataclass(frozen=True)
class OnDask[T](Parts[T]):
    """Delayed parts. A cluster keeps what is made from them, and remakes what a worker loses."""

    delayed: Sequence[Any]
    is_remote: ClassVar[bool] = True

    def in_turn[R](self, function: Callable[[T], R], at_once: int = 1) -> Iterator[R]:
        for some in batched(self.delayed, at_once):
            yield from OnDask(some).map(function)

    def _applied(self, function: Callable[..., Any], extras: Sequence[Any]) -> list[Any]:
        import dask

        # One task holds the function, so that it is sent once and not with every part.
        name = uuid4().hex
        shared = dask.delayed(_Sealed(function), name=f"emvb-function-{name}", traverse=False)
        sealed = [_Sealed((extra,)) for extra in extras] or repeat(_Sealed(()))
        return [
            dask.delayed(_call)(shared, part, own, dask_key_name=f"emvb-{name}-{index}")
            for index, part, own in zip(count(), self.delayed, sealed)
        ]

    def map[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> Iterator[R]:
        import dask

        return iter(dask.compute(*self._applied(function, extras)))

    def transform[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> "OnDask[R]":
        import dask

        made, scheduler = self._applied(function, extras), dask.base.get_scheduler()
        # Without a cluster, keeping them would put every row in this process's memory.
        on_cluster = type(getattr(scheduler, "__self__", None)).__name__ == "Client"
        return OnDask(dask.persist(*made) if on_cluster else made)

    def only(self, wanted: Sequence[bool]) -> "OnDask[T]":
        return OnDask(list(compress(self.delayed, wanted)))


class _Sealed:
    """A value that Dask does not look into."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(function: _Sealed, part: Any, extra: _Sealed) -> Any:
    with np.errstate(all="ignore"):
        return function.value(part, *extra.value)
