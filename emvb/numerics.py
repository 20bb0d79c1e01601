"""The conditions under which inference runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_inside = ContextVar("inside", default=False)


@contextmanager
def numerics() -> Iterator[None]:
    """Silence NumPy's warnings, and hold BLAS to one thread.

    NaN is how a member of a batch reports failure. The shards have the other threads, and BLAS's
    sums would depend on their number.
    """
    try:
        with nullcontext() if _inside.get() else _outermost():
            yield
    except SystemError as error:
        # Numba reports a Ctrl-C that lands as a kernel returns as a fault of its own.
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            raise cause from None
        raise


@contextmanager
def _outermost() -> Iterator[None]:
    _keep_freed_memory()
    token = _inside.set(True)
    try:
        with np.errstate(all="ignore"), _blas().limit(limits=1):
            yield
    finally:
        _inside.reset(token)


@cache
def _keep_freed_memory() -> None:
    """glibc unmaps free memory past twice the largest block yet freed, and to map a pass's arrays
    afresh costs more than their arithmetic. Freeing an untouched block raises the mark to 64 MB.
    """
    np.empty(2**22 - 2**12)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
