"""The files that cells read, so that a change to one makes those cells stale."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import file_digest
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from emvb.runner.fingerprint import is_installed

_SYSTEM = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/share/")
#: What Numba, PyTensor, Matplotlib and the like keep for themselves.
_CACHES = {"__pycache__", ".cache", ".config", ".matplotlib", ".pytensor"}

_listening: list[set[str]] = []
_written: set[str] = set()


def digest(path: str) -> str | None:
    """A digest of a file's contents, or None if it cannot be read."""
    try:
        status = os.stat(path)
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


@cache
def _digest(path: str, *stamp: int) -> str:
    with open(path, "rb") as file:
        return file_digest(file, "sha256").hexdigest()


def named_files(texts: Iterable[str], folder: Path | None) -> list[str]:
    """The files that some of the texts name. Readers written in C open theirs unseen."""
    likely = [text for text in texts if "." in text[-9:-1] and len(text) < 1000]
    paths = {os.path.join(base, text) for text in likely for base in (os.getcwd(), folder or "")}
    return sorted(os.path.abspath(path) for path in paths if os.path.isfile(path))


@contextmanager
def watching(named: Iterable[str]) -> Iterator[dict[str, str]]:
    """After the block: digests of the files read in it or `named`, less any that cells write."""
    _listen()
    found: dict[str, str] = {}
    _listening.append(opened := set(named))
    try:
        yield found
    finally:
        _listening.pop()
    for path in set(map(_source, opened - _written)):
        if _is_input(path) and (contents := digest(path)):
            found[path] = contents


@cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listening and not isinstance(arguments[0], int):
        path, _, flags = arguments
        into = _written if flags & (os.O_WRONLY | os.O_RDWR) else _listening[-1]
        into.add(os.path.abspath(os.fsdecode(path)))


def _source(path: str) -> str:
    """An import opens the compiled copy of a module, but it is the source that gets edited."""
    try:
        return source_from_cache(path) if path.endswith(".pyc") else path
    except ValueError:
        return path


def _is_input(path: str) -> bool:
    incidental = path.startswith(_SYSTEM) or _CACHES & set(Path(path).parts)
    return not (incidental or is_installed(path)) and os.path.isfile(path)
