"""Ordered pieces of something too large to hold: made on demand, spooled to disk, or on Dask."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, ClassVar
from uuid import uuid4

import numpy as np

from emvb.errors import InputError


class Parts[T]:
    """Each function is given a part and, if there are `extras`, that part's own."""

    is_remote: ClassVar[bool]

    def first(self) -> T:
        raise NotImplementedError

    def map[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> Iterator[R]:
        """The results, brought here in order."""
        raise NotImplementedError

    def transform[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> "Parts[R]":
        """The results, kept where the parts are."""
        raise NotImplementedError


@dataclass(frozen=True)
class Lazy[T](Parts[T]):
    """Parts that `make` yields afresh for each pass. If that is `costly`, results are spooled."""

    make: Callable[[], Iterator[T]]
    costly: bool = True
    is_remote: ClassVar[bool] = False

    def first(self) -> T:
        return next(self.make())

    def map[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> Iterator[R]:
        return map(function, self.make(), *([extras] if extras else []))

    def transform[R](self, function: Callable[..., R], extras: Sequence[Any] = ()) -> "Lazy[R]":
        if not self.costly:
            return Lazy(lambda: self.map(function, extras), costly=False)
        return Lazy(_Spool(self.map(function, extras)).read)


class _Spool:
    """Values in a temporary file that has no name, so nothing else can read, change or leak it."""

    def __init__(self, values: Iterator[Any]) -> None:
        self._file = tempfile.TemporaryFile(prefix="emvb-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._index: list[tuple[bytes, list[tuple[int, int]]]] = []
        for value in values:
            buffers: list[pickle.PickleBuffer] = []
            outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
            try:
                places = [(self._file.tell(), self._file.write(b.raw())) for b in buffers]
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"cannot spool the rows to {tempfile.gettempdir()}: {error.strerror}; set "
                    "TMPDIR to a folder with 8 bytes free for each cell"
                ) from error
            self._index.append((outline, places))

    def read(self) -> Iterator[Any]:
        for outline, places in self._index:
            buffers = [np.empty(size, dtype=np.uint8) for _, size in places]
            for buffer, (start, _) in zip(buffers, places, strict=True):
                os.preadv(self._file.fileno(), [buffer.data], start)
            yield pickle.loads(outline, buffers=buffers)


@dataclass(frozen=True)
class OnDask[T](Parts[T]):
    """Delayed parts. A cluster keeps what is made from them, and remakes what a worker loses."""

    delayed: Sequence[Any]
    is_remote: ClassVar[bool] = True

    def first(self) -> T:
        return self.delayed[0].compute()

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


class _Sealed:
    """A value that Dask does not look into."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(function: _Sealed, part: Any, extra: _Sealed) -> Any:
    with np.errstate(all="ignore"):
        return function.value(part, *extra.value)
