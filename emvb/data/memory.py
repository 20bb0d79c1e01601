"""Refusing to read whole what cannot fit in memory."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from emvb.errors import InputError

TOO_LARGE = (
    "the table does not fit in memory. `fit`, `select` and `predict` stream it if its rows, groups "
    "or sequences are independent, and the rows of each are together; otherwise take a sample"
)
_SURELY_FITS = 2**26


def require_room(cells: float) -> None:
    """Refuse a table of so many numbers, if they alone would fill the memory."""
    if 8 * cells > _SURELY_FITS and 8 * cells > (room := _most_bytes()):
        raise InputError(f"at {8e-9 * cells:,.1f} GB, against {room / 1e9:,.1f} GB, {TOO_LARGE}")


def _most_bytes() -> int:
    """The machine's memory, or less if the process or its container has a cap."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
